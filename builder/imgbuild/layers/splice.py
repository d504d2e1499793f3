"""The spliced form of a layer: a tar+gzip in which each file keeps the DEFLATE stream that it came with.

The blob is a series of gzip members. One holds a tar header, after the padding of the file before it; the
next holds that file's content. Folders come first, then Python sources, so that compiling a layer never
reads past them.
"""

import hashlib
import io
import posixpath
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from isal import isal_zlib

from imgbuild import oci
from imgbuild.layers import deflate, venv
from imgbuild.oci import Layer, Store
from imgbuild.oci.model import LAYER_GZIP, digest_of

FORMAT = 1
"""Part of every cache key. Raise it when the same input starts to give other bytes."""

MTIME = 315619200
"""1980-01-02: early, yet a time that a zip can hold in every time zone."""

_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_LONGEST_HEADER = 1 << 17
EMPTY_DIFF_ID = digest_of(_END_OF_TAR)

Content = Iterable[tuple[bytes, bytes]]
"""One DEFLATE stream, as pairs of its own bytes and what they inflate to."""


class PathClash(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class File:
    path: str
    """Absolute, and inside the venv."""
    size: int
    content: Callable[[], Content]
    executable: bool = False
    last: bool = False
    """Its content depends on the other files having been read."""


def stored(chunks: Iterable[bytes]) -> Content:
    for chunk in chunks:
        yield deflate.stored_blocks(chunk), chunk
    yield deflate.LAST_BLOCK, b""


def file_of(path: str, data: bytes, *, executable: bool = False) -> File:
    return File(path, len(data), lambda: stored([data]), executable)


def is_source(path: str) -> bool:
    return path.endswith(".py") and path.startswith(venv.SITE_PACKAGES + "/")


def write_spliced(store: Store, key: str, files: Iterable[File]) -> Layer:
    """Store `files`, of which the last one at each path wins, and remember the layer under `key`."""
    by_path = {file.path: file for file in files}
    folders = _folders(by_path)
    if clashes := folders & by_path.keys():
        raise PathClash(f"{min(clashes)} is both a file and a folder")
    ordered = sorted(by_path.values(), key=_order)
    diff = hashlib.sha256()

    def chunks() -> Iterator[bytes]:
        for packed, plain in _members(sorted(folders), ordered):
            diff.update(plain)
            yield packed

    layer = Layer(store.put(LAYER_GZIP, chunks()), f"sha256:{diff.hexdigest()}")
    oci.note_confined(store, layer, venv.ROOT)
    store.remember(layer.diff_id, layer, preferred=True)
    store.remember(key, layer)
    return layer


def recall_spliced(store: Store, key: str) -> Layer | None:
    if layer := store.recall(key):
        store.remember(layer.diff_id, layer, preferred=True)
    return layer


def read_spliced(blob: Path) -> Iterator[File]:
    """The files of a blob that `write_spliced` wrote. Their content is read from it on demand."""

    def content(start: int, length: int) -> Content:
        with blob.open("rb") as source:
            yield from deflate.inflate(source, start, length)

    padding = 0
    streams = _streams(blob)
    while (header := next(streams)[2][padding:]) != _END_OF_TAR:
        with tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8") as archive:
            member = next(iter(archive))
        padding = -member.size % tarfile.BLOCKSIZE
        path, executable = f"/{member.name}", member.mode == 0o755
        if member.size:
            start, length, _ = next(streams)
            yield File(path, member.size, partial(content, start, length), executable)
        elif member.isreg():
            yield file_of(path, b"", executable=executable)


def _streams(blob: Path) -> Iterator[tuple[int, int, bytes]]:
    """For each gzip member, where its stream starts, its length, and enough of its data for any header."""
    start, end = len(deflate.GZIP_HEADER), blob.stat().st_size
    with blob.open("rb") as source:
        while start < end:
            length, head = 0, b""
            for packed, plain in deflate.inflate(source, start, end - start, read_size=1 << 13):
                length += len(packed)
                head += plain if len(head) < _LONGEST_HEADER else b""
            yield start, length, head
            start += length + deflate.GZIP_TRAILER.size + len(deflate.GZIP_HEADER)


def _order(file: File) -> tuple[bool, bool, str]:
    return not is_source(file.path), file.last, file.path


def _folders(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) != "/" and path not in folders:
            folders.add(path)
    return folders


def _members(folders: Iterable[str], files: Iterable[File]) -> Iterator[tuple[bytes, bytes]]:
    def sparse(data: bytes) -> tuple[bytes, bytes]:
        return deflate.sparse_member(data), data

    for folder in folders:
        yield sparse(_header(folder, tarfile.DIRTYPE, 0o755, 0))
    padding = b""
    for file in files:
        yield sparse(
            padding + _header(file.path, tarfile.REGTYPE, 0o755 if file.executable else 0o644, file.size)
        )
        padding = bytes(-file.size % tarfile.BLOCKSIZE)
        if not file.size:
            # There is nothing to copy, but reading is what checks the content.
            for _ in file.content():
                pass
            continue
        crc = 0
        yield deflate.GZIP_HEADER, b""
        for packed, plain in file.content():
            crc = isal_zlib.crc32(plain, crc)
            yield packed, plain
        yield deflate.gzip_trailer(crc, file.size), b""
    yield sparse(padding + _END_OF_TAR)


def _header(path: str, kind: bytes, mode: int, size: int) -> bytes:
    member = tarfile.TarInfo(path.lstrip("/"))
    member.type, member.mode, member.size, member.mtime = kind, mode, size, MTIME
    try:
        # Half of a large wheel's paths pass 100 bytes. ustar holds them in one block, where pax takes three.
        return member.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    except ValueError:
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "strict")
