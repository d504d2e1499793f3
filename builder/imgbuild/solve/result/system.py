"""The base's own packages that a stack needs: compilers and Python's headers."""

from packaging.version import Version

from imgbuild import progress
from imgbuild.base.distributions import DISTRIBUTIONS
from imgbuild.errors import Refused
from imgbuild.lock.model import Base
from imgbuild.nvidia.releases import MINORS
from imgbuild.spec.model import Spec


def system_packages(
    spec: Spec, base: Base, minor: Version, *, own_python: bool, triton: bool
) -> tuple[str, ...]:
    packages = set()
    if spec.flavor == "devel":
        gcc = _host_compiler(spec, base, minor)
        packages |= {f"g++-{gcc}", "make"} | (
            {"g++"} if gcc == DISTRIBUTIONS[base.suite].compilers[0] else set()
        )
    if triton and base.apt:
        packages.add("gcc")
    elif triton:
        progress.warn(f"{base.reference} has no apt, so it must bring the C compiler that triton needs")
    if packages:
        packages |= {"libc6-dev", "python3-dev"} if own_python else {"libc6-dev"}
    return tuple(sorted(packages))


def _host_compiler(spec: Spec, base: Base, minor: Version) -> int:
    """Choose the g++ for nvcc. A CUDA newer than the table accepts at least what the last one does."""
    newest = next(row.gcc for known, row in reversed(MINORS.items()) if Version(known) <= minor) or 0
    offered = DISTRIBUTIONS[base.suite].compilers if base.apt and base.suite in DISTRIBUTIONS else ()
    if gcc := next((version for version in offered if version <= newest), None):
        return gcc
    suites = ", ".join(it.suite for it in DISTRIBUTIONS.values() if min(it.compilers) <= newest)
    raise Refused(
        f"{spec.origin('flavor')}: nvcc {minor} needs g++ {newest} or older, "
        f"and imgbuild knows of none that apt can install on {base.reference}",
        f"For devel, use a base of one of these Debian or Ubuntu releases: {suites}.",
    )
