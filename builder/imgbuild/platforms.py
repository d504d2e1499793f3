"""The platforms that NVIDIA ships wheels for, under each tool's name for them."""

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
