"""The environment's binaries, and the libraries that they need and cannot find."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from imgbuild.check.conventions import TORCH_LIBRARY, is_optional_file, is_optional_library, variant_of
from imgbuild.check.debian import system_package
from imgbuild.check.elf import Damaged, Elf, is_native, read_elf
from imgbuild.check.inventory import Inventory, is_gpu_package
from imgbuild.check.loader import is_shared_object, resolve
from imgbuild.check.nvidia import DRIVER_LIBRARY, identify
from imgbuild.check.packages import InstalledPackage

# What a search of the file system turns up, and no program loads as it stands.
_NOT_LOADED = re.compile(r"/(stubs|lib-dynload|pkgs|sysroot)/|/nsight|/cuda-gdb")


class Binaries(NamedTuple):
    readable: list[tuple[Elf, InstalledPackage | None]]
    damaged: list[tuple[str, InstalledPackage | None, Damaged]]


def uses_cuda(elf: Elf) -> bool:
    return any(map(identify, [elf.path, *elf.needed]))


def links_torch(elf: Elf) -> bool:
    return any(map(TORCH_LIBRARY.fullmatch, elf.needed))


def is_plug_in(elf: Elf) -> bool:
    optional = (name for name in elf.needed if is_optional_library(name))
    return is_shared_object(elf.path) and any(not resolve(name, elf) for name in optional)


@lru_cache(maxsize=None)
def read_binaries(inventory: Inventory) -> Binaries:
    """List every binary that something may load."""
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
    found = Binaries([], [])
    for path in [*owners, *strays]:
        in_package = path.rpartition("-packages")[2]
        if is_optional_file(in_package) or _NOT_LOADED.search(in_package):
            continue
        if not (is_native(path) or (identify(path) and os.path.isfile(path))):
            continue
        try:
            elf = read_elf(path)
        except Damaged as error:
            found.damaged.extend([(path, owners[path], error)] if path in owners else [])
            continue
        if path in owners or uses_cuda(elf) or not is_shared_object(path):
            found.readable.append((elf, owners.get(path)))
    return found


@lru_cache(maxsize=None)
def package_binaries(inventory: Inventory) -> dict[InstalledPackage, list[Elf]]:
    found: dict[InstalledPackage, list[Elf]] = {}
    for elf, owner in read_binaries(inventory).readable:
        if owner:
            found.setdefault(owner, []).append(elf)
    return found


@lru_cache(maxsize=None)
def linked_libraries(inventory: Inventory) -> dict[InstalledPackage, set[str]]:
    binaries = package_binaries(inventory)
    return {package: {name for elf in binaries[package] for name in elf.needed} for package in binaries}


@lru_cache(maxsize=None)
def _offers(inventory: Inventory) -> dict[str, dict[InstalledPackage, str]]:
    """Return the packages' files by every name under which a binary may ask for them."""
    found: dict[str, dict[InstalledPackage, str]] = {}
    for path, package in inventory.binaries.items():
        if os.path.exists(path):
            found.setdefault(os.path.basename(path), {})[package] = path
    for elf, owner in read_binaries(inventory).readable:
        if owner:
            found.setdefault(elf.soname, {})[owner] = elf.path
    return found


def provider(inventory: Inventory, elf: Elf, owner: InstalledPackage | None, name: str) -> str | None:
    """Find the library that a binary gets: the loader's, or one that an import will have loaded by then."""
    found = resolve(name, elf)
    if found or owner is None:
        return found
    offers = _offers(inventory).get(name, {})
    if system_package(name):
        # An unrelated wheel's private copy of a system library is there only by luck.
        offers = {it: path for it, path in offers.items() if it is owner or it.name in owner.needs()}
    return offers.get(owner) or next(iter(offers.values()), None)


@lru_cache(maxsize=None)
def missing_libraries(inventory: Inventory) -> list[tuple[Elf, InstalledPackage | None, str]]:
    """List each library that a binary cannot find, apart from plug-ins and builds for other releases."""
    binaries = [(elf, owner) for elf, owner in read_binaries(inventory).readable if not is_plug_in(elf)]
    variants = Counter(variant_of(elf.path) for elf, _ in binaries)
    missing = []
    for elf, owner in binaries:
        is_variant = owner and not is_gpu_package(owner.name) and variants[variant_of(elf.path)] > 1
        for name in elf.needed:
            if not DRIVER_LIBRARY.match(name) and not provider(inventory, elf, owner, name):
                missing += [(elf, owner, name)] if not is_variant or system_package(name) else []
    return missing


@lru_cache(maxsize=None)
def exports(path: str) -> set[str]:
    return read_elf(path).exports()
