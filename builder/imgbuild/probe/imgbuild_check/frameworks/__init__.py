"""The frameworks. To add one, add a row here and a module of that name with two functions:

`load()` imports it, makes it open all that it opens lazily, and returns a few words about its build.
`compute(device)` does some work on that GPU, or on the CPU for None, and returns a `numbers.Trial`.
Both run in a worker process, and raise `workers.Fault` when they know a remedy.
An optional `prepare()` runs after the imports, and before any framework's `load()`.
"""

from __future__ import annotations

import re
from typing import NamedTuple


class Framework(NamedTuple):
    name: str
    packages: str
    """A pattern for the names under which it is installed."""
    gpu_package: str = ""
    """A pattern for the package that gives it CUDA. Without that it is a CPU helper, and no fault."""
    needs_ptxas: bool = False


FRAMEWORKS = (
    Framework("torch", "torch"),
    Framework("onnxruntime", "onnxruntime(-gpu)?", gpu_package="onnxruntime-gpu"),
    Framework("ctranslate2", "ctranslate2"),
    Framework("tensorflow", "tensorflow(-cpu)?", gpu_package="tensorflow", needs_ptxas=True),
    Framework("jax", r"jax|jax-cuda\d+-(plugin|pjrt)", gpu_package=r"jax-cuda.*", needs_ptxas=True),
    Framework("cupy", r"cupy(-cuda\d+x?)?"),
)


def framework_of(package: str) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if re.fullmatch(framework.packages, package)), None)
