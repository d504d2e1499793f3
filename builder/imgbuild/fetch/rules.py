"""What the frameworks' releases need beyond their metadata: one table, in which each row has its source."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.conventions import TORCHCODEC
from imgbuild.check.gpus import code
from imgbuild.check.nvidia import FAMILIES, MINORS

_METADATA = "the wheels' metadata"
_BINARIES = "read from the wheels' binaries"
_CT2 = "OpenNMT/CTranslate2 CHANGELOG.md, and the wheels' binaries"
_FRONTEND = "NVIDIA/cudnn-frontend release notes"
_ORT = "onnxruntime.ai CUDA provider page, and the wheels' binaries"
_TORCH = "the wheels' metadata; pytorch/pytorch RELEASE.md"
_TENSORBOARD = "torch/utils/tensorboard in the wheels"
_TORCHCODEC = "the table in its README"

_MATH = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
_PYTORCH_INDEX = "https://download.pytorch.org/whl/cu{cuda}"
_OPENS_CNN = "it opens libcudnn_cnn.so.9 at run time"
_TO_VOLTA, _TO_HOPPER, _TO_BLACKWELL = "37 50 60 70", "50 60 70 75 80 86 90", "75 80 86 90 100 120"

# A search must know these before it has chosen a release, and so before it reads any metadata.
_TORCH_RELEASES = (
    # The releases, the CUDA and cuDNN that they pin, their architectures, and the other builds' CUDA.
    ("==1.13.*", "11.7", "8.5.0.96", "37 50 60 70 75 80 86", "11.6"),
    ("==2.0.*", "11.7", "8.5.0.96", "37 50 60 70 75 80 86", "11.8"),
    (">=2.1,<2.4", "12.1", "8.9.2.26", _TO_HOPPER, "11.8"),
    ("==2.4.*", "12.1", "9.1.0.70", _TO_HOPPER, "11.8 12.4"),
    ("==2.5.*", "12.4", "9.1.0.70", _TO_HOPPER, "11.8 12.1"),
    ("==2.6.*", "12.4", "9.1.0.70", _TO_HOPPER, "11.8 12.6"),
    ("==2.7.*", "12.6", "9.5.1.17", _TO_HOPPER, "11.8 12.8"),
    ("==2.8.*", "12.8", "9.10.2.21", f"70 {_TO_BLACKWELL}", "12.6 12.9"),
    (">=2.9,<2.11", "12.8", "9.10.2.21", f"70 {_TO_BLACKWELL}", "12.6 13.0"),
    ("==2.11.*", "13.0", "9.19.0.56", _TO_BLACKWELL, "12.6 12.8 12.9"),
    (">=2.12,<2.14", "13.0", "9.20.0.48", _TO_BLACKWELL, "12.6 13.2"),
    ("==2.14.*", "13.0", "9.24.0.43", _TO_BLACKWELL, "12.6 13.2"),
    ("==2.15.*", "13.2", "9.26.0.51", _TO_BLACKWELL, ""),
    ("==2.16.*", "13.2", "9.28.1.4", _TO_BLACKWELL, ""),
)
# These have CUDA and cuDNN inside them.
_BUNDLING_RELEASES = (
    # The releases, their CUDA, their architectures, and the other builds' CUDA.
    ("<1.5", "10.1", code("37 50 60 61 70 75", ptx=37), "9.2 10.0"),
    ("==1.5.*", "10.2", code("37 50 60 61 70 75", ptx=37), "9.2 10.1"),
    ("==1.6.*", "10.2", code("37 50 60 70 75"), "9.2 10.1"),
    ("==1.7.*", "10.2", code("37 50 60 70 75"), "9.2 10.1 11.0"),
    ("==1.8.*", "10.2", code(_TO_VOLTA), "10.1 11.1"),
    ("==1.9.*", "10.2", code(_TO_VOLTA), "11.1"),
    ("==1.10.*", "10.2", code(_TO_VOLTA), "11.1 11.3"),
    ("==1.11.*", "10.2", code(_TO_VOLTA), "11.3 11.5"),
    ("==1.12.*", "10.2", code(_TO_VOLTA), "11.3 11.6"),
)
BUNDLED_CODE = code(f"{_TO_VOLTA} {_TO_BLACKWELL}")
"""What labelled builds with CUDA inside have, as far as their CUDA knows it (pytorch/builder)."""
# Each installs cv2. contrib has all of the plain build's functions, and headless needs no X11.
_OPENCV_BEST_FIRST = (
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
    "opencv-python-headless",
    "opencv-python",
)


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
    prefers: tuple[str, ...] = ()
    """The same, where only a part of it breaks without them. They give way to a pin."""
    adds: tuple[str, ...] = ()
    """Like the project's `adds`, for these releases alone."""
    best_with_cudnn: str = ""
    other_builds: str = ""
    """The CUDA minor releases for which the project's own index has a build."""

    def has_build(self, minor: Version) -> bool:
        return any(admits(f"=={each}", minor) for each in self.other_builds.split())


