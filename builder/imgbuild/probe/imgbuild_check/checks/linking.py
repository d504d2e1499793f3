"""The files tier's checks that every binary's libraries and symbols can be found."""

from __future__ import annotations

from functools import lru_cache
from typing import Iterator

from imgbuild.nvidia.libraries import DRIVER_LIBRARY, identify

from .. import fixes
from ..binaries import exports, is_plug_in, missing_libraries, package_binaries, read_binaries, uses_cuda
from ..diagnosis import missing_library
from ..elf import Damaged, Elf, read_elf
from ..inventory import Inventory, is_gpu_package
from ..loader import entries_offering, resolve
from ..packages import InstalledPackage
from ..results import FAILED, WARNING, Check, Finding, conclude
from ..system_packages import system_package


def check_needs(inventory: Inventory) -> Check:
    binaries = read_binaries(inventory)
    findings: dict[tuple[str, str], Finding] = {}
    for path, owner, error in binaries.damaged:
        fix = (fixes.reinstall(owner.name, owner.version),) if owner and not owner.conda else ()
        status = FAILED if owner is None or is_gpu_package(owner.name) else WARNING
        findings[path, status] = Finding(
            f"{path} is damaged: {error}", f"Reinstall {owner or 'it'}.", fix, status
        )
    for elf, owner, name in missing_libraries(inventory):
        # Frameworks gain plug-ins faster than the table does, and the other tiers try what is essential.
        is_known = owner is None or identify(name) or system_package(name)
        is_fault = is_known and (identify(name) or not _mostly_loads(inventory, owner))
        status = _severity(inventory, elf, owner) if is_fault else WARNING
        findings.setdefault(
            (name, status), missing_library(inventory, elf.path, name)._replace(status=status)
        )
    healthy = f"{len(binaries.readable)} binaries find every library that they need"
    return conclude("files.needs", findings.values(), healthy)


def _mostly_loads(inventory: Inventory, owner: InstalledPackage | None) -> bool:
    """Tell whether most of a package's CUDA code loads all the same, as when a format's plug-in does not."""
    if owner is None or is_gpu_package(owner.name):
        return False
    broken = {binary for binary, _, _ in missing_libraries(inventory)}
    own = [binary in broken for binary in package_binaries(inventory)[owner] if uses_cuda(binary)]
    return 2 * sum(own) < len(own)


def _severity(inventory: Inventory, elf: Elf, owner: InstalledPackage | None) -> str:
    """Judge a binary that cannot load. If an import needs it, that import's own check fails."""
    if uses_cuda(elf):
        return FAILED
    if owner is None:
        # A spec put it on a search path. In other people's images, a wrapper may bring its libraries.
        return WARNING if inventory.walked else FAILED
    return FAILED if is_gpu_package(owner.name) else WARNING


def check_symbols(inventory: Inventory) -> Check:
    findings: dict[tuple[str, str], Finding] = {}
    for elf, owner in read_binaries(inventory).readable:
        if (owner or not inventory.walked or uses_cuda(elf)) and not is_plug_in(elf):
            status = _severity(inventory, elf, owner)
            try:
                for provider, what in _unresolved(inventory, elf):
                    finding = _too_old(inventory, elf, provider, what)
                    finding = finding._replace(status=status, about_cuda=identify(provider) is not None)
                    findings.setdefault((provider, status), finding)
            except Damaged as error:
                summary = f"{elf.path}, or a library that it needs, is damaged: {error}"
                findings[elf.path, status] = Finding(summary, f"Reinstall {owner or 'it'}.", status=status)
    return conclude("files.symbols", findings.values(), "every CUDA symbol and symbol version resolves")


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
        if name in cuda and symbol not in exports(cuda[name]):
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
