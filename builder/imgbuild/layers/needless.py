"""Finds the entries of a layer that change nothing. Each engine writes some of its own."""

import hashlib
import posixpath
import tarfile
from collections.abc import Sequence
from typing import NamedTuple

from imgbuild import oci
from imgbuild.files import read_chunks
from imgbuild.oci import Layer, Store
from imgbuild.oci.reading import hidden_by


class _Entry(NamedTuple):
    """All but the time."""

    type: bytes
    mode: int
    owner: tuple[int, int]
    extended: dict[str, str]
    content: str


def needless_entries(store: Store, layer: Layer, below: Sequence[Layer]) -> set[str]:
    """Find whiteouts that hide nothing, and folders and files that are as `below` has them."""
    lower: dict[str, _Entry] = {}
    for added in (_entries(store, it) for it in below):
        lower = _visible(lower, added) | added
    upper, known = _entries(store, layer), {it for path in lower for it in (path, *_parents(path))}
    needless = {path for path in upper if (gone := hidden_by(path)) and gone not in known}
    linked = {oci.member_path(it.content) for it in upper.values() if it.type == tarfile.LNKTYPE}
    lower, holds_changes = _visible(lower, upper), set[str]()
    for path in sorted(upper.keys() - needless, reverse=True):
        # Bytecode depends on the time of its source.
        must_stay = path in holds_changes or path in linked or path.endswith(".py") or hidden_by(path)
        if not must_stay and upper[path].type != tarfile.LNKTYPE and upper[path] == lower.get(path):
            needless.add(path)
        else:
            holds_changes.update(_parents(path))
    return needless


def _entries(store: Store, layer: Layer) -> dict[str, _Entry]:
    entries = {}
    with oci.read_layer(store, layer) as archive:
        for it in archive:
            sha = hashlib.sha256()
            for chunk in read_chunks(oci.member_content(archive, it)) if it.isreg() else ():
                sha.update(chunk)
            extended = {name: value for name, value in it.pax_headers.items() if ".xattr." in name}
            entry = _Entry(
                it.type, it.mode & 0o7777, (it.uid, it.gid), extended, it.linkname or sha.hexdigest()
            )
            entries[oci.member_path(it.name)] = entry
    return entries


def _visible(lower: dict[str, _Entry], upper: dict[str, _Entry]) -> dict[str, _Entry]:
    gone = {hidden for path in upper if (hidden := hidden_by(path))}
    return {path: it for path, it in lower.items() if gone.isdisjoint([path, *_parents(path)])}


def _parents(path: str) -> list[str]:
    parent = posixpath.dirname(path)
    return [] if path == "/" else [parent, *_parents(parent)]
