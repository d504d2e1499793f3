"""Which binaries a stack can do without: plug-ins, and all but one of several builds."""

from __future__ import annotations

import re

from imgbuild.frameworks import all_frameworks

_OPTIONAL_LIBRARIES = re.compile(
    # Only plug-ins link these: NVIDIA's extras, cluster fabrics, other vendors' GPUs, and back ends.
    r"lib(nvinfer|nvonnxparser|nvparsers|tensorrt|cutensor|nccl_ep"
    r"|mpi|open-(pal|rte)|oshmem|pmi|uc[cmpst]\b|fabric|ibverbs|rdmacm|mlx5|efa|gdrapi|doca"
    r"|amdhip|hip|roc|hsa|sycl|ze_|OpenCL"
    r"|tbb|sox|av(codec|device|filter|format|util)|sw(scale|resample))"
)
_OPTIONAL_FILES = r"/numba/np/ufunc/omppool|/(Qt\d?|qt|tests?)/|/torch/bin/"


def is_optional_library(name: str) -> bool:
    """Tell whether a binary that links to this library is a plug-in."""
    return _OPTIONAL_LIBRARIES.match(name) is not None


def is_optional_file(path: str) -> bool:
    """Tell whether a package loads this file only on request. The path starts at site-packages."""
    patterns = [_OPTIONAL_FILES, *filter(None, (it.optional_files for it in all_frameworks()))]
    return re.search("|".join(patterns), f"/{path}") is not None


def variant_of(path: str) -> str:
    """Return what builds of one file for several CUDA or FFmpeg releases have in common."""
    return re.sub(r"\d+", "", path)
