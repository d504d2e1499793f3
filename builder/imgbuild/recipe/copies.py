"""The files that a spec copies, as a part of its build context."""

import posixpath
import re
import shlex
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.oci import WHITEOUT
from imgbuild.recipe.folders import FileEntry, Files
from imgbuild.spec.ignoring import Snapshot
from imgbuild.spec.model import Copy, Spec

SET_ID = stat.S_ISUID | stat.S_ISGID
_SYSTEM = re.compile(r"/|/(etc|usr(?!/src)|s?bin|lib\d*|root|boot|opt/(venv|python|imgbuild))(/.*)?")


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
        f"{spec.origin('copy')}: {str(path)!r} cannot be in an image, where {WHITEOUT}NAME deletes NAME",
        "Rename it, or move it out of what is copied.",
    )
