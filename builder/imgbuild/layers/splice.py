"""The spliced form of a layer: a tar+gzip in which each file keeps the DEFLATE stream that it came with.

The blob is one gzip member, made of runs. One holds a tar header, after the padding of the file before it;
the next holds that file's content. Folders come first, then Python sources, so that compiling a layer never
reads past them.
"""

import io
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from imgbuild import oci
from imgbuild.files import read_chunks
from imgbuild.layers import venv
from imgbuild.layers.joining import joined_layer, put_runs
from imgbuild.layers.unpacked import Unpacked, date_folders, make_folders, writing
from imgbuild.oci import Layer, Store
from imgbuild.oci.model import digest_of
from imgbuild.streams import deflate
from imgbuild.streams.blocks import BlockInflater
from imgbuild.streams.deflate import Content

FORMAT = 2
"""Part of every cache key. Raise it when the same input starts to give other bytes."""
_UNJOINED_FORMAT = 1
"""The same streams, each in a gzip member of its own."""

MTIME = 315619200
"""1980-01-02: early, yet a time that a zip can hold in every time zone."""

_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_LONGEST_HEADER = 1 << 17
EMPTY_DIFF_ID = digest_of(_END_OF_TAR)


class Key(NamedTuple):
    """What a spliced layer is remembered by."""

    kind: str
    source: str

    def text(self, format: int = FORMAT) -> str:
        return f"{self.kind} {format} {self.source}"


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

    @property
    def mode(self) -> int:
        return 0o755 if self.executable else 0o644


def file_of(path: str, data: bytes, *, executable: bool = False) -> File:
    return File(path, len(data), lambda: deflate.stored_run([data]), executable)


def is_source(path: str) -> bool:
    return path.endswith(".py") and path.startswith(venv.SITE_PACKAGES + "/")


def write_spliced(
    store: Store, key: Key | None, files: Iterable[File], unpacked: Unpacked | None = None
) -> Layer:
    """Store `files`, of which the last one at each path wins, and remember the layer under `key`."""
    by_path = {file.path: file for file in files}
    folders = _folders(by_path)
    if clashes := folders & by_path.keys():
        raise PathClash(f"{min(clashes)} is both a file and a folder")
    ordered = sorted(by_path.values(), key=_order)
    if unpacked is None:
        return remember_spliced(store, key, put_runs(store, _runs(sorted(folders), ordered)))
    root = unpacked.new_folder()
    make_folders(root, sorted(folders))
    written = (replace(it, content=partial(_written, it, root)) for it in ordered)
    layer = put_runs(store, _runs(sorted(folders), written))
    date_folders(root, folders, MTIME)
    unpacked.keep(layer, root)
    return remember_spliced(store, key, layer)


def _written(file: File, root: Path) -> Content:
    return writing(file.content(), root, file.path, file.mode, MTIME)


def recall_spliced(store: Store, key: Key) -> Layer | None:
    if layer := store.recall(key.text()):
        store.remember(layer.diff_id, layer, preferred=True)
        return layer
    if unjoined := store.recall(key.text(_UNJOINED_FORMAT)):
        return remember_spliced(store, key, joined_layer(store, unjoined))
    return None


def remember_spliced(store: Store, key: Key | None, layer: Layer) -> Layer:
    oci.note_confined(store, layer, venv.ROOT)
    store.remember(layer.diff_id, layer, preferred=True)
    if key:
        store.remember(key.text(), layer)
    return layer


def read_spliced(blob: Path) -> Iterator[File]:
    """Return the files of a blob that `write_spliced` wrote. Their content is read from it on demand."""
    padding = 0
    runs = _find_runs(blob)
    while (header := next(runs).head[padding:]) != _END_OF_TAR:
        with tarfile.TarFile(fileobj=io.BytesIO(header), encoding="utf-8") as archive:
            member = next(iter(archive))
        padding = -member.size % tarfile.BLOCKSIZE
        path, executable = f"/{member.name}", member.mode == 0o755
        if member.size:
            first = last = next(runs)
            while last.plain_end - first.plain_start < member.size:
                last = next(runs)
            yield File(path, member.size, partial(_read_run, blob, first.start, last.end), executable)
        elif member.isreg():
            yield file_of(path, b"", executable=executable)


class _Run(NamedTuple):
    start: int
    end: int
    plain_start: int
    plain_end: int
    head: bytes
    """Enough of its data for any tar header."""


def _find_runs(blob: Path) -> Iterator[_Run]:
    """Cut a blob wherever a block ends on a byte, leaving out the runs that hold no data."""
    start = offset = len(deflate.GZIP_HEADER)
    plain_start = plain_end = 0
    head = b""
    with blob.open("rb") as source, BlockInflater() as inflater:
        source.seek(offset)
        for data in read_chunks(source):
            for plain, boundary in inflater.feed(data):
                plain_end += len(plain)
                head += plain if len(head) < _LONGEST_HEADER else b""
                if boundary is not None and boundary % 8 == 0:
                    end = offset + boundary // 8
                    if head:
                        yield _Run(start, end, plain_start, plain_end, head)
                    start, plain_start, head = end, plain_end, b""


def _read_run(blob: Path, start: int, end: int) -> Content:
    inflater = zlib.decompressobj(wbits=-15)
    with blob.open("rb") as source:
        source.seek(start)
        # Small reads, since data may inflate to a thousand times its size.
        while packed := source.read(min(1 << 13, end - source.tell())):
            yield packed, inflater.decompress(packed)


def _order(file: File) -> tuple[bool, bool, str]:
    return not is_source(file.path), file.last, file.path


def _folders(paths: Iterable[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := posixpath.dirname(path)) != "/" and path not in folders:
            folders.add(path)
    return folders


def _runs(folders: Iterable[str], files: Iterable[File]) -> Content:
    def sparse(data: bytes) -> tuple[bytes, bytes]:
        return deflate.sparse_run(data), data

    for folder in folders:
        yield sparse(_header(folder, tarfile.DIRTYPE, 0o755, 0))
    padding = b""
    for file in files:
        yield sparse(padding + _header(file.path, tarfile.REGTYPE, file.mode, file.size))
        padding = bytes(-file.size % tarfile.BLOCKSIZE)
        # An empty file has nothing to copy, but reading is what checks the content.
        yield from (pair for pair in file.content() if file.size)
    yield sparse(padding + _END_OF_TAR)


def _header(path: str, kind: bytes, mode: int, size: int) -> bytes:
    member = tarfile.TarInfo(path.lstrip("/"))
    member.type, member.mode, member.size, member.mtime = kind, mode, size, MTIME
    return header_bytes(member)


def header_bytes(member: tarfile.TarInfo) -> bytes:
    try:
        # Half of a large wheel's paths pass 100 bytes. ustar holds them in one block, where pax takes three.
        return member.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    except ValueError:
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
