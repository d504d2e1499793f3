"""The versions of a stack, read from its files."""

from __future__ import annotations

import os
import sys
from typing import Any

from imgbuild.nvidia.releases import FAMILIES

from .checks.architectures import gpu_verdicts
from .inventory import Inventory


def read_facts(inventory: Inventory, *, guest: bool = False) -> dict[str, Any]:
    """Read the stack's versions and GPUs from its files.

    `guest` says that the running Python was brought along, and is not the image's.
    """
    stack, family = inventory.stack, FAMILIES.get(inventory.cuda_major() or 0)
    return {
        "cuda": _cuda_version(inventory),
        "cudnn": _version(inventory, "cudnn"),
        "python": None if guest else "{}.{}.{}".format(*sys.version_info),
        "driver": stack.driver if stack else family and family.driver,
        "gpus": gpu_verdicts(inventory),
        "packages": {name: inventory.packages[name].version for name in sorted(inventory.packages)},
    }


def _version(inventory: Inventory, component: str) -> str | None:
    for library in inventory.main_libraries(component):
        if library.is_wheel and library.owner:
            return library.owner.version
        return os.path.basename(library.path).partition(".so.")[2]
    return None


def _cuda_version(inventory: Inventory) -> str | None:
    """Find CUDA's version.

    No file names the toolkit's patch release, so the record gives it as long as cudart agrees.
    """
    runtime = _version(inventory, "cudart")
    minor = ".".join(runtime.split(".")[:2]) if runtime else None
    if inventory.stack and (minor is None or f"{inventory.stack.cuda}.".startswith(f"{minor}.")):
        return inventory.stack.cuda
    return minor
