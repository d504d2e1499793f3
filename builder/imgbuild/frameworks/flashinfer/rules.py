"""FlashInfer ships its kernels as source."""

from imgbuild.frameworks.model import Project, Rules

RULES = Rules({"flashinfer-python": Project((), libraries=("cublas", "curand", "nvrtc"), framework=False)})
