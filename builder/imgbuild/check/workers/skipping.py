"""Takes an import past the statements that fail for want of a driver, to show the fault that comes next.

Nothing is made up: what such a statement would have defined stays undefined, and whatever then fails is
skipped too. Only an import of something that does not exist goes on to the caller, as it would with a GPU.
"""

from __future__ import annotations

import ast
import builtins
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, Sequence

from imgbuild.check.host_faults import NEEDS_A_DRIVER

_HANDLER = "try: pass\nexcept Exception:\n if not _imgbuild_may_skip(__name__): raise"
_incomplete: set[str] = set()


def skip_what_needs_a_driver(modules: Sequence[str]) -> None:
    """Guard each statement at the top of those modules and their parts, from now on."""
    plain = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not any(f"{name}.".startswith(f"{it}.") for it in modules):
            return plain(loader, name)
        tree = ast.parse(loader.get_data(loader.path), loader.path)
        tree.body = _guarded(tree.body)
        return compile(tree, loader.path, "exec", dont_inherit=True)

    vars(builtins)["_imgbuild_may_skip"] = _may_skip
    setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010


def _guarded(body: list[ast.stmt]) -> list[ast.stmt]:
    """The module's own `try` is left to do as it does."""
    guarded: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, ast.If):
            statement.body, statement.orelse = _guarded(statement.body), _guarded(statement.orelse)
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_docstring or getattr(statement, "module", "") == "__future__":
            guarded.append(statement)
        else:
            guard: Any = ast.parse(_HANDLER).body[0]
            guard.body = [statement]
            guarded.append(guard)
    return guarded


def _may_skip(module: str) -> bool:
    error = sys.exc_info()[1]
    is_absent = isinstance(error, ModuleNotFoundError) or str(error).startswith("cannot import name")
    if isinstance(error, ImportError) and is_absent:
        is_skipped = not isinstance(error, ModuleNotFoundError) and error.name in _incomplete
    else:
        is_skipped = bool(_incomplete or NEEDS_A_DRIVER.search(f"{type(error).__name__}: {error}"))
    if is_skipped:
        _incomplete.add(module)
    return is_skipped
