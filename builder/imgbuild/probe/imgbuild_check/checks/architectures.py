"""Which GPUs the stack has code for."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

from imgbuild.frameworks import compiles_at_run_time, framework_of
from imgbuild.nvidia.gpus import ARCHITECTURES, can_target, gpu_number
from imgbuild.nvidia.libraries import identify
from imgbuild.nvidia.releases import numbers

from ..elf import Damaged, is_native, read_elf
from ..fatbin import NATIVE, PTX, UNSUPPORTED, VERDICTS, Container, read_containers, verdict
from ..inventory import Inventory
from ..results import FAILED, WARNING, Check, Finding, conclude

# Kepler is left out: no release of a framework that the probe knows runs on it.
_GPUS = [row.number for row in ARCHITECTURES if row.number >= 50]


@lru_cache(maxsize=None)
def _read_code(inventory: Inventory) -> tuple[dict[str, Counter[Container]], list[Finding]]:
    """Return the kernels of each framework and essential library, and the files that could not be read."""
    owners = {
        path: str(package)
        for path, package in inventory.binaries.items()
        if framework_of(package.name) and not identify(path)
    }
    for library in inventory.stack_libraries():
        if library.name.library.has_kernels:
            owners[library.path] = str(library.owner or f"{library.name.library.name} {library.name.major}")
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


def worst_verdict(inventory: Inventory, gpu: int) -> tuple[str, str]:
    """Return the stack's verdict for a GPU, and the package that decides it."""
    major = inventory.cuda_major() or 0
    verdicts = [(verdict(containers, gpu), owner) for owner, containers in _read_code(inventory)[0].items()]
    dropped = [row.number for row in ARCHITECTURES if row.last_cuda and numbers(row.last_cuda)[0] < major]
    verdicts.append((UNSUPPORTED if gpu <= max(dropped, default=0) else NATIVE, f"CUDA {major}"))
    if cuda := compilers_cuda(inventory):
        verdicts.append((NATIVE if can_target(cuda, gpu) else UNSUPPORTED, f"the compiler of CUDA {cuda}"))
    return max(verdicts, key=lambda pair: VERDICTS.index(pair[0]))


def compilers_cuda(inventory: Inventory) -> str | None:
    """Return the CUDA minor release with which the stack compiles kernels when it runs, if it does."""
    if not compiles_at_run_time(inventory.packages):
        return None
    wheels = (it.owner.version for it in inventory.main_libraries("nvrtc") if it.is_wheel and it.owner)
    version = inventory.stack.cuda if inventory.stack else next(wheels, "")
    return ".".join(version.split(".")[:2]) or None


def gpu_verdicts(inventory: Inventory) -> dict[str, str]:
    if not _read_code(inventory)[0] and not inventory.cuda_major():
        return {}
    wanted = map(gpu_number, inventory.stack.required_gpus) if inventory.stack else []
    return {f"sm_{gpu}": worst_verdict(inventory, gpu)[0] for gpu in sorted({*_GPUS, *wanted})}


def check_architectures(inventory: Inventory) -> Check:
    code, damaged = _read_code(inventory)
    findings = list(damaged)
    verdicts = gpu_verdicts(inventory)
    for name in inventory.stack.required_gpus if inventory.stack else ():
        kind, owner = worst_verdict(inventory, gpu_number(name))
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
