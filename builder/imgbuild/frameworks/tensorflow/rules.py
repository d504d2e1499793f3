"""What releases of TensorFlow need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, MATH, METADATA, Project, Rule, Rules, Substitute
from imgbuild.nvidia.gpus import code

RULES = Rules(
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
