"""The files of a wheel's layer on the disk, for a root folder or for the embedded Podman's storage."""

import base64
import ctypes
import os
import secrets
import tarfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from isal import igzip, isal_zlib

from imgbuild.host import process
from imgbuild.host.cache import abandon, disk_full, scratch_dir
from imgbuild.host.deflate import CHUNK, Content
from imgbuild.host.files import is_disk_full
from imgbuild.host.tasks import check_stopped
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import hidden_by, member_path
from imgbuild.oci.store import Store
from imgbuild.oci.tars import BAD_LAYER, inflated

_REMOVED_LATER_FROM = 1_000_000_000
_FAILURES: tuple[type[Exception], ...] = (OSError, tarfile.TarError, *BAD_LAYER)

# The binding has no name for this function of its library.
_CRC64 = getattr(ctypes.CDLL(isal_zlib.__file__), "crc64_iso_refl", None)
if _CRC64:
    _CRC64.argtypes, _CRC64.restype = (ctypes.c_uint64, ctypes.c_char_p, ctypes.c_uint64), ctypes.c_uint64


CAN_DESCRIBE = _CRC64 is not None
"""Without it, a tree's `split` has no checksums."""


class Tree:
    """One layer's folders and plain files, all root's, and in `split` the rest of its tar.

    That is the format of vbatts/tar-split, from which Podman puts the very tar together again.
    """

    def __init__(self, root: Path, split: IO[bytes]) -> None:
        self.root, self.split = root, root.with_suffix(".gz")
        self.size = 0
        """That of the tar."""
        self._split, self._between, self._position = split, bytearray(), 0
        self._folders: list[tuple[bytes, float]] = []

    def between(self, data: bytes) -> None:
        """Take headers or padding."""
        self._between += data
        self.size += len(data)

    def folder(self, path: str, mtime: float) -> None:
        os.mkdir(target := self._on_host(path))
        os.chmod(target, 0o755)
        self._folders.append((target, mtime))

    def file(self, path: str, mode: int, mtime: float, content: Content) -> Content:
        """Pass a file's content through, and write it too."""
        crc = size = 0
        with open(self._on_host(path), "xb") as stream:
            for pair in content:
                if plain := pair[1]:
                    size += stream.write(plain)
                    crc = _CRC64(crc, plain, len(plain)) if _CRC64 else 0
                yield pair
            stream.flush()
            os.fchmod(stream.fileno(), mode)
            os.utime(stream.fileno(), (mtime, mtime))
        if size:
            self.size += size
            name = base64.b64encode(path[1:].encode(errors="surrogateescape"))
            self._describe(b'1,"name_raw":"%s","size":%d' % (name, size), crc.to_bytes(8))

    def finish(self) -> None:
        self._describe()
        for target, mtime in self._folders:
            os.utime(target, (mtime, mtime))

    def _describe(self, kind: bytes = b"", checksum: bytes = b"") -> None:
        lines = []
        for start, payload in ((b"2", self._between), (kind, checksum)):
            if payload:
                fields = (start, base64.b64encode(payload), self._position)
                lines.append(b'{"type":%s,"payload":"%s","position":%d}\n' % fields)
                self._position += 1
        self._split.write(b"".join(lines))
        self._between.clear()

    def _on_host(self, path: str) -> bytes:
        """A layer's names are UTF-8, whatever this host's are."""
        return os.fsencode(self.root) + path.encode(errors="surrogateescape")


class Unpacked:
    """A tree for each layer, mostly written while it is spliced, which spares inflating it twice.

    Any thread may add one. All go with `held`, removed by a command that starts with `as_root`.
    """

    def __init__(self, held: ExitStack, as_root: Sequence[str] = ()) -> None:
        self.other_bytes = 0
        """How much else the caller keeps in these folders."""
        self._held, self._as_root, self._lock = held, as_root, threading.Lock()
        self._home: Path | None = None
        self._trees: dict[str, Tree] = {}

    def __contains__(self, layer: object) -> bool:
        return isinstance(layer, Layer) and layer.diff_id in self._trees

    def new_folder(self) -> Path:
        with self._lock:
            self._home = self._home or self._make_home()
        return self._home / secrets.token_hex(8)

    @contextmanager
    def new_tree(self) -> Iterator[Tree]:
        (root := self.new_folder()).mkdir()
        with igzip.open(root.with_suffix(".gz"), "xb", compresslevel=1) as split:  # type: ignore[no-untyped-call]
            yield (tree := Tree(root, split))
            tree.finish()

    def keep(self, layer: Layer, tree: Tree) -> None:
        self._trees[layer.diff_id] = tree

    def take(self, layer: Layer) -> Tree | None:
        return self._trees.pop(layer.diff_id, None)

    def unpack(self, store: Store, layer: Layer) -> None:
        """Make a layer's tree from its blob, unless that is damaged or has more than a tree can hold."""
        try:
            with store.path(layer.blob.digest).open("rb") as blob, self.new_tree() as tree:
                _fill(tree, inflated(blob))
            self.keep(layer, tree)
        except _FAILURES as error:
            if isinstance(error, OSError) and is_disk_full(error):
                raise disk_full(store.root) from error

    def _make_home(self) -> Path:
        home = self._held.enter_context(scratch_dir()) / "layers"
        home.mkdir()
        # The files must inherit neither a group nor an access list from a shared cache.
        os.chown(home, -1, os.getegid())
        home.chmod(0o700)
        with suppress(OSError):
            os.removexattr(home, "system.posix_acl_default")
        self._held.callback(self._remove, home)
        return home

    def _remove(self, home: Path) -> None:
        """Gigabytes take many seconds to remove, and nobody need wait for that."""
        if self.other_bytes + sum(tree.size for tree in self._trees.values()) < _REMOVED_LATER_FROM:
            process.run([*self._as_root, "rm", "-rf", "--", home])
        else:
            in_background = ["sh", "-c", '"$@" > /dev/null 2>&1 &', "sh"]
            process.run([*in_background, *self._as_root, "rm", "-rf", "--", abandon(home)], cwd="/")


class _Reader:
    """Gives tarfile a stream, and the tree all that tarfile reads or skips of it."""

    def __init__(self, stream: IO[bytes], tree: Tree) -> None:
        self._stream, self._tree = stream, tree

    def read(self, size: int) -> bytes:
        self._tree.between(data := self._stream.read(size))
        return data

    def tell(self) -> int:
        return self._tree.size

    def seek(self, position: int) -> None:
        self.read(max(position - self.tell(), 0))

    def content(self, size: int) -> Content:
        while size:
            check_stopped()
            if not (chunk := self._stream.read(min(size, CHUNK))):
                raise EOFError
            size -= len(chunk)
            yield b"", chunk


def _fill(tree: Tree, tar: IO[bytes]) -> None:
    reader = _Reader(tar, tree)
    archive = tarfile.TarFile(fileobj=cast(IO[bytes], reader), encoding="utf-8")
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        path = member_path(member.name)
        is_plain = member.uid == member.gid == 0 and member.pax_headers.keys() <= {
            "path",
            "size",
            "hdrcharset",
        }
        if not is_plain or hidden_by(path) or member.mode not in (0o644, 0o755):
            raise tarfile.TarError
        if member.isdir() and member.mode == 0o755:
            tree.folder(path, member.mtime)
        elif member.type == tarfile.REGTYPE:
            for _ in tree.file(path, member.mode, member.mtime, reader.content(member.size)):
                pass
        else:
            raise tarfile.TarError
    # The stream's checksum is at its end.
    while reader.read(CHUNK):
        pass
