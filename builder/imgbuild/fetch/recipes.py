"""What some packages need to build rightly with no GPU and no network, and what to try if they fail.

Each recipe is read from the package's setup.py.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import Requirement

from imgbuild.check.conventions import package_of_module
from imgbuild.host.progress import printable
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
    "Cython",
    "cffi",
    "distutils",
    "numpy",
    "packaging",
    "pkg_resources",
    "psutil",
    "pybind11",
    "six",
    "torch",
}
"""The modules that a setup.py often imports without declaring them."""

HUNG, NO_KERNELS = 90, 91
"""As templates/source/job.py has them."""

_END_LINES = 15
_ERROR = re.compile(
    r"\b(fatal error|error)( #?\w+)?:|nvcc fatal|CMake Error|undefined reference|cannot find -l"
)
_TOOLS_FRAME = re.compile(r'(?m)^  File "/(opt|usr|run|\.imgbuild)[^"]*", line .*\n(    .*\n)*')
_NETWORK = r"name resolution|Network is unreachable|Could not resolve host|urlopen error|NewConnectionError"
# A header, library or program, and the Debian package that has it.
_PACKAGES = {
    r"ffi\.h": "libffi-dev",
    r"openssl/": "libssl-dev",
    r"zlib\.h|-lz\b": "zlib1g-dev",
    r"jpeglib\.h": "libjpeg-dev",
    r"png\.h": "libpng-dev",
    r"yaml\.h": "libyaml-dev",
    r"libxml/|xml2-config": "libxml2-dev",
    r"libpq-fe\.h|pg_config": "libpq-dev",
    r"mysql|mariadb": "default-libmysqlclient-dev",
    r"mpi\.h|mpicc": "libopenmpi-dev",
    r"hdf5": "libhdf5-dev",
    r"sndfile": "libsndfile1-dev",
    r"portaudio": "portaudio19-dev",
    r"libaio|-laio": "libaio-dev",
    r"boost/": "libboost-dev",
    r"Eigen/": "libeigen3-dev",
    r"glm/": "libglm-dev",
    r"GL/": "libgl-dev",
    r"cairo": "libcairo2-dev",
    r"curl": "libcurl4-openssl-dev",
    r"\bswig\b": "swig",
    r"\bgfortran\b": "gfortran",
    r"\bgit\b": "git",
    r"\b(cmake|CMake)\b": "cmake",
    r"\b(gcc|cc|g\+\+|make)\b": "g++",
}
_MISSING = re.compile(
    r".*(No such file|not found|cannot find|[Cc]ould not find|Can not find|must be installed).*"
)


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
    exact_gpus: tuple[str, ...] = ()
    """Those for which the code of their family's first GPU will not do."""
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
    for_gpus: Mapping[str, str] = field(default_factory=dict)
    """The variables that add the GPU code which its published wheel lacks, if the spec asks for that."""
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
_RECIPES = {
    # FLASH_ATTN_CUDA_ARCHS stays at its default, since the build drops the architectures that nobody wants.
    "flash-attn": _dao("FLASH_ATTENTION", 80, 5),
    "causal-conv1d": _dao("CAUSAL_CONV1D", 70, 0),
    "mamba-ssm": _dao("MAMBA", 70, 4, MAMBA_KEEP_CUDA_BUILD="TRUE"),
    "transformer-engine-torch": _dao("NVTE_PYTORCH", 0, 4),
    "apex": BuildRecipe({"APEX_CPP_EXT": "1", "APEX_CUDA_EXT": "1"}, ("torch", "packaging")),
    # These compile their kernels only when asked, and work without.
    "basicsr": BuildRecipe(cuda=False, cuda_if="BASICSR_EXT=True"),
    "monai": BuildRecipe(cuda=False, cuda_if="BUILD_MONAI=1"),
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
        exact_gpus=("sm_121",),  # It compiles for sm_120a where it is asked for sm_120.
        libraries=("cublas",),
        headers=("nvml",),
    ),
    "lightgbm": BuildRecipe(
        for_gpus={"CMAKE_ARGS": "-DUSE_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES={archs}"}, libraries=("nccl",)
    ),
    # It would run pip to get its own requirements.
    r"tensorrt(-lean|-dispatch)?(-cu\d+)?": BuildRecipe({"NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP": "1"}),
    "av": BuildRecipe(apt=tuple(f"lib{part}-dev" for part in _FFMPEG), runs_with=("ffmpeg",)),
    "psycopg2": BuildRecipe(apt=("libpq-dev",), runs_with=("libpq5",)),
    "pyaudio": BuildRecipe(apt=("portaudio19-dev",), runs_with=("libportaudio2",)),
}
"""By a pattern for the package's name."""


