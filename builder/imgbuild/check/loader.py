"""Where glibc's loader looks for a library, worked out without loading anything."""

from __future__ import annotations

import os
import re
import struct
import sys
from functools import lru_cache
from typing import Iterator

from imgbuild.check.elf import Elf, is_native, read_elf

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"


def path_entries() -> list[str]:
    return [entry for entry in re.split("[:;]", os.environ.get("LD_LIBRARY_PATH", "")) if entry]


def preloaded() -> list[str]:
    return re.split("[: ]", os.environ.get("LD_PRELOAD", ""))


def default_folders() -> list[str]:
    triplet = f"{os.uname().machine}-linux-gnu"
    return [f"/lib/{triplet}", f"/usr/lib/{triplet}", "/lib64", "/usr/lib64", "/lib", "/usr/lib"]


@lru_cache(maxsize=None)
def cached_libraries() -> dict[str, list[str]]:
    """Return the paths that /etc/ld.so.cache has for each name. The loader, too, ignores a damaged cache."""
    found: dict[str, list[str]] = {}
    try:
        with open("/etc/ld.so.cache", "rb") as stream:
            data = stream.read()
        data = data[data.index(_CACHE_MAGIC) :]
        (count,) = struct.unpack_from("<I", data, len(_CACHE_MAGIC))
        for offsets in struct.iter_unpack("<4xII12x", data[48 : 48 + 24 * count]):
            name, path = (os.fsdecode(data[at : data.index(b"\0", at)]) for at in offsets)
            found.setdefault(name, []).append(path)
    except (OSError, ValueError, struct.error):
        return {}
    return found


def candidates(name: str, requester: Elf | None = None) -> Iterator[str]:
    """List every file that the loader would try for that name, in its order."""
    if "/" in name:
        yield name.replace("$ORIGIN", os.path.dirname(requester.path)) if requester else name
        return
    folders = []
    if requester and not requester.runpath:
        # The program's own RPATH counts too, which is how conda's Python finds conda's libraries.
        folders += requester.rpath + read_elf(os.path.realpath(sys.executable)).rpath
    folders += path_entries() + (requester.runpath if requester else [])
    yield from (os.path.join(folder, name) for folder in folders)
    yield from cached_libraries().get(name, ())
    yield from (os.path.join(folder, name) for folder in default_folders())


def resolve(name: str, requester: Elf | None = None) -> str | None:
    return next((os.path.realpath(path) for path in candidates(name, requester) if is_native(path)), None)


def entries_offering(path: str) -> list[str]:
    """Return the entries of LD_LIBRARY_PATH through which the loader finds that file."""
    real = os.path.realpath(path)
    return [entry for entry in path_entries() if real in map(os.path.realpath, files_in(entry))]


def files_in(folder: str) -> list[str]:
    try:
        return sorted(os.path.join(folder, name) for name in os.listdir(folder))
    except OSError:
        return []


def is_shared_object(path: str) -> bool:
    return re.search(r"\.so(\.\d+)*$", path) is not None


def is_mounted(path: str) -> bool:
    """Tell whether a file comes from the host rather than from the image's own layers."""
    return any(f"{path}/".startswith(f"{point}/") for point in _mount_points())


@lru_cache(maxsize=None)
def _mount_points() -> set[str]:
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return {line.split()[4].replace("\\040", " ") for line in mounts} - {"/"}
