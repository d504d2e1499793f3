"""Compares what the fetched binaries need with what the lock has, since the tables may be out of date."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from imgbuild.binaries.scan import Binary, Scan, stored_scan
from imgbuild.errors import Refused, SurroundingsError
from imgbuild.frameworks.plugins import is_optional_file, variant_of
from imgbuild.lock.model import Stack, Wheel
from imgbuild.lock.text import existing_lock
from imgbuild.nvidia.libraries import DRIVER_LIBRARY, Library, library_of_stem
from imgbuild.platforms import forbids_executable_stack
from imgbuild.spec.model import Spec

# The files of these count as one library. Any other name with a suffix, such as libnccl_ep, is its own.
_IN_PARTS = ("libcudnn", "libnvshmem")


class Soname(NamedTuple):
    stem: str
    major: str

    @property
    def library(self) -> Library | None:
        """The library of a stack that it belongs to."""
        return library_of_stem(self.stem)

    @classmethod
    def of(cls, path: str) -> "Soname":
        """Reduce a file's name to its library and major version.

        libcudnn_ops.so.9.1 and a bundled libcudnn-74a4c495.so.9.1.0 are both libcudnn 9.
        """
        name, _, version = path.rpartition("/")[2].partition(".so")
        stem = re.split(r"[-.]", name)[0]
        whole = stem.partition("_")[0]
        return cls(whole if whole in _IN_PARTS else stem, version.lstrip(".").partition(".")[0])


def check_binaries(spec: Spec, stack: Stack) -> None:
    """Refuse a stack whose binaries need what it lacks. Every wheel must have been through a `Scanner`."""
    scans = {wheel: stored_scan(wheel) or _not_scanned(wheel) for wheel in stack.wheels}
    supplied = {
        Soname.of(path)
        for wheel in scans
        if wheel.role in ("cuda", "cudnn")
        for path in scans[wheel].libraries
    }
    lock = existing_lock(spec)
    glibc = Version(lock.base.glibc if lock else "0")

    faults = list(_shared_files(scans, {package.name for package in spec.packages}))
    for wheel, scan in scans.items():
        found = list(_unmet(wheel, scan, supplied, stack))
        if forbids_executable_stack(glibc.release):
            found += [
                (
                    f"{each.path} asks for an executable stack, which glibc {glibc} does not load",
                    "an older `base`",
                )
                for each in scan.binaries
                if each.executable_stack
            ][:1]
        faults += [(wheel, text, remedy) for text, remedy in found]
    if not faults:
        return

    origins = {package.name: package.origin for package in spec.packages}
    where = next(
        (origins[wheel.name] for wheel, _, _ in faults if wheel.name in origins), spec.origin("packages")
    )
    lines = [f"  {wheel.name} {wheel.version}: {text}" for wheel, text, _ in faults]
    names = " or ".join(dict.fromkeys(wheel.name for wheel, _, _ in faults))
    remedies = "; ".join(dict.fromkeys(remedy for _, _, remedy in faults))
    raise Refused(
        "\n".join([f"{where}: the binaries need what the lock does not have", *lines]),
        f"Choose another release or build of {names}, or change the spec: {remedies}.",
    )


def _not_scanned(wheel: Wheel) -> Scan:
    raise SurroundingsError(
        f"{wheel.filename} has not been read yet", "Run `imgbuild fetch`, then build again."
    )


def _unmet(wheel: Wheel, scan: Scan, supplied: set[Soname], stack: Stack) -> Iterator[tuple[str, str]]:
    if wheel.role in ("cuda", "cudnn"):
        return
    files = {path.rpartition("/")[2] for path in scan.libraries}
    if stack.cudnn and (parts := sorted(name for name in files if name.startswith("libcudnn_"))):
        yield f"it bundles a second cuDNN ({parts[0]})", "`cudnn: none`"

    # Some wheels hold a build for each CUDA release, as libbitsandbytes_cuda121.so, and need only one.
    variants: dict[str, list[dict[Soname, str]]] = {}
    for binary in scan.binaries:
        if not is_optional_file(binary.path):
            variants.setdefault(variant_of(binary.path), []).append(_needs(binary, files, supplied))
    reported: dict[Soname, str] = {}
    for group in variants.values():
        reported = min(group, key=len) | reported

    for soname, text in sorted(reported.items()):
        have = sorted(f"{each.stem}.so.{each.major}" for each in supplied if each.stem == soname.stem)
        assert soname.library
        library = soname.library.name
        if library == "cudnn":
            remedy = f"`cudnn: {soname.major}`"
        else:
            remedy = "a `cuda` that has those libraries" if have else f"{library} in `libraries`"
        yield f"{text}; the lock has {have[0] if have else f'no {soname.stem}'}", remedy


def _needs(binary: Binary, own_files: set[str], supplied: set[Soname]) -> dict[Soname, str]:
    name = binary.path.rpartition("/")[2]
    links = {Soname.of(each): each for each in binary.links if each not in own_files}
    # A binary that links to one of NVIDIA's libraries that no stack supplies, such as TensorRT, is a plug-in.
    others = (text for soname, text in links.items() if not soname.library and soname not in supplied)
    if any(not DRIVER_LIBRARY.match(text) for text in others):
        return {}
    unmet = {
        soname: f"{name} links to {text}"
        for soname, text in links.items()
        if soname.library and soname not in supplied
    }

    # A bundled libcudnn is only a dispatcher, which opens the real parts by their usual names.
    bundled = [each for each in binary.links if each in own_files and Soname.of(each).stem == "libcudnn"]
    whole = any(each.startswith("libcudnn_") for each in own_files)
    opens = {Soname.of(each): each for each in binary.opens if each not in own_files}
    opens |= {Soname.of(each): f"the parts of cuDNN {Soname.of(each).major}" for each in bundled if not whole}
    for soname, text in opens.items():
        # A binary that names several versions takes whichever is there.
        is_met = any(each.stem == soname.stem for each in supplied & opens.keys())
        if soname.library and soname.library.vital and soname.stem == soname.library.main and not is_met:
            unmet.setdefault(soname, f"{name} opens {text}")
    return unmet


def _shared_files(scans: dict[Wheel, Scan], named: set[str]) -> Iterator[tuple[Wheel, str, str]]:
    """Report clashes in the GPU stack, and between two named packages. The probe judges the others."""
    owners: dict[str, tuple[Wheel, int]] = {}
    for wheel, scan in scans.items():
        clashes = {}
        for path, crc in scan.libraries.items():
            owner, theirs = owners.setdefault(path, (wheel, crc))
            if theirs != crc and ({owner.role, wheel.role} != {"other"} or {owner.name, wheel.name} <= named):
                clashes[owner.name] = path
        for other, path in clashes.items():
            yield wheel, f"it would overwrite {path}, which belongs to {other}", f"only one of it and {other}"
