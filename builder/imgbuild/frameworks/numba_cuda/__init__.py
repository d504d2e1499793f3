"""Numba's CUDA target."""

from imgbuild.frameworks import Compiler

COMPILER = Compiler("numba_cuda", "numba-cuda", "numba.cuda")
