"""Finds the entries of a layer that change nothing. Each engine writes some of its own."""

import posixpath
import tarfile
from collections.abc import Sequence

from imgbuild import oci
from imgbuild.oci import Layer, Store
from imgbuild.oci.reading import hidden_by

Listing = dict[str, tarfile.TarInfo]


def list_layer(store: Store, layer: Layer) -> Listing:
    with oci.read_layer(store, layer) as archive:
        return {oci.member_path(member.name): member for member in archive}


def needless_entries(store: Store, listing: Listing, below: Sequence[Layer]) -> set[str]:
    """Find whiteouts that hide nothing, and folders and empty files that are as `below` has them."""
    lower: Listing = {}
    for layer in below:
        added = list_layer(store, layer)
        lower = _visible(lower, added) | added
    parents = {parent for path in lower for parent in _parents(path)}
    needless = {
        path for path in listing if (gone := hidden_by(path)) and gone not in parents and gone not in lower
    }
    lower, holds_changes = _visible(lower, listing), set()
    linked = {oci.member_path(member.linkname) for member in listing.values() if member.islnk()}
    for path in sorted(listing.keys() - needless, reverse=True):
        new, old = listing[path], lower.get(path)
        is_bare = (new.isdir() and path not in holds_changes) or (
            new.isreg() and not new.size and path not in linked
        )
        if is_bare and old and not hidden_by(path) and _attributes(new) == _attributes(old):
            needless.add(path)
        else:
            holds_changes.update(_parents(path))
    return needless


def _visible(lower: Listing, upper: Listing) -> Listing:
    gone = {hidden for path in upper if (hidden := hidden_by(path))}
    return {path: it for path, it in lower.items() if gone.isdisjoint([path, *_parents(path)])}


def _parents(path: str) -> list[str]:
    parent = posixpath.dirname(path)
    return [] if path == "/" else [parent, *_parents(parent)]


def _attributes(member: tarfile.TarInfo) -> tuple[object, ...]:
    extended = {name: value for name, value in member.pax_headers.items() if ".xattr." in name}
    return member.type, member.size, member.mode & 0o7777, member.uid, member.gid, extended
