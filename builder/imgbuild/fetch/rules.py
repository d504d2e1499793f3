"""The shape of a framework's `rules.py`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.conventions import TORCHCODEC
from imgbuild.check.gpus import code
from imgbuild.check.nvidia import FAMILIES

METADATA = "the wheels' metadata"
BINARIES = "read from the wheels' binaries"
MATH = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")


@dataclass(frozen=True)
class Rule:
    """What some releases need and their metadata does not say. Every rule that matches a release applies."""

    versions: str
    source: str

    # These describe the default index's build, and are set aside for a build from anywhere else.
    cuda: str = ""
    """The CUDA minor releases that it works with."""
    built: str | None = None
    """The one that it was compiled with: the default, and what decides the driver that its PTX needs."""
    cudnn: str = ""
    why_cudnn: str = ""
    code: tuple[str, ...] = ()
    """The architectures in its binaries. Empty if it compiles its kernels at run time."""
    executable_stack: bool = False
    cpu_on_arm: bool = False

    # These hold for every build.
    requires: tuple[str, ...] = ()
    """Ranges for other packages, if those are installed."""
    best_with_cudnn: str = ""
    other_builds: str = ""
    """The CUDA minor releases for which the project's own index has a build."""

    def has_build(self, minor: Version) -> bool:
        return any(admits(f"=={each}", minor) for each in self.other_builds.split())


@dataclass(frozen=True)
class Project:
    rules: tuple[Rule, ...]
    oldest: str = "0"
    """Older releases are never chosen, so that a conflict cannot end in one that bundles its own CUDA."""
    newest: str | None = None
    """The last series that the rules were checked against."""
    libraries: tuple[str, ...] = ()
    """The CUDA libraries that it loads without declaring them."""
    adds: tuple[str, ...] = ()
    """The packages that it imports without declaring them."""
    devel_adds: tuple[str, ...] = ()
    """Those that it needs to build extensions, in a devel image."""
    follows: str | None = None
    """The package whose releases this one's are tied to."""
    index: str = ""
    """Where its other builds are, with {cuda} for digits such as 121 and {major} for 12."""
    framework: bool = True
    apt: tuple[str, ...] = ()
    """The OS packages that it does not work without."""

    def matching(self, version: Version) -> list[Rule]:
        return [rule for rule in self.rules if admits(rule.versions, version)]

    def knows(self, version: Version) -> bool:
        return self.newest is None or version.release[:2] <= Version(self.newest).release


class Substitute(NamedTuple):
    """`winner` installs the same files as `loser`, which becomes a placeholder with a local version."""

    loser: str
    winner: str
    local: str
    always: bool = False
    """Even if nothing wants the loser yet, because a child image's `pip install` is likely to."""
    if_files_clash: bool = False
    """Only their names suggest it, so the wheels must be seen to have a module in common."""


