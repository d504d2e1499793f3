"""The frameworks and compilers that the probe tries.

To add one, add its row below and a module of its name here. If the solver must know more than its wheels
show, also add a rule to `fetch.rules`.

A module's functions run in a worker, and raise `workers.Fault` when they know a remedy.

- `load()` imports the framework, makes it open all that it opens lazily, and returns a few words about its
  build. An optional `prepare()` runs after the imports, and before any framework's `load()`.
- `compute(device)` does some work on that GPU, or on the CPU for None, and returns a `numbers.Trial`, or one
  for each back end by its name.
- A compiler has `compile_for(gpu)` in place of `load()`. It compiles a kernel for that architecture, such as
  90, with no GPU, and returns what it compiled, or None for a release that it cannot drive.
"""

from __future__ import annotations

import re
from typing import Collection, NamedTuple


class Framework(NamedTuple):
    name: str
    """Its module here, and the module to import."""
    packages: str
    """A pattern for the names under which it is installed."""
    gpu_package: str = ""
    """A pattern for the package that gives it CUDA. Without that it is a CPU helper, and no fault."""
    needs_ptxas: bool = False
    optional_files: str = ""
    """A pattern for the binaries that it loads only on request."""
    compiles: bool = False
    """Whether it compiles kernels for the very GPU that it finds, which its CUDA must then know."""
    trials: tuple[tuple[str, str], ...] = ()
    """More functions like `compute` in its module, each with a few words for the work."""


class Compiler(NamedTuple):
    """A package that compiles GPU kernels when it runs."""

    name: str
    """Its module here."""
    packages: str
    """A pattern for the names under which it is installed."""
    module: str
    """The one to import beside the frameworks."""
    runs_nvcc: bool = False
    launches_from: int = 0
    """The oldest architecture for the `compute` in its module, if it has one."""


_XLA = (("xla", "an XLA kernel"),)

# In the order of a report.
# fmt: off
FRAMEWORKS = (
    Framework("torch", "torch", compiles=True, trials=(("attention", "its attention"),)),
    Framework("onnxruntime", "onnxruntime(-gpu)?", gpu_package="onnxruntime-gpu"),
    Framework("ctranslate2", "ctranslate2"),
    Framework("tensorflow", "tensorflow(-cpu)?", gpu_package="tensorflow",
              needs_ptxas=True, compiles=True, trials=_XLA),
    Framework("jax", r"jax|jax-cuda\d+-(plugin|pjrt)", gpu_package=r"jax-cuda.*",
              needs_ptxas=True, compiles=True, trials=_XLA),
    Framework("cupy", r"cupy(-cuda\d+x?)?", compiles=True,
              optional_files=r"/cupy(_backends|x)?/.*(cudnn|nccl|cusparselt|cutensor)"),
)
# fmt: on

TRITON = Compiler("triton", "(pytorch-)?triton", "triton", launches_from=80)
"""It also compiles a C extension when it first runs a kernel, and so needs a C compiler."""
COMPILERS = (
    Compiler("deepspeed", "deepspeed", "deepspeed", runs_nvcc=True),
    Compiler("flashinfer", "flashinfer(-python)?", "flashinfer", runs_nvcc=True),
    Compiler("numba_cuda", "numba-cuda", "numba.cuda"),
    TRITON,
)


def compiles_at_run_time(packages: Collection[str]) -> bool:
    patterns = [it.gpu_package or it.packages for it in FRAMEWORKS if it.compiles]
    patterns += [it.packages for it in COMPILERS if not it.runs_nvcc]
    return any(re.fullmatch("|".join(patterns), name) for name in packages)


def framework_of(package: str) -> Framework | None:
    return next((it for it in FRAMEWORKS if re.fullmatch(it.packages, package)), None)
