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
from typing import Collection, Mapping, NamedTuple

from imgbuild.check.gpus import can_target
from imgbuild.check.nvidia import minor_release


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

# The newest ptxas in each release's wheel, as the program itself says. A later release is taken to keep up.
TRITON_PTXAS = {
    "2.0": "12.0",
    "2.1": "12.1",
    "2.2": "12.3",
    "2.3": "12.3",
    "3.0": "12.4",
    "3.1": "12.4",
    "3.2": "12.4",
    "3.3": "12.8",
    "3.4": "12.8",
    "3.5": "12.8",
    "3.6": "12.9",
    "3.7": "13.1",
    "3.8": "13.3",
    "3.9": "13.4",
}
_TURING = 75


def compiler_release(name: str, version: str, packages: Collection[str]) -> str | None:
    """Return the CUDA minor release of the compiler in a wheel, if `packages` use it when they run."""
    if re.fullmatch(TRITON.packages, name):
        return TRITON_PTXAS.get(minor_release(version))
    if re.fullmatch(r"nvidia-(cuda-nvrtc|nvjitlink)(-cu\d+)?", name):
        return minor_release(version) if compiles_at_run_time(packages) else None
    if re.fullmatch(r"nvidia-(cuda-nvcc|nvvm)(-cu\d+)?", name):
        users = "|".join(["numba-cuda", *(it.gpu_package for it in FRAMEWORKS if it.needs_ptxas)])
        return minor_release(version) if any(re.fullmatch(users, it) for it in packages) else None
    return None


def compilers_behind(packages: Mapping[str, str], gpu: int) -> dict[str, str]:
    """Find the packages whose compiler is too old for a GPU, each with that compiler's CUDA minor release."""
    releases = {name: compiler_release(name, version, packages) for name, version in packages.items()}
    # triton leaves the GPUs that its ptxas has dropped to torch's own kernels.
    return {name: it for name, it in releases.items() if it and gpu >= _TURING and not can_target(it, gpu)}


def compiles_at_run_time(packages: Collection[str]) -> bool:
    patterns = [it.gpu_package or it.packages for it in FRAMEWORKS if it.compiles]
    patterns += [it.packages for it in COMPILERS if not it.runs_nvcc]
    return any(re.fullmatch("|".join(patterns), name) for name in packages)


def framework_of(package: str) -> Framework | None:
    return next((it for it in FRAMEWORKS if re.fullmatch(it.packages, package)), None)
