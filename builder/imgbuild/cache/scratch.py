"""Temporary folders. Each is locked while its process lives, so `prune` can tell what was abandoned."""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from imgbuild.cache.folders import Folder

_PREFIX = "imgbuild-scratch-"


def scratch_dir() -> AbstractContextManager[Path]:
    """Lend a private folder on the cache's disk, since /tmp is often small, or memory."""
    return _locked_folder(Folder.TMP.path())


def secret_dir(*, large: bool = False) -> AbstractContextManager[Path]:
    """Lend a private folder for passwords: outside the cache, which gets copied, and in memory if small."""
    remove_abandoned_secrets()
    places = _secret_places()
    return _locked_folder(places[-1 if large else 0])


def remove_abandoned_secrets() -> None:
    for folder in secret_dirs():
        remove_unless_locked(folder)


def scratch_dirs() -> list[Path]:
    return _lent(Folder.TMP.path())


def secret_dirs() -> list[Path]:
    """List this user's, in use or not."""
    mine = []
    for folder in (folder for place in _secret_places() for folder in _lent(place)):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid():
                mine.append(folder)
    return mine


def _lent(parent: Path) -> list[Path]:
    return [it for it in sorted(parent.glob(_PREFIX + "?" * 8)) if it.is_dir() and not it.is_symlink()]


def is_locked(folder: Path) -> bool:
    with lock_if_free(folder) as taken:
        return not taken


def remove_unless_locked(folder: Path) -> None:
    with lock_if_free(folder) as taken:
        if taken:
            _remove_tree(folder)


@contextmanager
def lock_if_free(folder: Path) -> Iterator[bool]:
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = True
        except (FileNotFoundError, BlockingIOError, PermissionError):
            taken = False
        yield taken


def _secret_places() -> list[Path]:
    """List the folders that may hold secrets: memory first, then a disk."""
    disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) and "TMPDIR" not in os.environ else None
    places = ("/dev/shm", disk or tempfile.gettempdir())
    return [Path(place) for place in places if os.access(place, os.W_OK)]


@contextmanager
def _locked_folder(parent: Path) -> Iterator[Path]:
    folder, descriptor = _make_locked(parent)
    try:
        yield folder
    finally:
        _remove_tree(folder)
        os.close(descriptor)


def _make_locked(parent: Path) -> tuple[Path, int]:
    """Make a folder and lock it. Until a new folder is locked, another process may take it for abandoned."""
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                return folder, descriptor
            os.close(descriptor)


def _remove_tree(folder: Path) -> None:
    """Remove a folder, with what a killed Podman left mounted in it and with its read-only folders."""
    for mount in _mounts_in(folder):
        subprocess.run(["umount", "--lazy", mount], capture_output=True, check=False)
    if _mounts_in(folder):
        return
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _mounts_in(folder: Path) -> list[Path]:
    table, folder = Path("/proc/self/mountinfo"), folder.resolve()
    points = (line.split()[4] for line in table.read_bytes().splitlines()) if table.exists() else ()
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), it) for it in points)
    mounts = (Path(os.fsdecode(point)) for point in unescaped)
    return sorted((mount for mount in mounts if mount.is_relative_to(folder)), reverse=True)
