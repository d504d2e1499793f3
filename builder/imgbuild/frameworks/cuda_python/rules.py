"""What releases of CUDA's Python bindings need beyond their metadata."""

from imgbuild.frameworks.model import Project, Rule, Rules
from imgbuild.nvidia.releases import FAMILIES

_BINDINGS = Project(
    tuple(Rule(f"=={major}.*", "numbered as CUDA is", f"=={major}.*") for major in FAMILIES), framework=False
)

RULES = Rules({"cuda-bindings": _BINDINGS, "cuda-python": _BINDINGS})
