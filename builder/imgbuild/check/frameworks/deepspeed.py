"""DeepSpeed builds its operators with torch's extension builder, which needs nvcc, g++ and ninja."""

from __future__ import annotations

import os
import subprocess
import sysconfig
from importlib import import_module

from imgbuild.check.workers import Fault


def compile_for(gpu: int) -> str | None:
    """Compile one of its own kernels. Its builders need a GPU, so nvcc is run directly."""
    extensions = import_module("torch.utils.cpp_extension")
    home = extensions.CUDA_HOME or os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    folder = os.path.join(import_module("deepspeed").__path__[0], "ops", "csrc")
    source = os.path.join(folder, "quantization", "dequantize.cu")
    if not os.path.exists(source):
        return None
    if not extensions.is_ninja_available():
        raise Fault("it finds no ninja", "Install the ninja package.")
    folders = [os.path.join(folder, "includes"), *extensions.include_paths(), sysconfig.get_path("include")]
    command = [f"{home}/bin/nvcc", f"-arch=sm_{gpu}", "-std=c++17", *(f"-I{it}" for it in folders)]
    if subprocess.run(
        [*command, "-c", source, "-o", os.path.join(os.environ["HOME"], "kernel.o")]
    ).returncode:
        raise Fault("nvcc cannot compile its dequantize.cu")
    return "its dequantize kernel"
