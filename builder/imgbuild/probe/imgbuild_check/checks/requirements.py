"""The check of declared requirements, which finds what `pip check` does."""

from __future__ import annotations

from imgbuild.frameworks import framework_of, torch
from imgbuild.nvidia.libraries import library_of_wheel

from .. import fixes
from ..imports import Imports
from ..packages import InstalledPackage
from ..process import ProcessRunner
from ..results import FAILED, SKIPPED, WARNING, Check, Finding, conclude

_ID = "files.requirements"


def check_requirements(imports: Imports, runner: ProcessRunner) -> Check:
    inventory = imports.inventory
    answer = runner.worker("workers.requirements.unmet")
    if answer.error or answer.value is None:
        reason = answer.error or "neither pip nor packaging is installed"
        return Check(_ID, SKIPPED, f"the requirements cannot be read: {reason}")
    overridden = inventory.stack.overridden if inventory.stack else ()
    findings = [
        _unmet(imports, inventory.packages[user], name, wanted)
        for user, name, wanted in answer.value
        # files.stack judges NVIDIA's libraries, which many images have from elsewhere than pip.
        if name not in overridden and not library_of_wheel(name)
    ]
    return conclude(_ID, findings, f"{len(inventory.packages)} packages have what they declare")


def _unmet(imports: Imports, user: InstalledPackage, name: str, wanted: str) -> Finding:
    inventory = imports.inventory
    have = inventory.packages.get(name)
    summary = f"{user} requires {name}{wanted}, and {have.version if have else 'none'} is installed"
    if have and framework_of(name):
        release = torch.companion_release(user.name, have.version) if name == "torch" else None
        if release:
            remedy = f"Use the release for {have}. In the spec:\n  packages: [{user.name}=={release}]"
            return Finding(summary, remedy, (fixes.reinstall(user.name, release),))
        return Finding(summary, f"Use a release of {user.name} for {have}. `imgbuild lock` finds one.")
    # Other people's images often work in spite of their metadata, and the imports show whether this one does.
    in_use = inventory.stack and not imports.loaded_files().isdisjoint(user.files)
    remedy = f"Install '{name}{wanted}'."
    if inventory.stack:
        remedy = f"List {user.name} under `packages`, which locks what it needs, and not in a `run` step."
    return Finding(summary, remedy, status=FAILED if in_use else WARNING)
