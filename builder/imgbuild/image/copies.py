"""The files that a spec copies: their place in a build context, and their layers.

Where no engine is needed to tell where they land, by COPY's rules, the layers are made on the host.
"""

import hashlib
import marshal
import os
import posixpath
import re
import shlex
import stat
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from imgbuild.errors import BadInput
from imgbuild.host.files import Json, file_chunks
from imgbuild.image.folders import FileEntry, Files, read_entries
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import WHITEOUT, note_confined
from imgbuild.oci.store import Store
from imgbuild.oci.tars import TarEntry, header, tar_chunks
from imgbuild.spec.model import Copy, Spec
from imgbuild.spec.walking import Snapshot

SET_ID = stat.S_ISUID | stat.S_ISGID
_SYSTEM = re.compile(r"/|/(etc|usr(?!/src)|s?bin|lib\d*|root|boot|opt/(venv|python|imgbuild))(/.*)?")
# What lands here changes the accounts, the loader's cache or the image's inventory.
_NEEDS_A_STEP = re.compile(
    r"/(opt/(venv|python|imgbuild)|var/lib/dpkg|proc|sys|dev|etc/(ld\.so[^/]*|passwd|group|os-release))(/|$)"
)
_LOADERS_FOLDERS = re.compile(r"(/usr(/local)?)?/lib(64)?(/[\w-]+-linux-gnu)?|/usr/local/(cuda|nvidia)/.*")
_FORMAT = 1


def copied_files(spec: Spec, snapshot: Path | None = None) -> Files:
    """Map the copied files into a context.

    With `snapshot`, a folder that holds them, they are read from there.
    """
    files: Files = {}
    for number, copy in enumerate(spec.copy):
        name = f"copy/{number}" if copy.source.is_dir() else f"copy/{number}/{copy.source.name}"
        files[name] = Snapshot(snapshot, name) if snapshot else copy.source
    return files


def copy_pattern(number: int, copy: Copy) -> str:
    """Return COPY's source. It is never the file's own name, which COPY would read as a pattern."""
    return f"copy/{number}/" if copy.source.is_dir() else f"copy/{number}/*"


def mode_commands(number: int, copy: Copy, copied: Mapping[str, FileEntry]) -> list[str]:
    """List shell commands that restore setuid and setgid bits, which Podman's COPY drops."""
    commands = []
    for name, (mode, _) in copied.items():
        if mode & SET_ID and stat.S_ISREG(mode) and name.startswith(f"copy/{number}/"):
            chmod, target = f"chmod {stat.S_IMODE(mode):o} --", shlex.quote(copy.target)
            inside = f"{chmod} {shlex.quote(posixpath.join(copy.target, name.split('/', 2)[2]))}"
            either = f"if [ -d {target} ]; then {inside}; else {chmod} {target}; fi"
            commands.append(inside if copy.source.is_dir() else either)
    return commands


def is_users(spec: Spec, number: int, copied: Mapping[str, FileEntry]) -> bool:
    """Tell whether a copy is given to `user`. The system's own folders, and what is setuid, stay root's."""
    target = posixpath.normpath(spec.copy[number].target)
    in_workdir = spec.workdir not in (None, "/") and f"{target}/".startswith(f"{spec.workdir}/")
    if not spec.user or (_SYSTEM.fullmatch(target) and not in_workdir):
        return False
    special = (name for name, (mode, _) in copied.items() if mode & SET_ID and stat.S_ISREG(mode))
    return not any(name.startswith(f"copy/{number}/") for name in special)


def chown_command(spec: Spec, number: int, copied: Mapping[str, FileEntry]) -> str:
    """Return the shell command that gives a copy to a user who did not exist when it was made."""
    target, user = posixpath.normpath(spec.copy[number].target), spec.user or ""
    names = sorted({name.split("/")[2] for name in copied if name.startswith(f"copy/{number}/")})
    owner = shlex.quote(user) + ("" if ":" in user else f":$(id -g {shlex.quote(user)})")
    paths = shlex.join(posixpath.join(target, name) for name in names)
    inside = f'for path in {paths}; do if [ -e "$path" ]; then chown -hR {owner} "$path"; fi; done'
    is_shared = target in ("/opt", "/srv", "/home", "/var", "/tmp", "/mnt") and target != spec.workdir
    return (
        inside
        if is_shared
        else f"{inside}; if [ -e {shlex.quote(target)} ]; then chown -h {owner} {shlex.quote(target)}; fi"
    )


def source_of(spec: Spec, name: str) -> Path:
    """Return the user's own path for `copy/NUMBER/...`."""
    _, number, *rest = name.split("/")
    source = spec.copy[int(number)].source
    return source.joinpath(*rest) if source.is_dir() else source


class Copied(BaseModel):
    """The size of one entry of `copy`."""

    target: str
    files: int
    size: int
    largest: dict[str, int]
    """By their paths within it."""


