"""What comes from conda-forge: a Python that the base lacks, and nvcc for CUDA 12."""

import re
from collections.abc import Sequence
from typing import Literal

from packaging.version import Version

from imgbuild import fetch
from imgbuild.errors import Refused
from imgbuild.files import Json
from imgbuild.lock.model import CondaPackage
from imgbuild.nvidia.libraries import NVCC_WHEEL, toolkit_wheel
from imgbuild.platforms import PLATFORMS
from imgbuild.solve.index.target import Target
from imgbuild.solve.index.toolkit import Release
from imgbuild.solve.versions import minor_of

# Compilers, headers, static libraries and link stubs. Their dependencies also include the CUDA runtime and
# conda's libgcc, of which the image has its own.
_NVCC_PARTS = re.compile(r"cuda-(nvcc|nvvm|crt)-.*|cuda-(cccl|cudart-dev|cudart-static|driver-dev)_linux-.*")


def python_packages(target: Target, kept: Sequence[CondaPackage]) -> tuple[CondaPackage, ...]:
    if same := _still_right(kept, "python", "python", target.python):
        return same
    # The build string leaves out the free-threaded interpreter, for which few wheels exist.
    build = "cpython" if Version(target.python) < Version("3.13") else f"cp{target.python.replace('.', '')}"
    specs = [f"python {target.python}.* *_{build}", "pip"]
    return tuple(_locked(record, "python") for record in _solve(specs, target))


def compiler_packages(
    target: Target, release: Release, kept: Sequence[CondaPackage]
) -> tuple[CondaPackage, ...]:
    """Return what wheels lack of nvcc: all of it for CUDA 12, and from 13 on only the driver's stub."""
    minor = minor_of(release.version)
    if minor.major >= 13:
        return _still_right(kept, "nvcc", stub_name(target), str(minor)) or stub_packages(target, minor)
    return _still_right(kept, "nvcc", "cuda-nvcc-tools", str(minor)) or nvcc_packages(target, release)


def _still_right(
    kept: Sequence[CondaPackage], role: str, name: str, version: str
) -> tuple[CondaPackage, ...]:
    packages = tuple(package for package in kept if package.role == role)
    main = (package.version for package in packages if package.name == name)
    return packages if next(main, "").startswith(f"{version}.") else ()


def nvcc_packages(target: Target, release: Release) -> tuple[CondaPackage, ...]:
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
        return tuple(_locked(each, "nvcc") for each in records if _NVCC_PARTS.fullmatch(each["name"]))
    raise Refused(
        f"conda-forge has no nvcc {minor} for {target.platform}, and NVIDIA's CUDA 12 wheels have none",
        "Choose another `cuda` (from 13.0 on, nvcc is a wheel), or `flavor: runtime`.",
    )


def stub_name(target: Target) -> str:
    return f"cuda-driver-dev_{PLATFORMS[target.platform].conda_subdir}"


def stub_packages(target: Target, minor: Version) -> tuple[CondaPackage, ...]:
    """Find the stub that `-lcuda` links to, which none of NVIDIA's wheels has."""
    records = _solve([f"cuda-version >={minor.major},<={minor}", stub_name(target)], target)
    return tuple(_locked(each, "nvcc") for each in records if each["name"] == stub_name(target))


def _solve(specs: list[str], target: Target) -> list[Json]:
    return fetch.conda_solve(
        specs,
        platforms=[PLATFORMS[target.platform].conda_subdir, "noarch"],
        virtual_packages={"__glibc": str(target.glibc), "__linux": "4.18", "__unix": "0"},
    )


def _locked(record: Json, role: Literal["python", "nvcc"]) -> CondaPackage:
    if not record["sha256"] or not record["size"]:
        raise Refused(f"the conda channel gives no hash for {record['filename']}", "Use a complete mirror.")
    return CondaPackage(**record, role=role)
