"""Every framework's rules, gathered for the solver."""

import importlib

from imgbuild.frameworks import folders
from imgbuild.frameworks.model import Rules

_ALL: list[Rules] = [importlib.import_module(f"imgbuild.frameworks.{name}.rules").RULES for name in folders()]

PROJECTS = {name: project for rules in _ALL for name, project in rules.projects.items()}
COMPANIONS = tuple(name for rules in _ALL for name in rules.companions)
GPU_PARTS = {name: parts for rules in _ALL for name, parts in rules.gpu_parts.items()}
SUBSTITUTES = tuple(substitute for rules in _ALL for substitute in rules.substitutes)
RENAMED = {old: new for rules in _ALL for old, new in rules.renamed.items()}
