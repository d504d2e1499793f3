"""Numba compiles Python to PTX with NVVM, which its wheel does not bring."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def compile_for(gpu: int) -> str | None:
    cuda, numba = import_module("numba.cuda"), import_module("numba")

    def double(x: Any) -> None:
        x[0] *= 2

    ptx, _ = cuda.compile_ptx(double, (numba.float32[:],), cc=divmod(gpu, 10))
    return f"a kernel of {len(ptx.splitlines())} lines of PTX"
