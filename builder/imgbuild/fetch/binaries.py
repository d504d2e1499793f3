"""Reads what a wheel's binaries link to and open, and compares that with the lock.

The tables may be out of date, so a build reads every wheel, and keeps the answer by the wheel's hash.

A member can be a gigabyte and can only be read forwards, which rules out an ELF library that seeks. One
pass does: the program headers come first and say where the dynamic section will be, and every library
name in the file is noted with its offset, so that the names it points at are known by the end.
"""

import re
import struct
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version
from pydantic import BaseModel, ValidationError

from imgbuild.check.conventions import is_optional_file, variant_of
from imgbuild.check.nvidia import DRIVER_LIBRARY, Library, library_of_stem
from imgbuild.errors import Refused, SurroundingsError
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.deflate import BadStream, zip_content
from imgbuild.host.files import write_atomic
from imgbuild.host.platforms import forbids_executable_stack
from imgbuild.lock import Stack, Wheel, existing_lock
from imgbuild.spec.model import Spec

_FORMAT = 1
_CHUNK = 1 << 20
_HEAD = 1 << 16
_LONGEST_NAME = 128
_LIBRARY = re.compile(r"\.so($|\.\d)")
_NAME = re.compile(rb"lib(?:cu|nv|nccl|npp)[\w+.-]*?\.so(?:\.\d+)+(?=\0)")
_DAMAGE = (zipfile.BadZipFile, struct.error, BadStream)
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_STRTAB, _DT_SONAME = 1, 5, 14
# The files of these count as one library. Any other name with a suffix, such as libnccl_ep, is its own.
_IN_PARTS = ("libcudnn", "libnvshmem")


class _Soname(NamedTuple):
    stem: str
    major: str

    @property
    def library(self) -> Library | None:
        """The library of a stack that it belongs to."""
        return library_of_stem(self.stem)

    @classmethod
    def of(cls, path: str) -> "_Soname":
        """Reduce a file's name to its library and major version.

        libcudnn_ops.so.9.1 and a bundled libcudnn-74a4c495.so.9.1.0 are both libcudnn 9.
        """
        name, _, version = path.rpartition("/")[2].partition(".so")
        stem = re.split(r"[-.]", name)[0]
        whole = stem.partition("_")[0]
        return cls(whole if whole in _IN_PARTS else stem, version.lstrip(".").partition(".")[0])


class Binary(BaseModel):
    path: str
    links: list[str] = []
    """NVIDIA's libraries among its DT_NEEDED entries."""
    opens: list[str] = []
    """Those that it names anywhere else, as it does to call dlopen."""
    executable_stack: bool = False


class Scan(BaseModel):
    """What a wheel's binaries need. A solve reads it from parts of the wheel, and a build from the whole."""

    libraries: dict[str, int]
    """The CRC of each shared library, by path."""
    binaries: list[Binary]
    """Only those with something to report."""

    @cached_property
    def own_files(self) -> set[str]:
        return {path.rpartition("/")[2] for path in self.libraries}

    def outside(self, names: list[str]) -> list[str]:
        """Leave out the libraries that the wheel bundles."""
        return [name for name in names if name not in self.own_files]

    def variants(self) -> list[list[Binary]]:
        """Group the builds of each file, such as libbitsandbytes_cuda121.so. Any one of a group will do."""
        groups: dict[str, list[Binary]] = {}
        for binary in self.binaries:
            if not is_optional_file(binary.path):
                groups.setdefault(variant_of(binary.path), []).append(binary)
        return list(groups.values())

    def is_plug_in(self, binary: Binary, supplied: Container[_Soname] = ()) -> bool:
        """Tell whether it links to one of NVIDIA's libraries that no stack supplies, such as TensorRT."""
        return any(
            not (_Soname.of(name).library or _Soname.of(name) in supplied or DRIVER_LIBRARY.match(name))
            for name in self.outside(binary.links)
        )


