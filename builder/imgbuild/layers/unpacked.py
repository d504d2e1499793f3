"""The files of spliced layers, written in the pass that splices them. That spares inflating them twice."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from imgbuild.oci import Layer
from imgbuild.streams.deflate import Content


class Unpacked:
    """A folder for each layer. Any thread may add one."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._folders: dict[str, Path] = {}

    def new_folder(self) -> Path:
        return self._home / secrets.token_hex(8)

    def keep(self, layer: Layer, folder: Path) -> None:
        self._folders[layer.diff_id] = folder

    def take(self, layer: Layer) -> Path | None:
        return self._folders.pop(layer.diff_id, None)


def make_folders(root: Path, folders: Iterable[str]) -> None:
    """Make the folders, of which each must come after its parent."""
    root.mkdir()
    for folder in folders:
        os.mkdir(target := _on_host(root, folder))
        os.chmod(target, 0o755)


def date_folders(root: Path, folders: Iterable[str], mtime: int) -> None:
    for folder in folders:
        os.utime(_on_host(root, folder), (mtime, mtime))


def writing(content: Content, root: Path, path: str, mode: int, mtime: int) -> Content:
    """Pass `content` through, and write it to a file too."""
    with open(_on_host(root, path), "xb") as stream:
        for pair in content:
            stream.write(pair[1])
            yield pair
        stream.flush()
        os.fchmod(stream.fileno(), mode)
        os.utime(stream.fileno(), (mtime, mtime))


def _on_host(root: Path, path: str) -> bytes:
    """A layer's names are UTF-8, whatever this host's are."""
    return os.fsencode(root) + path.encode(errors="surrogateescape")
