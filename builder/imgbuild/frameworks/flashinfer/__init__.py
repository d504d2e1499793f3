"""FlashInfer."""

from imgbuild.frameworks import Compiler

COMPILER = Compiler("flashinfer", "flashinfer(-python)?", "flashinfer", runs_nvcc=True)
