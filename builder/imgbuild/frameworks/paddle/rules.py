"""What releases of PaddlePaddle need beyond their metadata. Their wheels say which CUDA."""

from imgbuild.frameworks.model import MATH, Project, Rule, Rules

RULES = Rules(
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
