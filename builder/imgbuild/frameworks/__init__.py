"""One folder for each framework. Nothing else lists them.

| File | Holds | Packed into the probe |
|---|---|---|
| `__init__.py` | `FRAMEWORK` or `COMPILER`, if the probe should try it: the names that it goes by | yes |
| `check.py` | How the probe tries it | yes |
| `rules.py` | `RULES`, if the solver must know more than its wheels show | no |

What is packed uses only the standard library of Python 3.8, and a change to it changes every image's ID.

`check.py` has two functions, which run in a worker process and raise `workers.Fault` when they know a remedy.
`load()` imports the framework, makes it open all that it opens lazily, and returns a few words about its
build. `compute(device)` does some work on that GPU, or on the CPU for None, and returns a `numbers.Trial`, or
one for each back end by its name. An optional `prepare()` runs after the imports, and before any framework's
`load()`.

A compiler's `check.py` has `compile_for(gpu)` instead. It compiles a kernel for that architecture, such as
90, with no GPU, and returns what it compiled, or None for a release that it cannot drive.
"""

from __future__ import annotations

import importlib
import pkgutil
import re
from functools import lru_cache
from typing import Any, Collection, NamedTuple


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
    compiles: bool = False
    """Whether it compiles kernels for the very GPU that it finds, which its CUDA must then know."""
    trials: tuple[tuple[str, str], ...] = ()
    """More functions like `compute` in its `check.py`, each with a few words for the work."""


class Compiler(NamedTuple):
    """A package that compiles GPU kernels when it runs."""

    name: str
    """Its folder here."""
    packages: str
    """A pattern for the names under which it is installed."""
    module: str
    """The one to import beside the frameworks."""
    runs_nvcc: bool = False
    launches_from: int = 0
    """The oldest architecture for the `compute` in its `check.py`, if it has one."""


def folders() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def _declared(variable: str) -> list[Any]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in folders())
    return [getattr(module, variable) for module in modules if hasattr(module, variable)]


@lru_cache(maxsize=None)
def all_frameworks() -> tuple[Framework, ...]:
    return tuple(sorted(_declared("FRAMEWORK"), key=lambda framework: framework.rank))


@lru_cache(maxsize=None)
def all_compilers() -> tuple[Compiler, ...]:
    return tuple(_declared("COMPILER"))


def compiles_at_run_time(packages: Collection[str]) -> bool:
    patterns = [it.gpu_package or it.packages for it in all_frameworks() if it.compiles]
    patterns += [it.packages for it in all_compilers() if not it.runs_nvcc]
    return any(re.fullmatch("|".join(patterns), name) for name in packages)


def framework_of(package: str) -> Framework | None:
    return next((it for it in all_frameworks() if re.fullmatch(it.packages, package)), None)
