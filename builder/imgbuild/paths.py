"""Where imgbuild keeps its cache and finds the files that it ships."""

import errno
import os
from pathlib import Path

import platformdirs

from imgbuild.errors import SurroundingsError

_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_PACKAGE = Path(__file__).resolve().parent


def cache_dir(*parts: str) -> Path:
    """The cache, or a folder in it, created on first use."""
    folder = _cache_root().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable_cache(error) or error from None
    return folder


def unusable_cache(error: OSError) -> SurroundingsError | None:
    """The error to show, if this one means that the cache cannot be written."""
    root = _cache_root()
    path = Path(os.fsdecode(error.filename)) if isinstance(error.filename, str | bytes | Path) else None
    if path and error.errno in _UNUSABLE and (path.is_relative_to(root) or root.is_relative_to(path)):
        return SurroundingsError(
            f"cannot use the cache {root}: {error.strerror} ({path})",
            "Set IMGBUILD_CACHE to a folder that this user can write to.",
        )
    return None


def _cache_root() -> Path:
    root = os.environ.get("IMGBUILD_CACHE") or platformdirs.user_cache_dir("imgbuild")
    return Path(root).expanduser().absolute()


def is_installed() -> bool:
    """Whether this is an installed wheel, whose catalog is read-only, and not a checkout."""
    return (_PACKAGE / "data").is_dir()


def shipped(name: str) -> Path:
    """The `images` or `templates` folder that comes with imgbuild."""
    return _PACKAGE / "data" / name if is_installed() else _PACKAGE.parents[1] / name