@dataclass(frozen=True)
class Rules:
    projects: Mapping[str, Project] = field(default_factory=dict)
    companions: tuple[str, ...] = ()
    """Packages that are pinned with the frameworks, though they need no rule of their own."""
    gpu_parts: Mapping[str, Mapping[int, tuple[str, ...]]] = field(default_factory=dict)
    """Packages that run on the CPU unless more is asked for, and what to ask for in each CUDA family."""
    substitutes: tuple[Substitute, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Names that have no wheel, and the name that has."""


@cache
def admits(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)


# What releases of CTranslate2 need beyond their metadata.


CT2_NOTES = "OpenNMT/CTranslate2 CHANGELOG.md, and the wheels' binaries"

_CTRANSLATE2 = Rules(
    {
        "ctranslate2": Project(
            (
                Rule("<4", CT2_NOTES, "==11.*", None, "==8.*", code=code("35 50 60 61 70 75 80 86", ptx=86)),
                Rule(
                    ">=4,<4.5",
                    CT2_NOTES,
                    "==12.*",
                    "12.2",
                    "==8.*",
                    "it opens libcudnn_cnn_infer.so.8 at run time",
                ),
                Rule(
                    ">=4.5,<4.6.1",
                    CT2_NOTES,
                    "==12.*",
                    "12.2",
                    ">=9.1,<10",
                    "it opens libcudnn_cnn.so.9 at run time",
                ),
                Rule(
                    ">=4.6.1,<4.6.3",
                    CT2_NOTES,
                    "==12.*",
                    "12.4",
                    ">=9.1,<10",
                    "it opens libcudnn_cnn.so.9 at run time",
                ),
                Rule(">=4.6.3", CT2_NOTES, "==12.*", "12.8"),
                Rule(">=4,<4.9.4", BINARIES, code=code("60 61 70 75 80 86", ptx=86)),
                Rule(">=4.9.4", BINARIES, code=code("60 61 70 75 80 86 100 120", ptx=86)),
                Rule("<4.6", BINARIES, executable_stack=True),
                Rule("", BINARIES, cpu_on_arm=True),
            ),
            oldest="3.0",
            newest="4.9",
            libraries=("cublas",),
        ),
    }
)


# What releases of CUDA's Python bindings need beyond their metadata.


_BINDINGS = Project(
    tuple(Rule(f"=={major}.*", "numbered as CUDA is", f"=={major}.*") for major in FAMILIES), framework=False
)

_CUDA_PYTHON = Rules({"cuda-bindings": _BINDINGS, "cuda-python": _BINDINGS})


# What releases of cuDNN's front end need beyond their metadata.


FRONTEND_NOTES = "NVIDIA/cudnn-frontend release notes"

_CUDNN_FRONTEND = Rules(
    {
        "nvidia-cudnn-frontend": Project(
            (
                Rule("<1.11", FRONTEND_NOTES, cudnn=">=8.5"),
                Rule(">=1.11", FRONTEND_NOTES, cudnn=">=9"),
                Rule("<1.12", FRONTEND_NOTES, "<13"),
                Rule("==1.10.*", FRONTEND_NOTES, best_with_cudnn=">=9.7"),
                Rule(">=1.11,<1.13", FRONTEND_NOTES, best_with_cudnn=">=9.8"),
                Rule("==1.13.*", FRONTEND_NOTES, best_with_cudnn=">=9.11"),
                Rule(">=1.14,<1.16", FRONTEND_NOTES, best_with_cudnn=">=9.12"),
                Rule("==1.16.*", FRONTEND_NOTES, best_with_cudnn=">=9.15"),
                Rule("==1.17.*", FRONTEND_NOTES, best_with_cudnn=">=9.17"),
                Rule("==1.18.*", FRONTEND_NOTES, best_with_cudnn=">=9.18.1"),
                Rule("==1.19.*", FRONTEND_NOTES, best_with_cudnn=">=9.19.1"),
                Rule(">=1.20,<1.23", FRONTEND_NOTES, best_with_cudnn=">=9.20"),
                Rule(">=1.23", FRONTEND_NOTES, best_with_cudnn=">=9.21"),
            ),
            newest="1.35",
            follows="cudnn",
        ),
    }
)


# What releases of CuPy need beyond their metadata.


def _cupy(major: int, *rules: Rule) -> Project:
    return Project((Rule("", METADATA, f"=={major}.*"), *rules), libraries=MATH)


_CUPY = Rules(
    {
        "cupy-cuda11x": _cupy(11),
        "cupy-cuda12x": _cupy(12, Rule("<13.4", BINARIES, code=code("50 60 70 75 80 86 89 90", ptx=90))),
        "cupy-cuda13x": _cupy(13),
    },
    renamed={"cupy": "cupy-cuda12x (or -cuda11x, -cuda13x)"},
)


# DeepSpeed builds each operator when it is first used, and asks nvcc for its version when imported.


_DEEPSPEED = Rules({"deepspeed": Project((), libraries=MATH, framework=False)})


# FlashInfer ships its kernels as source.


_FLASHINFER = Rules(
    {"flashinfer-python": Project((), libraries=("cublas", "curand", "nvrtc"), framework=False)}
)


# What releases of JAX need beyond their metadata.


_JAX = Rules(
    {
        "jax-cuda12-plugin": Project(
            (
                Rule("<0.4.29", METADATA, ">=12.1,<13", "12.3", ">=8.9,<9"),
                Rule(">=0.4.29,<0.6", METADATA, ">=12.1,<13", "12.3", ">=9.1,<10"),
                Rule(">=0.6,<0.12", METADATA, ">=12.1,<13", "12.8", ">=9.8,<10"),
                Rule(">=0.12", METADATA, ">=12.1,<13", "12.8", ">=9.10.2,<10"),
                Rule("<0.6", BINARIES, code=code("50 60 70 80 90", ptx=90)),
                Rule(">=0.6", BINARIES, code=code("50 60 70 80 90 100 120", ptx=120)),
            ),
            newest="0.12",
            libraries=(*MATH, "cupti", "nccl", "nvcc"),
        ),
        "jax-cuda13-plugin": Project(
            (Rule("", METADATA, "==13.*", "13.0", ">=9.12,<10"),),
            oldest="0.7.2",
            newest="0.12",
            libraries=(*MATH, "cupti", "nccl", "nvcc", "nvvm"),
        ),
    },
    companions=("jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt"),
    gpu_parts={
        "jax": {
            12: ("jax[cuda12]>=0.4.28", "jax-cuda12-plugin"),
            13: ("jax[cuda13]>=0.7.2", "jax-cuda13-plugin"),
        },
    },
)


# numba-cuda declares its compiler only under an extra for each CUDA family.


_NUMBA_CUDA = Rules(gpu_parts={"numba-cuda": {12: ("numba-cuda[cu12]",), 13: ("numba-cuda[cu13]",)}})


# What releases of ONNX Runtime need beyond their metadata.


ORT_NOTES = "onnxruntime.ai CUDA provider page, and the wheels' binaries"

_ONNXRUNTIME = Rules(
    {
        "onnxruntime-gpu": Project(
            (
                Rule("<1.19", ORT_NOTES, "==11.8", "11.8", "==8.*", code=code("52 60 61 70 75 80", ptx=80)),
                Rule(
                    ">=1.19,<1.21",
                    ORT_NOTES,
                    "==12.*",
                    "12.2",
                    "==9.*",
                    code=code("52 60 61 70 75 80", ptx=80),
                ),
                Rule(
                    ">=1.21,<1.24",
                    ORT_NOTES,
                    "==12.*",
                    "12.2",
                    "==9.*",
                    code=code("60 70 75 80 86 90", ptx=90),
                ),
                Rule(
                    ">=1.24,<1.27",
                    ORT_NOTES,
                    "==12.*",
                    "12.8",
                    "==9.*",
                    code=code("60 70 75 80 86 90", ptx=90),
                ),
                Rule(
                    "==1.27.*", ORT_NOTES, "==13.*", "13.0", "==9.*", code=code("75 80 86 90a 100a", ptx=120)
                ),
                Rule(">=1.28", ORT_NOTES, "==13.*", "13.0", "==9.*", code=code("75 80 86 89 90a 120a")),
                Rule("<1.19", "microsoft/onnxruntime#21063", requires=("numpy<2",)),
                Rule("<=1.18.0", "microsoft/onnxruntime#20829", other_builds="12.*"),
                Rule("<1.17", BINARIES, executable_stack=True),
            ),
            oldest="1.14",
            newest="1.32",
            libraries=("cublas", "cufft", "curand", "nvrtc"),
            index="https://aiinfra.pkgs.visualstudio.com/PublicPackages/_packaging/"
            "onnxruntime-cuda-{major}/pypi/simple/",
        ),
        "onnxruntime": Project(
            (
                Rule("<1.19", "microsoft/onnxruntime#21063", requires=("numpy<2",)),
                Rule("<1.17", BINARIES, executable_stack=True),
            ),
            framework=False,
        ),
    },
    substitutes=(Substitute("onnxruntime", "onnxruntime-gpu", "gpu", always=True),),
)


# What releases of OpenCV need beyond their metadata.


# Each installs cv2. contrib has all of the plain build's functions, and headless needs no X11.
_BEST_FIRST = (
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
    "opencv-python-headless",
    "opencv-python",
)

_OPENCV = Rules(
    substitutes=tuple(
        Substitute(loser, winner, "contrib" if "contrib" in winner else "headless")
        for winner, loser in combinations(_BEST_FIRST, 2)
    )
)


# What releases of PaddlePaddle need beyond their metadata. Their wheels say which CUDA.


_PADDLE = Rules(
    {
        "paddlepaddle-gpu": Project(
            (Rule("<3", "paddle/version/__init__.py in the wheels", cudnn="==8.*"),),
            libraries=MATH,
            adds=("setuptools",),
            framework=False,
        ),
        "paddlepaddle": Project((), adds=("setuptools",), framework=False),
    }
)


# What releases of TensorFlow need beyond their metadata.


_TENSORFLOW = Rules(
    {
        "tensorflow": Project(
            (
                Rule("<2.15", METADATA, "==11.8", "11.8", ">=8.7,<9"),
                Rule("==2.15.*", METADATA, ">=12.2,<13", "12.2", ">=8.9.4,<9"),
                Rule(">=2.16,<2.18", METADATA, ">=12.3,<13", "12.3", ">=8.9.7,<9"),
                Rule(">=2.18,<2.22", METADATA, ">=12.5,<13", "12.5", ">=9.3,<10"),
                Rule(
                    ">=2.22",
                    METADATA,
                    ">=12.5,<13",
                    "12.5",
                    ">=9.10.2,<10",
                    requires=("nvidia-nccl-cu12>=2.30.7",),
                ),
                Rule(">=2.17", BINARIES, code=code("60 70 80 89 90", ptx=90)),
                Rule("", BINARIES, cpu_on_arm=True),
            ),
            oldest="2.12",
            newest="2.22",
            libraries=(*MATH, "cupti", "nccl", "nvcc"),
        ),
    },
    substitutes=(Substitute("tensorflow-cpu", "tensorflow", "gpu"),),
    renamed={"tensorflow-gpu": "tensorflow"},
)


# What releases of PyTorch need beyond their metadata.


_TO_HOPPER = code("50 60 70 75 80 86 90")
_TO_BLACKWELL = code("75 80 86 90 100 120")
_TORCHCODEC_NOTES = "the table in its README"
_PYTORCH_INDEX = "https://download.pytorch.org/whl/cu{cuda}"


def _torch(versions: str, cuda: str, cudnn: str, machine: tuple[str, ...], others: str) -> Rule:
    source = "the wheels' metadata; pytorch/pytorch RELEASE.md"
    return Rule(versions, source, f"=={cuda}", cuda, f"=={cudnn}", code=machine, other_builds=others)


_TORCH = Rules(
    {
        "torch": Project(
            (
                _torch("<2.1", "11.7", "8.5.0.96", code("37 50 60 70 75 80 86"), "11.8"),
                _torch(">=2.1,<2.4", "12.1", "8.9.2.26", _TO_HOPPER, "11.8"),
                _torch("==2.4.*", "12.1", "9.1.0.70", _TO_HOPPER, "11.8 12.4"),
                _torch("==2.5.*", "12.4", "9.1.0.70", _TO_HOPPER, "11.8 12.1"),
                _torch("==2.6.*", "12.4", "9.1.0.70", _TO_HOPPER, "11.8 12.6"),
                _torch("==2.7.*", "12.6", "9.5.1.17", _TO_HOPPER, "11.8 12.8"),
                _torch("==2.8.*", "12.8", "9.10.2.21", ("sm_70", *_TO_BLACKWELL), "12.6 12.9"),
                _torch(">=2.9,<2.11", "12.8", "9.10.2.21", ("sm_70", *_TO_BLACKWELL), "12.6 13.0"),
                _torch("==2.11.*", "13.0", "9.19.0.56", _TO_BLACKWELL, "12.6 12.8 12.9"),
                _torch(">=2.12,<2.14", "13.0", "9.20.0.48", _TO_BLACKWELL, "12.6 13.2"),
                _torch("==2.14.*", "13.0", "9.24.0.43", _TO_BLACKWELL, "12.6 13.2"),
                _torch("==2.15.*", "13.2", "9.26.0.51", _TO_BLACKWELL, ""),
                _torch("==2.16.*", "13.2", "9.28.1.4", _TO_BLACKWELL, ""),
                Rule(">=2.17", "assumed; the metadata gives the rest", ">=13.2", code=_TO_BLACKWELL),
                Rule("<2.3", "pytorch/pytorch#132179", requires=("numpy<2",)),
                Rule(
                    "<2.2", "torch/utils/cpp_extension.py imports pkg_resources", requires=("setuptools<70",)
                ),
                Rule("<2.11", METADATA, cpu_on_arm=True),
            ),
            oldest="2.0",
            newest="2.16",
            adds=("numpy", "setuptools"),
            # torch.utils.cpp_extension builds with it.
            devel_adds=("ninja",),
            index=_PYTORCH_INDEX,
        ),
        "torchvision": Project(
            (Rule(">=0.26", BINARIES, "==13.*"),),
            oldest="0.15",
            newest="0.29",
            follows="torch",
            index=_PYTORCH_INDEX,
        ),
        "torchaudio": Project(
            (Rule(">=2.11", BINARIES, "==13.*", requires=("torch>=2.11",)),),
            oldest="2.0",
            newest="2.11",
            adds=("torch",),
            follows="torch",
            index=_PYTORCH_INDEX,
        ),
        "torchcodec": Project(
            (
                *(
                    Rule(f">=0.{first},<0.{last + 1}", _TORCHCODEC_NOTES, requires=(f"torch==2.{minor}.*",))
                    for minor, (first, last) in TORCHCODEC.items()
                ),
                Rule("<0.1", _TORCHCODEC_NOTES, requires=("torch==2.4.*",)),
                Rule(">=0.12", _TORCHCODEC_NOTES, requires=("torch>=2.11",)),
            ),
            adds=("torch",),
            follows="torch",
            framework=False,
            apt=("ffmpeg",),
        ),
    },
    renamed={"pytorch": "torch"},
)


# What releases of triton need beyond their metadata.


_TRITON = Rules(companions=("triton",))


# Every framework's rules, gathered for the solver.


_ALL = [
    _CTRANSLATE2,
    _CUDA_PYTHON,
    _CUDNN_FRONTEND,
    _CUPY,
    _DEEPSPEED,
    _FLASHINFER,
    _JAX,
    _NUMBA_CUDA,
    _ONNXRUNTIME,
    _OPENCV,
    _PADDLE,
    _TENSORFLOW,
    _TORCH,
    _TRITON,
]

PROJECTS = {name: project for rules in _ALL for name, project in rules.projects.items()}
COMPANIONS = tuple(name for rules in _ALL for name in rules.companions)
GPU_PARTS = {name: parts for rules in _ALL for name, parts in rules.gpu_parts.items()}
SUBSTITUTES = tuple(substitute for rules in _ALL for substitute in rules.substitutes)
RENAMED = {old: new for rules in _ALL for old, new in rules.renamed.items()}


def substitutes_among(names: Collection[str]) -> list[Substitute]:
    """List the packages that can stand in for another: the tables', and a GPU build for its CPU twin."""
    found = [it for it in SUBSTITUTES if it.winner in names]
    for name in names:
        plain = re.sub(r"-gpu(-cu(da)?\d+)?$", "", name)
        twins = (twin for twin in (plain, f"{plain}-cpu") if twin != name and twin in names)
        found += [Substitute(twin, name, "gpu", if_files_clash=True) for twin in twins]
    return found


def is_framework(name: str) -> bool:
    return name in COMPANIONS or (name in PROJECTS and PROJECTS[name].framework)
