"""FlashInfer builds each kernel with nvcc, g++ and ninja when it is first called."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec


def compile_for(gpu: int) -> str | None:
    arch = "{}.{}".format(*divmod(gpu, 10)) + "a" * (gpu >= 90)
    os.environ.update(
        FLASHINFER_CUDA_ARCH_LIST=arch,
        TORCH_CUDA_ARCH_LIST=arch,
        FLASHINFER_WORKSPACE_BASE=os.environ["HOME"],
        FLASHINFER_NO_DOWNLOAD="1",
    )
    if not find_spec("flashinfer.jit.activation"):
        return None
    generate = getattr(import_module("flashinfer.jit.activation"), "gen_act_and_mul_module", None)
    if generate is None or not hasattr(import_module("flashinfer.jit.core"), "JitSpec"):
        return None
    # The smallest of its modules.
    generate("silu").build(verbose=False)
    return "its silu_and_mul kernel"
