"""Writes a rendered context to a folder, and compares it with one."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.files import atomic_file, sha256_of, write_atomic

Files = dict[str, bytes | Path]
"""A context by relative path. A Path is a user's file or folder, which keeps its modes."""

_LISTING = ".imgbuild-context"


def write_context(files: Files, folder: Path) -> None:
    """Write `files`, replacing an earlier context there, but no file that imgbuild did not write."""
    entries = dict(_entries(files))
    listing = folder / _LISTING
    earlier = set(listing.read_text().splitlines()) if listing.exists() else set()
    for name in entries.keys() - earlier:
        if (folder / name).is_file():
            raise BadInput(
                f"{folder / name} exists, and imgbuild did not write it", "Render into another folder."
            )

    # Listed before they are written, so that an interrupted run can be repeated.
    write_atomic(listing, _lines(earlier | entries.keys()))
    for name in sorted(earlier - entries.keys(), reverse=True):
        _remove(folder, folder / name)
    for name, content in entries.items():
        _write(folder / name, content)
    write_atomic(listing, _lines(set(entries)))


def context_drift(files: Files, folder: Path) -> list[str]:
    """The paths in which `folder` differs from `files`."""
    wanted = {name: _digest(content) for name, content in _entries(files) if not _is_folder(content)}
    present = (path for path in folder.rglob("*") if not _is_folder(path) and path.name != _LISTING)
    found = {path.relative_to(folder).as_posix(): _digest(path) for path in present}
    return sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name))


def files_digest(files: Files) -> str:
    sha = hashlib.sha256()
    for name, content in sorted(_entries(files)):
        mode = content.lstat().st_mode if isinstance(content, Path) and name.startswith("copy/") else 0
        sha.update(os.fsencode(f"{name}\0{mode}\0{_digest(content)}\0"))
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
        target.chmod(content.stat().st_mode | 0o700)
    else:
        with content.open("rb") as source, atomic_file(target) as stream:
            shutil.copyfileobj(source, stream)
        shutil.copymode(content, target)


def _remove(folder: Path, path: Path) -> None:
    """Remove a stale entry, and the folders that this empties."""
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        return
    if not _is_folder(path):
        path.unlink(missing_ok=True)
        path = path.parent
    while path != folder and path.is_dir() and not any(path.iterdir()):
        path.rmdir()
        path = path.parent


def _lines(names: set[str]) -> str:
    return "".join(f"{name}\n" for name in sorted(names))
