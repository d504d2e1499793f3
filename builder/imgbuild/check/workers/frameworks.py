"""Calls each framework's `check` module."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from imgbuild.check.frameworks import FRAMEWORKS
from imgbuild.check.workers import Fault
from imgbuild.check.workers.failures import describe
from imgbuild.check.workers.numbers import verify


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"imgbuild.check.frameworks.{name}")


def load(*names: str) -> list[str]:
    """Import the modules of frameworks and compilers, and load the frameworks.

    As in a program, all the imports come first, and the lazy libraries are opened afterwards.
    """
    for name in names:
        importlib.import_module(name)
    frameworks = [_module(name) for name in names if name in (it.name for it in FRAMEWORKS)]
    for framework in frameworks:
        getattr(framework, "prepare", lambda: None)()
    return [framework.load() for framework in frameworks]


def compile_for(name: str, gpu: int) -> dict[str, Any]:
    try:
        return {"failure": None, "compiled": _module(name).compile_for(gpu)}
    except Fault:
        raise
    except Exception as error:
        failure = describe(error)
        # With no frame of the package's, the call itself was wrong: this release has another interface.
        if not failure["frames"] and isinstance(error, (TypeError, AttributeError, ImportError)):
            return {"failure": None, "compiled": None}
        return {"failure": {"step": "compiling", **failure}}


def compute(name: str, device: int | None, work: str = "compute") -> list[str] | None:
    """Run one of a package's trials. If it has back ends, return those that this release offers."""
    result = getattr(_module(name), work)(device)
    if not isinstance(result, dict):
        verify(result, device)
        return None
    for back_end, trial in result.items():
        try:
            verify(trial, device)
        except Fault as fault:
            raise Fault(f"{back_end}: {fault}", fault.remedy) from None
    return list(result)
