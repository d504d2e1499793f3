"""The download cache. A file is at downloads/SHA256/FILENAME only once its hash has been checked."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgbuild import tasks
from imgbuild.cache.folders import Folder
from imgbuild.errors import BadInput
from imgbuild.lock.model import LockedFile

PARTIAL = ".partial"


def cached_path(file: LockedFile) -> Path:
    if not re.fullmatch(r"[0-9a-f]{64}", file.sha256) or not re.fullmatch(r"\w[\w.+!=~-]*", file.filename):
        raise BadInput(
            f"the lock has no valid file name and sha256 for {file.name!r}",
            "Restore the lock, or delete it and run `imgbuild lock`.",
        )
    return Folder.DOWNLOADS.path() / file.sha256 / file.filename


def is_cached(file: LockedFile) -> bool:
    return cached_path(file).is_file()


def discard(file: LockedFile) -> None:
    with claim(file) as path:
        path.unlink(missing_ok=True)
        path.with_name(PARTIAL).unlink(missing_ok=True)


@contextmanager
def claim(file: LockedFile) -> Iterator[Path]:
    """Lock the file's place against other threads and processes, and yield it.

    The lock is on the folder itself, which goes away if it ends up empty, so a failure leaves nothing.
    """
    path = cached_path(file)
    while True:
        path.parent.mkdir(exist_ok=True)
        try:
            descriptor = os.open(path.parent, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            if _take(descriptor, path.parent):
                try:
                    yield path
                    return
                finally:
                    with suppress(OSError):
                        path.parent.rmdir()
        finally:
            os.close(descriptor)
        tasks.sleep(0.05)


def _take(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the folder since it was opened.
        return os.path.samestat(os.fstat(descriptor), folder.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
