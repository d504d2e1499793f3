"""Reads a 64-bit little-endian ELF file without loading it.

That gives what it needs and offers, and from the headers in `.nv_fatbin`, the GPUs that it has code for.
"""

from __future__ import annotations

import mmap
import os
import re
import struct
from collections import Counter
from functools import lru_cache
from typing import Any, BinaryIO, FrozenSet, Iterator, NamedTuple

from imgbuild.check.gpus import Code

_DYNAMIC, _NO_BITS, _SYMBOLS = 6, 8, 11
_VERSIONS_DEFINED, _VERSIONS_NEEDED, _SYMBOL_VERSIONS = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_WEAK_BINDING, _WEAK_VERSION = 2, 2
_LARGEST_TABLE = 256 << 20
_MACHINES = {"x86_64": 62, "aarch64": 183}

NATIVE, PTX, UNSUPPORTED = "native", "ptx", "unsupported"
VERDICTS = (NATIVE, PTX, UNSUPPORTED)
"""From best to worst."""

_MAGIC = 0xBA55ED50
_PTX_KIND, _CUBIN_KIND = 1, 2
_EXACT_FLAG, _FAMILY_FLAG = 1 << 20, 1 << 21

Container = FrozenSet[Code]
"""One source file's kernels, as built for each architecture."""


class Damaged(Exception):
    """A file's structure contradicts itself or its size."""


class Section(NamedTuple):
    name: str
    kind: int
    offset: int
    size: int
    link: int


def host_machine() -> int:
    return _MACHINES.get(os.uname().machine, 0)


def is_native(path: str) -> bool:
    """Tell whether this is a program or shared object for this machine, damaged or not."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb", buffering=0) as stream:
            head = stream.read(20)
    except OSError:
        return False
    if not head.startswith(b"\x7fELF\x02\x01"):
        return False
    return len(head) < 20 or (head[16] in (2, 3) and int.from_bytes(head[18:], "little") == host_machine())


def _unpack(layout: str, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    if offset + struct.calcsize(layout) > len(data):
        raise Damaged("a record lies past the end of its table")
    return struct.unpack_from(layout, data, offset)


def _records(layout: str, data: bytes) -> Iterator[tuple[Any, ...]]:
    if len(data) % struct.calcsize(layout):
        raise Damaged("a table ends in the middle of a record")
    return struct.iter_unpack(layout, data)


def _text(strings: bytes, offset: int) -> str:
    end = strings.find(b"\0", offset) if offset < len(strings) else -1
    if end < 0:
        raise Damaged("a name lies outside its string table")
    return os.fsdecode(strings[offset:end])


def _chain(layout: str, data: bytes, offset: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Walk records whose last field is the distance to the next one."""
    while True:
        record = _unpack(layout, data, offset)
        yield offset, record
        if not record[-1]:
            return
        offset += record[-1]


