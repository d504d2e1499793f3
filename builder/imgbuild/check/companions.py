"""Checks that compiled code suits the rest: this torch, this CUDA, this FFmpeg, and the spec's GPUs."""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import lru_cache
from typing import Iterator, Sequence

from imgbuild.check.binaries import exports, links_torch, package_binaries, provider
from imgbuild.check.conventions import (
    TORCH_LIBRARY,
    TORCH_SYMBOL,
    cuda_in_name,
    is_ffmpeg,
    needs_exact_build,
    torch_in_name,
    variant_of,
)
from imgbuild.check.diagnosis import apt, built_for_another_torch, explain, missing_library
from imgbuild.check.elf import (
    NATIVE,
    PTX,
    UNSUPPORTED,
    VERDICTS,
    Container,
    Damaged,
    Elf,
    is_native,
    read_containers,
    read_elf,
    verdict,
)
from imgbuild.check.frameworks import compilers_behind, compiles_at_run_time, framework_of
from imgbuild.check.gpus import ARCHITECTURES, can_target, gpu_number
from imgbuild.check.inventory import Inventory, is_gpu_package
from imgbuild.check.loader import cached_libraries, is_shared_object
from imgbuild.check.nvidia import DRIVER_LIBRARY, identify, minor_release, numbers
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.process import ProcessRunner
from imgbuild.check.results import FAILED, WARNING, Check, Finding, conclude

# Kepler is left out: no release of a framework that the probe knows runs on it.
_GPUS = [row.number for row in ARCHITECTURES if row.number >= 50]


def _variants(binaries: Sequence[Elf]) -> list[list[Elf]]:
    groups: dict[str, list[Elf]] = {}
    for elf in binaries:
        groups.setdefault(variant_of(elf.path), []).append(elf)
    return list(groups.values())


def torch_companions(inventory: Inventory) -> dict[InstalledPackage, list[Elf]]:
    """Return the binaries that link to torch, apart from its own."""
    if "torch" not in inventory.packages:
        return {}
    linked = {it: list(filter(links_torch, binaries)) for it, binaries in package_binaries(inventory).items()}
    return {package: binaries for package, binaries in linked.items() if binaries and package.name != "torch"}


def check_torch_symbols(inventory: Inventory) -> Check:
    installed, companions = inventory.packages["torch"], torch_companions(inventory)
    own = [path for path in installed.files if TORCH_LIBRARY.fullmatch(os.path.basename(path))]
    offered = set().union(*(exports(path) for path in own if os.path.exists(path)))

    def unresolved(package: InstalledPackage, elf: Elf) -> list[str]:
        names = {name for name in elf.imports() if TORCH_SYMBOL.match(name)} - offered
        for library in elf.needed if names else ():
            path = provider(inventory, elf, package, library)
            names -= exports(path) if path else set()
        return sorted(names)

    findings: dict[object, Finding] = {}
    for package, binaries in companions.items():
        for group in _variants(binaries):
            names, path = min(
                ((unresolved(package, elf), elf.path) for elf in group), key=lambda it: len(it[0])
            )
            if names:
                more = f" and {len(names) - 1} more symbols" if len(names) > 1 else ""
                sign = _other_abi(names, offered) or f"torch lacks {names[0]}" + more
                finding = built_for_another_torch(inventory, package, f"{sign} ({path})")
                if newest := ".".join(map(str, max(torch_in_name(elf.path) for elf in group))):
                    lines = f"Its newest build is for torch {newest}:\n  packages: [torch=={newest}]"
                    finding = finding._replace(remedy=f"{finding.remedy}\n{lines}")
                # A helper with a build for each torch goes without on a newer one, or else its import fails.
                is_optional = len(group) > 1 and inventory.is_only_a_dependency(package)
                findings.setdefault(
                    (package, is_optional), finding._replace(status=WARNING if is_optional else FAILED)
                )
    names_ = ", ".join(package.name for package in companions)
    return conclude("files.torch", findings.values(), f"the binaries of {names_} resolve against {installed}")


def _other_abi(missing: Sequence[str], offered: set[str]) -> str:
    """Say so if the missing symbols spell std::string in the other of libstdc++'s two ways."""
    is_new = any("__cxx11" in name for name in offered if name.startswith("_ZN3c10"))
    if any(("RKSs" if is_new else "__cxx11") in name for name in missing):
        return f"it has the {'old' if is_new else 'new'} C++ ABI, and torch has cxx11abi{str(is_new).upper()}"
    return ""


def _deciding(elf: Elf) -> frozenset[str]:
    return frozenset(name for name in elf.needed if identify(name) or is_ffmpeg(name))


def variant_groups(inventory: Inventory) -> list[tuple[InstalledPackage, list[Elf]]]:
    """List each set of builds of one library for several CUDA or FFmpeg releases."""
    return [
        (package, group)
        for package, binaries in package_binaries(inventory).items()
        if not is_gpu_package(package.name)
        for group in _variants([elf for elf in binaries if is_shared_object(elf.path) and _deciding(elf)])
        if len(group) > 1
        and (len(set(map(_deciding, group))) > 1 or re.search(r"cuda?\d", os.path.basename(group[0].path)))
    ]