class BinaryScanner:
    """A caller that inflates the wheel anyway can `watch` its files, which `finish` then need not read."""

    def __init__(self, wheel: Wheel) -> None:
        self._wheel = wheel
        self._readers: dict[str, BinaryReader] = {}

    def watch(self, name: str) -> Callable[[bytes], None] | None:
        """Return what to pass the whole of this member to, if it is of interest."""
        # NVIDIA's wheels are most of the bytes and are what the others need; the probes load them all.
        if self._wheel.role in ("cuda", "cudnn") or not is_library(name):
            return None
        self._readers[name] = BinaryReader()
        return self._readers[name].feed

    def finish(self, path: Path) -> None:
        try:
            with zipfile.ZipFile(path) as archive, path.open("rb") as stream:
                members = [each for each in archive.infolist() if is_library(each.filename)]
                for member in members:
                    if member.filename not in self._readers and (feed := self.watch(member.filename)):
                        for _, chunk in zip_content(archive, stream, member):
                            feed(chunk)
            libraries = {member.filename: member.CRC for member in members}
            found = [self._readers[name].binary(name) for name in libraries if name in self._readers]
        except _DAMAGE as error:
            filename = self._wheel.filename
            raise Refused(f"{filename} is damaged: {error}", "Lock another release of it.") from None
        binaries = [binary for binary in found if binary.links or binary.opens or binary.executable_stack]
        store_scan(self._wheel.sha256, Scan(libraries=libraries, binaries=binaries))


def store_scan(sha256: str, scan: Scan) -> None:
    write_atomic(_path(sha256), sealed(scan.model_dump()))


def add_scans(scans: Mapping[str, Scan]) -> None:
    """Take another machine's scans, by their wheels' hashes, of wheels that were not read here."""
    for sha256, scan in scans.items():
        if re.fullmatch("[0-9a-f]{64}", sha256) and not _path(sha256).exists():
            store_scan(sha256, scan)


def is_scanned(wheel: Wheel) -> bool:
    return stored_scan(wheel) is not None


def stored_scan(wheel: Wheel) -> Scan | None:
    try:
        return Scan.model_validate(read_sealed(_path(wheel.sha256)))
    except ValidationError:
        return None


def _path(sha256: str) -> Path:
    return Folder.SCANS.path() / f"{sha256}-{_FORMAT}.json"


def is_library(name: str) -> bool:
    return bool(_LIBRARY.search(name.rpartition("/")[2]))


