"""Which of Debian's packages has a program or a library.

`scripts/update-debian-index` writes debian.txt from the archive's Contents index. Under the suites that it
holds for, each line has a package, its section, and its programs and sonames.
"""

from __future__ import annotations

import os
import pkgutil
import re
from functools import lru_cache
from typing import NamedTuple

from imgbuild.check.conventions import is_ffmpeg

SUITES = ("bookworm", "trixie")
MEDIA = ("graphics", "sound", "text", "video")
"""The sections whose programs work on a user's data."""


class Owner(NamedTuple):
    package: str
    section: str


def suite_for(glibc: str) -> str:
    """Choose the nearest suite. Along with glibc 2.39, many packages were renamed for 64-bit time."""
    return SUITES[[int(it) for it in re.findall(r"\d+", glibc)[:2]] >= [2, 39]]


def own_suite() -> str:
    return suite_for(os.confstr("CS_GNU_LIBC_VERSION") or "")


@lru_cache(maxsize=None)
def owners(suite: str) -> dict[str, Owner]:
    """By a program's name, by a soname, and by a library's name without its version, as libz.so."""
    found, applies = {}, False
    for line in (pkgutil.get_data(__package__, "debian.txt") or b"").decode().splitlines():
        if line.startswith("["):
            applies = suite in line
        elif applies:
            package, section, *names = line.split()
            for name in names:
                # One name serves every release, and FFmpeg's libraries are only ever used together.
                found[name] = Owner("ffmpeg" if is_ffmpeg(name) else package, section)
                if ".so." in name:
                    found[unversioned(name)] = found[name]
    return found


def unversioned(library: str) -> str:
    return library.partition(".so")[0] + ".so"


def owner_of(name: str) -> Owner | None:
    """Look a name up in any suite."""
    return next((owners(suite)[name] for suite in SUITES if name in owners(suite)), None)


def system_package(soname: str, suite: str | None = None) -> str | None:
    """Name the package that has the very file that a binary links to, by default on this system."""
    owner = owners(suite or own_suite()).get(soname) if ".so." in soname else None
    return owner.package if owner else None
