"""Compares versions as specs spell them."""

from packaging.version import Version


def minor_of(version: Version | str) -> Version:
    return Version(".".join(str(version).split(".")[:2]))


def starts_with(version: Version, typed: str) -> bool:
    """Tell whether `12.1.1` is one of the releases meant by `12`, `12.1` or `12.1.1`."""
    wanted = Version(typed).release
    return version.release[: len(wanted)] == wanted
