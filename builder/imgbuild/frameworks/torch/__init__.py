"""PyTorch."""

from imgbuild.frameworks import Framework

FRAMEWORK = Framework("torch", "torch", rank=1)
