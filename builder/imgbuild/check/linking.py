"""The files tier's checks of linking: every binary's libraries and symbols, and the loader's path."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from glob import escape, glob
from pathlib import Path
from typing import Iterator

from imgbuild.check.binaries import (
    exports,
    is_plug_in,
    missing_libraries,
    package_binaries,
    read_binaries,
    uses_cuda,
)
from imgbuild.check.debian import system_package
from imgbuild.check.diagnosis import delete, missing_library, pip, register, reinstall, unlist
from imgbuild.check.elf import Damaged, Elf, read_elf
from imgbuild.check.inventory import Inventory, is_gpu_package
from imgbuild.check.loader import (
    candidates,
    entries_offering,
    files_in,
    is_mounted,
    is_shared_object,
    path_entries,
    preloaded,
    resolve,
)
from imgbuild.check.nvidia import DRIVER_LIBRARY, identify
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.results import FAILED, WARNING, Check, Finding, conclude

_MOUNTED_LATER = re.compile(
    r"/usr/local/nvidia/|/\.singularity\.d/|/usr/lib/wsl/|/usr/local/cuda[\d.-]*/compat"
)
"""Where GKE, Apptainer, WSL and NVIDIA's images put the driver. These are empty or absent elsewhere."""
_DRIVER_NAMES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1")
_SMALLEST_DRIVER = 1 << 20
GPU_DEVICES = ["/dev/nvidiactl", "/dev/dxg"]


def check_needs(inventory: Inventory) -> Check:
    binaries = read_binaries(inventory)
    findings: dict[tuple[str, str], Finding] = {}
    for path, owner, error in binaries.damaged:
        fix = (reinstall(owner.name, owner.version),) if owner and not owner.conda else ()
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
        return Finding(summary, f"Take {entries[0]} out of LD_LIBRARY_PATH.", tuple(map(unlist, entries)))
    if owner and name:
        series = f"{owner.name}=={owner.version.split('.')[0]}.*"
        upgrade = pip("install", "--no-cache-dir", "--upgrade", "--no-deps", series)
        return Finding(summary, f"Upgrade {owner.name}: {owner.version} is too old.", (upgrade,))
    return Finding(
        summary, "Use a newer release of that library or a newer base, or an older build of the binary."
    )


def check_search_path(inventory: Inventory) -> Check:
    findings = [_judge_entry(inventory, entry) for entry in path_entries() if not _MOUNTED_LATER.match(entry)]
    return conclude("files.search-path", filter(None, findings), "LD_LIBRARY_PATH has no wrong entry")


def _judge_entry(inventory: Inventory, entry: str) -> Finding | None:
    def wrong(what: str, meant: str | None, status: str = FAILED) -> Finding:
        return Finding(
            f"LD_LIBRARY_PATH names {entry}, which {what}",
            f"Name the folder {meant} instead." if meant else "Correct that entry, or remove it.",
            (unlist(entry), *([register(meant)] if meant else [])),
            status,
        )

    if os.path.isfile(entry):
        return wrong("is a file", os.path.dirname(entry))
    if any(map(is_shared_object, files_in(entry))):
        return None
    if not os.path.isdir(entry):
        # Such as a path with another Python's version in it.
        tail = entry.rstrip("/").partition("-packages/")[2]
        folders = (os.path.dirname(library.path) for library in inventory.libraries)
        meant = next((folder for folder in folders if tail and folder.endswith(f"/{tail}")), None)
        return wrong(
            "does not exist", meant, FAILED if meant or "cudnn" in entry or "nvidia" in tail else WARNING
        )
    below = [path for depth in ("*", "*/*") for path in sorted(glob(f"{escape(entry)}/{depth}/lib*.so.*"))]
    meant = next((os.path.dirname(path) for path in below if identify(path)), None)
    if meant and not re.fullmatch(r"(/usr(/local)?)?/lib(64)?/?", entry):
        return wrong("holds no library", meant)
    return (
        wrong("holds no library", None, WARNING) if re.search("cud|nvidia", os.path.basename(entry)) else None
    )


def _is_device(path: str) -> bool:
    return Path(path).is_char_device()


def check_driver_files(inventory: Inventory) -> Check:
    reachable = [path for path in preloaded() if "/libcuda.so" in path]
    reachable += [path for name in _DRIVER_NAMES for path in candidates(name)]
    files: dict[str, list[str]] = {}
    for path in dict.fromkeys(filter(os.path.isfile, reachable)):
        files.setdefault(os.path.realpath(path), []).append(path)
    has_host_driver = inventory.in_image and any(map(is_mounted, files))
    findings = []
    for real, names in files.items():
        is_stub = "/stubs/" in real or (os.path.getsize(real) < _SMALLEST_DRIVER and "/wsl/" not in real)
        if inventory.in_image:
            # NVIDIA's toolkit itself activates an image's cuda-compat where that suits the host's driver.
            if is_mounted(real) or (has_host_driver and "/compat/" in real and not entries_offering(real)):
                continue
            if not (has_host_driver or is_stub or "/compat/" in real) and any(map(_is_device, GPU_DEVICES)):
                # gVisor shows no mount. A run without a GPU would find a baked-in one.
                summary = f"{names[0]} is not mounted, and is taken to be the host's driver"
                findings.append(Finding(summary, "Probe with `--gpus none` to be sure.", status=WARNING))
                continue
        elif not is_stub:
            continue
        entries = [entry for entry in entries_offering(real) if re.search("/(stubs|compat)", entry)]
        findings.append(
            Finding(
                f"{names[0]} is {'a stub of the' if is_stub else 'a baked-in'} driver on the loader's path, "
                "where it can hide the host's",
                f"Take {entries[0]} out of LD_LIBRARY_PATH. For linking, use LIBRARY_PATH or -L."
                if entries
                else "Delete it and run ldconfig. The host supplies the driver.",
                tuple(map(unlist, entries) if entries else map(delete, [*names, real])),
            )
        )
    return conclude("files.driver", findings, "no stub or baked-in driver is in the loader's reach")
