"""The Debian and Ubuntu releases that imgbuild knows."""

from typing import NamedTuple


class Distribution(NamedTuple):
    distro: str
    suite: str
    version: str
    glibc: str
    python: str | None
    """The minor version that its `python3` package is, unless imgbuild cannot use that one."""
    compilers: tuple[int, ...]
    """Its default GCC, then the others that it packages as g++-N."""


# From each release's libc6, python3, gcc-defaults and gcc-N packages.
DISTRIBUTIONS = {
    it.suite: it
    for it in (
        Distribution("debian", "bullseye", "11", "2.31", "3.9", (10, 9)),
        Distribution("debian", "bookworm", "12", "2.36", "3.11", (12, 11)),
        Distribution("debian", "trixie", "13", "2.41", "3.13", (14, 13, 12)),
        Distribution("ubuntu", "focal", "20.04", "2.31", None, (9, 10)),
        Distribution("ubuntu", "jammy", "22.04", "2.35", "3.10", (11, 12, 10)),
        Distribution("ubuntu", "noble", "24.04", "2.39", "3.12", (13, 14, 12, 11)),
        Distribution("ubuntu", "resolute", "26.04", "2.43", "3.14", (15, 14)),
    )
}

SUPPORT_ENDED = {"stretch": "30 June 2022", "buster": "30 June 2024", "bullseye": "31 August 2026"}
"""When LTS ended (wiki.debian.org/LTS). The security archive then drops the suite's packages."""
