"""Mistakes in a spec that show only beside its base or the index."""

from collections.abc import Collection

from packaging.version import Version

from imgbuild.errors import BadInput, Refused
from imgbuild.fetch import index_for
from imgbuild.frameworks.tables import is_framework
from imgbuild.lock.model import Base
from imgbuild.nvidia.libraries import CUDNN, is_from_the_toolkit
from imgbuild.nvidia.releases import FAMILIES
from imgbuild.solve.index.uv import Resolution
from imgbuild.solve.search.pairings import allowed_minors
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.versions import starts_with
from imgbuild.spec.model import Package, Spec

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


def check_origins(problem: Problem, found: Resolution | None = None) -> None:
    """Refuse what a closed file needs, itself or in a resolution, and only the default index could supply."""
    listings, named = problem.index.listings, problem.packages
    placed = {package.name for package in named if package.wheel or package.address}
    lacking: dict[str, Package] = {}
    for name in (found.versions if found else problem.requirements) if listings.closed_files else ():
        if name in placed or is_from_the_toolkit(name) or index_for(name, problem.spec.indexes):
            continue
        # imgbuild adds parts of frameworks itself, such as JAX's plug-in.
        roots = found.roots(name) if found and not is_framework(name) else {name}
        users = [package for package in named if package.name in roots]
        is_closed = [package.closed_file in listings.closed_files for package in users]
        if users and (all if found else any)(is_closed) and not listings.is_exclusive(name):
            lacking[name] = users[is_closed.index(True)]
    if lacking:
        lines = (
            f"{user.origin}: the indexes and folders that {user.closed_file} names have no {name}"
            + ("" if user.name == name else f", which {user.name} needs")
            for name, user in lacking.items()
        )
        raise Refused(
            "\n".join(lines),
            "That file leaves the default index out. If the package is private, put it there, and check "
            "your login. If it is public, name the public index in the file too, or move the package to "
            "`packages` in the spec.",
        )


def check_removals(problem: Problem, locked: Collection[str]) -> None:
    """Refuse an override that removes what the stack needs, or what its own file of YAML asks for."""
    for name, override in problem.target.removed(problem.spec).items():
        own = (it for it in problem.applicable(problem.spec.packages) if it.origin.file == problem.spec.path)
        if name in locked or any(package.name == name for package in own):
            raise Refused(
                f"{override.origin}: no override of {name} applies on {problem.target.platform}, which "
                f"removes it, but {'the GPU stack' if name in locked else '`packages`'} needs it",
                f"Remove the override, or add one for this case: a plain `{name}` allows any release.",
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
