"""Where imgbuild finds the files that it ships."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def is_installed() -> bool:
    """Tell whether this is an installed wheel, whose catalog is read-only, and not a checkout."""
    return (_PACKAGE / "data").is_dir()


def shipped(name: str) -> Path:
    """Return the `images` or `templates` folder that comes with imgbuild."""
    return _PACKAGE / "data" / name if is_installed() else _PACKAGE.parents[1] / name
