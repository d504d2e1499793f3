"""What each framework's releases need beyond their metadata. To add a framework, add an entry here."""

from typing import NamedTuple

from imgbuild.solve.gpus import code
from imgbuild.solve.rule import Project, Rule

METADATA = "the wheels' metadata"
BINARIES = "read from the wheels' binaries"
CT2_NOTES = "OpenNMT/CTranslate2 CHANGELOG.md, and the wheels' binaries"
ORT_NOTES = "onnxruntime.ai CUDA provider page, and the wheels' binaries"
FRONTEND_NOTES = "NVIDIA/cudnn-frontend release notes"

_TO_HOPPER = code("50 60 70 75 80 86 90")
_TO_BLACKWELL = code("75 80 86 90 100 120")
_MATH = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
_PYTORCH_INDEX = "https://download.pytorch.org/whl/cu{cuda}"


def _torch(versions: str, cuda: str, cudnn: str, machine: tuple[str, ...], others: str) -> Rule:
    source = "the wheels' metadata; pytorch/pytorch RELEASE.md"
    return Rule(versions, source, f"=={cuda}", cuda, f"=={cudnn}", code=machine, other_builds=others)


def _cupy(major: int, *rules: Rule) -> Project:
    return Project(
        (Rule("", METADATA, f"=={major}.*"), *rules),
        libraries=_MATH,
        optional=("libcudnn", "libnccl", "libcusparseLt"),
    )


def _bindings() -> Project:
    rules = tuple(Rule(f"=={major}.*", "numbered as CUDA is", f"=={major}.*") for major in (11, 12, 13))
    return Project(rules, framework=False)


PROJECTS = {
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
            Rule("<2.2", "torch/utils/cpp_extension.py imports pkg_resources", requires=("setuptools<70",)),
            Rule("<2.11", METADATA, cpu_on_arm=True),
        ),
        oldest="2.0",
        newest="2.16",
        adds=("numpy", "setuptools"),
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
    "onnxruntime-gpu": Project(
        (
            Rule("<1.19", ORT_NOTES, "==11.8", "11.8", "==8.*", code=code("52 60 61 70 75 80", ptx=80)),
            Rule(
                ">=1.19,<1.21", ORT_NOTES, "==12.*", "12.2", "==9.*", code=code("52 60 61 70 75 80", ptx=80)
            ),
            Rule(
                ">=1.21,<1.24", ORT_NOTES, "==12.*", "12.2", "==9.*", code=code("60 70 75 80 86 90", ptx=90)
            ),
            Rule(
                ">=1.24,<1.27", ORT_NOTES, "==12.*", "12.8", "==9.*", code=code("60 70 75 80 86 90", ptx=90)
            ),
            Rule("==1.27.*", ORT_NOTES, "==13.*", "13.0", "==9.*", code=code("75 80 86 90a 100a", ptx=120)),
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
        libraries=(*_MATH, "cupti", "nccl", "nvcc"),
    ),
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
        libraries=(*_MATH, "cupti", "nccl", "nvcc"),
    ),
    "jax-cuda13-plugin": Project(
        (Rule("", METADATA, "==13.*", "13.0", ">=9.12,<10"),),
        oldest="0.7.2",
        newest="0.12",
        libraries=(*_MATH, "cupti", "nccl", "nvcc", "nvvm"),
    ),
    "cupy-cuda11x": _cupy(11),
    "cupy-cuda12x": _cupy(12, Rule("<13.4", BINARIES, code=code("50 60 70 75 80 86 89 90", ptx=90))),
    "cupy-cuda13x": _cupy(13),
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
    "cuda-bindings": _bindings(),
    "cuda-python": _bindings(),
}

FRAMEWORK_PARTS = ("triton", "jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt")
"""Pinned with the frameworks, though they need no rule of their own."""

# Packages that run on the CPU unless more is asked for, and what to ask for in each CUDA family.
GPU_PARTS = {
    "jax": {
        12: ("jax[cuda12]>=0.4.28", "jax-cuda12-plugin"),
        13: ("jax[cuda13]>=0.7.2", "jax-cuda13-plugin"),
    },
}


class Substitute(NamedTuple):
    """`winner` installs the same files as `loser`, which becomes a placeholder with a local version."""

    loser: str
    winner: str
    local: str
    always: bool = False
    """Even if nothing wants the loser yet, because a child image's `pip install` is likely to."""


SUBSTITUTES = (
    Substitute("onnxruntime", "onnxruntime-gpu", "gpu", always=True),
    Substitute("tensorflow-cpu", "tensorflow", "gpu"),
    Substitute("opencv-python", "opencv-python-headless", "headless"),
)

RENAMED = {
    "cupy": "cupy-cuda12x (or -cuda11x, -cuda13x)",
    "pytorch": "torch",
    "tensorflow-gpu": "tensorflow",
}
"""Names that have no wheel, and the name that has."""
