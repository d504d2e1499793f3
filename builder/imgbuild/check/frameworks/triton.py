"""triton compiles ahead of time for a named GPU, through an interface that changed in 2.3, 3.0 and 3.2."""

from __future__ import annotations

import os
import runpy
import tempfile
from glob import escape, glob
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from imgbuild.check.frameworks.torch import trial_of
from imgbuild.check.workers import numbers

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
    if release < (2, 2):
        return None  # These link a launcher to the driver before they compile.
    kernel = _kernel()
    if release < (2, 3):
        arguments: Any = (kernel,), {"signature": "*fp32", "cc": gpu, "device": 0}
    else:
        signature = {"x" if release >= (3, 2) else 0: "*fp32"}
        source = import_module("triton.compiler").ASTSource(kernel, signature)
        backends = import_module("triton.backends.compiler") if release >= (3, 0) else None
        arguments = (source,), {"target": backends.GPUTarget("cuda", gpu, 32) if backends else ("cuda", gpu)}
    try:
        triton.compile(*arguments[0], **arguments[1])
    except Exception:
        # Once it has the kernel, triton 2 links a launcher to the driver.
        if release >= (3, 0) or not _cubins():
            raise
    return f"a kernel of {os.path.getsize(_cubins()[0])} bytes"


def compute(device: int | None) -> numbers.Trial | dict[str, numbers.Trial]:
    """Launch a kernel, which also builds a launcher and links it to the driver."""
    if not find_spec("torch"):
        return {}  # triton asks torch for the device and the stream.
    os.environ["TRITON_INTERPRET"] = "1" if device is None else "0"
    torch, values = import_module("torch"), numbers.random_values(128)
    if device is not None:
        torch.cuda.set_device(device)
    x = torch.tensor(values, device="cpu" if device is None else "cuda")
    _kernel()[(1,)](x)
    return trial_of(x, [2 * value for value in values])


def _kernel() -> Any:
    if "TRITON_CACHE_DIR" in os.environ:
        # The user's own may hold the kernel already, and must not keep it.
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    path = os.path.join(tempfile.mkdtemp(), "kernel.py")
    with open(path, "w") as stream:
        stream.write(_SOURCE)
    return runpy.run_path(path)["double"]


def _cubins() -> list[str]:
    usual = os.path.join(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache")
    return glob(os.path.join(escape(os.environ.get("TRITON_CACHE_DIR", usual)), "*", "double.cubin"))
