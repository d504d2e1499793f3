"""What some packages need to build rightly with no GPU and no network. Each row is read from its setup.py."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from imgbuild.spec.model import SourceSettings, Spec

NVIDIA_INDEX = "https://pypi.nvidia.com"
PACING = ("MAX_JOBS", "NVCC_THREADS", "CMAKE_BUILD_PARALLEL_LEVEL", "MAKEFLAGS")
"""These variables change how long a build takes, and not the wheel."""

BACK_ENDS = {
    "setuptools": (),
    "hatchling": (),
    "flit_core": (),
    "poetry": (),
    "pdm": (),
    "uv_build": (),
    "wheel_stub": (),
    "scikit_build_core": ("cmake", "ninja"),
    "mesonpy": ("ninja", "patchelf"),
}
"""What each would ask for besides the project's own list. Any other is asked, in a container."""

IMPORTED = {
    "Cython": "cython",
    "cffi": "cffi",
    "distutils": "setuptools",
    "numpy": "numpy",
    "packaging": "packaging",
    "pkg_resources": "setuptools<81",
    "psutil": "psutil",
    "pybind11": "pybind11",
    "six": "six",
    "torch": "torch",
}
"""The package behind each module that a setup.py often imports without declaring it."""


@dataclass(frozen=True)
class BuildRecipe:
    env: Mapping[str, str] = field(default_factory=dict)
    """`{archs}` stands for the architectures, as 80;90."""
    requires: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    cuda: bool | None = None
    """Whether it must yield GPU code. None goes by its files."""
    cuda_if: str = ""
    """A pattern for the NAME=VALUE that makes it compile what it would otherwise leave until it runs."""
    oldest_gpu: int = 0
    job_gb: float = 0
    """The memory that one compiler takes, if that is more than usual."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Compiler flags that describe the build machine, each with the one to use instead."""
    adds: tuple[str, ...] = ()
    """Packages that it needs when it runs, and does not always declare."""
    libraries: tuple[str, ...] = ()
    """NVIDIA's libraries that it links to."""
    headers: tuple[str, ...] = ()
    """Those that only its build needs."""
    runs_with: tuple[str, ...] = ()
    """The OS packages that the image needs for it."""
    repository: str = ""
    """Where its source is, if no index has it."""


def _dao(prefix: str, oldest_gpu: int, job_gb: float, **env: str) -> BuildRecipe:
    """These would download a wheel from GitHub."""
    return BuildRecipe(
        {f"{prefix}_FORCE_BUILD": "TRUE", **env},
        ("torch", "packaging", "psutil"),
        oldest_gpu=oldest_gpu,
        job_gb=job_gb,
    )


_FFMPEG = ("avcodec", "avdevice", "avfilter", "avformat", "avutil", "swresample", "swscale")
RECIPES = {
    # FLASH_ATTN_CUDA_ARCHS stays at its default, since the build drops the architectures that nobody wants.
    "flash-attn": _dao("FLASH_ATTENTION", 80, 5),
    "causal-conv1d": _dao("CAUSAL_CONV1D", 70, 0),
    "mamba-ssm": _dao("MAMBA", 70, 4),
    "deepspeed": BuildRecipe(
        {"DS_ACCELERATOR": "cuda"},
        ("torch", "numpy", "py-cpuinfo", "psutil", "packaging"),
        cuda=False,
        cuda_if=r"DS_BUILD_(?!CPU_|AIO|PIN_MEMORY|UTILS|SHM_COMM|STRING)\w+=1",
        flags={"-D__AVX512__": "-D__AVX256__"},
        adds=("nvidia-ml-py",),
    ),
    # Without FORCE_CUDA these build for the CPU alone, and say nothing.
    "torch-(scatter|sparse|cluster|spline-conv)": BuildRecipe({"FORCE_CUDA": "1"}, ("torch",)),
    "pyg-lib": BuildRecipe(
        {"FORCE_CUDA": "1"}, ("torch", "cmake"), repository="https://github.com/pyg-team/pyg-lib"
    ),
    "mmcv(-full)?": BuildRecipe({"FORCE_CUDA": "1", "MMCV_WITH_OPS": "1"}, ("torch", "psutil")),
    "pytorch3d": BuildRecipe(
        {"FORCE_CUDA": "1"}, ("torch",), repository="https://github.com/facebookresearch/pytorch3d"
    ),
    # With virtual memory management it links to the driver, and would not import on a host without one.
    "llama-cpp-python": BuildRecipe(
        {
            "CMAKE_ARGS": "-DGGML_CUDA=on -DGGML_NATIVE=OFF -DGGML_CUDA_NO_VMM=ON "
            "-DCMAKE_CUDA_ARCHITECTURES={archs}"
        },
        libraries=("cublas",),
        headers=("nvml",),
    ),
    # It would run pip to get its own requirements.
    r"tensorrt(-lean|-dispatch)?(-cu\d+)?": BuildRecipe({"NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP": "1"}),
    "av": BuildRecipe(apt=tuple(f"lib{part}-dev" for part in _FFMPEG), runs_with=("ffmpeg",)),
    "psycopg2": BuildRecipe(apt=("libpq-dev",), runs_with=("libpq5",)),
    "pyaudio": BuildRecipe(apt=("portaudio19-dev",), runs_with=("libportaudio2",)),
}
"""By a pattern for the package's name."""


def recipe_for(name: str, spec: Spec) -> BuildRecipe:
    """Return a package's recipe, with its entry under `source` laid over it."""
    known = next((it for pattern, it in RECIPES.items() if re.fullmatch(pattern, name)), BuildRecipe())
    own = spec.source.get(name, SourceSettings())
    env = {**known.env, **own.env}
    asked = known.cuda_if and any(re.fullmatch(known.cuda_if, f"{key}={it}") for key, it in env.items())
    cuda = own.cuda if own.cuda is not None else True if asked else known.cuda
    # A recipe's variables would go on asking for the GPU code that the spec declines.
    if own.cuda is False:
        env = {key: it for key, it in env.items() if key in own.env or "CUDA" not in key + it}
    return replace(known, env=env, apt=(*known.apt, *own.apt), cuda=cuda)
