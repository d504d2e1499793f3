"""What releases of JAX need beyond their metadata."""

from imgbuild.frameworks.model import BINARIES, MATH, METADATA, Project, Rule, Rules
from imgbuild.nvidia.gpus import code

RULES = Rules(
    {
        "jax-cuda12-plugin": Project(
            (
                Rule("<0.4.29", METADATA, ">=12.1,<13", "12.3", ">=8.9,<9"),
                Rule(">=0.4.29,<0.6", METADATA, ">=12.1,<13", "12.3", ">=9.1,<10"),
                Rule(">=0.6,<0.12", METADATA, ">=12.1,<13", "12.8", ">=9.8,<10"),
                Rule(">=0.12", METADATA, ">=12.1,<13", "12.8", ">=9.10.2,<10"),
                Rule("<0.6", BINARIES, code=code("50 60 70 80 90", ptx=90)),
                Rule(">=0.6", BINARIES, code=code("50 60 70 80 90 100 120", ptx=120)),
            ),
            newest="0.12",
            libraries=(*MATH, "cupti", "nccl", "nvcc"),
        ),
        "jax-cuda13-plugin": Project(
            (Rule("", METADATA, "==13.*", "13.0", ">=9.12,<10"),),
            oldest="0.7.2",
            newest="0.12",
            libraries=(*MATH, "cupti", "nccl", "nvcc", "nvvm"),
        ),
    },
    companions=("jax", "jaxlib", "jax-cuda12-pjrt", "jax-cuda13-pjrt"),
    gpu_parts={
        "jax": {
            12: ("jax[cuda12]>=0.4.28", "jax-cuda12-plugin"),
            13: ("jax[cuda13]>=0.7.2", "jax-cuda13-plugin"),
        },
    },
)
