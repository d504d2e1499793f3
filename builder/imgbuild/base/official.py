"""Docker Hub's Debian and Ubuntu images, whose facts are known without pulling them."""

import re
from typing import NamedTuple

from imgbuild.lock.model import Base


class _Release(NamedTuple):
    distro: str
    suite: str
    number: str
    glibc: str
    python: str


# From each suite's libc6 and python3 packages.
_RELEASES = (
    _Release("debian", "bullseye", "11", "2.31", "3.9"),
    _Release("debian", "bookworm", "12", "2.36", "3.11"),
    _Release("debian", "trixie", "13", "2.41", "3.13"),
    _Release("ubuntu", "jammy", "22.04", "2.35", "3.10"),
    _Release("ubuntu", "noble", "24.04", "2.39", "3.12"),
)

_OFFICIAL = re.compile(
    r"(?:docker\.io/)?(?:library/)?(?P<distro>debian|ubuntu):(?P<tag>[\w.]+)(?:-slim)?(?:@(?P<digest>.+))?"
)


def official_base(reference: str) -> Base | None:
    match = _OFFICIAL.fullmatch(reference)
    for release in _RELEASES:
        if match and match["distro"] == release.distro and match["tag"] in (release.suite, release.number):
            return Base(
                reference=reference,
                digest=match["digest"],
                distro=release.distro,
                suite=release.suite,
                glibc=release.glibc,
                apt=True,
                python=release.python,
            )
    return None


def can_bootstrap(reference: str) -> bool:
    """Only an unpinned Debian suite may be made from Debian's packages in place of the real image."""
    base = official_base(reference)
    return base is not None and base.distro == "debian" and base.digest is None


def suite_python(suite: str) -> str | None:
    return next((release.python for release in _RELEASES if release.suite == suite), None)
