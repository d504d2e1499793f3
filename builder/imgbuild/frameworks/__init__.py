"""One folder for each framework. Nothing else lists them.

| File | Holds | Packed into the probe |
|---|---|---|
| `__init__.py` | `FRAMEWORK`, if the probe should try it: the names that it goes by | yes |
| `check.py` | How the probe tries it | yes |
| `rules.py` | `RULES`: what the solver must know beyond its metadata | no |

What is packed uses only the standard library of Python 3.8, and a change to it changes every image's ID.

`check.py` has two functions, which run in a worker process and raise `workers.Fault` when they know a remedy.
`load()` imports the framework, makes it open all that it opens lazily, and returns a few words about its
build. `compute(device)` does some work on that GPU, or on the CPU for None, and returns a `numbers.Trial`. An
optional `prepare()` runs after the imports, and before any framework's `load()`.
"""

from __future__ import annotations

import importlib
import pkgutil
import re
from functools import lru_cache
from typing import NamedTuple


class Framework(NamedTuple):
    name: str
    """Its folder here, and the module to import."""
    packages: str
    """A pattern for the names under which it is installed."""
    gpu_package: str = ""
    """A pattern for the package that gives it CUDA. Without that it is a CPU helper, and no fault."""
    needs_ptxas: bool = False
    optional_files: str = ""
    """A pattern for the binaries that it loads only on request."""
    rank: int = 100
    """Its place in a report."""


def folders() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


@lru_cache(maxsize=None)
def all_frameworks() -> tuple[Framework, ...]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in folders())
    found = (module.FRAMEWORK for module in modules if hasattr(module, "FRAMEWORK"))
    return tuple(sorted(found, key=lambda framework: framework.rank))


def framework_of(package: str) -> Framework | None:
    return next((it for it in all_frameworks() if re.fullmatch(it.packages, package)), None)
