"""The files of a build context: hashing them, writing them to a folder, and comparing them with one."""

import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from imgbuild.errors import BadInput
from imgbuild.host.files import file_chunks, shipped, write_atomic
from imgbuild.image.program import program
from imgbuild.spec.walking import CONTEXT_MARK, walk

Files = dict[str, bytes | Path]
"""A context by relative path. A Path is a user's file or folder, which keeps its modes."""


class FileEntry(NamedTuple):
    mode: int
    """0 where the mode does not reach the image."""
    digest: str
    """A file's SHA-256, a link's target, or nothing for a folder."""


class _Local(NamedTuple):
    """A user's file, link or folder. There may be very many, and so this is no Path."""

    path: str
    mode: int


def write_context(files: Files, folder: Path) -> None:
    """Write `files`, replacing an earlier context there, but no file that imgbuild did not write."""
    entries = dict(_entries(files))
    earlier = _read_listing(folder)
    folders = {name for name in earlier if _is_folder(os.path.join(folder, name))}
    for path in (folder / name for name in sorted(folders)):
        if _is_inside(folder, path):
            path.chmod(path.stat().st_mode | stat.S_IRWXU)
    kept = {name for name in earlier & entries.keys() if _is_local_folder(entries[name]) == (name in folders)}
    for name in sorted(earlier - kept, reverse=True):
        _remove(folder, folder / name)
    for name in entries.keys() - earlier:
        if os.path.isfile(os.path.join(folder, name)):
            raise BadInput(
                f"{folder / name} exists, and imgbuild did not write it", "Render into another folder."
            )

    # Listed before they are written, so that an interrupted run can be repeated.
    _write_listing(folder, entries)
    _write_entries(entries.items(), folder)


def write_files(files: Files, folder: Path) -> None:
    _write_entries(_entries(files), folder)


def _write_entries(entries: Iterable[tuple[str, bytes | _Local]], folder: Path) -> None:
    folders, make_folder = [], cache(partial(os.makedirs, exist_ok=True))
    for name, content in entries:
        target = os.path.join(folder, name)
        if isinstance(content, bytes):
            write_atomic(Path(target), content)
        elif stat.S_ISDIR(content.mode):
            make_folder(target)
            folders.append((target, stat.S_IMODE(content.mode)))
        else:
            make_folder(os.path.dirname(target))
            _copy(content, target)
    # Last, since a folder may be read-only.
    for target, mode in reversed(folders):
        os.chmod(target, mode)


def context_drift(files: Files, folder: Path) -> list[str]:
    """Return the paths in which `folder` differs from `files`."""
    wanted = {name: _digest(content) for name, content in _entries(files) if not _is_local_folder(content)}
    present = (path for path in folder.rglob("*") if not _is_folder(path) and path.name != CONTEXT_MARK)
    found = {
        it.relative_to(folder).as_posix(): _digest(_Local(str(it), it.lstat().st_mode)) for it in present
    }
    return sorted(name for name in wanted.keys() | found.keys() if wanted.get(name) != found.get(name))


def files_digest(files: Files) -> str:
    return entries_digest(read_entries(files))


def read_entries(files: Files) -> dict[str, FileEntry]:
    """List every file, link and folder in `files`, by its path in the context."""
    return {
        name: FileEntry(
            content.mode if isinstance(content, _Local) and name.startswith("copy/") else 0,
            _digest(content),
        )
        for name, content in _entries(files)
    }


def entries_digest(entries: Mapping[str, FileEntry]) -> str:
    sha = hashlib.sha256()
    for name, (mode, digest) in sorted(entries.items()):
        sha.update(os.fsencode(f"{name}\0{mode}\0{digest}\0"))
    return sha.hexdigest()


def _entries(files: Files) -> Iterator[tuple[str, bytes | _Local]]:
    for name, content in files.items():
        if isinstance(content, bytes):
            yield name, content
            continue
        yield name, _Local(os.path.realpath(content), content.stat().st_mode)
        for inner, entry in walk(content) if content.is_dir() else ():
            yield f"{name}/{inner}", _Local(entry.path, entry.stat(follow_symlinks=False).st_mode)


def _is_folder(path: Path | str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _is_local_folder(content: bytes | _Local) -> bool:
    return isinstance(content, _Local) and stat.S_ISDIR(content.mode)


def _is_inside(folder: Path, path: Path) -> bool:
    return path.parent.resolve().is_relative_to(folder.resolve())


def _digest(content: bytes | _Local) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    if stat.S_ISLNK(content.mode):
        return os.readlink(content.path)
    if stat.S_ISDIR(content.mode):
        return ""
    digest = hashlib.sha256()
    for chunk in file_chunks(content.path):
        digest.update(chunk)
    return digest.hexdigest()


def _copy(content: _Local, target: str) -> None:
    """Replace a file in one step. It is not flushed to the disk, which would take most of the time."""
    new = os.path.join(os.path.dirname(target), f"{CONTEXT_MARK}.{os.getpid()}")
    try:
        if stat.S_ISLNK(content.mode):
            os.symlink(os.readlink(content.path), new)
        else:
            with open(content.path, "rb", buffering=0) as source, open(new, "wb") as stream:
                shutil.copyfileobj(source, stream)
            os.chmod(new, stat.S_IMODE(content.mode))
        os.replace(new, target)
    except BaseException:
        Path(new).unlink(missing_ok=True)
        raise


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
    listing = folder / CONTEXT_MARK
    lines = listing.read_text("utf-8").split("\n") if listing.exists() else []
    return {json.loads(line) if line.startswith('"') else line for line in lines if line}


def _write_listing(folder: Path, names: Iterable[str]) -> None:
    """Write one name a line. One that is not plain text is written as a JSON string."""
    lines = (name if name.isprintable() and name[0] != '"' else json.dumps(name) for name in sorted(names))
    write_atomic(folder / CONTEXT_MARK, "".join(f"{line}\n" for line in lines))


def tool_files() -> Files:
    """Return the scripts that the Dockerfile's lines run, which every context shares."""
    root = shipped("templates")
    scripts = sorted(path for path in root.glob("tools/*/*") if path.is_file())
    files: Files = {path.relative_to(root).as_posix(): path.read_bytes() for path in scripts}
    return files | {"tools/image/imgbuild-check": program()}


def json_file(value: object) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n"
