"""Checks a spec's `conda`: its programs find their libraries, and its modules load beside the wheels."""

from __future__ import annotations

import os
from typing import Iterator, Sequence

from imgbuild.check.binaries import package_binaries
from imgbuild.check.diagnosis import failure_of, missing_library, wants_a_driver
from imgbuild.check.elf import is_native, read_elf
from imgbuild.check.importing import Imports
from imgbuild.check.inventory import Inventory, modules_of
from imgbuild.check.loader import is_shared_object, resolve
from imgbuild.check.nvidia import DRIVER_LIBRARY, identify
from imgbuild.check.packages import CONDA_PREFIX, InstalledPackage, conda_packages
from imgbuild.check.process import ProcessRunner, last_lines
from imgbuild.check.results import Check, Finding, conclude

NAMED_FILE = f"{CONDA_PREFIX}/conda-meta/named"


def check_conda(imports: Imports, runner: ProcessRunner) -> Check:
    with open(NAMED_FILE) as stream:
        names = [InstalledPackage(name, "").name for name in stream.read().split()]
    packages = list(conda_packages(CONDA_PREFIX, every_file=True))
    named = [package for package in packages if package.name in names]
    modules = [module for package in named for module in modules_of(package).essential]
    findings = [
        *_missing_libraries(imports.inventory, packages, named),
        *_second_copies(packages),
        *_failed_imports(imports, runner, modules),
    ]
    imported = f", and {', '.join(modules)} load beside the wheels" if modules else ""
    return conclude("load.conda", findings, f"{len(packages)} conda packages find their libraries{imported}")


def _missing_libraries(
    inventory: Inventory, packages: Sequence[InstalledPackage], named: Sequence[InstalledPackage]
) -> Iterator[Finding]:
    """Follow what the named programs and libraries need. A plug-in need find only CUDA's libraries."""
    folders = (f"{CONDA_PREFIX}/bin", f"{CONDA_PREFIX}/lib")
    own = (path for package in named for path in package.files if os.path.dirname(path) in folders)
    waiting, seen = sorted({os.path.realpath(path) for path in own if is_native(path)}), set()
    while waiting:
        path = waiting.pop()
        if path not in seen:
            seen.add(path)
            elf = read_elf(path)
            for name in elf.needed:
                found = resolve(name, elf)
                if found and found.startswith(CONDA_PREFIX):
                    waiting.append(found)
                elif not found and not DRIVER_LIBRARY.match(name):
                    yield missing_library(inventory, path, name)
    libraries = (path for package in packages for path in package.files if is_shared_object(path))
    for path in sorted(set(map(os.path.realpath, filter(is_native, libraries))) - seen):
        elf = read_elf(path)
        for name in elf.needed:
            if identify(name) and not resolve(name, elf):
                yield missing_library(inventory, path, name)


def _second_copies(packages: Sequence[InstalledPackage]) -> Iterator[Finding]:
    for package in packages:
        for path in package.files:
            if identify(path) and not os.path.islink(path) and "/stubs/" not in path:
                yield Finding(
                    f"conda's {package} has its own copy of a CUDA library, {path}",
                    "Use a build of it that depends on conda-forge's CUDA packages, or its wheel.",
                    about_cuda=True,
                )


def _failed_imports(imports: Imports, runner: ProcessRunner, modules: list[str]) -> Iterator[Finding]:
    """Import them alone, then before and after the wheels: the first to need a library picks its copy."""

    def error_of(names: list[str]) -> str:
        answer = runner.worker("python:import_all", names, (), False, {})
        failure = {} if wants_a_driver(answer) else failure_of(answer)
        return last_lines(f"{failure['step']} fails: {failure['error']}") if failure else ""

    if not modules:
        return
    if error := error_of(modules):
        # A module that has a check of its own fails there.
        own = (it for it, target in imports.targets.items() if set(target.modules.essential) & set(modules))
        if not any(failure_of(imports.answer(check_id)) for check_id in own):
            yield Finding(error, "Add the package that it lacks to `conda` or `packages`.")
        return
    compiled = package_binaries(imports.inventory)
    wheels = ["ssl"]
    for check_id, target in imports.targets.items():
        if target.package in compiled and not failure_of(imports.answer(check_id)):
            wheels += [it for it in target.modules.essential[:1] if it not in modules]
    for order in ([*wheels, *modules], [*modules, *wheels]):
        if (error := error_of(order)) and not error_of(wheels):
            yield Finding(
                f"in the order {', '.join(order)}: {error}",
                "They need different copies of one library. Take both from `conda`, or both from `packages`.",
            )
