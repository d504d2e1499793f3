"""The spliced form of a layer: a tar+gzip in which each file keeps the DEFLATE stream that it came with.

The blob is one gzip member, made of runs. One holds a tar header, after the padding of the file before it;
the next holds that file's content. Folders come first, then Python sources, so that compiling a layer never
reads past them. Such layers can be merged and taken apart again, still without a compressor.
"""

import csv
import io
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from imgbuild.errors import Refused
from imgbuild.host import deflate
from imgbuild.host.deflate import BlockInflater, Content
from imgbuild.host.files import read_chunks
from imgbuild.oci.joining import joined_layer, put_runs
from imgbuild.oci.model import Layer, digest_of
from imgbuild.oci.reading import member_content, note_confined, read_layer
from imgbuild.oci.store import Store, require_whole
from imgbuild.oci.tars import END_OF_TAR, header, header_bytes, padding
from imgbuild.oci.unpacked import Tree, Unpacked

ROOT = "/opt/venv"
PYTHON = f"{ROOT}/bin/python"
SITE_PACKAGES = f"{ROOT}/lib/python/site-packages"
"""No path holds a Python version."""

# A folder entry in a layer would replace the link, so files are put where the link leads.
_LINKS = (
    (re.compile(rf"^{ROOT}/lib64(?=/)"), f"{ROOT}/lib"),
    (re.compile(rf"^{ROOT}/lib/python3\.\d+t?(?=/)"), f"{ROOT}/lib/python"),
    (re.compile(rf"^{ROOT}/include/site/python3\.\d+t?(?=/)"), f"{ROOT}/include/site/python"),
)
_OWN = re.compile(
    rf"{ROOT}/((pyvenv\.cfg|bin/python(3(\.\d+)?)?)(/.*)?"
    r"|bin|include|lib|lib64|(lib|include/site)/python(3\.\d+t?)?|lib/python/site-packages)"
)
FORMAT = 2
"""Part of every cache key. Raise it when the same input starts to give other bytes."""

MTIME = 315619200
"""1980-01-02: early, yet a time that a zip can hold in every time zone."""

_LONGEST_HEADER = 1 << 17
EMPTY_DIFF_ID = digest_of(END_OF_TAR)
_RECORD = re.compile(rf"{SITE_PACKAGES}/[^/]+\.dist-info/RECORD")
_BYTECODE = re.compile(r"/__pycache__/([^/]*)\.[^./]+\.pyc$")


def scheme(distribution: str) -> dict[str, str]:
    return {
        "purelib": SITE_PACKAGES,
        "platlib": SITE_PACKAGES,
        "scripts": f"{ROOT}/bin",
        "headers": f"{ROOT}/include/site/python/{distribution}",
        "data": ROOT,
    }


def real_path(path: str) -> str:
    for link, target in _LINKS:
        path = link.sub(target, path)
    return path


def is_own(path: str) -> bool:
    """Tell whether a file at `path` would replace a part of the venv itself."""
    return _OWN.fullmatch(path) is not None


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
    return path.endswith(".py") and path.startswith(SITE_PACKAGES + "/")


def write_spliced(
    store: Store, key: str | None, files: Iterable[File], unpacked: Unpacked | None = None
) -> Layer:
    """Store `files`, of which the last one at each path wins, and remember the layer under `key`."""
    by_path = {file.path: file for file in files}
    folders = _folders(by_path)
    if clashes := folders & by_path.keys():
        raise PathClash(f"{min(clashes)} is both a file and a folder")
    ordered = sorted(by_path.values(), key=_order)
    with unpacked.new_tree() if unpacked else nullcontext() as tree:
        layer = put_runs(store, _runs(sorted(folders), ordered, tree))
    if unpacked and tree:
        unpacked.keep(layer, tree)
    return remember_spliced(store, key, layer)


def recall_spliced(store: Store, key: str) -> Layer | None:
    if layer := store.recall(key):
        store.remember(layer.diff_id, layer, preferred=True)
    return layer


