"""The cache: its folders, whose names are a released format, its disk, its lock and its scratch space.

Each scratch folder is locked while its process lives, so `prune` can tell what was abandoned.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path

import platformdirs

from imgbuild.errors import SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.host.settings import read_settings

_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_PREFIX = "imgbuild-scratch-"


class Folder(Enum):
    """Each with its name, what it holds, and whether `prune` frees what imgbuild put there."""

    OCI = "oci", "An OCI layout with the images, and notes of which input gave which layer", True
    DOWNLOADS = "downloads", "Locked files, until they have become layers", True
    ATTACHMENTS = "attachments", "The SBOM, lock and other documents of each image that was published", True
    LOGS = "logs", "The output of each build from source", True
    TMP = "tmp", "Scratch folders", True
    RECEIPTS = "receipts", "The results of probes", False
    PARENTS = "parents", "What each published parent passes on to its children", False
    SCANS = "scans", "What each wheel's metadata and binaries show that it needs", False
    TOOLS = "tools", "Podman, cosign and other programs from conda-forge", False
    PODMAN = "podman", "The embedded Podman's settings and images", False
    UV = "uv", "uv's cache of package metadata", False
    CONDA_INDEX = "conda-index", "conda-forge's list of packages", False
    PLACEHOLDERS = "placeholders", "Empty wheels that stand in for a package, such as onnxruntime", False
    CERTIFICATES = "certificates", "Your CAs and the system's, in one file", False
    DOCKER = "docker", "The IDs and blobs of images in Docker's containerd store", False
    BLOB_HOMES = "blob-homes", "A repository that has each blob, from which to mount it", False
    SIGNED = "signed", "Which signatures each key has made", False
    STAGES = "stages", "What running builds keep in an engine", False
    LOCKS = "locks", "Lock files", False

    def __init__(self, folder: str, holds: str, pruned: bool) -> None:
        self.folder, self.holds, self.pruned = folder, holds, pruned

    def path(self, *parts: str) -> Path:
        """Return the folder, or one in it, which is created on first use."""
        return cache_dir(self.folder, *parts)


def folder_table() -> str:
    """List the folders in Markdown, for the manual."""
    rows = [f"| `{it.folder}` | {it.holds} | {'yes' if it.pruned else 'no'} |" for it in Folder]
    return "\n".join(["| Folder | Holds | `prune` frees it |", "|---|---|---|", *rows])


def cache_dir(*parts: str) -> Path:
    """Return the cache, or a folder in it, which is created on first use."""
    folder = cache_root().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable_cache(error) or error from None
    return folder


def unusable_cache(error: OSError) -> SurroundingsError | None:
    """Return the error to show, if this one means that the cache cannot be written."""
    root = cache_root()
    path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
    if path and error.errno in _UNUSABLE and (path.is_relative_to(root) or root.is_relative_to(path)):
        return SurroundingsError(
            f"cannot use the cache {root}: {error.strerror} ({path})",
            "Set IMGBUILD_CACHE to a folder that this user can write to.",
        )
    return None


def not_ours(folder: Path) -> SurroundingsError:
    return SurroundingsError(
        f"the cache needs {folder}, which holds files that imgbuild did not write",
        "Set IMGBUILD_CACHE to another folder, or move them.",
    )


def cache_root() -> Path:
    root = read_settings().cache or platformdirs.user_cache_dir("imgbuild")
    return Path(root).expanduser().absolute()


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


def sealed(value: Json) -> bytes:
    """Write JSON with its own checksum, so that a damaged file counts as missing."""
    return canonical_json({**value, "check": _checksum(value)})


def read_sealed(path: Path) -> Json | None:
    """Read a sealed file, or return None if it is missing or damaged."""
    try:
        value: Json = json.loads(path.read_bytes())
        return value if value.pop("check") == _checksum(value) else None
    except (FileNotFoundError, *MALFORMED):
        return None


def _checksum(value: Json) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()[:16]


def scratch_dir() -> AbstractContextManager[Path]:
    """Lend a private folder on the cache's disk, since /tmp is often small, or memory."""
    return _locked_folder(Folder.TMP.path())


def secret_dir(*, large: bool = False) -> AbstractContextManager[Path]:
    """Lend a private folder for passwords: outside the cache, which gets copied, and in memory if small."""
    for abandoned in secret_dirs():
        remove_unless_locked(abandoned)
    return _locked_folder(_secret_places()[-1 if large else 0])


def abandon(folder: Path) -> Path:
    """Move a folder out of its scratch folder, to where `prune` finds it unless it is removed first."""
    return folder.rename(tempfile.mkdtemp(prefix=_PREFIX, dir=Folder.TMP.path()))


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
        process.run(["umount", "--lazy", mount])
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
