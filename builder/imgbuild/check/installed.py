"""The files tier's checks of what the installers recorded: versions, files, copies and requirements."""

from __future__ import annotations

import os
import re
from typing import Iterator

from imgbuild.check.conventions import companion_release, normalise
from imgbuild.check.diagnosis import pip, reinstall, same_library
from imgbuild.check.frameworks import framework_of
from imgbuild.check.importing import Imports
from imgbuild.check.inventory import InstalledLibrary, Inventory, is_gpu_package
from imgbuild.check.loader import is_shared_object
from imgbuild.check.nvidia import identify, library_of_wheel
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.process import ProcessRunner
from imgbuild.check.results import FAILED, SKIPPED, WARNING, Check, Finding, conclude

_STRAY = re.compile(r"-packages/(tests?|docs?|examples?|scripts|benchmarks?)/")
"""Top-level folders that careless wheels ship and nothing imports."""


def check_stack(inventory: Inventory) -> Check:
    """Check the GPU packages against the image's record, and against each other's pins."""
    findings = [*_changes(inventory), *_broken_pins(inventory)]
    if inventory.stack:
        return conclude(
            "files.stack", findings, f"the GPU packages are the locked ones, for CUDA {inventory.stack.cuda}"
        )
    if not inventory.frameworks and not inventory.stack_libraries():
        remedy = "If there should be one, check that the right Python is first on PATH."
        findings.append(Finding("found no CUDA library and no GPU framework", remedy, status=WARNING))
    found = ", ".join(
        [*map(str, inventory.frameworks.values()), f"{len(inventory.stack_libraries())} CUDA libraries"]
    )
    return conclude("files.stack", findings, f"found {found}")


def _changes(inventory: Inventory) -> Iterator[Finding]:
    if inventory.stack is None:
        return
    for name, version in inventory.stack.packages.items():
        now = inventory.packages.get(name)
        if is_gpu_package(name) and (now is None or now.version != version):
            yield Finding(
                f"{name} was locked at {version}, and is now {now.version if now else 'gone'}",
                "Install with -c /opt/imgbuild/constraints.txt, or change the version in a spec and lock it.",
                (reinstall(name, version),),
                # The constraints let a framework move within a range; its load check then judges it.
                WARNING if now and framework_of(name) else FAILED,
            )
    major = inventory.cuda_major()
    for name, package in inventory.packages.items():
        family = re.search(r"-cu(\d+)$", name)
        if library_of_wheel(name) and name not in inventory.stack.packages:
            # From CUDA 13 on, most names have no suffix.
            differs = int(family[1]) != major if family else (major or 0) < 13
            if differs and any(map(identify, package.files)):
                yield Finding(
                    f"{package} is for another CUDA than this image's {major}",
                    "Uninstall it with the package that brought it, and use a build for this CUDA.",
                )


def _broken_pins(inventory: Inventory) -> Iterator[Finding]:
    for package in inventory.frameworks.values():
        for requirement in package.requires:
            pin = re.match(r"(nvidia[\w-]+) *\(?== *([\d.]+)\)? *(;|$)", requirement)
            have = inventory.packages.get(normalise(pin[1])) if pin else None
            if pin and have and have.version != pin[2] and not re.search("extra|Windows|win32", requirement):
                yield Finding(
                    f"{package} was built with {have.name} {pin[2]}, and {have.version} is installed",
                    f"Install {have.name}=={pin[2]}.",
                    (reinstall(have.name, pin[2]),),
                    WARNING,
                )


def _is_code(path: str) -> bool:
    return (path.endswith(".py") or is_shared_object(path)) and not _STRAY.search(path)


def _only_marks_a_package(path: str) -> bool:
    """Tell whether a shared file does no more than mark a package.

    The wheels of a namespace share its __init__.py, and differ at most in comments.
    """
    if not path.endswith("/__init__.py") or not os.path.isfile(path):
        return False
    with open(path, errors="replace") as stream:
        code = re.sub(r"#.*", "", stream.read(4096)).strip()
    return not code or "extend_path" in code or "declare_namespace" in code


def check_owners(imports: Imports) -> Check:
    inventory = imports.inventory
    first: dict[str, InstalledPackage] = {}
    clashes: dict[tuple[InstalledPackage, InstalledPackage], list[str]] = {}
    for package in inventory.packages.values():
        for path, recorded in package.files.items():
            other = first.setdefault(path, package)
            digests = {recorded.digest, other.files[path].digest}
            if len(digests - {""}) > 1 and _is_code(path) and not _only_marks_a_package(path):
                clashes.setdefault((other, package), []).append(path)
    findings = [
        _clash(inventory, pair, paths, harmless=not _matters(imports, pair, paths))
        for pair, paths in clashes.items()
    ]
    return conclude(
        "files.owners",
        findings,
        f"{len(first)} files of {len(inventory.packages)} packages have one owner each",
    )


def _matters(imports: Imports, pair: tuple[InstalledPackage, InstalledPackage], paths: list[str]) -> bool:
    """Tell whether a clash is in the GPU stack, or in a file that an import loads."""
    in_a_folder = any("/" in path.rpartition("-packages/")[2] for path in paths)
    if in_a_folder and any(is_gpu_package(package.name) for package in pair):
        return True
    return not imports.loaded_files().isdisjoint(paths)


