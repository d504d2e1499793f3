"""Reading files out of layers."""

import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, cast

from imgbuild.errors import SurroundingsError
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import Store, damaged
from imgbuild.oci.tars import BAD_LAYER, inflated

WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MOST_LINKS = 16
_UNREADABLE: tuple[type[Exception], ...] = (tarfile.ReadError, *BAD_LAYER)


@contextmanager
def read_layer(store: Store, layer: Layer) -> Iterator[tarfile.TarFile]:
    """Open the layer as a tar that is read once, from front to back."""
    if not store.has(layer.blob):
        raise damaged(layer.blob)
    name = layer.blob.digest[:19]
    with store.path(layer.blob.digest).open("rb") as blob:
        try:
            with tarfile.open(fileobj=inflated(blob), mode="r:", encoding="utf-8") as archive:
                yield archive
        except _UNREADABLE as error:
            raise SurroundingsError(f"layer {name} is not a readable tar: {error}") from error


def member_path(name: str) -> str:
    """Return the absolute path for a name in a layer, which may start with `./`, `/` or neither."""
    return posixpath.normpath("/" + name.lstrip("/"))


def hidden_by(path: str) -> str | None:
    """Return the path at and beneath which a whiteout hides the lower layers, if this entry is one."""
    folder, name = posixpath.split(path)
    if name == _OPAQUE:
        return folder
    return posixpath.join(folder, name.removeprefix(WHITEOUT)) if name.startswith(WHITEOUT) else None


def member_content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    """Return the content of a regular file."""
    return cast(IO[bytes], archive.extractfile(member))


def note_confined(store: Store, layer: Layer, folder: str) -> None:
    """Record that all the layer's files are in `folder`, so that `read_files` can skip gigabytes."""
    store.write_note(f"confined {layer.diff_id}", layer.blob, {"folder": folder})


def confined_to(store: Store, layer: Layer) -> str | None:
    note = store.read_note(f"confined {layer.diff_id}")
    return str(note["folder"]) if note else None


def read_files(store: Store, image: Image, wanted: Iterable[str]) -> dict[str, bytes]:
    """Read each path as a container would, keyed as given. Paths that are no file are left out."""
    files: dict[str, bytes] = {}
    targets = {path: member_path(path) for path in wanted}
    for _ in range(_MOST_LINKS):
        found = _look_up(store, image.layers, set(targets.values()))
        answers = {path: found.get(target) for path, target in targets.items()}
        files |= {path: answer for path, answer in answers.items() if isinstance(answer, bytes)}
        targets = {path: answer for path, answer in answers.items() if isinstance(answer, str)}
    return files


_Answer = bytes | str | None
"""A file's content, the path that a link leads on to, or None where there is no file."""


@dataclass
class _Scan:
    """What one layer says about some paths and their parents."""

    members: dict[str, tarfile.TarInfo] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    """Lower layers have nothing at or beneath these."""


def _look_up(store: Store, layers: Sequence[Layer], paths: set[str]) -> dict[str, _Answer]:
    answers: dict[str, _Answer] = {}
    folders: set[str] = set()
    for layer in reversed(layers):
        pending = paths - answers.keys()
        if not pending:
            break
        if home := confined_to(store, layer):
            pending = {path for path in pending if home in _lineage(path)}
            if not pending:
                continue
        scan = _scan(store, layer, pending)
        for path in pending:
            ends = [
                part for part in _lineage(path) if part in scan.members and not scan.members[part].isdir()
            ]
            if ends:
                # A folder in a higher layer has replaced whatever stood there.
                answers[path] = None if ends[0] in folders else _answer(store, layer, scan, path, ends[0])
            elif path in scan.members or not scan.hidden.isdisjoint(_lineage(path)):
                answers[path] = None
        folders |= {path for path, member in scan.members.items() if member.isdir()}
    return answers


def _answer(store: Store, layer: Layer, scan: _Scan, path: str, end: str) -> _Answer:
    member = scan.members[end]
    if member.issym():
        return member_path(posixpath.join(posixpath.dirname(end), member.linkname) + path[len(end) :])
    if member.islnk() and end == path:
        target = member_path(member.linkname)
        return _scan(store, layer, {target}).contents.get(target)
    return scan.contents.get(path)


def _scan(store: Store, layer: Layer, paths: set[str]) -> _Scan:
    scan = _Scan()
    relevant = {part for path in paths for part in _lineage(path)}
    with read_layer(store, layer) as archive:
        for member in archive:
            path = member_path(member.name)
            if hidden := hidden_by(path):
                scan.hidden.add(hidden)
            elif path in relevant:
                scan.members[path] = member
                if path in paths and member.isreg():
                    scan.contents[path] = member_content(archive, member).read()
                if paths <= scan.members.keys():
                    break
    return scan


def _lineage(path: str) -> list[str]:
    """List a path and its parents: `/`, `/a` and `/a/b` for `/a/b`."""
    parts = path.split("/")
    return ["/".join(parts[:count]) or "/" for count in range(1, len(parts) + 1)]
