"""What releases of ONNX Runtime need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, Project, Rule, Rules, Substitute
from imgbuild.nvidia.gpus import code

ORT_NOTES = "onnxruntime.ai CUDA provider page, and the wheels' binaries"

RULES = Rules(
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
