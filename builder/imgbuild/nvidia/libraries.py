"""NVIDIA's libraries: their names, wheels and files. To add one, add a row to LIBRARIES."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from imgbuild.nvidia.releases import FAMILIES


class Library(NamedTuple):
    name: str
    """As in a spec's `libraries`. For the toolkit's, this is the extra of NVIDIA's cuda-toolkit package."""
    wheel: str
    """Without -cu11, -cu12 or -cu13."""
    main: str
    """A pattern for the name of its main file, up to `.so`."""
    parts: str = ""
    """A pattern for the other files that programs load."""
    version_call: str = ""
    """A function that needs no driver. The probe's `workers.libraries` knows each signature."""
    extras: str = ""
    """A pattern for further files in its wheel, which the probe does not load."""
    aliases: tuple[str, ...] = ()
    default: bool = False
    """Whether a spec without `libraries` gets it."""
    separate: bool = False
    """Whether it is released apart from the toolkit."""
    has_kernels: bool = False
    """Whether a stack serves only the GPUs that its fat binary has code for."""
    vital: bool = False
    """Whether a package that merely names it, as for dlopen, does not work without it."""

    def wheel_for(self, major: int) -> str:
        """Return the wheel's name in a CUDA family."""
        return f"{self.wheel}-cu{major}" if self.separate else toolkit_wheel(self.wheel, major)


# fmt: off
LIBRARIES = (
    Library("cudart", "nvidia-cuda-runtime", "libcudart", "", "cudaRuntimeGetVersion",
            aliases=("runtime",), default=True),
    Library("cublas", "nvidia-cublas", "libcublas", "libcublasLt", "cublasGetProperty", extras="libnvblas",
            aliases=("cublaslt",), default=True, has_kernels=True, vital=True),
    Library("cudnn", "nvidia-cudnn", "libcudnn", r"libcudnn_\w+", "cudnnGetProperty",
            separate=True, has_kernels=True, vital=True),
    # cuFFT keeps its kernels outside a fat binary.
    Library("cufft", "nvidia-cufft", "libcufft", "libcufftw", "cufftGetProperty", default=True),
    Library("curand", "nvidia-curand", "libcurand", "", "curandGetProperty", default=True, has_kernels=True),
    Library("cusolver", "nvidia-cusolver", "libcusolver", "libcusolverMg", "cusolverGetProperty",
            default=True, has_kernels=True),
    Library("cusparse", "nvidia-cusparse", "libcusparse", "", "cusparseGetProperty",
            default=True, has_kernels=True),
    Library("nvrtc", "nvidia-cuda-nvrtc", "libnvrtc", "libnvrtc-builtins", "nvrtcVersion", default=True),
    Library("nvjitlink", "nvidia-nvjitlink", "libnvJitLink", "", "nvJitLinkVersion", default=True),
    Library("nccl", "nvidia-nccl", "libnccl", "", "ncclGetVersion", default=True, separate=True),
    Library("nvtx", "nvidia-nvtx", "libnvToolsExt|libnvtx3interop", aliases=("nvtoolsext",), default=True),
    Library("cupti", "nvidia-cuda-cupti", "libcupti", default=True),
    Library("cusparselt", "nvidia-cusparselt", "libcusparseLt", separate=True),
    Library("cufile", "nvidia-cufile", "libcufile", extras="libcufile_rdma"),
    Library("nvshmem", "nvidia-nvshmem", "libnvshmem_host", extras=r"libnvshmem\w*", separate=True),
    Library("npp", "nvidia-npp", "libnppc", r"libnpp[is]\w*"),
    Library("nvjpeg", "nvidia-nvjpeg", "libnvjpeg"),
)
# fmt: on

