"""Makes an engine's layer reproducible, and drops the entries that change nothing, which each engine adds."""

import copy
import hashlib
import posixpath
import struct
import tarfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from imgbuild.host.files import read_chunks
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import WHITEOUT, hidden_by, member_content, member_path, read_layer
from imgbuild.oci.store import Store
from imgbuild.oci.tars import TarEntry, tar_chunks

_FORMAT = 3
_PYC_HEADER = struct.Struct("<4sII")

# Engines create these in order to mount over them, and some leave them in the layer.
_MOUNT_POINTS = frozenset(
    {"/dev", "/dev/console", "/dev/pts", "/dev/shm", "/proc", "/sys", "/.dockerenv"}
    | {
        "/etc/hostname",
        "/etc/hosts",
        "/etc/resolv.conf",
        "/run/.containerenv",
        "/run/secrets",
        "/run/tools/os",
    }
    # Every image's last step makes and removes a file here, which only Podman records.
    | {"/var/cache/ldconfig"}
)


def normalise_layer(store: Store, layer: Layer, epoch: int, below: Sequence[Layer] = ()) -> Layer:
    """Rewrite a layer with no time after `epoch`, and nothing that only says how or where it was built.

    Given the layers `below`, what it repeats of them goes too.
    """
    key = " ".join([f"normalised {_FORMAT} {epoch}", *(it.diff_id for it in (layer, *below))])
    if cached := store.recall(key):
        return cached
    with read_layer(store, layer) as archive:
        listing = {member_path(member.name): member for member in archive}
    dropped = _needless_entries(store, layer, below) if below else set()
    dropped |= _mount_points({path: member for path, member in listing.items() if path not in dropped})

    def members() -> Iterator[TarEntry]:
        with read_layer(store, layer) as archive:
            for member in archive:
                if member_path(member.name) not in dropped:
                    content = _content(archive, member, listing, epoch) if member.isreg() else ()
                    yield _normalised(member, epoch), content

    result = store.put_tar(tar_chunks(members()))
    store.remember(key, result)
    return result


def _mount_points(listing: dict[str, tarfile.TarInfo]) -> set[str]:
    """Find empty mount points, and the plain folders that are in the layer only for their sake."""
    mount_points = {"/"}
    holds_files: set[str] = set()
    holds_mount_points: set[str] = set()
    for path in sorted(listing.keys() - mount_points, reverse=True):
        member = listing[path]
        empty = (member.isdir() and path not in holds_files) or (member.isreg() and member.size == 0)
        plain = path in holds_mount_points and (member.mode & 0o7777, member.uid, member.gid) == (0o755, 0, 0)
        if empty and (plain or path in _MOUNT_POINTS or posixpath.dirname(path) == "/run/secrets"):
            mount_points.add(path)
        (holds_mount_points if path in mount_points else holds_files).add(posixpath.dirname(path))
    return mount_points - {member_path(member.linkname) for member in listing.values() if member.islnk()}


def _normalised(member: tarfile.TarInfo, epoch: int) -> tarfile.TarInfo:
    member = copy.copy(member)
    member.name = member_path(member.name)[1:]
    if member.islnk():
        member.linkname = member_path(member.linkname)[1:]
    if member.isreg():
        member.type = tarfile.REGTYPE
    else:
        member.size = 0
    # Engines give whiteouts the time of the build, or none.
    is_whiteout = posixpath.basename(member.name).startswith(WHITEOUT)
    member.mtime = 0 if is_whiteout else min(int(member.mtime), epoch)
    member.mode = 0 if is_whiteout else member.mode
    member.uname = member.gname = ""
    # SELinux labels are the build host's.
    member.pax_headers = {
        name: value
        for name, value in sorted(member.pax_headers.items())
        if ".xattr." in name and not name.endswith(".security.selinux")
    }
    return member


def _content(
    archive: tarfile.TarFile, member: tarfile.TarInfo, listing: dict[str, tarfile.TarInfo], epoch: int
) -> Iterator[bytes]:
    stream = member_content(archive, member)
    folder, name = posixpath.split(member_path(member.name))
    if folder.endswith("/__pycache__") and name.endswith(".pyc") and member.size >= _PYC_HEADER.size:
        # Bytecode records its source's time. Left alone, it would be stale once that time is clamped.
        magic, flags, mtime = _PYC_HEADER.unpack(stream.read(_PYC_HEADER.size))
        source = listing.get(f"{posixpath.dirname(folder)}/{name.partition('.')[0]}.py")
        current = flags == 0 and source is not None and (source.issym() or int(source.mtime) == mtime)
        yield _PYC_HEADER.pack(magic, flags, min(mtime, epoch) if current else mtime)
    yield from read_chunks(stream)


class _Entry(NamedTuple):
    """All but the time."""

    type: bytes
    mode: int
    owner: tuple[int, int]
    extended: dict[str, str]
    content: str


def _needless_entries(store: Store, layer: Layer, below: Sequence[Layer]) -> set[str]:
    """Find whiteouts that hide nothing, and folders and files that are as `below` has them."""
    lower: dict[str, _Entry] = {}
    for added in (_entries(store, it) for it in below):
        lower = _visible(lower, added) | added
    upper, known = _entries(store, layer), {it for path in lower for it in (path, *_parents(path))}
    needless = {path for path in upper if (gone := hidden_by(path)) and gone not in known}
    linked = {member_path(it.content) for it in upper.values() if it.type == tarfile.LNKTYPE}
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
    with read_layer(store, layer) as archive:
        for it in archive:
            sha = hashlib.sha256()
            for chunk in read_chunks(member_content(archive, it)) if it.isreg() else ():
                sha.update(chunk)
            extended = {name: value for name, value in it.pax_headers.items() if ".xattr." in name}
            entry = _Entry(
                it.type, it.mode & 0o7777, (it.uid, it.gid), extended, it.linkname or sha.hexdigest()
            )
            entries[member_path(it.name)] = entry
    return entries


def _visible(lower: dict[str, _Entry], upper: dict[str, _Entry]) -> dict[str, _Entry]:
    gone = {hidden for path in upper if (hidden := hidden_by(path))}
    return {path: it for path, it in lower.items() if gone.isdisjoint([path, *_parents(path)])}


def _parents(path: str) -> list[str]:
    parent = posixpath.dirname(path)
    return [] if path == "/" else [parent, *_parents(parent)]
