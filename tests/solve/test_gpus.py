import pytest

from imgbuild.check.gpus import ARCHITECTURES, runs_on
from imgbuild.errors import BadInput
from imgbuild.spec.gpus import gpu_architecture

SPELLINGS = {
    "sm_70": ["Tesla V100-SXM2-16GB"],
    "sm_75": ["t4", "nvidia-tesla-t4", "RTX 2080 Ti"],
    "sm_80": ["A100", "NVIDIA A100-SXM4-80GB", "a100 80gb pcie", "8.0"],
    "sm_86": ["8.6", "86", "sm86", "SM_86", "compute_86", "a10g", "A6000", "3090ti"],
    "sm_89": ["RTX 4090", "rtx4090", "NVIDIA GeForce RTX 4070 Ti SUPER", "L40S", "RTX 6000 Ada Generation"],
    "sm_90": ["sm_90a", "NVIDIA H100 80GB HBM3", "h100-nvl"],
    "sm_120": ["rtx5090", "12.0", "RTX PRO 6000 Blackwell Server Edition"],
    "sm_130": ["sm_130"],
}


@pytest.mark.parametrize("architecture", SPELLINGS)
def test_names_as_people_type_them(architecture):
    assert {name: gpu_architecture(name) for name in SPELLINGS[architecture]} == dict.fromkeys(
        SPELLINGS[architecture], architecture
    )


def test_no_two_cards_share_a_spelling():
    for row in ARCHITECTURES:
        assert {gpu_architecture(card) for card in row.cards.split(", ")} == {row.name}


@pytest.mark.parametrize("name", ["a1000", "8.5", "100500", "", "mi300"])
def test_an_unknown_name_says_what_to_give(name):
    with pytest.raises(BadInput, match="compute capability"):
        gpu_architecture(name)


@pytest.mark.parametrize(
    ("code", "gpu", "runs"),
    [
        ("sm_86", "sm_89", True),
        ("sm_89", "sm_86", False),
        ("sm_100", "sm_120", False),
        ("sm_80", "sm_87", False),
        ("sm_90a", "sm_90", True),
        ("sm_120a", "sm_121", False),
        ("sm_100f", "sm_103", True),
        ("compute_86", "sm_120", True),
        ("compute_86", "sm_80", False),
        ("compute_90a", "sm_100", False),
        ("compute_100f", "sm_120", False),
    ],
)
def test_compatibility(code, gpu, runs):
    assert runs_on([code], gpu) is runs
