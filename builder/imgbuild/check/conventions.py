"""What packages do by custom, and do not say in their metadata. The checks and the solver both go by this."""

from __future__ import annotations

import re

from imgbuild.check.frameworks import FRAMEWORKS

TORCH_LIBRARY = re.compile(r"lib(c10(_cuda)?|torch(_cpu|_cuda|_python)?)\.so")
TORCH_SYMBOL = re.compile(r"_Z(T[VIST])?N[KRO]*(3c10|2at|5torch|6caffe2|4c10d)|aoti_torch_|torch_|THP[A-Z]")
"""The names that torch's libraries export: C++ ones, which are tied to a release, and the stable ABI's."""

TORCHCODEC = {5: (1, 1), 6: (2, 2), 7: (3, 5), 8: (6, 7), 9: (8, 9), 10: (10, 10), 11: (11, 11)}
"""For torch 2.N, the first and last torchcodec 0.M (its README). Later ones take any torch from 2.11."""

# Hugging Face's libraries import with no torch or a broken one, and fail at the first model.
LAZY_NAMES = {
    "transformers": (
        "PreTrainedModel.from_pretrained",
        "BertModel.from_pretrained",
        "AutoTokenizer",
        "pipeline",
    ),
    "diffusers": ("DiffusionPipeline.from_pretrained", "UNet2DConditionModel", "AutoencoderKL"),
}
"""What must load beside torch. Each library has too many lazy names to try them all."""

PACKAGE_OF_MODULE = {
    "pkg_resources": "setuptools<81",
    "distutils": "setuptools",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "google.protobuf": "protobuf",
    "google": "protobuf",
    "dateutil": "python-dateutil",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
}
"""Only those that are not named after their module."""

_FFMPEG = "av(codec|device|filter|format|util)|sw(scale|resample)"
_OPTIONAL_LIBRARIES = re.compile(
    # Only plug-ins link these: NVIDIA's extras, cluster fabrics, other vendors' GPUs, and back ends.
    r"lib(nvinfer|nvonnxparser|nvparsers|tensorrt|cutensor|nccl_ep"
    r"|mpi|open-(pal|rte)|oshmem|pmi|uc[cmpst]\b|fabric|ibverbs|rdmacm|mlx5|efa|gdrapi|doca"
    r"|amdhip|hip|roc|hsa|sycl|ze_|OpenCL"
    rf"|tbb|sox|{_FFMPEG})"
)
_OPTIONAL_FILES = r"/numba/np/ufunc/omppool|/(Qt\d?|qt|tests?)/|/torch/bin/"


def normalise(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def package_of_module(module: str) -> str:
    """Return the requirement that most likely provides a module."""
    return PACKAGE_OF_MODULE.get(module, normalise(module))


def companion_release(name: str, torch_version: str) -> str | None:
    """Name the release of one of PyTorch's own libraries that goes with a torch."""
    numbers = re.match(r"([12])\.(\d+)\.(\d+)", torch_version)
    if not numbers:
        return None
    major, minor, patch = map(int, numbers.groups())
    if major == 1:
        return {"torchvision": f"0.{minor + 1}.*", "torchaudio": f"0.{minor}.*"}.get(name)
    in_step = 0 < minor <= 11
    return {
        "torchvision": f"0.{minor + 15}.{patch if in_step else '*'}",
        "torchaudio": f"2.{min(minor, 11)}.{patch if in_step else '*'}",
        "torchcodec": f"0.{TORCHCODEC[minor][1]}.*" if minor in TORCHCODEC else None,
    }.get(name)


def needs_exact_build(package: str, version: str) -> bool:
    """Tell whether it falls back to the CPU when it has no library for the very CUDA minor release."""
    return package == "bitsandbytes" and tuple(map(int, re.findall(r"\d+", version)[:2])) < (0, 50)


def is_optional_library(name: str) -> bool:
    """Tell whether a binary that links to this library is a plug-in."""
    return _OPTIONAL_LIBRARIES.match(name) is not None


def is_optional_file(path: str) -> bool:
    """Tell whether a package loads this file only on request. The path starts at site-packages."""
    patterns = [_OPTIONAL_FILES, *filter(None, (it.optional_files for it in FRAMEWORKS))]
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
