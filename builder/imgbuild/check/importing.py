"""The import tier: which imports an environment promises, the one run of each, and why one fails."""

from __future__ import annotations

import os
import re
import threading
from typing import Any, Mapping, NamedTuple, Sequence

from imgbuild.check.binaries import linked_libraries, missing_libraries, package_binaries
from imgbuild.check.conventions import (
    LAZY_NAMES,
    PACKAGE_OF_MODULE,
    TORCH_LIBRARY,
    companion_release,
    normalise,
    package_of_module,
)
from imgbuild.check.debian import system_package
from imgbuild.check.diagnosis import (
    apt,
    built_for_another_torch,
    explain,
    failure_of,
    involved_in,
    pip,
    raisers_of,
    wants_a_driver,
)
from imgbuild.check.host_faults import AS_ITS_USER, NOT_PERMITTED, origin_of
from imgbuild.check.inventory import Inventory, Modules, is_gpu_package, modules_of
from imgbuild.check.loader import resolve
from imgbuild.check.nvidia import identify, library_of_wheel, minor_release
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.process import Answer, ProcessRunner, last_lines
from imgbuild.check.results import (
    FAILED,
    IMAGE,
    NO_DRIVER,
    PASSED,
    SKIPPED,
    WARNING,
    Check,
    Finding,
    Fix,
    conclude,
)

REPAIR = "`imgbuild build --repair` looks for the dependencies with which it works."
_FOR_ANY_USER = (
    "Clusters run images that way. Make its files readable for all, and have it write in the home or /tmp, "
    "as a variable under `env` often can. If only the image's own user will run it, `accept` this check."
)


class _Import(NamedTuple):
    modules: Modules
    package: InstalledPackage | None = None
    from_here: bool = False
    """Whether the working folder is searched too, as for a project's own code."""
    promised: bool = True
    """False for what a later step installed, apart from the GPU stack."""


class Imports:
    def __init__(self, inventory: Inventory, runner: ProcessRunner) -> None:
        self.inventory, self._own, self._runner = inventory, runner, strictest(inventory, runner)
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

    def run(self, target: _Import, modules: Sequence[str], **options: Any) -> Answer:
        """See `import_all` for the options."""
        return self._run(self._runner, target, modules, options)

    def fails_only_strangers(self, target: _Import) -> bool:
        return self._runner.is_stranger and not failure_of(
            self._run(self._own, target, target.modules.essential, {})
        )

    def _run(
        self, runner: ProcessRunner, target: _Import, modules: Sequence[str], options: dict[str, Any]
    ) -> Answer:
        with_torch = modules and "torch" in self.inventory.packages
        names = LAZY_NAMES.get(modules[0], ()) if with_torch else ()
        return runner.worker("python:import_all", modules, names, target.from_here, options)

    def loaded_files(self) -> set[str]:
        files: list[Any] = []
        for answer in map(self.answer, self.targets):
            files += [*answer.mapped, *answer.crashed_in]
            if answer.value:
                files += [*answer.value["files"], *(answer.value["failure"] or {}).get("frames", ())]
        return set(map(os.path.realpath, set(files)))


def strictest(inventory: Inventory, runner: ProcessRunner) -> ProcessRunner:
    """imgbuild's own images promise to work for any user."""
    is_promised = inventory.stack and inventory.stack.for_any_user and inventory.in_image
    return runner.as_stranger() if is_promised else runner


def _targets(inventory: Inventory) -> dict[str, _Import]:
    stack = inventory.stack
    named = stack.named if stack else None
    targets = {}
    for name, package in sorted(inventory.packages.items()):
        if library_of_wheel(name) or not (package.files or package.top_level):
            continue
        if stack and named is not None and stack.packages.get(name) == package.version:
            # What the lock only brought along is tried as far as the named packages load it.
            promised = name in named or (name != "torch" and _links(inventory, package, TORCH_LIBRARY))
        else:
            promised = name in (named or ()) or _uses_the_gpu_stack(inventory, package)
        added = stack is not None and package.requested and name not in (*stack.packages, "pip")
        if promised or added:
            modules = _modules(inventory, package)
            if modules.essential or name in (named or ()):
                targets[f"import.{name}"] = _Import(modules, package, promised=promised)
    for module in stack.imports if stack else ():
        same = targets.get(f"import.{normalise(module)}")
        if not (same and module in same.modules.essential):
            targets[f"import.{module}"] = _Import(Modules([module], []), from_here=True)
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
        or _links(inventory, package, TORCH_LIBRARY)
        or any(map(identify, linked_libraries(inventory).get(package, ())))
    )


