"""Checks that the programs which the named packages start, and the libraries that they open, are there."""

from __future__ import annotations

import os
import shutil
from typing import Iterator

from imgbuild.check.binaries import package_binaries
from imgbuild.check.debian import own_suite, owners, unversioned
from imgbuild.check.diagnosis import apt
from imgbuild.check.frameworks import COMPILERS
from imgbuild.check.inventory import Inventory, is_gpu_package
from imgbuild.check.loader import cached_libraries
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.results import FAILED, WARNING, Check, Finding, conclude
from imgbuild.check.uses import INTERFACES, Use, find_uses, is_code

_MOST_BYTES = 32 << 20
"""Of a package's binaries, in which the names of libraries are looked for."""


def packages_to_read(inventory: Inventory) -> list[InstalledPackage]:
    """The frameworks and their compilers have checks of their own."""
    named = inventory.stack.named or () if inventory.stack else ()
    others = (inventory.packages[it] for it in named if it in inventory.packages and not is_gpu_package(it))
    return [it for it in others if it not in map(inventory.compilers.get, COMPILERS)]


def check_programs(inventory: Inventory) -> Check:
    known, libraries = owners(own_suite()), set(map(unversioned, cached_libraries()))
    needs = [
        (it, use) for it in packages_to_read(inventory) for use in _uses(inventory, it) if use.name in known
    ]
    findings = []
    for package, use in needs:
        is_library = use.name.endswith(".so")
        if not (use.name in libraries if is_library else shutil.which(use.name)):
            # Its other functions use CUDA, or the CPU.
            is_main = use.is_main and use.name not in INTERFACES
            who = str(package) if is_main else f"a part of {package}"
            verb = "opens" if is_library else "starts"
            summary = f"{who} {verb} {use.name}, which is not installed ({use.place})"
            findings.append(
                Finding(summary, "", (apt(known[use.name].package),), FAILED if is_main else WARNING)
            )
    names = ", ".join(sorted({use.name for _, use in needs}))
    healthy = f"the named packages find {names}" if needs else "the named packages need no program of the OS"
    return conclude("load.programs", findings, healthy)


def _uses(inventory: Inventory, package: InstalledPackage) -> list[Use]:
    files = {path.rpartition("-packages/")[2]: path for path in package.files}
    metadata = "".join(_text(path) for name, path in files.items() if name.endswith(".dist-info/METADATA"))
    head, _, body = metadata.partition("\n\n")
    summary = next((line[9:] for line in head.split("\n") if line.startswith("Summary: ")), "")
    modules = {name: _text(path) for name, path in files.items() if is_code(name)}
    return find_uses(package.name, f"{summary}\n{body}", modules, files, _opened(inventory, package))


def _opened(inventory: Inventory, package: InstalledPackage) -> Iterator[tuple[str, str]]:
    own = [elf for elf in package_binaries(inventory).get(package, ()) if ".libs/" not in elf.path]
    for elf in own if sum(it.size for it in own) <= _MOST_BYTES else ():
        for name in elf.strings(r"lib[\w+.-]+\.so(?:\.\d+)+") - {elf.soname, *elf.needed}:
            yield name, elf.path.rpartition("-packages/")[2]


def _text(path: str) -> str:
    if not os.path.isfile(path):
        return ""  # files.intact reports it.
    with open(path, encoding="utf-8", errors="replace") as stream:
        return stream.read()
