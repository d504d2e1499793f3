"""Turns what a worker printed, and the files that it mapped, into causes, remedies and Dockerfile lines."""

from __future__ import annotations

import filecmp
import os
import re
import shlex
import sys
from typing import Any, Iterable, Mapping, Sequence

from imgbuild.check.conventions import TORCH_SYMBOL, companion_release
from imgbuild.check.debian import own_suite, owners, system_package
from imgbuild.check.host_faults import HOSTS_LIBRARY, NEEDS_A_DRIVER, origin_of
from imgbuild.check.inventory import InstalledLibrary, Inventory, modules_of
from imgbuild.check.loader import entries_offering, is_mounted, path_entries, preloaded, resolve
from imgbuild.check.nvidia import DRIVER_LIBRARY, LibraryFile, identify
from imgbuild.check.packages import InstalledPackage
from imgbuild.check.process import Answer
from imgbuild.check.results import SKIPPED, WARNING, Finding, Fix

_NOT_FOUND = (
    r"Unable to load any of \{[^}]*?(lib\w+\.so\.\d+),",
    r"(lib[\w.+-]+): cannot open shared object file",
    r"failed to open (lib[\w.+-]+\d)",
    r"Could not load library (lib[\w.+-]+\d)",
)
_HOSTS_FOLDERS = ("/usr/local/nvidia/", "/.singularity.d/")
_NUMPY_BREAK = (
    r"_ARRAY_API not found|compiled using NumPy 1\.x|numpy\.dtype size changed|multiarray failed to import"
)


def register(folder: str) -> Fix:
    """Put a folder in the loader's cache."""
    return Fix("register", folder)


def unlist(entry: str) -> Fix:
    """Take an entry out of LD_LIBRARY_PATH."""
    return Fix("unlist", entry)


def apt(package: str) -> Fix:
    return Fix("apt", package)


def pip(*arguments: str) -> Fix:
    return Fix("run", shlex.join([sys.executable, "-m", "pip", *arguments]))


def reinstall(name: str, version: str) -> Fix:
    return pip("install", "--no-cache-dir", "--force-reinstall", "--no-deps", f"{name}=={version}")


def delete(path: str) -> Fix:
    return Fix("delete", path)


def dockerfile_lines(fixes: Iterable[Fix]) -> list[str]:
    # These values are the image's. One with a line break would add an instruction of its own.
    usable = [fix for fix in dict.fromkeys(fixes) if fix.value.isprintable()]

    def values(kind: str) -> list[str]:
        return [fix.value for fix in usable if fix.kind == kind]

    lines = []
    kept = ":".join(entry for entry in path_entries() if entry not in values("unlist"))
    if values("unlist") and kept.isprintable():
        lines.append('ENV LD_LIBRARY_PATH="{}"'.format(re.sub(r'([\\"$])', r"\\\1", kept)))
    if values("apt"):
        lines.append(
            f"RUN apt-get update && apt-get install -y --no-install-recommends {shlex.join(values('apt'))}"
            " && rm -rf /var/lib/apt/lists/*"
        )
    lines += [f"RUN {command}" for command in values("run")]
    if values("delete"):
        lines.append(f"RUN rm -f {shlex.join(values('delete'))} && ldconfig")
    if values("register"):
        # ldconfig reads these files in order of name, and the first folder that has a library wins.
        folders = shlex.join(values("register"))
        lines.append(f"RUN printf '%s\\n' {folders} >> /etc/ld.so.conf.d/00-cuda-stack.conf && ldconfig")
    return lines


def explain(inventory: Inventory, who: str, answer: Answer, fallback: str) -> Finding:
    """Say why a worker failed. `fallback` is the remedy when the cause is not a known one."""
    text = f"{answer.error}\n{answer.output}"
    origin = origin_of(answer.error, answer.status)
    finding = Finding(f"{who}: {answer.error}", answer.remedy or fallback, origin=origin, cause=answer.cause)
    missing = next(
        (match[1] for match in (re.search(pattern, text) for pattern in _NOT_FOUND) if match), None
    )
    symbol = re.search(r"(/\S+): undefined symbol: (\w+)", text)
    if re.search(HOSTS_LIBRARY[0], answer.error):
        finding = Finding(finding.summary, HOSTS_LIBRARY[1], status=SKIPPED)
    elif re.search(_NUMPY_BREAK, text):
        finding = Finding(
            f"{who} was built for NumPy 1, and {inventory.packages.get('numpy', 'NumPy 2')} is installed",
            "Install 'numpy<2', or a release that was built for NumPy 2.",
            (pip("install", "--no-cache-dir", "numpy<2"),),
        )
    elif answer.remedy:
        pass
    elif missing:
        finding = missing_library(inventory, who, missing)
    elif symbol and TORCH_SYMBOL.match(symbol[2]):
        owner = inventory.binaries.get(os.path.realpath(symbol[1]))
        finding = built_for_another_torch(inventory, owner, f"{symbol[1]} needs the symbol {symbol[2]}")
    elif symbol:
        finding = Finding(
            f"{who}: {symbol[1]} needs the symbol {symbol[2]}, which no loaded library has",
            "A library that it needs is too old; files.symbols names it.",
        )
    elif "cannot enable executable stack" in text:
        finding = finding._replace(
            remedy="Use a newer release of it, or a base with a glibc older than 2.41."
        )
    # The error itself is what people search for, so it stays even where the summary no longer quotes it.
    quoted = answer.error in finding.summary or answer.error.partition(": ")[2] in answer.output
    return finding._replace(output=answer.output if quoted else f"{answer.output}\n{answer.error}".strip())