def check_import(imports: Imports, check_id: str) -> Check:
    inventory, target = imports.inventory, imports.targets[check_id]
    essential, doubtful = target.modules
    if not essential:
        return Check(check_id, SKIPPED, f"{target.package} has no module")
    answer = imports.answer(check_id)
    if wants_a_driver(answer):
        reason = failure_of(answer)["error"]
        # The rest of the import can still show a fault.
        involved = [*filter(None, [target.package]), *involved_in(inventory, failure_of(answer))]
        guarded = [
            module for it in involved if not is_gpu_package(it.name) for module in modules_of(it).essential
        ]
        users = _driver_users(inventory, involved)
        answer = imports.run(target, essential, driver_users=users, guarded=[*essential, *guarded])
        failure = failure_of(answer)
        if wants_a_driver(answer) or not re.match("(Import|ModuleNotFound)Error", failure.get("error", "")):
            summary = f"it needs NVIDIA's driver, which is not here: {reason}"
            return Check(check_id, SKIPPED, summary, cause=NO_DRIVER)
    if failure := failure_of(answer):
        if inventory.as_stranger and NOT_PERMITTED.search(failure["error"]):
            return Check(check_id, SKIPPED, last_lines(failure["error"]), AS_ITS_USER)
        finding = _explain(inventory, target, answer, failure)
        if not (finding.fixes or failure.get("lacks_a_package")) and imports.fails_only_strangers(target):
            summary = (
                f"{finding.summary}\nThat is under a user ID with no account, which can write only in /tmp."
            )
            finding = finding._replace(summary=summary, remedy=_FOR_ANY_USER)
        if _is_for_an_extra(target, failure) or not (target.promised or "shared object" in failure["error"]):
            finding = finding._replace(status=WARNING)
        involved = involved_in(inventory, failure)
        return conclude(check_id, [finding], "")._replace(involved=tuple(it.name for it in involved))
    if answer.value["no_back_end"] and target.promised:
        summary = (
            f"{target.package or essential[0]} has no back end that works: {answer.value['no_back_end']}"
        )
        lacking = _back_end_fixes(inventory, target)
        remedy = "" if lacking else "Install one of the back ends that its documents name."
        return conclude(check_id, [Finding(summary, remedy, tuple(lacking))], "")
    if doubtful and (failure := failure_of(imports.run(target, doubtful))):
        summary = (
            f"{target.package} imports, but not a loose module of it: {failure['step']}: {failure['error']}"
        )
        return Check(check_id, WARNING, last_lines(summary), "If you use that module, list it in `imports`.")
    shown = ", ".join([*essential[:3], *["..."] * (len(essential) > 3)])
    return Check(
        check_id, PASSED, f"import {shown}" + (f" ({target.package.version})" if target.package else "")
    )


def _back_end_fixes(inventory: Inventory, target: _Import) -> list[Fix]:
    plug_ins = package_binaries(inventory).get(target.package, ()) if target.package else ()
    lacking = (name for elf in plug_ins for name in elf.needed if not resolve(name, elf))
    return [apt(package) for package in map(system_package, lacking) if package]


def _is_for_an_extra(target: _Import, failure: Mapping[str, Any]) -> bool:
    """Tell whether only a second module fails, for want of an optional package, as black's blackd does."""
    has_extras = target.package and any("extra" in line for line in target.package.requires)
    is_second = failure.get("module") != target.modules.essential[0]
    return bool(is_second and (failure.get("is_rare") or (has_extras and failure.get("lacks_a_package"))))


