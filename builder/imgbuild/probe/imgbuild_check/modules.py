"""Which modules a package installs, read from its RECORD."""

from __future__ import annotations

import os
import re
import sys
from typing import Iterable, Iterator, NamedTuple

from .packages import InstalledPackage

_STRAYS = re.compile(
    r"(unit_?|integration_?|e2e_?)?test(s|ing|suite)?(_\w+)?|\w+_tests?|conftest|docs?|documentation|examples?"
    r"|samples?|demos?|tutorials?|notebooks?|scripts?|tools|bin|bench(marks?|es)?|experiments|recipes|ci|dev"
    r"|setup|build(_\w+)?|dist|src|csrc|third_?party|noxfile|tasks|versioneer|(site|user)customize|__\w*",
    re.IGNORECASE,
)
_MODULE_FILE = re.compile(r"(\w+)(\.py|\.(cpython-[\w-]+|abi3)\.so)|(?!lib)(\w+)\.so")
_DEEPEST_NAMESPACE = 3


class Modules(NamedTuple):
    essential: list[str]
    doubtful: list[str]
    """Loose files beside the package's own module, which may be scripts that were shipped by mistake."""


def modules_of(package: InstalledPackage) -> Modules:
    found = dict(_top_modules(list(_importable_paths(package))))
    found = found or {name: True for name in package.top_level if name.isidentifier()}
    own = _letters(package.name)

    def is_stray(module: str) -> bool:
        return _letters(module) != own and any(map(_STRAYS.fullmatch, module.split(".")))

    names = [module for module in found if not is_stray(module)]
    # A private module is imported by the public one, which may have to prepare the ground for it.
    names = [module for module in names if not re.search(r"(^|\.)_", module)] or names
    names.sort(key=lambda module: (_letters(module) != own, module))
    related = [module for module in names if _letters(module) in own or own in _letters(module)]
    essential = [module for module in names if not related or module in related or found[module]]
    return Modules(essential, [module for module in names if module not in essential])


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _importable_paths(package: InstalledPackage) -> Iterator[list[str]]:
    """Yield each module file's path from the entry of sys.path that holds it. A .pth file may add one."""
    folders = sorted({os.path.realpath(entry) + "/" for entry in sys.path if entry}, key=len, reverse=True)
    for path in package.files:
        if _MODULE_FILE.fullmatch(os.path.basename(path)):
            folder = next((folder for folder in folders if path.startswith(folder)), None)
            parts = path[len(folder) :].split("/") if folder else []
            if parts and all(part.isidentifier() for part in parts[:-1]):
                yield parts


def _top_modules(paths: Iterable[list[str]], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Yield the outermost modules, each with whether it is a folder. A namespace has no code of its own."""
    folders: dict[str, list[list[str]]] = {}
    for first, *rest in paths:
        if rest:
            folders.setdefault(first, []).append(rest)
        elif not prefix or first.endswith(".py"):
            yield ".".join([*prefix, first.partition(".")[0]]), False
    for folder, inside in folders.items():
        if any(len(path) == 1 and path[0].startswith("__init__.") for path in inside):
            yield ".".join([*prefix, folder]), True
        elif len(prefix) < _DEEPEST_NAMESPACE:
            yield from _top_modules(inside, (*prefix, folder))
