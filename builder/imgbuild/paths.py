"""Where imgbuild keeps its cache and finds the files that it ships."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent


def cache_dir(*parts: str) -> Path:
    """The cache, or a folder in it, created on first use."""
    root = os.environ.get("IMGBUILD_CACHE") or platformdirs.user_cache_dir("imgbuild")
    folder = Path(root).expanduser().absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_installed() -> bool:
    """Whether this is an installed wheel, whose catalog is read-only, and not a checkout."""
    return (_PACKAGE / "data").is_dir()


def shipped(name: str) -> Path:
    """The `images` or `templates` folder that comes with imgbuild."""
    return _PACKAGE / "data" / name if is_installed() else _PACKAGE.parents[1] / name
