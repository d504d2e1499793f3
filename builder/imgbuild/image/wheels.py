"""Installs a wheel into a layer, by the rules of the `installer` library, checked against its RECORD."""

import base64
import configparser
import csv
import hashlib
import io
import lzma
import posixpath
import stat
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from installer.records import Hash, RecordEntry
from installer.scripts import Script
from installer.utils import Scheme, construct_record_file, parse_entrypoints, parse_metadata_file
from packaging.utils import canonicalize_name

from imgbuild.errors import Refused
from imgbuild.host.deflate import Content, stored_run, zip_content
from imgbuild.host.tasks import check_stopped, stop_event
from imgbuild.image.splice import (
    FORMAT,
    PYTHON,
    SITE_PACKAGES,
    File,
    file_of,
    is_own,
    real_path,
    recall_spliced,
    scheme,
    write_spliced,
)
from imgbuild.lock import Wheel
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import WHITEOUT
from imgbuild.oci.store import Store
from imgbuild.oci.unpacked import Unpacked

_ALGORITHMS = {name for name in hashlib.algorithms_guaranteed if not name.startswith("shake")}
_INSTALLER = b"imgbuild\n"

Watch = Callable[[str], Callable[[bytes], None] | None]
"""Given a member's name, what its inflated content should also be passed to."""

