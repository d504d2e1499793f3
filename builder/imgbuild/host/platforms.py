"""The platforms that NVIDIA ships wheels for, under each tool's names, and the known Debians and Ubuntus."""

import platform
from typing import NamedTuple


class Platform(NamedTuple):
    name: str
    """As in a spec, a lock and an image's config."""
    machine: str
    """As `uname -m` and wheels have it."""
    conda_subdir: str
    aliases: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.name.removeprefix("linux/")


AMD64 = Platform("linux/amd64", "x86_64", "linux-64")
ARM64 = Platform("linux/arm64", "aarch64", "linux-aarch64", ("arm64/v8",))
PLATFORMS = {it.name: it for it in (AMD64, ARM64)}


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
        Distribution("debian", "bullseye", "11", "2.31", None, (10, 9)),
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


def find_platform(text: str) -> Platform | None:
    """Look a platform up by any of its names."""
    word = text.strip().lower().removeprefix("linux/")
    return next((it for it in PLATFORMS.values() if word in (it.architecture, it.machine, *it.aliases)), None)


def own_platform() -> str:
    """Name the platform of the images that this host runs without emulation."""
    found = find_platform(platform.machine())
    return found.name if found else f"linux/{platform.machine().lower()}"


def forbids_executable_stack(glibc: tuple[int, ...]) -> bool:
    """From 2.41, dlopen fails on a library that asks for one."""
    return glibc >= (2, 41)