def copied_sizes(spec: Spec) -> list[Copied]:
    sizes: list[dict[str, int]] = [{} for _ in spec.copy]
    for name, entry in read_entries(copied_files(spec)).items():
        if stat.S_ISREG(entry.mode):
            _, number, path = os.fsencode(name).decode(errors="replace").split("/", 2)
            sizes[int(number)][path] = source_of(spec, name).stat().st_size
    return [
        Copied(
            target=copy.target,
            files=len(own),
            size=sum(own.values()),
            largest=dict(Counter(own).most_common(5)),
        )
        for copy, own in zip(spec.copy, sizes, strict=True)
    ]


def check_names(spec: Spec, names: Iterable[str]) -> None:
    """Refuse what an image cannot hold under its own name."""
    for name in names:
        if name.rpartition("/")[2].startswith(WHITEOUT):
            raise _refusal(spec, source_of(spec, name))
    for copy in spec.copy:
        if f"/{WHITEOUT}" in copy.target:
            raise _refusal(spec, copy.target)


def _refusal(spec: Spec, path: Path | str) -> BadInput:
    return BadInput(
        f"{str(path)!r} cannot be in an image, where {WHITEOUT}NAME deletes NAME",
        "Rename it, or move it out of what is copied.",
        origin=spec.origin("copy"),
    )


class Member(NamedTuple):
    """One entry of a layer."""

    path: str
    mode: int
    uid: int
    gid: int
    digest: str = ""
    """A file's SHA-256, or a link's target."""
    source: str = ""


def placed_copies(
    spec: Spec, numbers: range, copied: Mapping[str, FileEntry], snapshot: Path | None, facts: Json
) -> list[list[Member]] | None:
    """List the members of these copies, unless a link or a folder of the image is in the way.

    `facts` is what prepare.py printed.
    """
    there = {path: Member(path, *status) for path, status in facts["places"].items()}
    layers = []
    sources = list(copied_files(spec, snapshot).values())
    for number in numbers:
        copy, source = spec.copy[number], sources[number]
        assert isinstance(source, Path)
        uid, gid = facts["owner"] if is_users(spec, number, copied) else (0, 0)
        start, target = f"copy/{number}/", posixpath.normpath(copy.target)
        own = [(name[len(start) :], entry) for name, entry in copied.items() if name.startswith(start)]
        if source.is_dir():
            folder, root = target, f"{source}/"
            members = [
                Member(f"{folder.rstrip('/')}/{name}", mode, uid, gid, digest, root + name)
                for name, (mode, digest) in own
            ]
        else:
            [(name, (mode, digest))] = own
            is_folder = copy.target.endswith("/") or (
                target in there and not stat.S_ISREG(there[target].mode)
            )
            path = posixpath.join(target, name) if is_folder else target
            folder, members = posixpath.dirname(path), [Member(path, mode, uid, gid, digest, str(source))]
        above = [str(it) for it in (*reversed(Path(folder).parents), folder) if str(it) != "/"]
        parents = [there.get(it) or Member(it, stat.S_IFDIR | 0o755, uid, gid) for it in above]
        if not all(stat.S_ISDIR(it.mode) for it in parents) or any(
            _is_special(it, there, spec) for it in members
        ):
            return None
        layers.append([*parents, *members])
        there |= {member.path: member for member in layers[-1]}
    return layers


def _is_special(member: Member, there: Mapping[str, Member], spec: Spec) -> bool:
    if (old := there.get(member.path)) and not (stat.S_ISREG(old.mode) and stat.S_ISREG(member.mode)):
        return True
    if ".so" in member.path:
        folder = posixpath.dirname(member.path)
        if _LOADERS_FOLDERS.fullmatch(folder) or folder in map(posixpath.normpath, spec.library_paths):
            return True
    return _NEEDS_A_STEP.match(member.path) is not None


class FileChanged(Exception):
    """A file is no longer what it was when the image's record was made."""


def copy_key(members: Sequence[Member], mtime: int) -> str:
    described = marshal.dumps([member[:5] for member in members], 2)
    return f"copy {_FORMAT} {mtime} {hashlib.sha256(described).hexdigest()}"


def copy_layer(store: Store, members: Sequence[Member], mtime: int) -> Layer:
    try:
        layer = store.put_tar(tar_chunks((_entry(member, mtime) for member in members), compact=True))
    except FileNotFoundError:
        raise FileChanged from None
    note_confined(store, layer, posixpath.commonpath([it.path for it in members if it.source] or ["/"]))
    store.remember(copy_key(members, mtime), layer)
    return layer


def _entry(member: Member, mtime: int) -> TarEntry:
    info = header(member.path, mode=stat.S_IMODE(member.mode), mtime=mtime, owner=(member.uid, member.gid))
    if stat.S_ISREG(member.mode):
        info.size = os.stat(member.source).st_size
        return info, _content(member, info.size)
    info.type, info.linkname = (
        tarfile.DIRTYPE if stat.S_ISDIR(member.mode) else tarfile.SYMTYPE,
        member.digest,
    )
    return info, ()


def _content(member: Member, expected: int) -> Iterator[bytes]:
    digest, size = hashlib.sha256(), 0
    for chunk in file_chunks(member.source):
        digest.update(chunk)
        size += len(chunk)
        yield chunk
    if (digest.hexdigest(), size) != (member.digest, expected):
        raise FileChanged
