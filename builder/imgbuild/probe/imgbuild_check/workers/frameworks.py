"""Calls each framework's `check` module."""

from __future__ import annotations

import importlib
from types import ModuleType

from .numbers import verify


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"imgbuild.frameworks.{name}.check")


def load(*names: str) -> list[str]:
    """Load frameworks.

    As in a program, all the imports come first, and the lazy libraries are opened afterwards.
    """
    for name in names:
        importlib.import_module(name)
    for name in names:
        getattr(_module(name), "prepare", lambda: None)()
    return [_module(name).load() for name in names]


def compute(name: str, device: int | None) -> None:
    verify(_module(name).compute(device), device)
