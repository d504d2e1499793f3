"""The files tier's checks that every binary's libraries and symbols can be found."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from typing import Iterator

from imgbuild.frameworks.plugins import is_optional_file, is_optional_library, variant_of
from imgbuild.nvidia.libraries import DRIVER_LIBRARY, identify

from .. import fixes
from ..diagnosis import SYSTEM_PACKAGES, missing_library
from ..elf import Damaged, Elf, is_native, read_elf
from ..inventory import Inventory, is_gpu_package
from ..loader import entries_offering, is_shared_object, resolve
from ..packages import InstalledPackage, normalise
from ..results import FAILED, WARNING, Check, Finding, conclude

# What a search of the file system turns up, and no program loads as it stands. bitsandbytes picks one of its
# builds by more than the digits in their names.
_NOT_LOADED = re.compile(r"/(stubs|lib-dynload|pkgs|sysroot|bitsandbytes)/|/nsight|/cuda-gdb")


def _is_plug_in(elf: Elf) -> bool:
    optional = (name for name in elf.needed if is_optional_library(name))
    return is_shared_object(elf.path) and any(not resolve(name, elf) for name in optional)


def _uses_cuda(elf: Elf) -> bool:
    return any(map(identify, [elf.path, *elf.needed]))


@lru_cache(maxsize=None)
def _read_binaries(inventory: Inventory) -> tuple[list[tuple[Elf, InstalledPackage | None]], list[Finding]]:
    """List every binary that something may load, and the damaged ones."""
    # conda's solver answers for conda's own system libraries.
    owners: dict[str, InstalledPackage | None] = {
        path: package
        for path, package in inventory.binaries.items()
        if not package.conda or "-packages/" in path or identify(path)
    }
    owners.update(dict.fromkeys(inventory.loose_binaries()))
    owners.update({library.path: library.owner for library in inventory.stack_libraries()})
    # Of what only a search turns up, programs count, and libraries that use CUDA, but not other environments.
    strays = [
        path
        for path in inventory.unowned(inventory.walked)
        if path not in owners and "-packages/" not in path
    ]
    binaries, damaged = [], []
    for path in [*owners, *strays]:
        owner = owners.get(path)
        in_package = path.rpartition("-packages")[2]
        if is_optional_file(in_package) or _NOT_LOADED.search(in_package):
            continue
        if not (is_native(path) or (identify(path) and os.path.isfile(path))):
            continue
        try:
            elf = read_elf(path)
        except Damaged as error:
            if path in owners:
                fix = (fixes.reinstall(owner.name, owner.version),) if owner and not owner.conda else ()
                damaged.append(Finding(f"{path} is damaged: {error}", f"Reinstall {owner or 'it'}.", fix))
            continue
        if not _is_plug_in(elf) and (path in owners or _uses_cuda(elf) or not is_shared_object(path)):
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
    # A wheel may ship one build for each CUDA or FFmpeg release, and try them in turn.
    variants = Counter(variant_of(elf.path) for elf, _ in binaries)

    findings: dict[tuple[str, str], Finding] = {}
    for elf, owner in binaries:
        is_variant = owner and not is_gpu_package(owner.name) and variants[variant_of(elf.path)] > 1
        for name in elf.needed:
            if DRIVER_LIBRARY.match(name) or resolve(name, elf) or _is_preloaded(name, owner, offered):
                continue
            if not is_variant or name in SYSTEM_PACKAGES:
                status = _severity(inventory, elf, owner, name)
                findings.setdefault(
                    (name, status), missing_library(inventory, elf.path, name)._replace(status=status)
                )
    healthy = f"{len(binaries)} binaries find every library that they need"
    return conclude("files.needs", [*damaged, *findings.values()], healthy)


def _severity(inventory: Inventory, elf: Elf, owner: InstalledPackage | None, missing: str) -> str:
    if owner is None:
        # In other people's images, a program apart from the GPU stack may get its libraries from a wrapper.
        return FAILED if _uses_cuda(elf) or not inventory.walked else WARNING
    # Frameworks gain plug-ins faster than the table does, and the load tier tries what is essential.
    is_known = identify(missing) or missing in SYSTEM_PACKAGES
    return WARNING if is_gpu_package(owner.name) and not is_known else FAILED


def _is_preloaded(name: str, owner: InstalledPackage | None, offered: dict[str, set[str]]) -> bool:
    """Tell whether an import will have loaded it by then, as `import torch` does for torchvision."""
    if owner is None:
        return False
    providers = offered.get(name, set())
    if name not in SYSTEM_PACKAGES:
        return bool(providers)
    # An unrelated wheel's private copy of a system library is there only by luck.
    required = {normalise(re.split(r"[^\w.-]", requirement)[0]) for requirement in owner.requires}
    return bool(providers & {owner.name, *required})


def check_symbols(inventory: Inventory) -> Check:
    binaries, _ = _read_binaries(inventory)
    findings: dict[str, Finding] = {}
    for elf, owner in binaries:
        if owner or not inventory.walked or _uses_cuda(elf):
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
    """Yield each library that is too old for this binary, and what it lacks."""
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
