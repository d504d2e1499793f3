"""The load tier: each library and each framework, in a process of its own."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from functools import partial
from typing import Callable, Collection, Iterator, Mapping, Sequence

from imgbuild.check.diagnosis import explain, mixed_cudnn, off_the_path, register, reinstall, shadowing
from imgbuild.check.elf import Damaged, read_elf
from imgbuild.check.frameworks import Framework
from imgbuild.check.inventory import InstalledLibrary, Inventory
from imgbuild.check.loader import resolve
from imgbuild.check.nvidia import LIBRARIES, Library, StackRecord, identify, library_of_wheel
from imgbuild.check.packages import Recorded
from imgbuild.check.process import Answer, ProcessRunner
from imgbuild.check.results import FAILED, SKIPPED, WARNING, Check, Finding, conclude

REPLACED = {"LD_LIBRARY_PATH": "/nonexistent/cluster/lib"}
"""As on a cluster that sets its own."""


def load_checks(
    inventory: Inventory, runner: ProcessRunner, env: Mapping[str, str]
) -> dict[str, Callable[[], Check]]:
    """Return the checks of the libraries, and of each framework alone, to be run with `env` added."""
    locked = [library_of_wheel(name) for name in inventory.stack.packages] if inventory.stack else []
    checks: dict[str, Callable[[], Check]] = {}
    for component in LIBRARIES:
        if component in locked or inventory.main_libraries(component.name):
            checks[f"load.{component.name}"] = partial(_check_component, inventory, runner, component, env)
    for framework in inventory.frameworks:
        checks[f"load.{framework.name}"] = partial(_check_framework, inventory, runner, framework, env)
    return checks


def _name_to_open(inventory: Inventory, library: InstalledLibrary) -> str:
    """Choose whether to open a library by name or by path.

    imgbuild promises that every program finds a locked library by name; others rely on RPATHs.
    """
    try:
        return read_elf(library.path).soname if inventory.is_locked(library.owner) else library.path
    except Damaged:
        return library.path


def library_to_open(inventory: Inventory, component: str) -> str | None:
    return next((_name_to_open(inventory, it) for it in inventory.main_libraries(component)), None)


def _check_component(
    inventory: Inventory, runner: ProcessRunner, component: Library, env: Mapping[str, str]
) -> Check:
    libraries = inventory.main_libraries(component.name)
    findings: list[Finding] = []
    versions = []
    if not libraries:
        findings += _absent(inventory, component)
    for library in libraries:
        cuda = inventory.cuda_major() if inventory.stack else None
        answer = runner.worker("libraries:load", _name_to_open(inventory, library), cuda, env=env)
        findings += _judge_library(inventory, library, answer)
        versions.append(f"{answer.value or 'loads'} from {library.owner or os.path.dirname(library.path)}")
    return conclude(f"load.{component.name}", findings, ", ".join(versions) or "headers only")


def _absent(inventory: Inventory, component: Library) -> Iterator[Finding]:
    """Report a locked wheel that has no library here, unless it never had one."""
    wheels = [package for name, package in inventory.packages.items() if library_of_wheel(name) == component]
    lost = [path for wheel in wheels for path in wheel.files if identify(path) and not os.path.exists(path)]
    if lost or not wheels:
        what = lost[0] if lost else component.wheel
        yield Finding(f"{what} is missing", f"Reinstall {component.wheel} at its locked version.")


def _judge_library(inventory: Inventory, library: InstalledLibrary, answer: Answer) -> Iterator[Finding]:
    who, owner = library.name.library.name, library.owner
    findings = []
    if answer.error:
        findings.append(explain(inventory, who, answer, f"Reinstall {owner or library.path}."))
    if owner:
        findings += shadowing(inventory, who, answer.mapped)
    else:
        findings += mixed_cudnn(who, answer.mapped)
    if findings:
        # Outside imgbuild's images, a framework's own check shows whether another copy harms it.
        harmless = inventory.frameworks and not inventory.stack and not (owner and answer.error)
        yield from (finding._replace(status=WARNING) if harmless else finding for finding in findings)
    elif owner and library.is_wheel:
        differs = answer.value and not f"{owner.version}.".startswith(f"{answer.value}.")
        # A few releases number the library and its wheel differently, so the hash has the last word.
        if differs and not _matches_record(library.path, owner.files[library.path]):
            yield Finding(
                f"{library.path} reports version {answer.value}, but {owner} is installed",
                f"Something overwrote it. Reinstall {owner.name}=={owner.version}.",
                (reinstall(owner.name, owner.version),),
            )
    elif not owner and not inventory.frameworks and not resolve(read_elf(library.path).soname):
        yield off_the_path(inventory, "a program without an RPATH", library)._replace(status=WARNING)


def _matches_record(path: str, recorded: Recorded) -> bool:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        for block in iter(lambda: stream.read(1 << 20), b""):
            digest.update(block)
    return recorded.digest == "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")


def uses_gpu(inventory: Inventory, framework: Framework) -> bool:
    return not framework.gpu_package or any(
        re.fullmatch(framework.gpu_package, name) for name in inventory.packages
    )


def _check_framework(
    inventory: Inventory, runner: ProcessRunner, framework: Framework, env: Mapping[str, str]
) -> Check:
    check_id, package = f"load.{framework.name}", inventory.frameworks[framework]
    if not uses_gpu(inventory, framework):
        return Check(check_id, SKIPPED, f"{package} is for the CPU")
    answer = runner.worker("python:load_frameworks", framework.name, env=env)
    findings = _judge_frameworks(
        inventory, str(package), answer, "Fix the other failed checks, or reinstall it."
    )
    if answer.value and inventory.stack and inventory.stack.bundled_by == package.name:
        findings += _other_bundle(inventory.stack, answer.value[0])
    return conclude(check_id, findings, f"{package.version}, {answer.value[0]}" if answer.value else "")


def _other_bundle(stack: StackRecord, build: str) -> Iterator[Finding]:
    """Hold the lock to what the package says is inside it. No file's name tells that."""
    locked = f"CUDA {stack.cuda}, cuDNN {stack.cudnn}"
    if not f"{build}.".startswith(f"{locked}."):
        yield Finding(
            f"{stack.bundled_by} has {build} inside it, and the lock says {locked}",
            f"Lock a build of {stack.bundled_by} whose version names its CUDA, as 1.12.1+cu113 does.",
        )