def recipe_for(name: str, spec: Spec, version: str = "") -> BuildRecipe:
    """Return a package's recipe, with its entry under `source` laid over it."""
    known = next((it for pattern, it in _RECIPES.items() if re.fullmatch(pattern, name)), BuildRecipe())
    if name == "mmcv" and version.startswith("1."):
        known = BuildRecipe(cuda=False)  # With its kernels it was called mmcv-full.
    own = spec.source.get(name, SourceSettings())
    env = {**known.env, **(known.for_gpus if own.cuda else {}), **own.env}
    asked = known.cuda_if and any(re.fullmatch(known.cuda_if, f"{key}={it}") for key, it in env.items())
    cuda = own.cuda if own.cuda is not None else True if asked else known.cuda
    # A recipe's variables would go on asking for the GPU code that the spec declines.
    if own.cuda is False:
        env = {key: it for key, it in env.items() if key in own.env or "CUDA" not in key + it}
    return replace(known, env=env, apt=(*known.apt, *own.apt), cuda=cuda)


def telling_lines(log: str) -> list[str]:
    """Return the log's end without the build tools' own frames, after a compiler's first error."""
    log = _TOOLS_FRAME.sub("", log).replace("Traceback (most recent call last):", "")
    lines = [printable(line)[:200] for line in log.splitlines() if line.strip()]
    first = next((line for line in lines[:-_END_LINES] if _ERROR.search(line)), None)
    return [*([first, "..."] if first else []), *lines[-_END_LINES:]]


def advice(name: str, spec: Spec, log: str, status: int) -> str:
    guesses = list(_guesses(spec, log, status))
    why, change = guesses[0] if guesses else ("Give the build what the log asks for", {})
    own = spec.source.get(name, SourceSettings())
    replaced = {Requirement(line).name for line in change.get("requires", ())}
    entry = {
        "env": own.env | change.get("env", {}),
        "apt": [*own.apt, *change.get("apt", ())],
        "requires": [it for it in own.requires if Requirement(it).name not in replaced]
        + change.get("requires", []),
        "cuda": change.get("cuda", own.cuda),
        "timeout": change.get("timeout", own.timeout),
    }
    lines = [
        f"      {key}: {json.dumps(value, ensure_ascii=False)}"
        for key, value in entry.items()
        if value or value is False or (not change and value is not None)
    ]
    return "\n".join([f"{why}:", "  source:", f"    {name}:", *lines])


def _guesses(spec: Spec, log: str, status: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if status == HUNG:
        yield "If it is only slow, allow it more time", {"timeout": "48h"}
    if status == NO_KERNELS:
        why = (
            "Look in its setup.py for the variable that makes it compile for a GPU, and set that under `env`."
        )
        yield f"{why} If you want it without its kernels", {"cuda": False}
    if "Found no NVIDIA driver" in log[-2000:]:
        yield (
            "It asks the driver, and a build has none. Look in its setup.py for a variable that stops that",
            {},
        )
    if status == 137 or re.search(r"Killed signal|\bKilled\b|signal 9|out of memory|bad_alloc", log):
        yield "It ran out of memory. Try", {"env": {"MAX_JOBS": "1"}}
    if modules := re.findall(r"No module named '?(\w+)", log):
        package = package_of_module(modules[-1].strip("_"))
        yield f"It imports {modules[-1]} without declaring it. Try", {"requires": [package]}
    if header := re.search(
        r"\b(cublas|cufft|curand|cusolver|cusparse|cudnn|nccl|nvrtc|nvml|nvjpeg|npp)\w*\.h: No such", log
    ):
        yield f"Add {header[1]} to the spec's `libraries`. Anything else that the build needs goes here", {}
    if re.search(r"\bcargo\b|[Rr]ust compiler|maturin", log):
        yield (
            "Rust fetches its crates, and a build has no network. Pin a release that has a wheel, or try",
            {},
        )
    missing = "\n".join(match[0] for match in _MISSING.finditer(log[-200_000:]) if len(match[0]) < 300)
    if re.search(r"\bnvcc\b|cuda\w*\.h|CUDA_HOME", missing) or "CUDA_HOME environment variable" in log:
        yield "It wants nvcc. Try", {"cuda": True}
    for pattern, package in _PACKAGES.items():
        if re.search(pattern, missing):
            yield "It needs an OS package. Try", {"apt": [package]}
    if re.search(_NETWORK, log):
        yield (
            "It tries to download something, and a build has no network. Look for a variable that stops that",
            {},
        )
    if re.search(r"cython_sources|Error compiling Cython file", log):
        yield "It may need an older Cython. Try", {"requires": ["cython<3"]}
    if re.search(r"use_2to3|dash-separated|error in .* setup command|setuptools\.command\.test", log):
        yield "It may need an older setuptools. Try", {"requires": ["setuptools<66"]}
    if not spec.gpus and re.search(r"\.cu\b.*error|nvcc fatal|ptxas .*error", log):
        yield (
            "Its kernels may not suit old GPUs, so name yours, as in `gpus: [A100]`. Or give the build more",
            {},
        )