class Elf:
    """Every method raises Damaged, and nothing else, on a file that is not what it claims to be."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = os.path.getsize(path)
        self.sections = self._read_sections()
        entries, strings = self._table(_DYNAMIC)
        named: dict[int, list[str]] = {_NEEDED: [], _SONAME: [], _RPATH: [], _RUNPATH: []}
        for tag, value in _records("<qQ", entries):
            if tag == 0:
                break
            if tag in named:
                named[tag].append(_text(strings, value))
        self.needed = named[_NEEDED]
        self.soname = next(iter(named[_SONAME]), os.path.basename(path))
        self.rpath = self._folders(named[_RPATH])
        self.runpath = self._folders(named[_RUNPATH])

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise Damaged(f"it is cut short at {self.size} bytes")
        if size > _LARGEST_TABLE:
            raise Damaged(f"it claims a table of {size} bytes")
        with open(self.path, "rb") as stream:
            stream.seek(offset)
            return stream.read(size)

    def _read_sections(self) -> list[Section]:
        magic, start, entry_size, count, names_at = _unpack("<6s34xQ10xHHH", self.read(0, 64))
        if magic != b"\x7fELF\x02\x01":
            raise Damaged("it is not a 64-bit ELF file")
        if count == 0:
            return []
        if entry_size != 64 or names_at >= count:
            raise Damaged("its header does not describe a section table")
        rows = list(_records("<II16xQQI20x", self.read(start, count * 64)))
        if any(kind != _NO_BITS and offset + size > self.size for _, kind, offset, size, _ in rows):
            raise Damaged("a section lies past the end of the file")
        names = self.read(*rows[names_at][2:4])
        return [Section(_text(names, row[0]), *row[1:]) for row in rows]

    def _table(self, kind: int, *, with_strings: bool = True) -> tuple[bytes, bytes]:
        """Return the section of that kind, and the strings that it refers to."""
        section = next((section for section in self.sections if section.kind == kind), None)
        if section is None:
            return b"", b""
        if section.link >= len(self.sections):
            raise Damaged(f"{section.name} refers to a section that does not exist")
        linked = self.sections[section.link]
        strings = self.read(linked.offset, linked.size) if with_strings else b""
        return self.read(section.offset, section.size), strings

    def _folders(self, values: list[str]) -> list[str]:
        origin = os.path.dirname(self.path)
        entries = [entry for value in values for entry in value.split(":") if entry]
        return [entry.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for entry in entries]

    def versions_needed(self) -> dict[int, tuple[str, str]]:
        """Return the library and the version, such as GLIBC_2.34, for each index that symbols refer to."""
        data, strings = self._table(_VERSIONS_NEEDED)
        needs = {}
        for at, (library, first, _) in _chain("<4xIII", data, 0) if data else ():
            for _, (flags, index, name, _) in _chain("<4xHHII", data, at + first):
                if not flags & _WEAK_VERSION:
                    needs[index] = (_text(strings, library), _text(strings, name))
        return needs

    def versions_defined(self) -> set[str]:
        data, strings = self._table(_VERSIONS_DEFINED)
        records = _chain("<12xII", data, 0) if data else ()
        return {_text(strings, _unpack("<I", data, at + first)[0]) for at, (first, _) in records}

    def imports(self) -> dict[str, str]:
        """List each symbol that must be defined elsewhere, with its library if a version names one."""
        symbols, strings = self._table(_SYMBOLS)
        indexes, _ = self._table(_SYMBOL_VERSIONS, with_strings=False)
        needs = self.versions_needed()
        found = {}
        for number, (name, info, section) in enumerate(_records("<IBxH16x", symbols)):
            if name and not section and info >> 4 != _WEAK_BINDING:
                index = _unpack("<H", indexes, 2 * number)[0] & 0x7FFF if indexes else 0
                found[_text(strings, name)] = needs.get(index, ("", ""))[0]
        return found

    def exports(self) -> set[str]:
        symbols, strings = self._table(_SYMBOLS)
        return {_text(strings, name) for name, section in _records("<I2xH16x", symbols) if section}

    def strings(self, pattern: str) -> set[str]:
        """Find its constant strings that end in that pattern, such as names that it passes to dlopen."""
        search = re.compile(f"(?:{pattern})(?=\\x00)".encode())
        found = set()
        with open(self.path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for section in self.sections:
                if section.name in (".dynstr", ".rodata"):
                    found.update(search.findall(data, section.offset, section.offset + section.size))
        return {name.decode() for name in found}


@lru_cache(maxsize=None)
def read_elf(path: str) -> Elf:
    try:
        return Elf(path)
    except OSError as error:
        raise Damaged(f"it cannot be read: {error.strerror}") from None


def read_containers(elf: Elf) -> Counter[Container]:
    containers: Counter[Container] = Counter()
    for section in elf.sections:
        if section.name == ".nv_fatbin":
            if section.offset + section.size > elf.size:
                raise Damaged("its fat binary lies past the end of the file")
            with open(elf.path, "rb", buffering=0) as stream:
                containers += parse(stream, section.offset, section.offset + section.size)
    return containers


def parse(stream: BinaryIO, at: int, end: int) -> Counter[Container]:
    def read(layout: str, offset: int, limit: int) -> tuple[int, ...]:
        stream.seek(offset)
        return _unpack(layout, stream.read(min(48, limit - offset)))

    containers: Counter[Container] = Counter()
    while at < end:
        # The linker may pad between the containers of different objects.
        if end - at < 16 or read("<Q", at, end) == (0,):
            at += 8
            continue
        magic, header, size = read("<I2xHQ", at, end)
        stop = at + header + size
        if magic != _MAGIC or header < 16 or stop > end:
            raise Damaged(f"its fat binary has a bad container at byte {at}")
        at += header
        codes = set()
        while at < stop:
            kind, header, size, sm, flags = read("<H2xIQ12xI8xQ", at, stop)
            if header < 48 or at + header + size > stop:
                raise Damaged(f"its fat binary has a bad entry at byte {at}")
            if kind in (_PTX_KIND, _CUBIN_KIND):
                suffix = "a" if flags & _EXACT_FLAG else "f" if flags & _FAMILY_FLAG else ""
                codes.add(Code(kind == _PTX_KIND, sm, suffix))
            at += header + size
        if codes:
            containers[frozenset(codes)] += 1
    return containers


def verdict(containers: Counter[Container], gpu: int) -> str:
    """Return what most of a library's general kernels offer this GPU.

    Libraries mix kernels built for every architecture with ones tuned for a single generation. The latter are
    neither needed elsewhere nor enough by themselves, so only containers that span generations vote.
    """

    def span(container: Container) -> int:
        return len({code.sm // 10 for code in container})

    def offer(container: Container) -> str:
        usable = [code for code in container if code.runs_on(gpu)]
        return UNSUPPORTED if not usable else PTX if all(code.is_ptx for code in usable) else NATIVE

    # The widest span that is not just a stray file's.
    total = sum(containers.values())
    widest = max(
        width
        for width in set(map(span, containers))
        if sum(count for container, count in containers.items() if span(container) >= width) * 200 >= total
    )
    if widest == 1:
        return min(map(offer, containers), key=VERDICTS.index)
    votes: Counter[str] = Counter()
    for container, count in containers.items():
        if span(container) >= widest:
            votes[offer(container)] += count
    return max(VERDICTS, key=lambda kind: votes[kind])