def _judge_frameworks(inventory: Inventory, who: str, answer: Answer, fallback: str) -> list[Finding]:
    # A second copy is the cause, and any error only its symptom.
    findings = list(shadowing(inventory, who, answer.mapped))
    if answer.error:
        findings.append(explain(inventory, who, answer, findings[0].remedy if findings else fallback))
    return findings


def modules_to_load_together(inventory: Inventory, passed: Collection[str]) -> list[str]:
    frameworks = [framework.name for framework in inventory.frameworks if f"load.{framework.name}" in passed]
    return [*frameworks, *(compiler.module for compiler in inventory.compilers)]


def check_together(inventory: Inventory, runner: ProcessRunner, names: Sequence[str]) -> Check:
    """Load the modules in one process, forwards and backwards, which puts every pair in both orders."""
    remedy = "Each loads alone. Use the other import order, separate processes, or other releases."
    findings = []
    for order in (names, names[::-1]):
        answer = runner.worker("python:load_frameworks", *order)
        findings += _judge_frameworks(inventory, f"import {', '.join(order)}", answer, remedy)
        if (
            findings
            and order is names
            and (rest := _without_broken_compilers(inventory, runner, names)) != names
        ):
            return check_together(inventory, runner, rest)
    return conclude("load.together", findings, f"{', '.join(names)} load in one process, in both orders")


def _without_broken_compilers(inventory: Inventory, runner: ProcessRunner, names: Sequence[str]) -> list[str]:
    """Leave out the compilers that do not import alone, which their own checks report."""
    modules = [compiler.module for compiler in inventory.compilers]
    return [it for it in names if it not in modules or not runner.worker("python:load_frameworks", it).error]


def check_replaced_path(inventory: Inventory, again: Sequence[Check]) -> Check:
    """Sum up `again`: the load checks that had passed, as run once more under REPLACED."""
    folders = dict.fromkeys(os.path.dirname(library.path) for library in inventory.stack_libraries())
    findings = [
        Finding(
            f"{check.id} fails when LD_LIBRARY_PATH is replaced, as some clusters do: "
            + check.summary.partition("\n")[0],
            "List the libraries' folders in /etc/ld.so.conf.d and run ldconfig (`library_paths` in a spec).",
            tuple(map(register, folders)),
            FAILED if inventory.stack else WARNING,
            check.output,
            origin=check.origin,
        )
        for check in again
        if check.status == FAILED
    ]
    return conclude(
        "load.replaced-path", findings, f"{len(again)} checks also pass with LD_LIBRARY_PATH replaced"
    )