_MOST_IN_MEMORY = 64 << 20
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_UNREADABLE = (
    ValueError,
    EOFError,
    NotImplementedError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


class _BadWheel(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class _RecordHash:
    algorithm: str
    value: str


def spliced(store: Store, wheel: Wheel) -> Layer | None:
    """Return the wheel's layer, if the store has it whole."""
    return recall_spliced(store, wheel_key(wheel))


def splice_wheel(
    store: Store, wheel: Wheel, path: Path, watch: Watch = lambda name: None, unpacked: Unpacked | None = None
) -> Layer:
    """Make the layer for the wheel at `path`, whose hash the caller has checked.

    Threads may call this. It ends early if their task is stopped.
    """
    try:
        with path.open("rb") as raw, zipfile.ZipFile(raw) as archive:
            installation = _Installation(archive, raw, wheel.name, watch)
            return write_spliced(store, wheel_key(wheel), installation.files(), unpacked)
    except _UNREADABLE as error:
        raise Refused(
            f"{wheel.filename} cannot be installed: {error}",
            f"Pin another version of {wheel.name}, or rebuild the wheel (`wheel unpack`, then `wheel pack`).",
        ) from error


def wheel_key(wheel: Wheel) -> str:
    return f"wheel {FORMAT} {wheel.sha256}"


@dataclass(slots=True)
class _Row:
    """A line of the installed RECORD."""

    scheme: str
    path: str
    size: int
    sha256: bytes = bytes(32)


class _Installation:
    def __init__(self, archive: zipfile.ZipFile, raw: IO[bytes], name: str, watch: Watch) -> None:
        self.archive, self.raw, self.stop, self.watch = archive, raw, stop_event(), watch
        self.members = _members(archive)
        self.info = _dist_info(self.members, name)
        self.scheme = scheme(canonicalize_name(name))
        exempt = [f"{self.info}/RECORD{suffix}" for suffix in ("", ".jws", ".p7s")]
        # Publishers edit these after RECORD is written, and pip does not mind. PyTorch took the label out of
        # its versions up to 1.12, and stripped that library in 1.9. The lock's hash still covers both.
        exempt += [f"{self.info}/METADATA"]
        exempt += ["torch/lib/libtorch_cpu.so"] if self.info.startswith("torch-1.") else []
        self.recorded: dict[str, _RecordHash] = {}
        self.recorded = _read_hashes(self._text("RECORD"), self.members, exempt)
        self.rows: dict[str, _Row] = {}

    def files(self) -> Iterator[File]:
        version = parse_metadata_file(self._text("WHEEL"))["Wheel-Version"]
        if not (version or "").startswith("1."):
            raise _BadWheel(f"its Wheel-Version is {version}, and only 1.x is known")
        for name, member in self.members.items():
            if name not in (f"{self.info}/RECORD", f"{self.info}/INSTALLER"):
                yield self._copied(member)
        # As with pip, an entry point replaces a script of the same name.
        for name, data in self._entry_points():
            yield self._generated("scripts", _checked_path(name), data, executable=True)
        yield self._generated("purelib", f"{self.info}/INSTALLER", _INSTALLER)
        yield self._record()

    def _copied(self, member: zipfile.ZipInfo) -> File:
        scheme, path = self._place(member.filename)
        target = self._target(scheme, path)
        if target in self.rows:
            raise _BadWheel(f"two of its files would both be installed as {target}")
        mode = member.external_attr >> 16
        executable = stat.S_ISREG(mode) and bool(mode & 0o111)
        if scheme == "scripts" and self._starts_with(member, b"#!python"):
            body = self._read(member).partition(b"\n")[2]
            return self._generated(scheme, path, f"#!{PYTHON}\n".encode() + body, executable=executable)
        row = self.rows[target] = _Row(scheme, path, member.file_size)
        return File(target, member.file_size, partial(self._content, member, row), executable)

    def _generated(self, scheme: str, path: str, data: bytes, *, executable: bool = False) -> File:
        target = self._target(scheme, path)
        self.rows[target] = _Row(scheme, path, len(data), hashlib.sha256(data).digest())
        return file_of(target, data, executable=executable)

    def _record(self) -> File:
        """Make the installed RECORD.

        RECORD is written last. Its size is known before its hashes are, as they all have one length.
        """
        path = f"{self.info}/RECORD"
        prefixes = {
            name: None if folder == SITE_PACKAGES else posixpath.relpath(folder, SITE_PACKAGES) + "/"
            for name, folder in self.scheme.items()
        }

        def text() -> bytes:
            entries = [
                (
                    Scheme(row.scheme),
                    RecordEntry(row.path, Hash("sha256", encode_hash(row.sha256)), row.size),
                )
                for row in self.rows.values()
            ]
            entries.append((Scheme("purelib"), RecordEntry(path, None, None)))
            return construct_record_file(entries, prefixes.get).read()

        return File(self._target("purelib", path), len(text()), lambda: stored_run([text()]), last=True)

    def _place(self, name: str) -> tuple[str, str]:
        top, _, rest = name.partition("/")
        # Tools differ in how they spell the project's name here, even within one wheel.
        if not rest or canonicalize_name(top) != canonicalize_name(
            self.info.removesuffix("dist-info") + "data"
        ):
            return "purelib", name
        scheme, _, path = rest.partition("/")
        if scheme not in self.scheme or not path:
            raise _BadWheel(f"{name!r} is in none of the .data folders ({', '.join(self.scheme)})")
        return scheme, path

    def _target(self, scheme: str, path: str) -> str:
        target = real_path(posixpath.normpath(f"{self.scheme[scheme]}/{path}"))
        if is_own(target):
            raise _BadWheel(f"it would replace {target}, which belongs to the virtual environment")
        return target

    def _entry_points(self) -> list[tuple[str, bytes]]:
        if f"{self.info}/entry_points.txt" not in self.members:
            return []
        try:
            points = list(parse_entrypoints(self._text("entry_points.txt")))
        except (AssertionError, configparser.Error) as error:
            raise _BadWheel(
                "its entry_points.txt has a script that is not `name = module:function`"
            ) from error
        return [Script(*point).generate(PYTHON, "posix") for point in points]

    def _content(self, member: zipfile.ZipInfo, row: _Row | None = None) -> Content:
        def keep(sha256: bytes) -> None:
            if row:
                row.sha256 = sha256

        content = zip_content(self.archive, self.raw, member)
        if member.filename not in self.recorded:
            content = _with_crc(content, member.CRC)
        watcher = self.watch(member.filename)
        try:
            for pair in _checked(content, self.recorded.get(member.filename), keep):
                check_stopped(self.stop)
                if watcher and pair[1]:
                    watcher(pair[1])
                yield pair
        except _UNREADABLE as error:
            raise _BadWheel(f"{member.filename!r}: {error}") from error

    def _starts_with(self, member: zipfile.ZipInfo, prefix: bytes) -> bool:
        with self.archive.open(member) as stream:
            return stream.read(len(prefix)) == prefix

    def _read(self, member: zipfile.ZipInfo) -> bytes:
        if member.file_size > _MOST_IN_MEMORY:
            raise _BadWheel(f"{member.filename!r} is over {_MOST_IN_MEMORY >> 20} MiB")
        return b"".join(plain for _, plain in self._content(member))

    def _text(self, name: str) -> str:
        if member := self.members.get(f"{self.info}/{name}"):
            return self._read(member).decode()
        raise _BadWheel(f"it has no {self.info}/{name}")


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        name = member.orig_filename
        if name.endswith("/") or _is_bytecode_cache(_checked_path(name)):
            continue
        if name in members:
            raise _BadWheel(f"it holds {name!r} twice")
        if member.flag_bits & 1:
            raise _BadWheel(f"{name!r} is encrypted")
        if member.compress_type not in _METHODS:
            raise _BadWheel(
                f"{name!r} uses compression method {member.compress_type}, which is not supported"
            )
        members[name] = member
    return members


def _checked_path(name: str) -> str:
    parts = name.split("/")
    if not parts[0] or ".." in parts or parts[-1] == "." or "\0" in name:
        raise _BadWheel(f"the path {name!r} leaves the folder that it is installed to")
    if any(part.startswith(WHITEOUT) for part in parts):
        raise _BadWheel(f"the path {name!r} is a whiteout, which would delete files from the image")
    return name


def _dist_info(members: dict[str, zipfile.ZipInfo], name: str) -> str:
    tops = {path.partition("/")[0] for path in members if "/" in path}
    found = sorted(top for top in tops if top.endswith(".dist-info"))
    if len(found) != 1:
        raise _BadWheel(f"it must have one .dist-info folder, and has {len(found)}")
    if canonicalize_name(found[0].rsplit("-", 2)[0]) != canonicalize_name(name):
        raise _BadWheel(f"its {found[0]} is not that of {name}")
    return found[0]


def encode_hash(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def _read_hashes(
    record: str, members: dict[str, zipfile.ZipInfo], exempt: Collection[str]
) -> dict[str, _RecordHash]:
    """Return the hash that RECORD gives for each member, once the two agree on names and sizes."""
    recorded = {}
    for row in filter(None, csv.reader(io.StringIO(record, newline=""))):
        if len(row) != 3:
            raise _BadWheel(f"RECORD has a row that is not a path, a hash and a size: {','.join(row)!r}")
        name, stated, size = row[0].replace("\\", "/"), row[1], row[2]
        if name in exempt or not stated or name.endswith("/") or _is_bytecode_cache(name):
            continue
        if name not in members:
            raise _BadWheel(f"RECORD lists {name!r}, which is not in the wheel")
        if size and size != str(members[name].file_size):
            raise _BadWheel(
                f"{name!r} differs from RECORD: it has {members[name].file_size} bytes, not {size}"
            )
        algorithm, _, value = stated.partition("=")
        if algorithm not in _ALGORITHMS:
            raise _BadWheel(f"RECORD has an unknown kind of hash for {name!r}: {algorithm!r}")
        recorded[name] = _RecordHash(algorithm, value)
    for name in members:
        if name not in recorded and name not in exempt:
            raise _BadWheel(f"{name!r} is not listed with a hash in RECORD")
    return recorded


def _is_bytecode_cache(name: str) -> bool:
    """Tell whether a member is cached bytecode.

    Installers leave these out: they could differ from the source that people read.
    """
    return "/__pycache__/" in f"/{name}"


def _checked(content: Content, expected: _RecordHash | None, on_sha256: Callable[[bytes], None]) -> Content:
    """Pass `content` through, and raise at its end unless it has the hash that RECORD gives."""
    hashes = {name: hashlib.new(name) for name in {"sha256", expected.algorithm if expected else "sha256"}}
    for packed, plain in content:
        for running in hashes.values():
            running.update(plain)
        yield packed, plain
    if expected:
        digest = hashes[expected.algorithm].digest()
        # Some build tools spell the right hash in hex, or in ordinary base64.
        if expected.value not in (encode_hash(digest), digest.hex(), *_other_base64(digest)):
            raise _BadWheel("its content differs from the hash in RECORD")
    on_sha256(hashes["sha256"].digest())


def _with_crc(content: Content, expected: int) -> Content:
    """Check a member for which RECORD has no hash by the zip's own checksum."""
    crc = 0
    for packed, plain in content:
        crc = zlib.crc32(plain, crc)
        yield packed, plain
    if crc != expected:
        raise _BadWheel("its content differs from the zip's checksum")


def _other_base64(digest: bytes) -> tuple[str, ...]:
    ordinary = base64.b64encode(digest).decode()
    return ordinary, ordinary.rstrip("="), base64.urlsafe_b64encode(digest).decode()
