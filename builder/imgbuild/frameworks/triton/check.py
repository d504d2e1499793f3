"""triton compiles ahead of time for a named GPU, through an interface that changed in 2.2, 3.0 and 3.2."""

from __future__ import annotations

import os
import runpy
from importlib import import_module
from typing import Any

# triton reads a kernel's source from its file.
_SOURCE = """
import triton
import triton.language as tl

@triton.jit
def double(x):
    at = x + tl.arange(0, 128)
    tl.store(at, tl.load(at) * 2)
"""


def compile_for(gpu: int) -> str | None:
    triton = import_module("triton")
    release = tuple(map(int, triton.__version__.split(".")[:2]))
    path = os.path.join(os.environ["HOME"], "kernel.py")
    with open(path, "w") as stream:
        stream.write(_SOURCE)
    os.environ["TRITON_CACHE_DIR"] = os.environ["HOME"]
    kernel = runpy.run_path(path)["double"]
    if release < (2, 3):
        return None  # These link a launcher to the driver as they compile.
    target: Any = ("cuda", gpu)
    if release >= (3, 0):
        target = import_module("triton.backends.compiler").GPUTarget("cuda", gpu, 32)
    signature = {"x" if release >= (3, 2) else 0: "*fp32"}
    source = import_module("triton.compiler").ASTSource(kernel, signature)
    compiled = triton.compile(source, target=target)
    return f"a kernel of {len(compiled.asm['cubin'])} bytes"
