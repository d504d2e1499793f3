"""The base's own packages that a stack needs: compilers and Python's headers."""

from packaging.version import Version

from imgbuild import progress
from imgbuild.errors import Refused
from imgbuild.lock.model import Base
from imgbuild.solve import cuda
from imgbuild.spec.model import Spec

# Each suite's default GCC, then the others that it packages as g++-N (its gcc-defaults and gcc-N packages).
COMPILERS = {
    "bullseye": (10, 9),
    "bookworm": (12, 11),
    "trixie": (14, 13, 12),
    "focal": (9, 10),
    "jammy": (11, 12, 10),
    "noble": (13, 14, 12, 11),
    "resolute": (15, 14),
}


def system_packages(
    spec: Spec, base: Base, minor: Version, *, own_python: bool, triton: bool
) -> tuple[str, ...]:
    packages = set()
    if spec.flavor == "devel":
        gcc = _host_compiler(spec, base, minor)
        packages |= {f"g++-{gcc}", "make"} | ({"g++"} if gcc == COMPILERS[base.suite][0] else set())
    if triton and base.apt:
        packages.add("gcc")
    elif triton:
        progress.warn(f"{base.reference} has no apt, so it must bring the C compiler that triton needs")
    if packages:
        packages |= {"libc6-dev", "python3-dev"} if own_python else {"libc6-dev"}
    return tuple(sorted(packages))


def _host_compiler(spec: Spec, base: Base, minor: Version) -> int:
    """A CUDA newer than the table accepts at least what the last one does."""
    newest = next(row.gcc for known, row in reversed(cuda.MINORS.items()) if Version(known) <= minor) or 0
    offered = COMPILERS.get(base.suite, ()) if base.apt else ()
    if gcc := next((version for version in offered if version <= newest), None):
        return gcc
    suites = ", ".join(suite for suite, versions in COMPILERS.items() if min(versions) <= newest)
    raise Refused(
        f"{spec.origin('flavor')}: nvcc {minor} needs g++ {newest} or older, "
        f"and imgbuild knows of none that apt can install on {base.reference}",
        f"For devel, use a base of one of these Debian or Ubuntu releases: {suites}.",
    )
