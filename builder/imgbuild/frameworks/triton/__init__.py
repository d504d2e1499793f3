"""triton, which also compiles a C extension when it first runs a kernel."""

from imgbuild.frameworks import Compiler

COMPILER = Compiler("triton", "(pytorch-)?triton", "triton", launches_from=80)
