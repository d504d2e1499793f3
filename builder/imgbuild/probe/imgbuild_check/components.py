"""NVIDIA's libraries: their files, their wheels, and how each tells its version."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class Component(NamedTuple):
    name: str
    wheel: str
    """Without the -cu11 or -cu12 at the end."""
    library: str
    parts: str = ""
    """A pattern for its other libraries."""
    version_call: str = ""
    """A function that needs no driver; `workers.libraries` knows each signature."""


COMPONENTS = (
    Component("cudart", "nvidia-cuda-runtime", "libcudart", "", "cudaRuntimeGetVersion"),
    Component("cublas", "nvidia-cublas", "libcublas", "libcublasLt", "cublasGetProperty"),
    Component("cudnn", "nvidia-cudnn", "libcudnn", r"libcudnn_\w+", "cudnnGetProperty"),
    Component("cufft", "nvidia-cufft", "libcufft", "libcufftw", "cufftGetProperty"),
    Component("curand", "nvidia-curand", "libcurand", "", "curandGetProperty"),
    Component("cusolver", "nvidia-cusolver", "libcusolver", "libcusolverMg", "cusolverGetProperty"),
    Component("cusparse", "nvidia-cusparse", "libcusparse", "", "cusparseGetProperty"),
    Component("nvrtc", "nvidia-cuda-nvrtc", "libnvrtc", "libnvrtc-builtins", "nvrtcVersion"),
    Component("nvjitlink", "nvidia-nvjitlink", "libnvJitLink", "", "nvJitLinkVersion"),
    Component("nccl", "nvidia-nccl", "libnccl", "", "ncclGetVersion"),
    Component("nvtx", "nvidia-nvtx", "libnvToolsExt|libnvtx3interop"),
    Component("cupti", "nvidia-cuda-cupti", "libcupti"),
    Component("cusparselt", "nvidia-cusparselt", "libcusparseLt"),
    Component("cufile", "nvidia-cufile", "libcufile"),
    Component("nvshmem", "nvidia-nvshmem", "libnvshmem_host"),
    Component("npp", "nvidia-npp", "libnppc", r"libnpp[is]\w*"),
    Component("nvjpeg", "nvidia-nvjpeg", "libnvjpeg"),
)

DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so")
"""These belong to the host, which mounts them when it starts a container."""

DRIVER_FLOORS = {11: "450.80.02", 12: "525.60.13", 13: "580.65.06"}
"""The oldest driver for each CUDA major, from NVIDIA's CUDA compatibility guide."""

SONAMES = {
    # What the frameworks that use dlopen ask for, for each CUDA major.
    11: ("libcudart.so.11.0", "libcublas.so.11", "libcufft.so.10", "libcusparse.so.11", "libcusolver.so.11"),
    12: ("libcudart.so.12", "libcublas.so.12", "libcufft.so.11", "libcusparse.so.12", "libcusolver.so.11"),
    13: ("libcudart.so.13", "libcublas.so.13", "libcufft.so.12", "libcusparse.so.12", "libcusolver.so.12"),
}

_FILE = re.compile(r"(lib[\w-]+)\.so\.(\d+)(\.\d+)*")


class LibraryName(NamedTuple):
    component: Component
    stem: str
    major: int

    @property
    def is_main(self) -> bool:
        return re.fullmatch(self.component.library, self.stem) is not None


def identify(path: str) -> LibraryName | None:
    """What a file is, going by its name. The renamed copies that wheels bundle are nobody else's concern."""
    match = _FILE.fullmatch(os.path.basename(path))
    if match:
        for component in COMPONENTS:
            if re.fullmatch(f"{component.library}|{component.parts}", match[1]):
                return LibraryName(component, match[1], int(match[2]))
    return None


def component_of_wheel(package: str) -> Component | None:
    base = re.sub(r"-cu\d+$", "", package)
    return next((component for component in COMPONENTS if component.wheel == base), None)