def _driver_users(inventory: Inventory, packages: Sequence[InstalledPackage]) -> list[str]:
    binaries = (elf for package in packages for elf in package_binaries(inventory).get(package, ()))
    return [elf.path for elf in binaries if "libcuda.so.1" in elf.needed]


def _explain(inventory: Inventory, target: _Import, answer: Answer, failure: Mapping[str, Any]) -> Finding:
    raisers = raisers_of(inventory, failure)
    raiser = raisers[-1] if raisers else target.package
    about = [package for package in involved_in(inventory, failure)[-1:] if package is not raiser]
    places = [*([f"raised in {raiser}"] if raiser else []), *(f"about {package}" for package in about)]
    error = f"{failure['step']} fails: {failure['error']}"
    summary = error + (f" ({', '.join(places)})" if places else "")

    who = str(raiser or target.modules.essential[0])
    text = "\n".join([failure["error"], *failure["messages"]])
    known = explain(inventory, who, Answer(None, text, "", ""), "")
    if known.status == SKIPPED:
        return known._replace(summary=last_lines(summary), output=answer.output)
    if raiser and _is_for_another_torch(inventory, raiser):
        known = built_for_another_torch(inventory, raiser, "its release goes with another")
    elif not known.remedy and not known.fixes:
        known = _without_known_cause(inventory, target, failure, text)
    lacks_system_library = "shared object file" in text and not known.about_cuda
    fixes = (*known.fixes, *(_system_fixes(inventory, target, raisers) if lacks_system_library else ()))
    repairable = inventory.stack and not known.about_cuda and (fixes or not lacks_system_library)
    return known._replace(
        summary=last_lines("\n".join(filter(None, [summary, known.summary]))),
        remedy="\n".join(filter(None, [known.remedy, REPAIR if repairable else ""])),
        fixes=fixes,
        status=FAILED,
        output=answer.output,
        origin=IMAGE if known.summary else origin_of(failure["error"], answer.status),
        cause=last_lines(error),
    )


def _is_for_another_torch(inventory: Inventory, package: InstalledPackage) -> bool:
    installed = inventory.packages.get("torch")
    release = installed and companion_release(package.name, installed.version)
    # Several series of torchcodec suit one torch, so only its symbols tell.
    return (
        bool(release)
        and package.name != "torchcodec"
        and minor_release(str(release)) != minor_release(package.version)
    )


def _without_known_cause(
    inventory: Inventory, target: _Import, failure: Mapping[str, Any], text: str
) -> Finding:
    absent = failure.get("absent") or ""
    if absent in PACKAGE_OF_MODULE or (absent and "." not in absent and failure["frames"]):
        package = package_of_module(absent)
        entry = Fix("package", package)
        if absent in PACKAGE_OF_MODULE:
            remedy = f"Install the package that has {absent}. In the spec:\n  packages: [{package}]"
            return Finding("", remedy, (entry, pip("install", "--no-cache-dir", package)))
        remedy = f"Install the package that has {absent}, probably:\n  packages: [{package}]"
        return Finding("", remedy, (entry,))
    if absent and not failure["frames"]:
        return Finding("", "Correct the name, or install it, or `copy` it into the `workdir`.")
    if "Network is unreachable" in text:
        name = target.package.name if target.package else target.modules.essential[0]
        return Finding(
            "",
            "It uses the network when imported. Fetch what it wants in a `run` step, into a folder that all "
            f"can read. If your containers have a network:\n  accept: {{import.{name}: it downloads a file}}",
        )
    return Finding("", "" if inventory.stack else "Install releases of the packages named that agree.")


def _system_fixes(inventory: Inventory, target: _Import, raisers: Sequence[InstalledPackage]) -> list[Fix]:
    """List the OS packages that the rest of the import would ask for, one build at a time."""
    reached = inventory.with_dependencies([*filter(None, [target.package]), *raisers])
    packages = (system_package(name) for _, owner, name in missing_libraries(inventory) if owner in reached)
    return [apt(package) for package in packages if package]