def check_variants(inventory: Inventory, runner: ProcessRunner) -> Check:
    findings: dict[InstalledPackage, Finding] = {}
    chosen: dict[InstalledPackage, list[Elf]] = {}
    for package, group in variant_groups(inventory):
        lacking = {elf: list(_lacking(inventory, package, elf)) for elf in group}
        best = min(group, key=lambda elf: (len(lacking[elf]), not _is_named_for(inventory, elf)))
        if lacking[best]:
            findings.setdefault(package, _none_fits(inventory, package, group, lacking[best]))
        elif needs_exact_build(package.name, package.version) and _lacks_exact_build(inventory, group):
            summary = f"{package} has no library for CUDA {_torch_cuda(inventory)}, and would use the CPU"
            findings[package] = Finding(summary, f"Use a newer release of {package.name}.")
        else:
            chosen.setdefault(package, []).append(best)
    for package, builds in chosen.items():
        paths = list(dict.fromkeys(path for elf in builds for path in _load_order(inventory, package, elf)))
        with_torch = "torch" in inventory.packages and (
            "torch" in package.needs() or any(map(links_torch, builds))
        )
        answer = runner.worker("libraries:open_all", paths, with_torch)
        if answer.error:
            who = f"{package}'s {os.path.basename(builds[0].path)}"
            findings.setdefault(package, explain(inventory, who, answer, "Use another release of it."))
    healthy = ", ".join(
        f"{package.name} has {os.path.basename(builds[0].path)}" for package, builds in chosen.items()
    )
    return conclude("load.variants", findings.values(), healthy)


def _torch_cuda(inventory: Inventory) -> str | None:
    """Return the CUDA minor release that packages pick their builds by: the runtime that torch brought."""
    wheels = (library.owner for library in inventory.main_libraries("cudart") if library.is_wheel)
    return next((minor_release(wheel.version) for wheel in wheels if wheel), None)


def _is_named_for(inventory: Inventory, elf: Elf) -> bool:
    return cuda_in_name(elf.path) == _torch_cuda(inventory)


def _lacks_exact_build(inventory: Inventory, group: Sequence[Elf]) -> bool:
    """Judge only the main builds: those with a suffix, such as _nocublaslt, are for old GPUs."""
    is_main = re.search(r"\d\.so$", group[0].path) is not None
    return (
        is_main and bool(_torch_cuda(inventory)) and not any(_is_named_for(inventory, elf) for elf in group)
    )


def _lacking(inventory: Inventory, package: InstalledPackage, elf: Elf) -> Iterator[str]:
    needed = (name for name in elf.needed if not DRIVER_LIBRARY.match(name))
    return (name for name in needed if not provider(inventory, elf, package, name))


def _load_order(inventory: Inventory, package: InstalledPackage, elf: Elf) -> list[str]:
    """List the wheels' libraries that a binary needs, each after those that it needs in turn."""
    order: list[str] = []
    seen = set()

    def visit(binary: Elf) -> None:
        seen.add(binary.path)
        for name in binary.needed:
            path = None if TORCH_LIBRARY.fullmatch(name) else provider(inventory, binary, package, name)
            if path and path in inventory.binaries and path not in seen:
                visit(read_elf(path))
        order.append(binary.path)

    visit(elf)
    return order


def _none_fits(
    inventory: Inventory, package: InstalledPackage, group: Sequence[Elf], lacking: Sequence[str]
) -> Finding:
    builds = ", ".join(sorted(os.path.basename(elf.path) for elf in group))
    summary = f"none of {package}'s builds can load ({builds}): the nearest needs {lacking[0]}"
    if not all(map(is_ffmpeg, lacking)):
        cause = missing_library(inventory, str(package), next(it for it in lacking if not is_ffmpeg(it)))
        return cause._replace(summary=summary)
    # torchcodec is nothing without FFmpeg, where torchaudio only loses one back end.
    own = [elf for elf in package_binaries(inventory)[package] if ".libs/" not in elf.path]
    in_groups = sum(len(each) for owner, each in variant_groups(inventory) if owner is package)
    status = FAILED if 2 * in_groups > len(own) else WARNING
    if any(re.match(r"libavcodec\.so", name) for name in cached_libraries()):
        return Finding(summary, "Use a release of it that supports the installed FFmpeg.", status=status)
    return Finding(summary, "", (apt("ffmpeg"),), status)


@lru_cache(maxsize=None)
def _read_code(inventory: Inventory) -> tuple[dict[str, Counter[Container]], list[Finding]]:
    """Return the kernels of each framework, built package and essential library, and the unreadable files."""
    compiled = inventory.stack.compiled if inventory.stack else ()
    owners = {
        path: str(package)
        for path, package in inventory.binaries.items()
        if (framework_of(package.name) or package.name in compiled) and not identify(path)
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
    installed = {name: package.version for name, package in inventory.packages.items()}
    for name, cuda in compilers_behind(
        inventory.stack.packages if inventory.stack else installed, gpu
    ).items():
        verdicts.append((UNSUPPORTED, f"the compiler of CUDA {cuda} in {name}"))
    return max(verdicts, key=lambda pair: VERDICTS.index(pair[0]))


def compilers_cuda(inventory: Inventory) -> str | None:
    """Return the CUDA minor release with which the stack compiles kernels when it runs, if it does."""
    if not compiles_at_run_time(inventory.packages):
        return None
    wheels = (it.owner.version for it in inventory.main_libraries("nvrtc") if it.is_wheel and it.owner)
    version = inventory.stack.cuda if inventory.stack else next(wheels, "")
    return minor_release(version) or None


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
            findings.append(Finding(f"{owner} has no code for {name}", remedy))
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
