"""Every framework's rules, gathered for the solver."""

import importlib
import re
from collections.abc import Collection
from importlib.util import find_spec

from imgbuild.frameworks import folders
from imgbuild.frameworks.model import Rules, Substitute

_MODULES = [f"imgbuild.frameworks.{name}.rules" for name in folders()]
_ALL: list[Rules] = [importlib.import_module(name).RULES for name in _MODULES if find_spec(name)]

PROJECTS = {name: project for rules in _ALL for name, project in rules.projects.items()}
COMPANIONS = tuple(name for rules in _ALL for name in rules.companions)
GPU_PARTS = {name: parts for rules in _ALL for name, parts in rules.gpu_parts.items()}
SUBSTITUTES = tuple(substitute for rules in _ALL for substitute in rules.substitutes)
RENAMED = {old: new for rules in _ALL for old, new in rules.renamed.items()}


def substitutes_among(names: Collection[str]) -> list[Substitute]:
    """List the packages that can stand in for another: the tables', and a GPU build for its CPU twin."""
    found = [it for it in SUBSTITUTES if it.winner in names]
    for name in names:
        plain = re.sub(r"-gpu(-cu(da)?\d+)?$", "", name)
        twins = (twin for twin in (plain, f"{plain}-cpu") if twin != name and twin in names)
        found += [Substitute(twin, name, "gpu", if_files_clash=True) for twin in twins]
    return found


def is_framework(name: str) -> bool:
    return name in COMPANIONS or (name in PROJECTS and PROJECTS[name].framework)