BY_NAME = {name: library for library in LIBRARIES for name in (library.name, *library.aliases)}
CUDART, CUDNN = BY_NAME["cudart"], BY_NAME["cudnn"]
DEFAULT_LIBRARIES = tuple(library.name for library in LIBRARIES if library.default)
CUDNN_LIBRARIES = ("cublas", "nvrtc")
"""cuDNN opens both, and most of its wheels declare only the first."""
COMPILER_LIBRARIES = ("nvcc", "nvvm", "crt", "cccl")
"""From CUDA 13 on, the wheels of these extras make up nvcc."""
NVCC_WHEEL = "nvidia-cuda-nvcc"

DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so")
"""These belong to the host, which mounts them when it starts a container."""

SONAMES = {
    # What the frameworks that use dlopen ask for, for each CUDA major.
    11: ("libcudart.so.11.0", "libcublas.so.11", "libcufft.so.10", "libcusparse.so.11", "libcusolver.so.11"),
    12: ("libcudart.so.12", "libcublas.so.12", "libcufft.so.11", "libcusparse.so.12", "libcusolver.so.11"),
    13: ("libcudart.so.13", "libcublas.so.13", "libcufft.so.12", "libcusparse.so.12", "libcusolver.so.12"),
}

_FILE = re.compile(r"(lib[\w-]+)\.so\.(\d+)(\.\d+)*")


class LibraryFile(NamedTuple):
    library: Library
    stem: str
    major: int

    @property
    def is_main(self) -> bool:
        return re.fullmatch(self.library.main, self.stem) is not None


def identify(path: str) -> LibraryFile | None:
    """Tell from its name which library a file is. A renamed copy that a wheel bundles is none."""
    match = _FILE.fullmatch(os.path.basename(path))
    library = library_of_stem(match[1]) if match else None
    if match and library and re.fullmatch(f"{library.main}|{library.parts}", match[1]):
        return LibraryFile(library, match[1], int(match[2]))
    return None


def families_with(soname: str) -> set[int]:
    """List the CUDA families that can have a library of this name, as far as its number tells."""
    file = identify(soname)
    listed = {major: [it for it in map(identify, SONAMES[major]) if it] for major in SONAMES}
    if file and any(it.library == file.library for it in listed[12]):
        return {
            major
            for major, files in listed.items()
            if any((it.library, it.major) == (file.library, file.major) for it in files)
        }
    numbered_as_cuda = file and file.library.name in ("nvrtc", "nvjitlink", "cupti", "npp", "nvjpeg")
    return {file.major} if file and numbered_as_cuda else set(FAMILIES)


def library_of_stem(stem: str) -> Library | None:
    """Find the library whose wheel has a file of this name, up to `.so`."""
    return next((it for it in LIBRARIES if re.fullmatch(f"{it.main}|{it.parts}|{it.extras}", stem)), None)


def library_of_wheel(package: str) -> Library | None:
    base = re.sub(r"-cu\d+$", "", package)
    return next((library for library in LIBRARIES if library.wheel == base), None)


def is_from_the_toolkit(package: str) -> bool:
    """Tell whether a package is one of NVIDIA's libraries, or a part of its compiler."""
    return library_of_wheel(package) is not None or package.startswith(
        ("nvidia-cuda-", "nvidia-nvvm", "cuda-toolkit")
    )


def toolkit_wheel(wheel: str, major: int) -> str:
    """Name a wheel of the toolkit in a CUDA family. From CUDA 13 on, these have no suffix."""
    return wheel if major >= 13 else f"{wheel}-cu{major}"


def family_wheels(major: int) -> set[str]:
    return {toolkit_wheel(NVCC_WHEEL, major), *(library.wheel_for(major) for library in LIBRARIES)}


def foreign_wheels(major: int) -> set[str]:
    """List the wheels of the other CUDA families, which install to the same paths as this one's."""
    return {name for other in FAMILIES for name in family_wheels(other)} - family_wheels(major)


def named_major(package: str) -> int | None:
    """Read the CUDA family from a name such as cupy-cuda12x, jax-cuda13-plugin or tensorrt-cu12."""
    match = re.search(r"-cu(?:da)?(1\d)x?(?:-|$)", package)
    if match:
        return int(match[1])
    return 13 if package in family_wheels(13) else None
