"""Where copied files land, by COPY's rules, for the cases that need no engine to work that out."""

import posixpath
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from imgbuild.files import Json
from imgbuild.recipe.copies import copied_files, is_users
from imgbuild.recipe.folders import FileEntry
from imgbuild.spec.model import Spec

# What lands here changes the accounts, the loader's cache or the image's inventory.
_NEEDS_A_STEP = re.compile(
    r"/(opt/(venv|python|imgbuild)|var/lib/dpkg|proc|sys|dev|etc/(ld\.so[^/]*|passwd|group|os-release))(/|$)"
)
_LOADERS_FOLDERS = re.compile(r"(/usr(/local)?)?/lib(64)?(/[\w-]+-linux-gnu)?|/usr/local/(cuda|nvidia)/.*")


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
    spec: Spec, copied: Mapping[str, FileEntry], snapshot: Path | None, facts: Json
) -> list[list[Member]] | None:
    """List each copy's members, or return None if a link or a folder of the image is in the way.

    `facts` is what prepare.py printed.
    """
    there = {path: Member(path, *status) for path, status in facts["places"].items()}
    layers = []
    for number, (copy, source) in enumerate(
        zip(spec.copy, copied_files(spec, snapshot).values(), strict=True)
    ):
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
