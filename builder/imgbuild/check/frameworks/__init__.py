"""One folder for each framework. Nothing else lists them.

| File | Holds | Packed into the probe |
|---|---|---|
| `__init__.py` | `FRAMEWORK` or `COMPILER`, if the probe should try it: the names that it goes by | yes |
| `check.py` | How the probe tries it | yes |
| `rules.py` | `RULES`, if the solver must know more than its wheels show | no |

What is packed uses only the standard library of Python 3.8, and a change to it changes every image's ID.

`check.py` has two functions, which run in a worker process and raise `workers.Fault` when they know a remedy.
`load()` imports the framework, makes it open all that it opens lazily, and returns a few words about its
build. `compute(device)` does some work on that GPU, or on the CPU for None, and returns a `numbers.Trial`, or
one for each back end by its name. An optional `prepare()` runs after the imports, and before any framework's
`load()`.

A compiler's `check.py` has `compile_for(gpu)` instead. It compiles a kernel for that architecture, such as
90, with no GPU, and returns what it compiled, or None for a release that it cannot drive.
"""

from __future__ import annotations

import re
from typing import Collection, NamedTuple


class Framework(NamedTuple):
    name: str
    """Its folder here, and the module to import."""
    packages: str
    """A pattern for the names under which it is installed."""
    gpu_package: str = ""
    """A pattern for the package that gives it CUDA. Without that it is a CPU helper, and no fault."""
    needs_ptxas: bool = False
    optional_files: str = ""
    """A pattern for the binaries that it loads only on request."""
    rank: int = 100
    """Its place in a report."""
    compiles: bool = False
    """Whether it compiles kernels for the very GPU that it finds, which its CUDA must then know."""
    trials: tuple[tuple[str, str], ...] = ()
    """More functions like `compute` in its `check.py`, each with a few words for the work."""


class Compiler(NamedTuple):
    """A package that compiles GPU kernels when it runs."""

    name: str
    """Its folder here."""
    packages: str
    """A pattern for the names under which it is installed."""
    module: str
    """The one to import beside the frameworks."""
    runs_nvcc: bool = False
    launches_from: int = 0
    """The oldest architecture for the `compute` in its `check.py`, if it has one."""


def all_frameworks() -> tuple[Framework, ...]:
    return (TORCH, ONNXRUNTIME, CTRANSLATE2, TENSORFLOW, JAX, CUPY)


def all_compilers() -> tuple[Compiler, ...]:
    return (DEEPSPEED, FLASHINFER, NUMBA_CUDA, TRITON)


def compiles_at_run_time(packages: Collection[str]) -> bool:
    patterns = [it.gpu_package or it.packages for it in all_frameworks() if it.compiles]
    patterns += [it.packages for it in all_compilers() if not it.runs_nvcc]
    return any(re.fullmatch("|".join(patterns), name) for name in packages)


def framework_of(package: str) -> Framework | None:
    return next((it for it in all_frameworks() if re.fullmatch(it.packages, package)), None)


# bitsandbytes, which ships a library for each CUDA minor release.


def needs_exact_build(package: str, version: str) -> bool:
    """Tell whether it falls back to the CPU when it has no library for the very CUDA release."""
    return package == "bitsandbytes" and tuple(map(int, re.findall(r"\d+", version)[:2])) < (0, 50)


# CTranslate2.


CTRANSLATE2 = Framework("ctranslate2", "ctranslate2", rank=3)


# CuPy.


CUPY = Framework(
    "cupy",
    r"cupy(-cuda\d+x?)?",
    optional_files=r"/cupy(_backends|x)?/.*(cudnn|nccl|cusparselt|cutensor)",
    rank=6,
    compiles=True,
)


# DeepSpeed.


DEEPSPEED = Compiler("deepspeed", "deepspeed", "deepspeed", runs_nvcc=True)


# FlashInfer.


FLASHINFER = Compiler("flashinfer", "flashinfer(-python)?", "flashinfer", runs_nvcc=True)


# Hugging Face's libraries, which import with no torch or a broken one, and fail at the first model.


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


# JAX.


JAX = Framework(
    "jax",
    r"jax|jax-cuda\d+-(plugin|pjrt)",
    gpu_package=r"jax-cuda.*",
    needs_ptxas=True,
    rank=5,
    compiles=True,
    trials=(("xla", "an XLA kernel"),),
)


# Numba's CUDA target.


NUMBA_CUDA = Compiler("numba_cuda", "numba-cuda", "numba.cuda")


# ONNX Runtime.


ONNXRUNTIME = Framework("onnxruntime", "onnxruntime(-gpu)?", gpu_package="onnxruntime-gpu", rank=2)


# TensorFlow.


TENSORFLOW = Framework(
    "tensorflow",
    "tensorflow(-cpu)?",
    gpu_package="tensorflow",
    needs_ptxas=True,
    rank=4,
    compiles=True,
    trials=(("xla", "an XLA kernel"),),
)


# PyTorch.


TORCH = Framework("torch", "torch", rank=1, compiles=True, trials=(("attention", "its attention"),))

LIBRARY = re.compile(r"lib(c10(_cuda)?|torch(_cpu|_cuda|_python)?)\.so")
SYMBOL = re.compile(r"_Z(T[VIST])?N[KRO]*(3c10|2at|5torch|6caffe2|4c10d)|aoti_torch_|torch_|THP[A-Z]")
"""The names that torch's libraries export: C++ ones, which are tied to a release, and the stable ABI's."""

TORCHCODEC = {5: (1, 1), 6: (2, 2), 7: (3, 5), 8: (6, 7), 9: (8, 9), 10: (10, 10), 11: (11, 11)}
"""For torch 2.N, the first and last torchcodec 0.M (its README). Later ones take any torch from 2.11."""


def companion_release(name: str, torch_version: str) -> str | None:
    """Name the release of one of PyTorch's own libraries that goes with a torch 2."""
    numbers = re.match(r"2\.(\d+)\.(\d+)", torch_version)
    if not numbers:
        return None
    minor, patch = int(numbers[1]), int(numbers[2])
    in_step = 0 < minor <= 11
    return {
        "torchvision": f"0.{minor + 15}.{patch if in_step else '*'}",
        "torchaudio": f"2.{min(minor, 11)}.{patch if in_step else '*'}",
        "torchcodec": f"0.{TORCHCODEC[minor][1]}.*" if minor in TORCHCODEC else None,
    }.get(name)


# triton, which also compiles a C extension when it first runs a kernel.


TRITON = Compiler("triton", "(pytorch-)?triton", "triton", launches_from=80)


# What a stack can do without: plug-ins, all but one of several builds, and developers' extras.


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
