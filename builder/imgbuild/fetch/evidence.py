"""Reads the telling parts of a wheel by range requests, and works out what it needs of a stack.

What was read is kept by the wheel's hash.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesHeaderParser
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any, cast

import httpx
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field, ValidationError

from imgbuild.check.conventions import (
    cuda_in_name,
    is_developers_extra,
    is_optional_file,
    needs_exact_build,
)
from imgbuild.check.nvidia import FAMILIES, families_with, identify
from imgbuild.fetch.binaries import Binary, BinaryReader, Scan, is_library
from imgbuild.fetch.listing import IndexFile, local_path, with_retries
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import write_atomic
from imgbuild.host.http import is_transient_status

_BLOCK = 256 * 1024
_SMALL = 8 * 1024 * 1024
"""Up to this size, a file is read whole from a server that has no ranges."""
_FORMAT = 1
_MB = 1 << 20
_HEAD = 2 * _MB
"""A linker puts the names of libraries and symbols this near the start, unless patchelf has moved them."""
_BUDGET = 32 * _MB
_ALWAYS_CHEAP = _MB // 4
_GPU_WORDS = re.compile(r"cuda|cudnn|nvidia|\bgpu|[-_]gpu|cu1\d|torch\b", re.IGNORECASE)
_BUILD_NOTES = re.compile(r"[^/]+/(_?version(/__init__)?\.py|cpp_lib\.json)")
_NOTED_CUDA = re.compile(rb"""(?m)^\s*"?cuda(?:_version)?"?\s*[:=]\s*['"]?(1\d)\.?\d""")


class _NoRanges(Exception):
    """The server does not give parts of this file."""


UNREADABLE = (_NoRanges, FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError)


@lru_cache(maxsize=64)
def _kept_block(file: IndexFile, start: int, end: int) -> list[tuple[int, bytes, int]]:
    """Return the place for one range of a file, which the first to fetch it fills."""
    return []


class RemoteFile(io.RawIOBase):
    def __init__(self, file: IndexFile, client: httpx.Client, settings: IndexSettings) -> None:
        self._file, self._url, self._client, self._settings = file, file.url, client, settings
        self._position, self._start, self._block = 0, 0, b""
        self._size = file.size or 0
        if not self._size:
            self._fetch(0, _BLOCK)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        first, end = self._position, min(self._position + len(view), self._size)
        if first >= end:
            return 0
        if first < self._start or end > self._start + len(self._block):
            # A zip is read from its end, so near the end a block reaches backwards.
            start = max(0, min(first, self._size - _BLOCK))
            self._fetch(start, min(self._size, max(end, start + _BLOCK)))
        data = self._block[first - self._start : end - self._start]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, end: int) -> None:
        # Several readers look at one wheel, and each starts with its two ends.
        kept = _kept_block(self._file, start, end) if self._file.sha256 and end - start <= _BLOCK else []
        if not kept:
            self._download(start, end)
            kept.append((self._start, self._block, self._size))
        self._start, self._block, self._size = kept[0]

    def _download(self, start: int, end: int) -> None:
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}

        def attempt() -> None:
            with self._client.stream("GET", self._url, headers=headers) as response:
                if is_transient_status(response.status_code):
                    response.raise_for_status()
                part, _, size = response.headers.get("Content-Range", "").partition("/")
                length = response.headers.get("Content-Length", "")
                if response.status_code == 206 and part.startswith(f"bytes {start}-") and size.isdecimal():
                    self._start, self._block, self._size = start, response.read(), int(size)
                elif response.status_code == 200 and length.isdecimal() and int(length) <= _SMALL:
                    self._start, self._block, self._size = 0, response.read(), int(length)
                else:
                    raise _NoRanges

        with_retries(attempt, self._url, self._settings)


@contextmanager
def open_wheel(file: IndexFile, client: httpx.Client, settings: IndexSettings) -> Iterator[zipfile.ZipFile]:
    local = file.url.startswith("file:")
    with local_path(file.url).open("rb") if local else RemoteFile(file, client, settings) as stream:
        yield zipfile.ZipFile(cast(IO[bytes], stream))


class Contents(Scan):
    """Empty for a wheel that cannot be read in parts."""

    libraries: dict[str, int] = Field(default_factory=dict)
    binaries: list[Binary] = Field(default_factory=list)
    requires: list[str] = Field(default_factory=list)
    modules: list[str] = Field(default_factory=list)
    """The top-level folders that hold code."""
    has_cuda_sources: bool = False
    is_for_gpus: bool = False
    """Whether its name, summary, classifiers or file names say so."""
    links_torch: bool = False
    """Whether a binary uses torch's C++ interface, which changes with each minor release."""
    noted_cuda: int | None = None
    """The CUDA family in a file such as version.py."""


