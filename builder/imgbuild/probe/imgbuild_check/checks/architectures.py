"""Which GPUs the stack has code for."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

from ..components import identify
from ..elf import Damaged, is_native, read_elf
from ..fatbin import NATIVE, PTX, UNSUPPORTED, VERDICTS, Container, read_containers, verdict
from ..frameworks import framework_of
from ..inventory import Inventory
from ..results import FAILED, WARNING, Check, Finding, conclude

GPUS = (50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 107, 110, 120, 121)
_OLDEST_GPU = {13: 75}
"""CUDA 13 dropped Maxwell, Pascal and Volta."""
_ESSENTIAL = ("cublas", "cudnn", "curand", "cusolver", "cusparse")
"""cuFFT keeps its kernels elsewhere. The others, such as cuSPARSELt, are optional on GPUs that they lack."""


@lru_cache(maxsize=None)
def _read_code(inventory: Inventory) -> tuple[dict[str, Counter[Container]], list[Finding]]:
    """The kernels of each framework and essential library, and the files that could not be read."""
    owners = {
        path: str(package)
        for path, package in inventory.binaries.items()
        if framework_of(package.name) and not identify(path)
    }
    for library in inventory.stack_libraries():
        if library.name.component.name in _ESSENTIAL:
            owners[library.path] = str(library.owner or f"{library.name.component.name} {library.name.major}")
    code: dict[str, Counter[Container]] = {}
    damaged = []
    for path, owner in owners.items():
        try:
            containers = read_containers(read_elf(path)) if is_native(path) else None
        except Damaged as error:
            damaged.append(Finding(f"{path} is damaged: {error}", f"Reinstall {owner}."))
            continue
        if containers:
            code.setdefault(owner, Counter()).update(containers)
    return code, damaged


def _worst(inventory: Inventory, gpu: int) -> tuple[str, str]:
    """The stack's verdict for a GPU, and the package that decides it."""
    major = inventory.cuda_major() or 0
    verdicts = [(verdict(containers, gpu), owner) for owner, containers in _read_code(inventory)[0].items()]
    verdicts.append((UNSUPPORTED if gpu < _OLDEST_GPU.get(min(major, 13), 0) else NATIVE, f"CUDA {major}"))
    return max(verdicts, key=lambda pair: VERDICTS.index(pair[0]))


def gpu_verdicts(inventory: Inventory) -> dict[str, str]:
    if not _read_code(inventory)[0] and not inventory.cuda_major():
        return {}
    wanted = [int(name[3:].rstrip("af")) for name in inventory.stack.gpus] if inventory.stack else []
    return {f"sm_{gpu}": _worst(inventory, gpu)[0] for gpu in sorted({*GPUS, *wanted})}


def check_architectures(inventory: Inventory) -> Check:
    code, damaged = _read_code(inventory)
    findings = list(damaged)
    verdicts = gpu_verdicts(inventory)
    for name in inventory.stack.gpus if inventory.stack else ():
        kind, owner = _worst(inventory, int(name[3:].rstrip("af")))
        if kind == UNSUPPORTED:
            remedy = (
                f"Use a release that is built for {name}, or take it out of the spec's gpus and tested_on."
            )
            findings.append(Finding(f"{owner} has no code for {name}", remedy, status=FAILED))
    if verdicts and set(verdicts.values()) == {UNSUPPORTED}:
        findings.append(
            Finding("no GPU is served by every package", "Use builds for one GPU.", status=WARNING)
        )
    groups = [
        f"{label}: {' '.join(name[3:] for name in verdicts if verdicts[name] == kind)}"
        for kind, label in ((NATIVE, "native sm"), (PTX, "PTX only"), (UNSUPPORTED, "unsupported"))
        if kind in verdicts.values()
    ]
    return conclude("files.architectures", findings, "; ".join(groups) if code else "no precompiled kernels")
