"""What releases of CuPy need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, MATH, METADATA, Project, Rule, Rules
from imgbuild.nvidia.gpus import code


def _cupy(major: int, *rules: Rule) -> Project:
    return Project((Rule("", METADATA, f"=={major}.*"), *rules), libraries=MATH)


RULES = Rules(
    {
        "cupy-cuda11x": _cupy(11),
        "cupy-cuda12x": _cupy(12, Rule("<13.4", BINARIES, code=code("50 60 70 75 80 86 89 90", ptx=90))),
        "cupy-cuda13x": _cupy(13),
    },
    renamed={"cupy": "cupy-cuda12x (or -cuda11x, -cuda13x)"},
)
