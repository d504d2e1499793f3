"""DeepSpeed builds each operator when it is first used, and asks nvcc for its version when imported."""

from imgbuild.frameworks.model import MATH, Project, Rules

RULES = Rules({"deepspeed": Project((), libraries=MATH, framework=False)})
