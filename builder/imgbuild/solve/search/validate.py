"""Mistakes in a spec that show only beside its base or the index."""

from packaging.version import Version

from imgbuild.errors import BadInput, Refused
from imgbuild.lock.model import Base
from imgbuild.nvidia.libraries import CUDNN
from imgbuild.nvidia.releases import FAMILIES
from imgbuild.solve.search.pairings import allowed_minors
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.versions import starts_with
from imgbuild.spec.model import Spec

PYTHONS = ("3.10", "3.11", "3.12", "3.13")
_USUAL_PYTHON = "3.11"


def choose_python(spec: Spec, base: Base) -> str:
    if spec.python is None:
        return base.python if base.python in PYTHONS else _USUAL_PYTHON
    if spec.python not in PYTHONS:
        raise BadInput(
            f"{spec.origin('python')}: Python {spec.python} is not supported", f"Choose {', '.join(PYTHONS)}."
        )
    return spec.python


def check_spec(problem: Problem) -> None:
    spec = problem.spec
    if spec.cuda and not allowed_minors(problem):
        raise _unknown(spec, "cuda", "CUDA", spec.cuda, problem.toolkit.versions)
    if spec.cudnn and spec.cudnn != "none":
        wheels = (CUDNN.wheel_for(major) for major in FAMILIES)
        versions = sorted({version for name in wheels for version in problem.index.versions(name, "x86_64")})
        if not any(starts_with(version, spec.cudnn) for version in versions):
            raise _unknown(spec, "cudnn", "cuDNN", spec.cudnn, versions)


def check_local_wheels(problem: Problem) -> None:
    target = problem.target
    for package in problem.packages:
        if package.wheel and target.preference(package.wheel.name) is None:
            raise Refused(
                f"{package.origin}: {package.wheel.name} does not install on Python {target.python}, "
                f"{target.platform} and glibc {target.glibc}",
                "Build the wheel for those, or change `python`, `platforms` or `base`.",
            )


def _unknown(spec: Spec, key: str, title: str, typed: str, versions: list[Version]) -> BadInput:
    wanted = Version(typed)
    below = [version for version in versions if version < wanted][-1:]
    above = [version for version in versions if version > wanted][:1]
    depth = max(2, len(wanted.release))
    nearest = dict.fromkeys(".".join(map(str, version.release[:depth])) for version in below + above)
    return BadInput(
        f"{spec.origin(key)}: there is no {title} {typed} among NVIDIA's wheels",
        f"The nearest: {' and '.join(nearest)}." if nearest else "Check that your index serves nvidia-*.",
    )
