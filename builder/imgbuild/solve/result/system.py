"""The base's own packages that a stack needs: compilers, Python's headers and FFmpeg."""

import re
from collections.abc import Collection, Sequence

from packaging.version import Version

from imgbuild import progress
from imgbuild.base.distributions import DISTRIBUTIONS
from imgbuild.errors import Refused
from imgbuild.frameworks import triton
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.lock.model import Base
from imgbuild.nvidia.releases import MINORS
from imgbuild.spec.model import Spec


def system_packages(
    spec: Spec,
    base: Base,
    minor: Version,
    names: Collection[str],
    nvcc_for: Sequence[str],
    *,
    own_python: bool,
) -> tuple[str, ...]:
    """List the OS packages for the locked `names`, of which those in `nvcc_for` run nvcc."""
    compilers, wanted = set(), {name: PROJECTS[name].apt for name in names if name in PROJECTS}
    if spec.flavor == "devel" or (nvcc_for and base.apt):
        gcc = _host_compiler(spec, base, minor)
        compilers |= {f"g++-{gcc}", *(["make"] if spec.flavor == "devel" else [])}
        compilers |= {"g++"} if gcc == DISTRIBUTIONS[base.suite].compilers[0] else set()
    for name in names:
        if re.fullmatch(triton.COMPILER.packages, name):
            wanted[name] = ("gcc",)
    if not base.apt:
        for name, needs in (wanted | dict.fromkeys(nvcc_for, ("g++",))).items():
            if needs:
                progress.warn(
                    f"{base.reference} has no apt, so it must bring the {needs[0]} that {name} needs"
                )
        return ()
    packages = compilers.union(*wanted.values())
    if compilers or "gcc" in packages:
        packages |= {"libc6-dev", "python3-dev"} if own_python else {"libc6-dev"}
    return tuple(sorted(packages))


def build_packages(spec: Spec, base: Base, cuda: Version | None, *, own_python: bool) -> tuple[str, ...]:
    """List the OS packages of a build from source. C and CUDA mostly get the same, and so one stage."""
    if not base.apt:
        progress.warn(f"{base.reference} has no apt, so it must bring the compilers for builds from source")
        return ()
    packages = {"g++", "libc6-dev", "make", "pkg-config", *(["python3-dev"] if own_python else [])}
    if cuda or base.suite in DISTRIBUTIONS:
        packages.add(
            f"g++-{_host_compiler(spec, base, cuda) if cuda else DISTRIBUTIONS[base.suite].compilers[0]}"
        )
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
        f"For nvcc, use a base of one of these Debian or Ubuntu releases: {suites}.",
    )
