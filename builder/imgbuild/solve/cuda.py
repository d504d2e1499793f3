"""What is known about CUDA and cuDNN releases: drivers, compilers and the names of NVIDIA's wheels."""

import re
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.solve.gpus import code


class Family(NamedTuple):
    driver: str
    """The floor for every minor release (docs.nvidia.com/deploy/cuda-compatibility)."""
    usual: str
    """The minor release taken when no package has an opinion: the catalog's, so that layers are shared."""


FAMILIES = {
    11: Family("450.80.02", "11.8"),
    12: Family("525.60.13", "12.8"),
    13: Family("580.65.06", "13.0"),
}
USUAL_FAMILY = 12
"""When no package has an opinion: it runs on more drivers and more GPUs than 13."""


class Minor(NamedTuple):
    driver: str | None
    """The toolkit's own driver, the first that compiles its PTX (CUDA toolkit release notes)."""
    gcc: int | None
    """The newest GCC that its nvcc accepts (crt/host_config.h in NVIDIA's wheels)."""


MINORS = {
    "11.8": Minor("520.61.05", None),
    "12.0": Minor("525.60.13", 12),
    "12.1": Minor("530.30.02", 12),
    "12.2": Minor("535.54.03", 12),
    "12.3": Minor("545.23.06", 12),
    "12.4": Minor("550.54.14", 13),
    "12.5": Minor("555.42.02", 13),
    "12.6": Minor("560.28.03", 13),
    "12.8": Minor("570.26", 14),
    "12.9": Minor("575.51.03", 14),
    "13.0": Minor("580.65.06", 15),
    "13.1": Minor("590.44.01", 15),
    "13.2": Minor("595.45.04", 15),
    "13.3": Minor("610.43.02", 15),
    "13.4": Minor(None, 16),
    "13.5": Minor(None, 16),
}

# NVIDIA's cuDNN support matrices for 8.9.6, 9.0.0, 9.5.1, 9.10.2 and 9.17.0.
CUDNN_CODE = {
    "<9.7": code("50 60 70 75 80 86 90"),
    ">=9.7,<9.11": code("50 60 70 75 80 86 90 100 120"),
    ">=9.11": code("75 80 86 90 100 110 120"),
}

# These names are the extras of NVIDIA's cuda-toolkit package, and nccl.
DEFAULT_LIBRARIES = (
    "cudart",
    "cublas",
    "cufft",
    "curand",
    "cusolver",
    "cusparse",
    "nvrtc",
    "nvjitlink",
    "nvtx",
    "cupti",
    "nccl",
)
CUDNN_LIBRARIES = ("cublas", "nvrtc")
"""cuDNN opens both, and most of its wheels declare only the first."""
COMPILER_LIBRARIES = ("nvcc", "nvvm", "crt", "cccl")
"""From CUDA 13 on, these wheels make up nvcc."""

# The wheels of two CUDA families install to the same paths.
_TOOLKIT_STEMS = (
    "cuda-runtime",
    "cublas",
    "cufft",
    "curand",
    "cusolver",
    "cusparse",
    "cuda-nvrtc",
    "nvjitlink",
    "nvtx",
    "cuda-cupti",
    "cufile",
    "cuda-nvcc",
    "npp",
    "nvjpeg",
)
_SEPARATE_STEMS = ("cudnn", "nccl", "cusparselt", "nvshmem")


def wheel_name(stem: str, major: int) -> str:
    """From CUDA 13 on, the toolkit's own wheels have no suffix."""
    return f"nvidia-{stem}" if major >= 13 and stem in _TOOLKIT_STEMS else f"nvidia-{stem}-cu{major}"


def family_wheels(major: int) -> set[str]:
    return {wheel_name(stem, major) for stem in (*_TOOLKIT_STEMS, *_SEPARATE_STEMS)}


def foreign_wheels(major: int) -> set[str]:
    return {name for other in FAMILIES for name in family_wheels(other)} - family_wheels(major)


def named_major(package: str) -> int | None:
    """The CUDA family in a name such as cupy-cuda12x, jax-cuda13-plugin or tensorrt-cu12."""
    if match := re.search(r"-cu(?:da)?(1\d)x?(?:-|$)", package):
        return int(match[1])
    return 13 if package in family_wheels(13) else None


def cudnn_code(version: Version) -> tuple[str, ...]:
    return next(found for versions, found in CUDNN_CODE.items() if version in SpecifierSet(versions))


def minor_of(version: Version | str) -> Version:
    return Version(".".join(str(version).split(".")[:2]))


def starts_with(version: Version, typed: str) -> bool:
    """Whether `12.1.1` is one of the releases meant by `12`, `12.1` or `12.1.1`."""
    wanted = Version(typed).release
    return version.release[: len(wanted)] == wanted


def driver_suffices(driver: str, needed: str) -> bool:
    """`driver: 525` names a branch, so it is compared only as far as it was typed."""
    have = Version(driver).release
    return have >= Version(needed).release[: len(have)]