def _clash(
    inventory: Inventory, pair: tuple[InstalledPackage, InstalledPackage], paths: list[str], *, harmless: bool
) -> Finding:
    locked = inventory.stack.packages if inventory.stack else {}
    wanted = [p for p in pair if p in inventory.frameworks.values() or locked.get(p.name) == p.version]
    example = min(paths, key=lambda path: not is_shared_object(path))
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    summary = f"{pair[0]} and {pair[1]} both own {example}{more}, with different contents"
    if harmless:
        return Finding(
            summary, "No import loads it. If your code does, keep only one of them.", status=WARNING
        )
    if len(wanted) != 1:
        return Finding(summary, "Uninstall both, then install only one of them.")
    keep, drop = pair if wanted[0] is pair[0] else pair[::-1]
    return Finding(
        summary,
        f"Uninstall {drop.name}, then install {keep.name}=={keep.version} with --force-reinstall --no-deps.",
        (pip("uninstall", "-y", drop.name), reinstall(keep.name, keep.version)),
    )


def check_intact(inventory: Inventory) -> Check:
    """Check the GPU packages' files by presence and size. Hashing them would outlast all other checks."""
    findings = []
    packages = [
        package
        for package in inventory.packages.values()
        if is_gpu_package(package.name) and not package.conda
    ]
    for package in packages:
        faults = []
        for path, recorded in package.files.items():
            if not _is_code(path) or "/test" in path.rpartition("-packages/")[2]:
                continue
            if not os.path.exists(path):
                faults.append(f"{path} is missing")
            elif not os.access(path, os.R_OK):
                faults.append(f"{path} cannot be read by user {os.getuid()}")
            # Other people's images may strip their binaries.
            elif (
                inventory.stack
                and is_shared_object(path)
                and recorded.size not in (None, os.path.getsize(path))
            ):
                faults.append(f"{path} is not the file that was installed")
        if faults:
            more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
            findings.append(
                Finding(
                    f"{package}: {min(faults, key=lambda fault: '.so' not in fault)}{more}",
                    f"Reinstall {package.name}=={package.version} with --force-reinstall --no-deps.",
                    (reinstall(package.name, package.version),),
                )
            )
    return conclude("files.intact", findings, f"{len(packages)} GPU packages have all their code")


def _spare_copies(inventory: Inventory) -> list[tuple[InstalledLibrary, InstalledLibrary]]:
    """List each second copy of a CUDA library, with the copy that is kept.

    Links take no room and do not count.
    """
    libraries = inventory.libraries if inventory.in_image else inventory.stack_libraries()
    kept: dict[object, InstalledLibrary] = {}
    inodes = set()
    spares = []
    for library in sorted(libraries, key=lambda library: (not library.is_wheel, library.owner is None)):
        status = os.stat(library.path)
        # Some wheels, such as triton, need a private copy of a small library.
        private = library.is_bundled and library.owner not in inventory.frameworks.values()
        if not private and (status.st_dev, status.st_ino) not in inodes:
            inodes.add((status.st_dev, status.st_ino))
            original = kept.setdefault(library.name, library)
            if original is not library and (original.owner is None or original.owner is not library.owner):
                spares.append((library, original))
    return spares


def wasted_bytes(inventory: Inventory) -> int:
    return sum(os.path.getsize(spare.path) for spare, _ in _spare_copies(inventory))


def check_copies(inventory: Inventory) -> Check:
    spares = sorted(_spare_copies(inventory), key=lambda pair: -os.path.getsize(pair[0].path))
    remedy = "Put NVIDIA's wheels on a base without CUDA. Deleting in a later layer saves nothing."
    lines = (
        [f"second copies of CUDA libraries waste {wasted_bytes(inventory) / 1e6:,.1f} MB"] if spares else []
    )
    for spare, kept in spares[:3]:
        relation = "repeats" if same_library(spare.path, kept.path) else "is another build of"
        lines.append(f"{spare.path} {relation} {kept.path}")
    findings = [Finding(line, remedy, status=WARNING) for line in lines]
    return conclude("files.copies", findings, "one copy of each CUDA library")


def check_requirements(imports: Imports, runner: ProcessRunner) -> Check:
    """Find what `pip check` does."""
    inventory = imports.inventory
    answer = runner.worker("python:unmet")
    if answer.error or answer.value is None:
        reason = answer.error or "neither pip nor packaging is installed"
        return Check("files.requirements", SKIPPED, f"the requirements cannot be read: {reason}")
    overridden = inventory.stack.overridden if inventory.stack else ()
    no_deps = inventory.stack.no_deps if inventory.stack else ()
    findings = [
        _unmet(imports, inventory.packages[user], name, wanted)
        for user, name, wanted in answer.value
        # files.stack judges NVIDIA's libraries, which many images have from elsewhere than pip.
        if name not in overridden and user not in no_deps and not library_of_wheel(name)
    ]
    return conclude(
        "files.requirements", findings, f"{len(inventory.packages)} packages have what they declare"
    )


def _unmet(imports: Imports, user: InstalledPackage, name: str, wanted: str) -> Finding:
    inventory = imports.inventory
    have = inventory.packages.get(name)
    summary = f"{user} requires {name}{wanted}, and {have.version if have else 'none'} is installed"
    if have and framework_of(name):
        release = companion_release(user.name, have.version) if name == "torch" else None
        if release:
            remedy = f"Use the release for {have}. In the spec:\n  packages: [{user.name}=={release}]"
            return Finding(summary, remedy, (reinstall(user.name, release),))
        return Finding(summary, f"Use a release of {user.name} for {have}. `imgbuild lock` finds one.")
    # Other people's images often work in spite of their metadata, and the imports show whether this one does.
    in_use = inventory.stack and not imports.loaded_files().isdisjoint(user.files)
    remedy = f"Install '{name}{wanted}'."
    if inventory.stack:
        remedy = f"List {user.name} under `packages`, which locks what it needs, and not in a `run` step."
    return Finding(summary, remedy, status=FAILED if in_use else WARNING)
