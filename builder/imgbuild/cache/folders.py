"""The cache's place, and every folder in it. Their names are a released format."""

import errno
import os
from enum import Enum
from pathlib import Path

import platformdirs

from imgbuild.errors import SurroundingsError
from imgbuild.settings import read_settings

_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


class Folder(Enum):
    """Each with its name, what it holds, and whether `prune` frees what imgbuild put there."""

    OCI = "oci", "An OCI layout with the images, and notes of which input gave which layer", True
    DOWNLOADS = "downloads", "Locked files, until they have become layers", True
    ATTACHMENTS = "attachments", "The SBOM, lock and stack.json of each image that was published", True
    LOGS = "logs", "The output of each build from source", True
    TMP = "tmp", "Scratch folders", True
    RECEIPTS = "receipts", "The results of probes", False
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
