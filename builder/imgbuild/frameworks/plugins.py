"""What a stack can do without: plug-ins, all but one of several builds, and developers' extras."""

from __future__ import annotations

import re

from imgbuild.frameworks import all_frameworks

_FFMPEG = "av(codec|device|filter|format|util)|sw(scale|resample)"
_OPTIONAL_LIBRARIES = re.compile(
    # Only plug-ins link these: NVIDIA's extras, cluster fabrics, other vendors' GPUs, and back ends.
    r"lib(nvinfer|nvonnxparser|nvparsers|tensorrt|cutensor|nccl_ep"
    r"|mpi|open-(pal|rte)|oshmem|pmi|uc[cmpst]\b|fabric|ibverbs|rdmacm|mlx5|efa|gdrapi|doca"
    r"|amdhip|hip|roc|hsa|sycl|ze_|OpenCL"
    rf"|tbb|sox|{_FFMPEG})"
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


def is_developers_extra(extra: str) -> bool:
    """Tell whether an extra is for working on a package, and so says nothing of what its users need."""
    words = r"dev|test|ci\b|doc|lint|quality|style|typ(e|ing)|mypy|bench|example|tutorial|notebook|build"
    return re.search(rf"(^|[-_])({words})", extra.lower()) is not None


def is_ffmpeg(library: str) -> bool:
    return re.match(rf"lib({_FFMPEG})\.so", library) is not None


def torch_in_name(path: str) -> tuple[int, ...]:
    """Read the torch release from a name such as libdgl_sparse_pytorch_2.2.0.so."""
    match = re.search(r"torch[-_]?(\d(\.\d+)+)[^/]*$", path)
    return tuple(map(int, match[1].split("."))) if match else ()


def cuda_in_name(path: str) -> str | None:
    """Read the CUDA release from a name such as libbitsandbytes_cuda121.so."""
    match = re.search(r"_cuda(1\d)(\d)(_\w+)?\.so$", path)
    return match and f"{match[1]}.{match[2]}"