@dataclass(frozen=True)
class Project:
    rules: Sequence[Rule] = ()
    oldest: str = "0"
    """The rules do not describe older releases, which are therefore never chosen."""
    newest: str | None = None
    """The last series that the rules were checked against."""
    libraries: tuple[str, ...] = ()
    """The CUDA libraries that it loads without declaring them."""
    adds: tuple[str, ...] = ()
    """The packages that it imports without declaring them."""
    devel_adds: tuple[str, ...] = ()
    """Those that it needs to build extensions, in a devel image."""
    prebuilt: tuple[str, ...] = ()
    """The packages of its version that hold what it would compile or download in each new container.

    With `+cu`, only a build that is labelled with a CUDA counts, from an index besides the default one.
    """
    follows: str | None = None
    """The package whose releases this one's are tied to."""
    index: str = ""
    """Where its other builds are, with {cuda} for digits such as 121 and {major} for 12."""
    framework: bool = True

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


@cache
def admits(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)


_BINDINGS = Project(
    [Rule(f"=={major}.*", "numbered as CUDA is", f"=={major}.*") for major in FAMILIES], framework=False
)
PROJECTS = {
    "ctranslate2": Project(
        [
            Rule("<4", _CT2, "==11.*", None, "==8.*", code=code("35 50 60 61 70 75 80 86", ptx=86)),
            Rule(">=4,<4.5", _CT2, "==12.*", "12.2", "==8.*", "it opens libcudnn_cnn_infer.so.8 at run time"),
            Rule(">=4.5,<4.6.1", _CT2, "==12.*", "12.2", ">=9.1,<10", _OPENS_CNN),
            Rule(">=4.6.1,<4.6.3", _CT2, "==12.*", "12.4", ">=9.1,<10", _OPENS_CNN),
            Rule(">=4.6.3", _CT2, "==12.*", "12.8"),
            Rule(">=4,<4.9.4", _BINARIES, code=code("60 61 70 75 80 86", ptx=86)),
            Rule(">=4.9.4", _BINARIES, code=code("60 61 70 75 80 86 100 120", ptx=86)),
            Rule("<4.6", _BINARIES, executable_stack=True),
            Rule("", _BINARIES, cpu_on_arm=True),
        ],
        oldest="3.0",
        newest="4.9",
        libraries=("cublas",),
    ),
    "cuda-bindings": _BINDINGS,
    "cuda-python": _BINDINGS,
    "nvidia-cudnn-frontend": Project(
        [
            Rule("<1.11", _FRONTEND, cudnn=">=8.5"),
            Rule(">=1.11", _FRONTEND, cudnn=">=9"),
            Rule("<1.12", _FRONTEND, "<13"),
            Rule("==1.10.*", _FRONTEND, best_with_cudnn=">=9.7"),
            Rule(">=1.11,<1.13", _FRONTEND, best_with_cudnn=">=9.8"),
            Rule("==1.13.*", _FRONTEND, best_with_cudnn=">=9.11"),
            Rule(">=1.14,<1.16", _FRONTEND, best_with_cudnn=">=9.12"),
            Rule("==1.16.*", _FRONTEND, best_with_cudnn=">=9.15"),
            Rule("==1.17.*", _FRONTEND, best_with_cudnn=">=9.17"),
            Rule("==1.18.*", _FRONTEND, best_with_cudnn=">=9.18.1"),
            Rule("==1.19.*", _FRONTEND, best_with_cudnn=">=9.19.1"),
            Rule(">=1.20,<1.23", _FRONTEND, best_with_cudnn=">=9.20"),
            Rule(">=1.23", _FRONTEND, best_with_cudnn=">=9.21"),
        ],
        newest="1.35",
        follows="cudnn",
    ),
    "cupy-cuda11x": Project([Rule("", _METADATA, "==11.*")], libraries=_MATH),
    "cupy-cuda12x": Project(
        [
            Rule("", _METADATA, "==12.*"),
            Rule("<13.4", _BINARIES, code=code("50 60 70 75 80 86 89 90", ptx=90)),
        ],
        libraries=_MATH,
    ),
    "cupy-cuda13x": Project([Rule("", _METADATA, "==13.*")], libraries=_MATH),
    # It builds each operator when that is first used, and asks nvcc for its version when imported.
    "deepspeed": Project(libraries=_MATH, framework=False),
    # It ships its kernels as source. The others are from docs.flashinfer.ai/installation.html.
    "flashinfer-python": Project(
        libraries=("cublas", "curand", "nvrtc"),
        prebuilt=("flashinfer-cubin", "flashinfer-jit-cache+cu"),
        framework=False,
    ),
    "jax-cuda12-plugin": Project(
        [
            Rule("<0.4.29", _METADATA, ">=12.1,<13", "12.3", ">=8.9,<9"),
            Rule(">=0.4.29,<0.6", _METADATA, ">=12.1,<13", "12.3", ">=9.1,<10"),
            Rule(">=0.6,<0.12", _METADATA, ">=12.1,<13", "12.8", ">=9.8,<10"),
            Rule(">=0.12", _METADATA, ">=12.1,<13", "12.8", ">=9.10.2,<10"),
            Rule("<0.6", _BINARIES, code=code("50 60 70 80 90", ptx=90)),
            Rule(">=0.6", _BINARIES, code=code("50 60 70 80 90 100 120", ptx=120)),
        ],
        newest="0.12",
        libraries=(*_MATH, "cupti", "nccl", "nvcc"),
    ),
    "jax-cuda13-plugin": Project(
        [Rule("", _METADATA, "==13.*", "13.0", ">=9.12,<10")],
        oldest="0.7.2",
        newest="0.12",
        libraries=(*_MATH, "cupti", "nccl", "nvcc", "nvvm"),
    ),
    "onnxruntime-gpu": Project(
        [
            Rule("<1.19", _ORT, "==11.8", "11.8", "==8.*", code=code("52 60 61 70 75 80", ptx=80)),
            Rule(">=1.19,<1.21", _ORT, "==12.*", "12.2", "==9.*", code=code("52 60 61 70 75 80", ptx=80)),
            Rule(">=1.21,<1.24", _ORT, "==12.*", "12.2", "==9.*"),
            Rule(">=1.24,<1.27", _ORT, "==12.*", "12.8", "==9.*"),
            Rule(">=1.27", _ORT, "==13.*", "13.0", "==9.*"),
            Rule(">=1.21,<1.27,!=1.23.0", _BINARIES, code=code("60 70 75 80 86 90", ptx=90)),
            Rule("==1.23.0", _BINARIES, code=code("60 70 75 80 86 90a")),
            Rule(">=1.27,<1.29", _BINARIES, code=code("75 80 86 89 90a 100a 120a", ptx=120)),
            Rule(">=1.29", _BINARIES, code=code("75 80 86 89 90a 120a")),
            Rule("<1.19", "microsoft/onnxruntime#21063", requires=("numpy<2",)),
            Rule("<=1.18.0", "microsoft/onnxruntime#20829", other_builds="12.*"),
            Rule("<1.17", _BINARIES, executable_stack=True),
        ],
        oldest="1.14",
        newest="1.32",
        libraries=("cublas", "cufft", "curand", "nvrtc"),
        index="https://aiinfra.pkgs.visualstudio.com/PublicPackages/_packaging/"
        "onnxruntime-cuda-{major}/pypi/simple/",
    ),
    "onnxruntime": Project(
        [
            Rule("<1.19", "microsoft/onnxruntime#21063", requires=("numpy<2",)),
            Rule("<1.17", _BINARIES, executable_stack=True),
        ],
        framework=False,
    ),
    # Its wheels say which CUDA.
    "paddlepaddle-gpu": Project(
        [Rule("<3", "paddle/version/__init__.py in the wheels", cudnn="==8.*")],
        libraries=_MATH,
        adds=("setuptools",),
        framework=False,
    ),
    "paddlepaddle": Project(adds=("setuptools",), framework=False),
    "tensorflow": Project(
        [
            Rule(
                "<2.12",
                "build_info.py in the wheels; tensorflow.org/install/source",
                "==11.*",
                None,
                ">=8.1,<9",
            ),
            Rule("<2.12", "its binaries predate NumPy 2", requires=("numpy<2",)),
            Rule("<2.10", "the later patch releases' metadata", requires=("protobuf<3.21",)),
            Rule(">=2.12,<2.15", _METADATA, "==11.8", "11.8", ">=8.7,<9"),
            Rule("==2.15.*", _METADATA, ">=12.2,<13", "12.2", ">=8.9.4,<9"),
            Rule(">=2.16,<2.18", _METADATA, ">=12.3,<13", "12.3", ">=8.9.7,<9"),
            Rule(">=2.18,<2.22", _METADATA, ">=12.5,<13", "12.5", ">=9.3,<10"),
            Rule(
                ">=2.22",
                _METADATA,
                ">=12.5,<13",
                "12.5",
                ">=9.10.2,<10",
                requires=("nvidia-nccl-cu12>=2.30.7",),
            ),
            Rule(">=2.17", _BINARIES, code=code("60 70 80 89 90", ptx=90)),
            Rule("", _BINARIES, cpu_on_arm=True),
        ],
        oldest="2.5",  # 2.4 opens libcusolver.so.10, which none of NVIDIA's wheels has.
        newest="2.22",
        libraries=(*_MATH, "cupti", "nccl", "nvcc"),
    ),
    "torch": Project(
        [
            *(
                Rule(versions, _BINARIES, f"=={cuda}", cuda, code=gpus, other_builds=others)
                for versions, cuda, gpus, others in _BUNDLING_RELEASES
            ),
            *(
                Rule(versions, _TORCH, f"=={cuda}", cuda, f"=={cudnn}", code=code(gpus), other_builds=others)
                for versions, cuda, cudnn, gpus, others in _TORCH_RELEASES
            ),
            Rule(">=2.17", "assumed; the metadata gives the rest", ">=13.2", code=code(_TO_BLACKWELL)),
            Rule("<2.3", "pytorch/pytorch#132179", requires=("numpy<2",)),
            Rule("<2.2", "torch/utils/cpp_extension.py imports pkg_resources", requires=("setuptools<70",)),
            Rule("<2", _TENSORBOARD, prefers=("pillow<10",), adds=("six",)),
            Rule("<2", "code of its time uses np.float, which NumPy 1.24 removes", prefers=("numpy<1.24",)),
            Rule("<1.13", "its caffe2/proto predates protobuf 4", prefers=("protobuf<3.21",)),
            Rule(">=1.9,<1.11", _TENSORBOARD, prefers=("setuptools<59.6",)),
            Rule(">=1.10,<1.13", _BINARIES, executable_stack=True),
            Rule("<2.11", _METADATA, cpu_on_arm=True),
        ],
        oldest="1.4",
        newest="2.16",
        adds=("numpy", "setuptools"),
        devel_adds=("ninja",),  # torch.utils.cpp_extension builds with it.
        index=_PYTORCH_INDEX,
    ),
    "torchvision": Project(
        [
            Rule("<0.14", _BINARIES, "==10.*"),
            Rule("==0.14.*", _BINARIES, "==11.7"),
            Rule(">=0.26", _BINARIES, "==13.*"),
        ],
        oldest="0.5",
        newest="0.29",
        follows="torch",
        index=_PYTORCH_INDEX,
    ),
    "torchaudio": Project(
        [
            Rule("<0.13", "that of the torch which it pins", "<11.7"),
            Rule("==0.13.*", "that of the torch which it pins", "==11.7"),
            Rule(">=2.11", _BINARIES, "==13.*", requires=("torch>=2.11",)),
        ],
        oldest="0.4",
        newest="2.11",
        adds=("torch",),
        follows="torch",
        index=_PYTORCH_INDEX,
    ),
    "torchcodec": Project(
        [
            *(
                Rule(f">=0.{first},<0.{last + 1}", _TORCHCODEC, requires=(f"torch==2.{minor}.*",))
                for minor, (first, last) in TORCHCODEC.items()
            ),
            Rule("<0.1", _TORCHCODEC, requires=("torch==2.4.*",)),
            Rule(">=0.12", _TORCHCODEC, requires=("torch>=2.11",)),
        ],
        adds=("torch",),
        follows="torch",
        framework=False,
    ),
}
_COMPANIONS = ("jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt", "triton")
"""Packages that are pinned with the frameworks, though they need no rule of their own."""
_PINNED_TO = {"jax": ("jaxlib",), "torch": ("torchtext", "torchdata")}
"""Followers whose metadata says all that they need."""
GPU_PARTS: dict[str, dict[int, tuple[str, ...]]] = {
    "jax": {
        12: ("jax[cuda12]>=0.4.28", "jax-cuda12-plugin"),
        13: ("jax[cuda13]>=0.7.2", "jax-cuda13-plugin"),
    },
    # It declares its compiler only under an extra for each CUDA family.
    "numba-cuda": {12: ("numba-cuda[cu12]",), 13: ("numba-cuda[cu13]",)},
}
"""Packages that run on the CPU unless more is asked for, and what to ask for in each CUDA family."""
SUBSTITUTES = (
    Substitute("onnxruntime", "onnxruntime-gpu", "gpu", always=True),
    *(
        Substitute(loser, winner, "contrib" if "contrib" in winner else "headless")
        for winner, loser in combinations(_OPENCV_BEST_FIRST, 2)
    ),
    Substitute("tensorflow-cpu", "tensorflow", "gpu"),
    Substitute("tb-nightly", "tensorboard", "stable"),
)
RENAMED = {
    "cupy": ("cupy-cuda12x", "cupy-cuda13x", "cupy-cuda11x"),
    "pytorch": ("torch",),
    "tensorflow-gpu": ("tensorflow",),
}
"""Names that have no wheel, and the names that have."""


