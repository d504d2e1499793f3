"""The files tier's checks that every binary's libraries and symbols can be found."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from typing import Iterator

from .. import fixes
from ..components import DRIVER_LIBRARY, identify
from ..diagnosis import SYSTEM_PACKAGES, missing_library
from ..elf import Damaged, Elf, is_native, read_elf
from ..inventory import Inventory, is_gpu_package
from ..loader import entries_offering, resolve
from ..packages import Package, normalise
from ..results import WARNING, Check, Finding, conclude

# Only plug-ins link these: TensorRT, MPI and other cluster fabrics, other vendors' GPUs, and media back ends.
_OPTIONAL_LIBRARIES = re.compile(
    r"lib(nvinfer|nvonnxparser|nvparsers|tensorrt|mpi|open-(pal|rte)|oshmem|pmi|uc[cmpst]\b|fabric|ibverbs|rdmacm|mlx5"
    r"|nccl_ep|efa|gdrapi|doca|cutensor|amdhip|hip|roc|hsa|sycl|ze_|OpenCL|tbb|sox|av(codec|device|filter|format|util)|sw(scale|resample))"
)
_OPTIONAL_FILES = re.compile(
    r"/numba/np/ufunc/omppool|/cupy(_backends|x)?/.*(cudnn|nccl|cusparselt|cutensor)|/(Qt\d?|qt)/|/(tests?|stubs)/"
    r"|/bitsandbytes/|/torch/bin/|/lib-dynload/|/nsight|/cuda-gdb|/pkgs/|/sysroot/"
)


def _is_optional(path: str, elf: Elf) -> bool:
    inside = path.rpartition("-packages")[2]
    return bool(_OPTIONAL_FILES.search(inside)) or any(_OPTIONAL_LIBRARIES.match(name) for name in elf.needed)


@lru_cache(maxsize=None)
def _read_binaries(inventory: Inventory) -> tuple[list[tuple[Elf, Package | None]], list[Finding]]:
    """Every binary that something may load, and the damaged ones."""
    # conda's solver answers for conda's own system libraries.
    owners: dict[str, Package | None] = {
        path: package
        for path, package in inventory.binaries.items()
        if not package.conda or "-packages/" in path or identify(path)
    }
    owners.update(dict.fromkeys(inventory.loose_binaries()))
    owners.update({library.path: library.owner for library in inventory.stack_libraries()})
    binaries, damaged = [], []
    for path, owner in owners.items():
        if is_native(path) or (identify(path) and os.path.isfile(path)):
            try:
                elf = read_elf(path)
            except Damaged as error:
                if not _OPTIONAL_FILES.search(path.rpartition("-packages")[2]):
                    fix = (fixes.reinstall(owner.name, owner.version),) if owner and not owner.conda else ()
                    damaged.append(Finding(f"{path} is damaged: {error}", f"Reinstall {owner or 'it'}.", fix))
            else:
                if not _is_optional(path, elf):
                    binaries.append((elf, owner))
    return binaries, damaged


def check_needs(inventory: Inventory) -> Check:
    binaries, damaged = _read_binaries(inventory)
    offered: dict[str, set[str]] = {}
    for path, package in inventory.binaries.items():
        if os.path.exists(path):
            offered.setdefault(os.path.basename(path), set()).add(package.name)
    for elf, owner in binaries:
        if owner:
            offered.setdefault(elf.soname, set()).add(owner.name)
    elsewhere = {os.path.basename(path) for path in inventory.walked if "-packages/" in path}
    # A wheel may ship one build for each CUDA or FFmpeg release, and try them in turn.
    variants = Counter(_without_digits(elf.path) for elf, _ in binaries)

    findings = {}
    for elf, owner in binaries:
        for name in elf.needed:
            if name in findings or DRIVER_LIBRARY.match(name) or resolve(name, elf):
                continue
            if _is_preloaded(name, owner, offered.get(name, set())) or (
                not owner and "-packages/" in elf.path and name in elsewhere
            ):
                continue
            if owner and not is_gpu_package(owner.name) and variants[_without_digits(elf.path)] > 1:
                continue
            finding = missing_library(inventory, elf.path, name)
            # A program that is no part of the GPU stack may get its libraries from a wrapper script.
            unrelated = not owner and not inventory.stack and not any(map(identify, [elf.path, *elf.needed]))
            # Frameworks gain plug-ins faster than the table does, and the load tier tries what is essential.
            new_plug_in = owner and is_gpu_package(owner.name) and not (identify(name) or name in SYSTEM_PACKAGES)
            findings[name] = finding._replace(status=WARNING) if unrelated or new_plug_in else finding
    return conclude(
        "files.needs",
        [*damaged, *findings.values()],
        f"{len(binaries)} binaries find every library that they need",
    )


def _without_digits(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _is_preloaded(name: str, owner: Package | None, providers: set[str]) -> bool:
    """Whether an import will have loaded it by then, as `import torch` does for torchvision."""
    if owner is None:
        return False
    if name not in SYSTEM_PACKAGES:
        return bool(providers)
    # An unrelated wheel's private copy of a system library is there only by luck.
    required = {normalise(re.split(r"[^\w.-]", requirement)[0]) for requirement in owner.requires}
    return bool(providers & {owner.name, *required})


def check_symbols(inventory: Inventory) -> Check:
    binaries, _ = _read_binaries(inventory)
    findings: dict[str, Finding] = {}
    for elf, owner in binaries:
        if owner or inventory.stack or any(map(identify, [elf.path, *elf.needed])):
            try:
                for provider, what in _unresolved(inventory, elf):
                    findings.setdefault(provider, _too_old(inventory, elf, provider, what))
            except Damaged as error:
                summary = f"{elf.path}, or a library that it needs, is damaged: {error}"
                findings[elf.path] = Finding(summary, f"Reinstall {owner or 'it'}.")
    return conclude("files.symbols", findings.values(), "every CUDA symbol and symbol version resolves")


@lru_cache(maxsize=None)
def _exports(path: str) -> set[str]:
    return read_elf(path).exports()


@lru_cache(maxsize=None)
def _versions(path: str) -> set[str]:
    return read_elf(path).versions_defined()


def _provider(inventory: Inventory, elf: Elf, name: str) -> str | None:
    identity = identify(name)
    own = [library.path for library in inventory.copies_of(identity) if library.owner] if identity else []
    found = resolve(name, elf)
    # An import preloads the wheel's copy, which then wins over one that only the loader's cache knows.
    return own[0] if own and (not found or (found not in own and not entries_offering(found))) else found


def _unresolved(inventory: Inventory, elf: Elf) -> Iterator[tuple[str, str]]:
    """Each library that is too old for this binary, and what it lacks."""
    needs = elf.versions_needed().values()
    providers = {name: _provider(inventory, elf, name) for name, _ in needs if not DRIVER_LIBRARY.match(name)}
    for name, version in needs:
        provider = providers.get(name)
        if provider and _versions(provider) and version not in _versions(provider):
            yield provider, f"version {version}"
    cuda = {name: provider for name, provider in providers.items() if provider and identify(name)}
    for symbol, name in elf.imports().items() if cuda else ():
        if name in cuda and symbol not in _exports(cuda[name]):
            yield cuda[name], f"the symbol {symbol}"


def _too_old(inventory: Inventory, elf: Elf, provider: str, what: str) -> Finding:
    summary = f"{elf.path} needs {what}, which {provider} lacks"
    owner, name = inventory.binaries.get(provider), identify(provider)
    entries = entries_offering(provider)
    if entries and not owner:
        return Finding(
            summary, f"Take {entries[0]} out of LD_LIBRARY_PATH.", tuple(map(fixes.unlist, entries))
        )
    if owner and name:
        upgrade = fixes.pip(
            "install",
            "--no-cache-dir",
            "--upgrade",
            "--no-deps",
            f"{owner.name}=={owner.version.split('.')[0]}.*",
        )
        return Finding(summary, f"Upgrade {owner.name}: {owner.version} is too old.", (upgrade,))
    return Finding(
        summary, "Use a newer release of that library or a newer base, or an older build of the binary."
    )
