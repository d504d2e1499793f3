"""Room on the cache's disk, and who may free it."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from imgbuild import progress
from imgbuild.cache.folders import cache_dir, cache_root
from imgbuild.errors import SurroundingsError


def require_free_space(path: Path, size: int) -> None:
    """Refuse to start work that needs `size` bytes on the disk of `path`, which need not exist yet."""
    if (free := _free(path)) < size:
        needed, left = progress.format_size(size), progress.format_size(free)
        raise SurroundingsError(
            f"{path.absolute()} needs about {needed} of free disk, and has {left}", _remedy(path)
        )


def disk_full(path: Path | None = None) -> SurroundingsError:
    """A failed write names no file. Then the fuller of the two disks that imgbuild writes to is meant."""
    path = path or min(cache_root(), Path.cwd(), key=_free)
    return SurroundingsError(f"the disk that holds {path} is full", _remedy(path))


def _remedy(path: Path) -> str:
    if _existing(path).stat().st_dev != _existing(cache_root()).stat().st_dev:
        return "Free some space there, then run the command again."
    return "Free some space (`imgbuild prune` clears the cache), or set IMGBUILD_CACHE to a larger disk."


def _free(path: Path) -> int:
    return shutil.disk_usage(_existing(path)).free


def _existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def cache_in_use() -> AbstractContextManager[int]:
    """Keep `prune` away. Any number of processes may hold this, and one process may nest it.

    The value is the lock's file descriptor, which a child process can inherit.
    """
    return _locked(fcntl.LOCK_SH, "Waiting for `imgbuild prune` to finish ...")


def cache_to_itself() -> AbstractContextManager[int]:
    """Wait until nothing holds `cache_in_use`, and keep it so."""
    return _locked(fcntl.LOCK_EX, "Waiting for the imgbuild commands that are using the cache ...")


@contextmanager
def _locked(kind: int, waiting: str) -> Iterator[int]:
    with (cache_dir() / "use.lock").open("a+b") as guard:
        try:
            fcntl.flock(guard, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.say(waiting)
            fcntl.flock(guard, kind)
        yield guard.fileno()