class BinaryReader:
    """Is fed one file from front to back, in pieces of any size. It notes the `wanted` names."""

    def __init__(self, wanted: re.Pattern[bytes] = _NAME) -> None:
        self._wanted = wanted
        self._head = self._dynamic = self._tail = b""
        self._segments: list[tuple[int, ...]] | None = None
        self._names: dict[int, str] = {}
        self._position = 0

    def feed(self, chunk: bytes) -> None:
        if self._segments is None:
            self._head += chunk
            if len(self._head) >= _HEAD:
                self._begin()
        elif self._segments:
            self._note(chunk, self._segments)

    def _begin(self) -> None:
        head, self._head = self._head, b""
        self._segments = _segments(head)
        self.feed(head)

    def _note(self, chunk: bytes, segments: list[tuple[int, ...]]) -> None:
        at, tail = self._position, self._tail
        start, size = next(((o, size) for kind, _, o, _, size in segments if kind == _PT_DYNAMIC), (0, 0))
        self._dynamic += chunk[max(start - at, 0) : max(start + min(size, _CHUNK) - at, 0)]
        self._names |= _names(self._wanted, tail + chunk[:_LONGEST_NAME], at - len(tail))
        self._names |= _names(self._wanted, chunk, at)
        self._tail = (tail + chunk[-_LONGEST_NAME:])[-_LONGEST_NAME:]
        self._position += len(chunk)

    def binary(self, path: str) -> Binary:
        if self._segments is None:
            self._begin()
        segments, names, dynamic = self._segments or [], self._names, self._dynamic
        pairs = struct.iter_unpack("<qQ", dynamic[: len(dynamic) // 16 * 16])
        entries = list(takewhile(lambda entry: entry[0] != 0, pairs))
        table = next((value for tag, value in entries if tag == _DT_STRTAB), 0)
        for kind, _, offset, address, size in segments:
            if kind == _PT_LOAD and address <= table < address + size:
                table += offset - address
                break
        links = {names[table + at] for tag, at in entries if tag == _DT_NEEDED and table + at in names}
        own = {names.get(table + at) for tag, at in entries if tag == _DT_SONAME}
        return Binary(
            path=path,
            links=sorted(links),
            opens=sorted(set(names.values()) - links - own),
            executable_stack=any(kind == _PT_GNU_STACK and flags & 1 for kind, flags, *_ in segments),
        )


def _segments(head: bytes) -> list[tuple[int, ...]]:
    """Read each segment's type, flags, offset, address and size, for a 64-bit little-endian ELF file."""
    if len(head) < 64 or not head.startswith(b"\x7fELF\x02\x01"):
        return []
    offset, step, count = struct.unpack_from("<32xQ14xHH", head)
    starts = (offset + step * number for number in range(count))
    return [struct.unpack_from("<IIQQ8xQ", head, start) for start in starts if start + 40 <= len(head)]


def _names(wanted: re.Pattern[bytes], data: bytes, position: int) -> dict[int, str]:
    """Find libraries' names, by offset in the file. `find` is several times as fast as the pattern alone."""
    found = {}
    at = data.find(b".so.")
    while at >= 0:
        window = data.rfind(b"\0", max(at - _LONGEST_NAME, 0), at) + 1 or max(at - _LONGEST_NAME, 0)
        if match := wanted.search(data, window, at + 32):
            found[position + match.start()] = match[0].decode()
        at = data.find(b".so.", at + 4)
    return found


def check_binaries(spec: Spec, stack: Stack) -> None:
    """Refuse a stack whose binaries need what it lacks. Every wheel must have been scanned."""
    scans = {wheel: stored_scan(wheel) or _not_scanned(wheel) for wheel in stack.wheels}
    nvidias = (scan for wheel, scan in scans.items() if _is_cuda(wheel, stack))
    supplied = {_Soname.of(path) for scan in nvidias for path in scan.libraries}
    lock = existing_lock(spec)
    glibc = Version(lock.base.glibc if lock else "0")

    faults = list(_shared_files(scans, {package.name for package in spec.packages}))
    for wheel, scan in scans.items():
        faults += [(wheel, text, remedy) for text, remedy in _unmet(wheel, scan, supplied, stack)]
        asking = [each.path for each in scan.binaries if each.executable_stack]
        if asking and forbids_executable_stack(glibc.release):
            text = f"{asking[0]} asks for an executable stack, which glibc {glibc} does not load"
            faults.append((wheel, text, "an older `base`"))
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
        "\n".join(["the binaries need what the lock does not have", *lines]),
        f"Choose another release or build of {names}, or change the spec: {remedies}.",
        origin=where,
    )


def _is_cuda(wheel: Wheel, stack: Stack) -> bool:
    return wheel.role in ("cuda", "cudnn") or wheel.name == stack.bundled_by


def _not_scanned(wheel: Wheel) -> Scan:
    raise SurroundingsError(
        f"{wheel.filename} has not been read yet", "Run `imgbuild fetch`, then build again."
    )


def _unmet(wheel: Wheel, scan: Scan, supplied: set[_Soname], stack: Stack) -> Iterator[tuple[str, str]]:
    if _is_cuda(wheel, stack):
        return
    if stack.cudnn and (parts := sorted(name for name in scan.own_files if name.startswith("libcudnn_"))):
        yield f"it bundles a second cuDNN ({parts[0]})", "`cudnn: none`"

    reported: dict[_Soname, str] = {}
    for group in scan.variants():
        reported = min((_needs(binary, scan, supplied) for binary in group), key=len) | reported
    for soname, text in sorted(reported.items()):
        have = sorted(f"{each.stem}.so.{each.major}" for each in supplied if each.stem == soname.stem)
        assert soname.library
        library = soname.library.name
        if stack.bundled_by:
            remedy = f"a {stack.bundled_by} that takes NVIDIA's wheels"
        elif library == "cudnn":
            remedy = f"`cudnn: {soname.major}`"
        else:
            remedy = "a `cuda` that has those libraries" if have else f"{library} in `libraries`"
        yield f"{text}; the lock has {have[0] if have else f'no {soname.stem}'}", remedy


def _needs(binary: Binary, scan: Scan, supplied: set[_Soname]) -> dict[_Soname, str]:
    if scan.is_plug_in(binary, supplied):
        return {}
    name, own_files = binary.path.rpartition("/")[2], scan.own_files
    links = {_Soname.of(each): each for each in scan.outside(binary.links)}
    unmet = {
        soname: f"{name} links to {text}"
        for soname, text in links.items()
        if soname.library and soname not in supplied
    }

    # A bundled libcudnn is only a dispatcher, which opens the real parts by their usual names.
    bundled = [each for each in binary.links if each in own_files and _Soname.of(each).stem == "libcudnn"]
    whole = any(each.startswith("libcudnn_") for each in own_files)
    opens = {_Soname.of(each): each for each in scan.outside(binary.opens)}
    opens |= {
        _Soname.of(each): f"the parts of cuDNN {_Soname.of(each).major}" for each in bundled if not whole
    }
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
