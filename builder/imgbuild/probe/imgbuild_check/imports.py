"""Which imports an environment promises, and the one run of each."""

from __future__ import annotations

import os
import re
import threading
from typing import Any, NamedTuple, Sequence

from imgbuild.frameworks import huggingface, torch
from imgbuild.nvidia.libraries import identify, library_of_wheel

from .binaries import linked_libraries
from .inventory import Inventory, is_gpu_package
from .modules import Modules, modules_of
from .packages import InstalledPackage, normalise
from .process import Answer, ProcessRunner


class Target(NamedTuple):
    modules: Modules
    package: InstalledPackage | None = None
    from_here: bool = False
    """Whether the working folder is searched too, as for a project's own code."""
    promised: bool = True
    """False for what a later step installed, apart from the GPU stack."""


class Imports:
    def __init__(self, inventory: Inventory, runner: ProcessRunner) -> None:
        self.inventory, self._runner = inventory, runner
        self.targets = _targets(inventory)
        """By check id."""
        self._locks = {check_id: threading.Lock() for check_id in self.targets}
        self._answers: dict[str, Answer] = {}

    def answer(self, check_id: str) -> Answer:
        """Import a target's essential modules, once however many checks ask."""
        with self._locks[check_id]:
            if check_id not in self._answers:
                target = self.targets[check_id]
                self._answers[check_id] = self.run(target, target.modules.essential)
        return self._answers[check_id]

    def run(self, target: Target, modules: Sequence[str], driver_users: Sequence[str] = ()) -> Answer:
        with_torch = modules and "torch" in self.inventory.packages
        names = huggingface.LAZY_NAMES.get(modules[0], ()) if with_torch else ()
        # Many packages write a cache when imported, and a cluster may mount the whole image read-only.
        scratch = self._runner.scratch
        env = {"HOME": scratch} if scratch and not os.access(os.path.expanduser("~"), os.W_OK) else {}
        arguments = (modules, names, target.from_here, driver_users)
        return self._runner.worker("workers.importing.load", *arguments, env=env)

    def loaded_files(self) -> set[str]:
        files: list[Any] = []
        for answer in map(self.answer, self.targets):
            files += [*answer.mapped, *answer.crashed_in]
            if answer.value:
                files += [*answer.value["files"], *(answer.value["failure"] or {}).get("frames", ())]
        return set(map(os.path.realpath, set(files)))


def _targets(inventory: Inventory) -> dict[str, Target]:
    stack = inventory.stack
    named = stack.named if stack else None
    targets = {}
    for name, package in sorted(inventory.packages.items()):
        if library_of_wheel(name) or not (package.files or package.top_level):
            continue
        if stack and named is not None and stack.packages.get(name) == package.version:
            # What the lock only brought along is tried as far as the named packages load it.
            promised = name in named or (name != "torch" and _links(inventory, package, torch.LIBRARY))
        else:
            promised = name in (named or ()) or _uses_the_gpu_stack(inventory, package)
        added = stack is not None and package.requested and name not in (*stack.packages, "pip")
        if promised or added:
            modules = _modules(inventory, package)
            if modules.essential or name in (named or ()):
                targets[f"import.{name}"] = Target(modules, package, promised=promised)
    for module in stack.imports if stack else ():
        same = targets.get(f"import.{normalise(module)}")
        if not (same and module in same.modules.essential):
            targets[f"import.{module}"] = Target(Modules([module], []), from_here=True)
    return targets


def _modules(inventory: Inventory, package: InstalledPackage) -> Modules:
    """List a package's modules. One that only bundles others stands for theirs."""
    modules = modules_of(package)
    if modules.essential:
        return modules
    parts = [inventory.packages[name] for name in sorted(package.needs() & set(inventory.packages))]
    return Modules([module for part in parts for module in modules_of(part).essential[:1]], [])


def _links(inventory: Inventory, package: InstalledPackage, library: re.Pattern[str]) -> bool:
    return any(map(library.fullmatch, linked_libraries(inventory).get(package, ())))


def _uses_the_gpu_stack(inventory: Inventory, package: InstalledPackage) -> bool:
    declared = package.needs(extras=True) & set(inventory.packages)
    return (
        any(map(is_gpu_package, [package.name, *declared]))
        or _links(inventory, package, torch.LIBRARY)
        or any(map(identify, linked_libraries(inventory).get(package, ())))
    )
