"""DeepSpeed."""

from imgbuild.frameworks import Compiler

COMPILER = Compiler("deepspeed", "deepspeed", "deepspeed")
