"""Writes a rendered context to a folder, and compares it with one."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from imgbuild.errors import BadInput
from imgbuild.files import atomic_file, sha256_of, write_atomic

Files = dict[str, bytes | Path]
"""A context by relative path. A Path is a user's file or folder, which keeps its modes."""

_LISTING = ".imgbuild-context"


class FileEntry(NamedTuple):
    mode: int
    """0 where the mode does not reach the image."""
    digest: str
    """A file's SHA-256, a link's target, or nothing for a folder."""


def write_context(files: Files, folder: Path) -> None:
    """Write `files`, replacing an earlier context there, but no file that imgbuild did not write."""
    entries = dict(_entries(files))
    earlier = _read_listing(folder)
    for name in sorted(earlier):
        if _is_folder(path := folder / name) and _is_inside(folder, path):
            path.chmod(path.stat().st_mode | stat.S_IRWXU)
    kept = {
        name for name in earlier & entries.keys() if _is_folder(entries[name]) == _is_folder(folder / name)
    }
    for name in sorted(earlier - kept, reverse=True):
        _remove(folder, folder / name)
    for name in entries.keys() - earlier:
        if (folder / name).is_file():
            raise BadInput(
                f"{folder / name} exists, and imgbuild did not write it", "Render into another folder."
            )

    # Listed before they are written, so that an interrupted run can be repeated.
    _write_listing(folder, entries)
    write_files(files, folder)


def write_files(files: Files, folder: Path) -> None:
    folders = []
    for name, content in _entries(files):
        _write(folder / name, content)
        if isinstance(content, Path) and _is_folder(content):
            folders.append((content, folder / name))
    # Last, since a folder may be read-only.
    for source, target in reversed(folders):
        shutil.copymode(source, target)


def context_drift(files: Files, folder: Path) -> list[str]:
    """Return the paths in which `folder` differs from `files`."""
    wanted = {name: _digest(content) for name, content in _entries(files) if not _is_folder(content)}
    present = (path for path in folder.rglob("*") if not _is_folder(path) and path.name != _LISTING)
    found = {path.relative_to(folder).as_posix(): _digest(path) for path in present}
    return sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name))


def files_digest(files: Files) -> str:
    return entries_digest(read_entries(files))


def read_entries(files: Files) -> dict[str, FileEntry]:
    """List every file, link and folder in `files`, by its path in the context."""
    return {
        name: FileEntry(
            content.lstat().st_mode if isinstance(content, Path) and name.startswith("copy/") else 0,
            _digest(content),
        )
        for name, content in _entries(files)
    }


def entries_digest(entries: Mapping[str, FileEntry]) -> str:
    sha = hashlib.sha256()
    for name, (mode, digest) in sorted(entries.items()):
        sha.update(os.fsencode(f"{name}\0{mode}\0{digest}\0"))
    return sha.hexdigest()


def _entries(files: Files) -> Iterator[tuple[str, bytes | Path]]:
    for name, content in files.items():
        if isinstance(content, bytes):
            yield name, content
            continue
        source = content.resolve()
        yield name, source
        if source.is_dir():
            yield from ((f"{name}/{path.relative_to(source)}", path) for path in sorted(source.rglob("*")))


def _is_folder(content: bytes | Path) -> bool:
    return isinstance(content, Path) and content.is_dir() and not content.is_symlink()


def _is_inside(folder: Path, path: Path) -> bool:
    return path.parent.resolve().is_relative_to(folder.resolve())


def _digest(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    if content.is_symlink():
        return os.readlink(content)
    if content.is_dir():
        return ""
    return sha256_of(content)


def _write(target: Path, content: bytes | Path) -> None:
    if isinstance(content, bytes):
        write_atomic(target, content)
    elif content.is_symlink():
        target.unlink(missing_ok=True)
        target.symlink_to(os.readlink(content))
    elif content.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    else:
        with content.open("rb") as source, atomic_file(target) as stream:
            shutil.copyfileobj(source, stream)
        shutil.copymode(content, target)


def _remove(folder: Path, path: Path) -> None:
    """Remove a stale entry, and the folders that this empties."""
    if not (os.path.lexists(path) and _is_inside(folder, path)):
        return
    if not _is_folder(path):
        path.unlink()
        path = path.parent
    while path != folder and _is_folder(path) and not any(path.iterdir()):
        path.rmdir()
        path = path.parent


def _read_listing(folder: Path) -> set[str]:
    listing = folder / _LISTING
    lines = listing.read_text("utf-8").split("\n") if listing.exists() else []
    return {json.loads(line) if line.startswith('"') else line for line in lines if line}


def _write_listing(folder: Path, names: Iterable[str]) -> None:
    """Write one name a line. One that is not plain text is written as a JSON string."""
    lines = (name if name.isprintable() and name[0] != '"' else json.dumps(name) for name in sorted(names))
    write_atomic(folder / _LISTING, "".join(f"{line}\n" for line in lines))
