"""Compares versions as specs spell them."""

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version


def minor_of(version: Version | str) -> Version:
    return Version(".".join(str(version).split(".")[:2]))


def starts_with(version: Version, typed: str) -> bool:
    """Tell whether `12.1.1` is one of the releases meant by `12`, `12.1` or `12.1.1`."""
    wanted = Version(typed).release
    return version.release[: len(wanted)] == wanted


def pinned_version(requirement: Requirement) -> Version | None:
    """Return the one release that a requirement admits, if it is written so."""
    exact = [
        it.version for it in requirement.specifier if it.operator in ("==", "===") and "*" not in it.version
    ]
    try:
        return Version(exact[0]) if exact else None
    except InvalidVersion:
        return None
