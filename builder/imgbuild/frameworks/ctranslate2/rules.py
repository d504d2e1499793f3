"""What releases of CTranslate2 need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, Project, Rule, Rules
from imgbuild.nvidia.gpus import code

CT2_NOTES = "OpenNMT/CTranslate2 CHANGELOG.md, and the wheels' binaries"

RULES = Rules(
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
