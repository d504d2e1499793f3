"""numba-cuda declares its compiler only under an extra for each CUDA family."""

from imgbuild.frameworks.model import Rules

RULES = Rules(gpu_parts={"numba-cuda": {12: ("numba-cuda[cu12]",), 13: ("numba-cuda[cu13]",)}})
