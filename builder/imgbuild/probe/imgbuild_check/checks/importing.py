"""The import tier: what the spec asks for must import."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from imgbuild.frameworks import torch

from .. import fixes
from ..binaries import missing_libraries, package_binaries
from ..diagnosis import built_for_another_torch, explain
from ..host_faults import AS_ITS_USER, NOT_PERMITTED
from ..imports import Imports, Target
from ..inventory import Inventory
from ..packages import InstalledPackage
from ..process import Answer, last_lines
from ..results import FAILED, PASSED, SKIPPED, WARNING, Check, Finding, Fix, conclude
from ..system_packages import system_package
from ..tracebacks import failure_of, involved_in, raisers_of, wants_a_driver

_PACKAGE_OF_MODULE = {
    "pkg_resources": "setuptools<81",
    "distutils": "setuptools",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "google.protobuf": "protobuf",
    "google": "protobuf",
    "dateutil": "python-dateutil",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
}
REPAIR = "`imgbuild build --repair` looks for older dependencies with which it works."


def check_import(imports: Imports, check_id: str) -> Check:
    inventory, target = imports.inventory, imports.targets[check_id]
    essential, doubtful = target.modules
    if not essential:
        return Check(check_id, SKIPPED, f"{target.package} has no module")
    answer = imports.answer(check_id)
    if wants_a_driver(answer):
        reason = failure_of(answer)["error"]
        # With a placeholder in the driver's place, the rest of the import can still show a fault.
        users = _driver_users(inventory, involved_in(inventory, failure_of(answer)))
        answer = imports.run(target, essential, users) if users else answer
        failure = failure_of(answer)
        if wants_a_driver(answer) or not re.match("(Import|ModuleNotFound)Error", failure.get("error", "")):
            return Check(check_id, SKIPPED, f"it needs NVIDIA's driver, which is not here: {reason}")
    if failure := failure_of(answer):
        if inventory.as_stranger and NOT_PERMITTED.search(failure["error"]):
            return Check(check_id, SKIPPED, last_lines(failure["error"]), AS_ITS_USER)
        finding = _explain(inventory, target, answer, failure)
        if _is_for_an_extra(target, failure) or not (target.promised or "shared object" in failure["error"]):
            finding = finding._replace(status=WARNING)
        involved = involved_in(inventory, failure)
        return conclude(check_id, [finding], "")._replace(involved=tuple(it.name for it in involved))
    if doubtful and (failure := failure_of(imports.run(target, doubtful))):
        summary = (
            f"{target.package} imports, but not a loose module of it: {failure['step']}: {failure['error']}"
        )
        return Check(check_id, WARNING, last_lines(summary), "If you use that module, list it in `imports`.")
    shown = ", ".join([*essential[:3], *["..."] * (len(essential) > 3)])
    return Check(
        check_id, PASSED, f"import {shown}" + (f" ({target.package.version})" if target.package else "")
    )


def _is_for_an_extra(target: Target, failure: Mapping[str, Any]) -> bool:
    """Tell whether only a second module fails, for want of an optional package, as black's blackd does."""
    has_extras = target.package and any("extra" in line for line in target.package.requires)
    is_second = failure.get("module") != target.modules.essential[0]
    return bool(has_extras and is_second and failure.get("lacks_a_package"))


def _driver_users(inventory: Inventory, packages: Sequence[InstalledPackage]) -> list[str]:
    binaries = (elf for package in packages for elf in package_binaries(inventory).get(package, ()))
    return [elf.path for elf in binaries if "libcuda.so.1" in elf.needed]


def _explain(inventory: Inventory, target: Target, answer: Answer, failure: Mapping[str, Any]) -> Finding:
    raisers = raisers_of(inventory, failure)
    raiser = raisers[-1] if raisers else target.package
    about = [package for package in involved_in(inventory, failure)[-1:] if package is not raiser]
    places = [*([f"raised in {raiser}"] if raiser else []), *(f"about {package}" for package in about)]
    summary = f"{failure['step']} fails: {failure['error']}" + (f" ({', '.join(places)})" if places else "")

    who = str(raiser or target.modules.essential[0])
    text = "\n".join([failure["error"], *failure["messages"]])
    cause = explain(inventory, who, Answer(None, text, "", ""), "")
    if cause.status == SKIPPED:
        return cause._replace(summary=last_lines(summary), output=answer.output)
    if raiser and _is_for_another_torch(inventory, raiser):
        cause = built_for_another_torch(inventory, raiser, "its release goes with another")
    elif not cause.remedy and not cause.fixes:
        cause = _without_known_cause(inventory, failure, text)
    lacks_system_library = "shared object file" in text and not cause.about_cuda
    repairable = inventory.stack and not lacks_system_library and not cause.about_cuda
    return cause._replace(
        summary=last_lines("\n".join(filter(None, [summary, cause.summary]))),
        remedy="\n".join(filter(None, [cause.remedy, REPAIR if repairable else ""])),
        fixes=(*cause.fixes, *(_system_fixes(inventory, target, raisers) if lacks_system_library else ())),
        status=FAILED,
        output=answer.output,
    )


def _is_for_another_torch(inventory: Inventory, package: InstalledPackage) -> bool:
    installed = inventory.packages.get("torch")
    release = installed and torch.companion_release(package.name, installed.version)
    # Several series of torchcodec suit one torch, so only its symbols tell.
    return (
        bool(release)
        and package.name != "torchcodec"
        and (str(release).split(".")[:2] != package.version.split(".")[:2])
    )


def _without_known_cause(inventory: Inventory, failure: Mapping[str, Any], text: str) -> Finding:
    absent = failure.get("absent") or ""
    if absent in _PACKAGE_OF_MODULE or (absent and "." not in absent and failure["frames"]):
        package = _PACKAGE_OF_MODULE.get(absent, absent.replace("_", "-"))
        if absent in _PACKAGE_OF_MODULE:
            remedy = f"Install the package that has {absent}. In the spec:\n  packages: [{package}]"
            return Finding("", remedy, (fixes.pip("install", "--no-cache-dir", package),))
        return Finding("", f"Install the package that has {absent}, probably:\n  packages: [{package}]")
    if absent and not failure["frames"]:
        return Finding("", "Correct the name, or install it, or `copy` it into the `workdir`.")
    if "Network is unreachable" in text:
        return Finding(
            "", "It uses the network when imported. Fetch what it wants in a `run` step, or `accept` it."
        )
    return Finding("", "" if inventory.stack else "Install releases of the packages named that agree.")


def _system_fixes(inventory: Inventory, target: Target, raisers: Sequence[InstalledPackage]) -> list[Fix]:
    """List the OS packages that the rest of the import would ask for, one build at a time."""
    reached = inventory.with_dependencies([*filter(None, [target.package]), *raisers])
    packages = (system_package(name) for _, owner, name in missing_libraries(inventory) if owner in reached)
    return [fixes.apt(package) for package in packages if package]