def built_for_another_torch(inventory: Inventory, package: InstalledPackage | None, sign: str) -> Finding:
    installed = inventory.packages.get("torch")
    summary = f"{package or 'a binary'} was not built for {installed or 'this torch'}: {sign}"
    release = companion_release(package.name, installed.version) if package and installed else None
    if package and release:
        remedy = f"Use the release for {installed}. In the spec:\n  packages: [{package.name}=={release}]"
        return Finding(summary, remedy, (reinstall(package.name, release),))
    name = package.name if package else "it"
    return Finding(
        summary, f"Use a release of {name} that was built for {installed}, or the torch of its day."
    )


def missing_library(inventory: Inventory, who: str, soname: str) -> Finding:
    name = identify(soname)
    found = resolve(soname)
    if found:
        # cuDNN says the same when it finds a part that cannot load.
        return Finding(
            f"{who} cannot load {found}: it lacks a library that it needs, or is mixed with another release",
            "See files.needs and files.copies, and keep one release of it on the loader's path.",
            about_cuda=name is not None,
        )
    if name is None:
        if DRIVER_LIBRARY.match(soname):
            return Finding(f"{who} needs {soname}, a part of NVIDIA's driver", "Run it on a host with a GPU.")
        package = system_package(soname)
        if soname.endswith(".so") and (owner := owners(own_suite()).get(soname)):
            # Only a library's -dev package has the name without a version.
            package = re.sub(r"-?[\d.]+(t64)?$", "", owner.package) + "-dev"
        return Finding(
            f"{who} needs {soname}, which is not installed",
            "" if package else f"Add the OS package that has {soname} to `apt:` in the spec.",
            (apt(package),) if package else (),
        )
    return _missing_from_cuda(inventory, who, soname, name)._replace(about_cuda=True)


def _missing_from_cuda(inventory: Inventory, who: str, soname: str, name: LibraryFile) -> Finding:
    for library in inventory.copies_of(name):
        if not library.is_bundled:
            return off_the_path(inventory, who, library)
    for path, package in inventory.binaries.items():
        if os.path.basename(path) == soname and not os.path.exists(path):
            return Finding(
                f"{who} needs {path}, which is missing from {package}",
                f"Reinstall {package.name}=={package.version}, and remove the step that deletes the file.",
                (reinstall(package.name, package.version),),
            )
    component = name.library
    present = inventory.main_libraries(component.name)
    summary = f"{who} needs {soname}, which is not installed"
    if present and all(library.name.major != name.major for library in present):
        has = present[0]
        return Finding(
            f"{summary}: {has.owner or has.path} has {has.name.stem}.so.{has.name.major}",
            f"Install a release that is built for {component.name} {has.name.major}, or change to "
            f"{component.name} {name.major}. `imgbuild lock` finds a set of versions that agree.",
        )
    return Finding(
        summary, f"Install the whole of {component.wheel} {name.major}.x, and put it on the loader's path."
    )


def off_the_path(inventory: Inventory, who: str, library: InstalledLibrary) -> Finding:
    folder = os.path.dirname(library.path)
    return Finding(
        f"{who} cannot find {library.path}: it is not on the loader's search path",
        f"List {folder} in /etc/ld.so.conf.d and run ldconfig, or put it in LD_LIBRARY_PATH.",
        _register(inventory, library),
    )


def _register(inventory: Inventory, library: InstalledLibrary) -> tuple[Fix, ...]:
    """Make the fix that registers a library's folder with the loader.

    With one wheel's folder go all the others', or the next lazy library would fail in its turn.
    """
    peers = [peer for peer in inventory.libraries if peer.is_wheel] if library.is_wheel else [library]
    return tuple(register(os.path.dirname(peer.path)) for peer in peers)


