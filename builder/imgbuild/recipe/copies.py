"""The files that a spec copies, as a part of its build context."""

import posixpath
import re
import shlex
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from imgbuild import progress
from imgbuild.errors import BadInput
from imgbuild.oci import WHITEOUT
from imgbuild.recipe.folders import FileEntry, Files
from imgbuild.spec.ignoring import IGNORE_FILE
from imgbuild.spec.model import Copy, Spec

SET_ID = stat.S_ISUID | stat.S_ISGID
_SYSTEM = re.compile(r"/|/(etc|usr(?!/src)|s?bin|lib\d*|root|boot|opt/(venv|python|imgbuild))(/.*)?")
_KEYS = (".pem", ".key")
_STRAY = re.compile(
    r"/(\.git|\.venv|pyvenv\.cfg|\.env(?:\.(?!example|sample|template)[^/]+)?|\.netrc"
    r"|id_(?:rsa|dsa|ecdsa|ed25519)|[^/]+\.(?:pem|key))(?:/|$)"
)


def copied_files(spec: Spec, snapshot: Path | None = None) -> Files:
    """Map the copied files into a context.

    With `snapshot`, a folder that holds them, they are read from there.
    """
    files: Files = {}
    for number, copy in enumerate(spec.copy):
        name = f"copy/{number}" if copy.source.is_dir() else f"copy/{number}/{copy.source.name}"
        files[name] = snapshot / name if snapshot else copy.source
    return files


def copy_pattern(number: int, copy: Copy) -> str:
    """Return COPY's source. It is never the file's own name, which COPY would read as a pattern."""
    return f"copy/{number}/" if copy.source.is_dir() else f"copy/{number}/*"


def mode_commands(number: int, copy: Copy, copied: Mapping[str, FileEntry]) -> list[str]:
    """List shell commands that restore setuid and setgid bits, which Podman's COPY drops."""
    commands = []
    for name, (mode, _) in copied.items():
        if name.startswith(f"copy/{number}/") and stat.S_ISREG(mode) and mode & SET_ID:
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
    modes = (entry.mode for name, entry in copied.items() if name.startswith(f"copy/{number}/"))
    return not any(mode & SET_ID and stat.S_ISREG(mode) for mode in modes)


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


def warn_of_strays(spec: Spec, copied: Mapping[str, FileEntry]) -> None:
    """Warn of what seldom belongs in an image, where no .dockerignore has had a say."""
    for number, copy in enumerate(spec.copy):
        if copy.source.is_dir() and not getattr(copy.source, "rules", ()):
            start = f"copy/{number}/"
            matches = (_STRAY.search(name) for name in copied if name.startswith(start))
            found = {it.string[len(start) : it.end(1)] for it in matches if it}
            found = {
                it.removesuffix("/pyvenv.cfg")
                for it in found
                if not it.endswith(_KEYS) or is_private_key(copy.source / it)
            }
            if names := sorted(found):
                listed = ", ".join(map(ascii, names[:8])) + (" and more" if names[8:] else "")
                progress.warn(
                    f"{spec.origin('copy')}: {listed} will be in the image. "
                    f"To leave files out, list them in {copy.source / IGNORE_FILE}."
                )


def is_private_key(path: Path) -> bool:
    if not path.name.endswith(_KEYS):
        return False
    return path.is_file() and path.stat().st_size < 1 << 20 and b"PRIVATE KEY" in path.read_bytes()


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