def substitutes_among(names: Collection[str]) -> list[Substitute]:
    """List the packages that can stand in for another: the tables', and a GPU build for its CPU twin."""
    found = [it for it in SUBSTITUTES if it.winner in names]
    for name in names:
        plain = re.sub(r"-gpu(-cu(da)?\d+)?$", "", name)
        twins = (twin for twin in (plain, f"{plain}-cpu") if twin != name and twin in names)
        found += [Substitute(twin, name, "gpu", if_files_clash=True) for twin in twins]
    return found


def bundled_cuda(torch: Version) -> Version | None:
    """Return the CUDA minor release that may be inside a wheel of torch. A label like +cu113 names it."""
    if torch.local:
        label = re.fullmatch(r"cu(\d+)(\d)", torch.local)
        minor = ".".join(label.groups()) if label else ""
    else:
        minor = next((cuda for versions, cuda, *_ in _BUNDLING_RELEASES if admits(versions, torch)), "")
    return Version(minor) if minor in MINORS else None


def bundled_cudnn(cuda: Version) -> Version:
    """Return the cuDNN beside that CUDA, as far as all builds agree (pytorch/builder, install_cuda.sh)."""
    return Version("8" if cuda.major >= 11 else "7.6.5" if cuda == Version("10.2") else "7.6")


def followers(name: str) -> list[str]:
    """List the packages whose releases are tied to this one's."""
    return [*(other for other, it in PROJECTS.items() if it.follows == name), *_PINNED_TO.get(name, ())]


def loads_libraries(name: str) -> bool:
    """Tell whether a framework opens NVIDIA's libraries by their usual names."""
    return name in PROJECTS and PROJECTS[name].framework and bool(PROJECTS[name].libraries)


def is_framework(name: str) -> bool:
    return name in _COMPANIONS or (name in PROJECTS and PROJECTS[name].framework)