def same_library(first: str, second: str) -> bool:
    return first == second or filecmp.cmp(first, second, shallow=False)


def shadowing(inventory: Inventory, who: str, mapped: Sequence[str]) -> list[Finding]:
    """Report a loaded CUDA library that is not the installed one, or a mix of cuDNN releases."""
    for path in mapped:
        name = identify(path)
        own = [library for library in inventory.copies_of(name) if library.owner] if name else []
        shared = [library for library in own if not library.is_bundled]
        if (
            shared
            and path not in (library.path for library in own)
            and not same_library(path, shared[0].path)
        ):
            return [_displaced(inventory, who, path, shared[0])._replace(about_cuda=True)]
    return mixed_cudnn(who, mapped)


def mixed_cudnn(who: str, mapped: Sequence[str]) -> list[Finding]:
    names = {path: identify(path) for path in mapped}
    majors = {path: name.major for path, name in names.items() if name and name.library.name == "cudnn"}
    first = next(iter(majors), "")
    for path, major in majors.items():
        beside_first = os.path.join(os.path.dirname(first), os.path.basename(path))
        if major != majors[first] or not (os.path.exists(beside_first) and same_library(path, beside_first)):
            summary = f"{who} mixes two cuDNNs: {first} and {path}"
            return [Finding(summary, "Keep one, and remove the other.", about_cuda=True)]
    return []


def _displaced(inventory: Inventory, who: str, intruder: str, library: InstalledLibrary) -> Finding:
    summary = f"{who} loads {intruder} instead of {library.path} from {library.owner}"
    entries = entries_offering(intruder)
    if intruder.startswith(_HOSTS_FOLDERS) and is_mounted(intruder):
        remedy = "The host put it beside its driver, as GKE does with NCCL for GPUDirect. Leave it if so."
        return Finding(f"{summary}; the host mounts that copy", remedy, status=WARNING)
    if intruder in map(os.path.realpath, preloaded()):
        return Finding(summary, "Take that file out of LD_PRELOAD.")
    if entries:
        return Finding(summary, f"Take {entries[0]} out of LD_LIBRARY_PATH.", tuple(map(unlist, entries)))
    remedy = f"Remove that copy, or list {os.path.dirname(library.path)} first in /etc/ld.so.conf.d."
    return Finding(summary, remedy, _register(inventory, library))


def failure_of(answer: Answer) -> dict[str, Any]:
    """Describe what went wrong in the worker's terms, whether it raised or crashed. Empty if nothing did."""
    if answer.value:
        return dict(answer.value["failure"] or {})
    thrown = re.findall(r"what\(\): +(.*)", answer.output)
    error = ": ".join([f"it {answer.error}", *thrown[-1:]])
    return {"step": "the import", "error": error, "messages": thrown, "frames": answer.crashed_in}


def wants_a_driver(answer: Answer) -> bool:
    """Judge by the exception alone: a package that fails for another reason may also warn of the driver."""
    failure = failure_of(answer)
    # An error of the import system is about what it names, whatever was being handled when it arose.
    exact = re.match("ModuleNotFoundError|ImportError: cannot import name", failure.get("error", ""))
    texts = [] if exact else list(failure.get("messages", ()))
    texts += [failure["line"]] if failure.get("error", "").startswith("AssertionError") else []
    # Advice on other faults often mentions the driver too.
    lacking = re.findall(r"(lib[\w.+-]+): cannot open shared|(undefined symbol)", "\n".join(texts))
    if any(symbol or not DRIVER_LIBRARY.match(library) for library, symbol in lacking):
        return False
    has_gpus = resolve("libcuda.so.1") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    return any(map(NEEDS_A_DRIVER.search, texts)) and not has_gpus


def raisers_of(inventory: Inventory, failure: Mapping[str, Any]) -> list[InstalledPackage]:
    """List the package of each frame, outermost first."""
    owners = (inventory.owner_of(os.path.realpath(path)) for path in failure["frames"])
    return [owner for owner in owners if owner]


def involved_in(inventory: Inventory, failure: Mapping[str, Any]) -> list[InstalledPackage]:
    about = f"{failure.get('about') or ''}."
    if re.search(_NUMPY_BREAK, "\n".join(failure["messages"])):
        about = "numpy."
    elif about.startswith("pkg_resources."):
        about = "setuptools."
    named = [
        package
        for package in inventory.packages.values()
        if any(about.startswith(f"{module}.") for module in modules_of(package).essential)
    ]
    # Each keeps its deepest place.
    return list(dict.fromkeys([*named[:1], *raisers_of(inventory, failure)[::-1]]))[::-1]
