"""DeepSpeed."""

from imgbuild.frameworks import Compiler

COMPILER = Compiler("deepspeed", "deepspeed", "deepspeed", runs_nvcc=True)