def remember_spliced(store: Store, key: str | None, layer: Layer) -> Layer:
    note_confined(store, layer, ROOT)
    store.remember(layer.diff_id, layer, preferred=True)
    if key:
        store.remember(key, layer)
    return layer


def _in_runs(store: Store, layer: Layer) -> Path:
    """Return a blob of the layer that is made of runs. One that came as zstd is packed file by file."""
    if not layer.is_zstd:
        return store.path(joined_layer(store, layer).blob.digest)

    with read_layer(store, layer) as archive:

        def file(member: tarfile.TarInfo) -> File:
            content = partial(deflate.packed_run, read_chunks(member_content(archive, member)))
            return File(f"/{member.name}", member.size, content, member.mode == 0o755)

        files = map(file, filter(tarfile.TarInfo.isreg, archive))
        return store.path(put_runs(store, _runs([], files)).blob.digest)


def _read_spliced(blob: Path) -> Iterator[File]:
    """Return the files of a blob that `write_spliced` wrote. Their content is read from it on demand."""
    skipped = 0
    runs = _find_runs(blob)
    while (head := next(runs).head[skipped:]) != END_OF_TAR:
        with tarfile.TarFile(fileobj=io.BytesIO(head), encoding="utf-8") as archive:
            member = next(iter(archive))
        skipped = len(padding(member.size))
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


def _runs(folders: Iterable[str], files: Iterable[File], tree: Tree | None = None) -> Content:
    def sparse(data: bytes) -> tuple[bytes, bytes]:
        if tree:
            tree.between(data)
        return deflate.sparse_run(data), data

    for folder in folders:
        if tree:
            tree.folder(folder, MTIME)
        yield sparse(
            header_bytes(header(folder, kind=tarfile.DIRTYPE, mode=0o755, mtime=MTIME), compact=True)
        )
    pending = b""
    for file in files:
        member = header(file.path, mode=file.mode, size=file.size, mtime=MTIME)
        yield sparse(pending + header_bytes(member, compact=True))
        pending = padding(file.size)
        content = tree.file(file.path, file.mode, MTIME, file.content()) if tree else file.content()
        # An empty file has nothing to copy, but reading is what checks the content.
        yield from (pair for pair in content if file.size)
    yield sparse(pending + END_OF_TAR)


def group_layers(store: Store, layers: Iterable[Layer], unpacked: Unpacked | None = None) -> Layer:
    """Merge wheel and bytecode layers into one, with the files that they give when stacked in this order."""
    members = list(layers)
    key = group_key(layer.diff_id for layer in members)
    if cached := recall_spliced(store, key):
        return cached
    require_whole(store, members)
    blobs = [_in_runs(store, layer) for layer in members]
    files = (file for blob in blobs for file in _read_spliced(blob))
    try:
        return write_spliced(store, key, files, unpacked)
    except PathClash as error:
        raise Refused(
            f"two packages cannot be installed together: {error}",
            "Remove one of the packages that install that path.",
        ) from error


def group_key(diff_ids: Iterable[str]) -> str:
    return f"group {FORMAT} {' '.join(diff_ids)}"


def split_group(store: Store, group: Layer) -> None:
    """Take a merged layer apart, by each wheel's RECORD.

    The pieces are remembered by diff ID. One that lost a file to a later wheel gets an ID that nobody seeks.
    """
    files = {file.path: file for file in _read_spliced(_in_runs(store, group))}
    compiled = {_BYTECODE.sub(r"/\1.py", path): it for path, it in files.items() if _BYTECODE.search(path)}
    for record in [file for path, file in files.items() if _RECORD.fullmatch(path)]:
        rows = csv.reader(io.StringIO(b"".join(plain for _, plain in record.content()).decode(), newline=""))
        paths = [real_path(posixpath.normpath(f"{SITE_PACKAGES}/{row[0]}")) for row in rows if row]
        own = [files[path] for path in paths if path in files]
        for members in ([*own, replace(record, last=True)], [compiled[it] for it in paths if it in compiled]):
            write_spliced(store, None, members)
