"""What a stack needs besides wheels.

From apt come compilers and Python's headers, and from conda-forge a Python that the base lacks, and
nvcc for CUDA 12.
"""

import re
from collections.abc import Collection, Sequence
from typing import Literal

from packaging.version import Version
from pydantic import ValidationError

from imgbuild.check.frameworks import TRITON
from imgbuild.check.nvidia import MINORS, NVCC_WHEEL, toolkit_wheel
from imgbuild.errors import Refused
from imgbuild.fetch.conda import conda_solve
from imgbuild.fetch.user_config import CONDA_FORGE
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.host.platforms import DISTRIBUTIONS, PLATFORMS
from imgbuild.lock import Base, CondaPackage
from imgbuild.solve.target import Target, minor_of
from imgbuild.solve.toolkit import ToolkitRelease
from imgbuild.spec.model import Spec

# Compilers, headers, static libraries and link stubs. Their dependencies also include the CUDA runtime and
# conda's libgcc, of which the image has its own.
_NVCC_PARTS = re.compile(r"cuda-(nvcc|nvvm|crt)-.*|cuda-(cccl|cudart-dev|cudart-static|driver-dev)_linux-.*")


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
    packages = set()
    if spec.flavor == "devel" or (nvcc_for and base.apt):
        gcc = _host_compiler(spec, base, minor)
        packages |= {f"g++-{gcc}", *(["make"] if spec.flavor == "devel" else [])}
        packages |= {"g++"} if gcc == DISTRIBUTIONS[base.suite].compilers[0] else set()
    needs = {name: "gcc" for name in names if re.fullmatch(TRITON.packages, name)}
    if not base.apt:
        for name, compiler in (needs | dict.fromkeys(nvcc_for, "g++")).items():
            progress.warn(f"{base.reference} has no apt, so it must bring the {compiler} that {name} needs")
        return ()
    if packages := packages | {*needs.values()}:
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
        f"nvcc {minor} needs g++ {newest} or older, "
        f"and imgbuild knows of none that apt can install on {base.reference}",
        f"For nvcc, use a base of one of these Debian or Ubuntu releases: {suites}.",
        origin=spec.origin("flavor"),
    )


def python_packages(target: Target, kept: Sequence[CondaPackage]) -> tuple[CondaPackage, ...]:
    if same := _still_right(kept, "python", "python", target.python):
        return same
    # The build string leaves out the free-threaded interpreter, for which few wheels exist.
    build = "cpython" if Version(target.python) < Version("3.13") else f"cp{target.python.replace('.', '')}"
    specs = [f"python {target.python}.* *_{build}", "pip"]
    return tuple(locked_package(record, "python") for record in _solve(specs, target))


def compiler_packages(
    target: Target, release: ToolkitRelease, kept: Sequence[CondaPackage]
) -> tuple[CondaPackage, ...]:
    """Return what wheels lack of nvcc: all of it for CUDA 12, and from 13 on only the driver's stub."""
    minor = minor_of(release.version)
    if minor.major >= 13:
        return _still_right(kept, "nvcc", _stub_name(target), str(minor)) or _stub_packages(target, minor)
    return _still_right(kept, "nvcc", "cuda-nvcc-tools", str(minor)) or nvcc_packages(target, release)


def _still_right(
    kept: Sequence[CondaPackage], role: str, name: str, version: str
) -> tuple[CondaPackage, ...]:
    packages = tuple(package for package in kept if package.role == role)
    main = (package.version for package in packages if package.name == name)
    return packages if next(main, "").startswith(f"{version}.") else ()


def nvcc_packages(target: Target, release: ToolkitRelease) -> tuple[CondaPackage, ...]:
    subdir, minor = PLATFORMS[target.platform].conda_subdir, minor_of(release.version)
    specs = [f"cuda-version {minor}.*", "cuda-nvcc-impl", "cuda-nvcc-tools"]
    specs += [f"cuda-{part}_{subdir}" for part in ("cudart-dev", "cudart-static", "cccl", "driver-dev")]
    own = release.pins.get(toolkit_wheel(NVCC_WHEEL, minor.major))
    # The release's own patch is best, and another of the same minor release will do.
    for exact in ([f"cuda-nvcc-tools =={own}"], []):
        try:
            records = _solve(specs + exact, target)
        except Refused:
            continue
        return tuple(locked_package(each, "nvcc") for each in records if _NVCC_PARTS.fullmatch(each["name"]))
    raise Refused(
        f"conda-forge has no nvcc {minor} for {target.platform}, and NVIDIA's CUDA 12 wheels have none",
        "Choose another `cuda` (from 13.0 on, nvcc is a wheel), or `flavor: runtime`.",
    )


def _stub_name(target: Target) -> str:
    return f"cuda-driver-dev_{PLATFORMS[target.platform].conda_subdir}"


def _stub_packages(target: Target, minor: Version) -> tuple[CondaPackage, ...]:
    """Find the stub that `-lcuda` links to, which none of NVIDIA's wheels has."""
    records = _solve([f"cuda-version >={minor.major},<={minor}", _stub_name(target)], target)
    return tuple(locked_package(each, "nvcc") for each in records if each["name"] == _stub_name(target))


def _solve(specs: list[str], target: Target) -> list[Json]:
    platforms = [PLATFORMS[target.platform].conda_subdir, "noarch"]
    return conda_solve(specs, platforms=platforms, virtual_packages=virtual_packages(target))


def virtual_packages(target: Target) -> dict[str, str]:
    """Describe to conda the oldest machine that an image may run on."""
    return {
        "__glibc": str(target.glibc),
        "__linux": "4.18",
        "__unix": "0",
        "__archspec": f"1 {target.machine}",
    }


def locked_package(record: Json, role: Literal["python", "nvcc", "env"]) -> CondaPackage:
    if not record["sha256"] or not record["size"]:
        raise Refused(f"the conda channel gives no hash for {record['filename']}", "Use a complete mirror.")
    fields = {key: value for key, value in record.items() if key in CondaPackage.model_fields}
    channel = "" if record["channel"] == CONDA_FORGE else record["channel"]
    try:
        return CondaPackage(**fields | {"channel": channel}, role=role)
    except ValidationError as error:
        raise Refused(
            f"a lock cannot hold the {error.errors()[0]['loc'][0]} of {record['filename']}",
            "Ask for another build, or give the channel a plain name under `custom_channels` in ~/.condarc.",
        ) from None
