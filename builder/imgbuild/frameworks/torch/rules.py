"""What releases of PyTorch need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, METADATA, Project, Rule, Rules
from imgbuild.frameworks.torch import TORCHCODEC
from imgbuild.nvidia.gpus import code

_TO_HOPPER = code("50 60 70 75 80 86 90")
_TO_BLACKWELL = code("75 80 86 90 100 120")
_TORCHCODEC_NOTES = "the table in its README"
_PYTORCH_INDEX = "https://download.pytorch.org/whl/cu{cuda}"


def _torch(versions: str, cuda: str, cudnn: str, machine: tuple[str, ...], others: str) -> Rule:
    source = "the wheels' metadata; pytorch/pytorch RELEASE.md"
    return Rule(versions, source, f"=={cuda}", cuda, f"=={cudnn}", code=machine, other_builds=others)


RULES = Rules(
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