def cache_path(sha256: str, thorough: bool) -> Path:
    return Folder.SCANS.path() / f"{sha256}-{'binaries' if thorough else 'outline'}-{_FORMAT}.json"


def read_contents(file: IndexFile, thorough: bool, client: httpx.Client, settings: IndexSettings) -> Contents:
    """Read a wheel. Without `thorough`, large binaries are read only if something hints at a GPU."""
    path = cache_path(file.sha256, thorough) if file.sha256 else None
    with suppress(ValidationError):
        return Contents.model_validate(path and read_sealed(path))
    try:
        with open_wheel(file, client, settings) as archive:
            contents = _read(archive, thorough)
    except UNREADABLE:
        return Contents()  # The build reads every wheel whole, and reports any damage.
    if path:
        write_atomic(path, sealed(contents.model_dump(exclude_defaults=True)))
    return contents


def read_metadata(archive: zipfile.ZipFile) -> tuple[Message, list[str]]:
    """Return a wheel's METADATA, and its requirements with one line each."""
    texts = (archive.read(it) for it in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", it))
    metadata = BytesHeaderParser().parsebytes(next(texts, b""))
    return metadata, [" ".join(str(line).split()) for line in metadata.get_all("Requires-Dist", [])]


def _read(archive: zipfile.ZipFile, thorough: bool) -> Contents:
    names = archive.namelist()
    metadata, requires = read_metadata(archive)
    libraries = {it.filename: it.CRC for it in archive.infolist() if is_library(it.filename)}
    about = [str(it) for key in ("Name", "Summary", "Classifier") for it in metadata.get_all(key, [])]
    contents = Contents(
        requires=requires,
        modules=sorted({name.partition("/")[0] for name in names if name.endswith("/__init__.py")}),
        libraries=libraries,
        has_cuda_sources=any(name.endswith(".cu") for name in names),
        is_for_gpus=bool(libraries and re.search(r"(?i)cuda|[-_ ]gpu", " ".join([*about, *libraries]))),
    )
    members = [
        archive.getinfo(name)
        for name in libraries
        # A bundled library is not what the package calls first, and a name with a CUDA release tells enough.
        if ".libs/" not in name and not is_optional_file(name) and not cuda_in_name(name)
    ]
    hinted = contents.is_for_gpus or _GPU_WORDS.search(" ".join([*about, *requires, *libraries]))
    if members and (thorough or hinted or sum(it.compress_size for it in members) <= _ALWAYS_CHEAP):
        _read_binaries(archive, members, contents)
    return contents


def _read_binaries(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], contents: Contents) -> None:
    left, all_read = _BUDGET, True
    # In a package with hundreds of binaries, the GPU's have telling names or are large.
    members.sort(key=lambda it: (not re.search("cu|gpu|_C", it.filename), -it.file_size))
    for member in members[:24]:
        reader = BinaryReader()
        with archive.open(member) as stream:
            head = stream.read(_HEAD)
            reader.feed(head)
            left -= min(member.compress_size, _HEAD // 2)
            whole = member.file_size <= _HEAD or (
                b"\0libc.so.6\0" not in head and member.compress_size < left
            )
            left -= member.compress_size if whole else 0
            while whole and (chunk := stream.read(4 * _MB)):
                reader.feed(chunk)
                contents.links_torch |= b"\0_ZN3c10" in chunk
        all_read &= whole or b"\0libc.so.6\0" in head
        binary = reader.binary(member.filename)
        # What precedes the code is the dynamic string table.
        links = binary.links or ([] if whole else binary.opens)
        opens = binary.opens if whole else []
        if links or opens:
            contents.binaries.append(Binary(path=member.filename, links=links, opens=opens))
        contents.links_torch |= b"_ZN3c10" in head
    notes = [] if all_read else filter(_BUILD_NOTES.fullmatch, archive.namelist())
    found = (_NOTED_CUDA.search(archive.read(name)) for name in notes)
    contents.noted_cuda = next((int(match[1]) for match in found if match), None)


@dataclass(frozen=True)
class CudaBuild:
    """The CUDA that a wheel was built for. An empty field means that nothing is known."""

    families: frozenset[int] = frozenset()
    why: str = ""
    minors: frozenset[Version] = frozenset()
    """Set only where no other minor release will do."""
    cudnn: int | None = None
    libraries: frozenset[str] = frozenset()
    """Those of NVIDIA's that it links to, as a spec's `libraries` names them."""
    links: tuple[str, ...] = ()
    """The same, by their files' names."""


def build_of(name: str, version: Version, contents: Contents) -> CudaBuild:
    if minors := sorted({Version(it) for it in map(cuda_in_name, contents.libraries) if it}):
        exact = frozenset(minors if needs_exact_build(name, str(version)) else ())
        why = f"has libraries only for CUDA {', '.join(map(str, minors))}"
        return CudaBuild(frozenset(minor.major for minor in minors), why, exact)
    linked = _from_links(contents)
    if linked.families or linked.cudnn or any(not families_with(it) for it in linked.links):
        return linked
    if label := re.search(r"cu(?:da)?\.?(1\d)", version.local or ""):
        return CudaBuild(frozenset([int(label[1])]), f"is labelled for CUDA {label[1]}")
    if contents.noted_cuda:
        return CudaBuild(
            frozenset([contents.noted_cuda]), f"says that it was built with CUDA {contents.noted_cuda}"
        )
    return linked


def _from_links(contents: Contents) -> CudaBuild:
    def links_of(group: list[Binary]) -> list[list[str]]:
        needed = (binary for binary in group if not contents.is_plug_in(binary))
        return [list(filter(identify, contents.outside(binary.links))) for binary in needed]

    def suited(links: list[str]) -> set[int]:
        return set(FAMILIES).intersection(*map(families_with, links))

    groups = list(filter(None, map(links_of, contents.variants())))
    families = set(FAMILIES).intersection(*(set().union(*map(suited, group)) for group in groups))
    certain = sorted({name for group in groups if len(group) == 1 for name in group[0]})
    files = [file for file in map(identify, certain) if file]
    every = sorted({name for group in groups for links in group for name in links})
    telling = [name for name in every if "cudnn" in name or families_with(name) != set(FAMILIES)]
    return CudaBuild(
        frozenset(families if families != set(FAMILIES) else ()),
        f"links to {', '.join(telling[:3])}",
        cudnn=next((file.major for file in files if file.library.name == "cudnn"), None),
        libraries=frozenset(file.library.name for file in files),
        links=tuple(certain),
    )


def labelled_torch(version: Version) -> str | None:
    """Read the torch from a local version such as +cu123torch2.3cxx11abifalse or +pt23cu121."""
    label = version.local or ""
    match = re.search(r"torch\.?(\d)\.(\d+)|(?:pt|torch)(\d)(\d{1,2})(?!\d)", label)
    return match and ".".join(filter(None, match.groups()))


def labelled_abi(version: Version) -> str | None:
    """Give the range of PyPI's torch that has the labelled C++ ABI. It changed in 2.7."""
    match = re.search(r"cxx11abi(true|false)", version.local or "")
    return match and (">=2.7" if match[1] == "true" else "<2.7")


def declared(contents: Contents, markers: Mapping[str, str]) -> Iterator[tuple[str, Requirement]]:
    """Yield each requirement that applies on this platform, with its extra, or "" if it always holds."""
    return iter(_parsed(tuple(contents.requires), tuple(markers.items())))


@cache
def _parsed(lines: tuple[str, ...], markers: tuple[tuple[str, str], ...]) -> list[tuple[str, Requirement]]:
    """A solve asks this of each wheel hundreds of times."""
    found = []
    for line in lines:
        with suppress(InvalidRequirement, ValueError):
            requirement = Requirement(line)
            requirement.name = canonicalize_name(requirement.name)
            for extra in re.findall(r"extra *== *['\"]([^'\"]+)", line) or [""]:
                if not requirement.marker or requirement.marker.evaluate({**dict(markers), "extra": extra}):
                    found.append((extra, requirement))
    return found


def ranges_under_extras(contents: Contents, framework: str, markers: Mapping[str, str]) -> dict[str, str]:
    """Return the range of a framework under each extra that users install. One that has its name decides."""
    ranges: dict[str, list[str]] = {}
    for extra, requirement in declared(contents, markers):
        if requirement.name == framework:
            if not extra:
                return {}
            if not is_developers_extra(extra):
                ranges.setdefault(extra, []).append(str(requirement.specifier))
    return {extra: ",".join(filter(None, ranges[extra])) for extra in {framework} & set(ranges) or ranges}
