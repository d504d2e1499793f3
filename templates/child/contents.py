"""Prints what a child image holds now: its packages, and the binaries that none of them owns."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from inventory import inventory

# The locked conda-forge packages are in the last two.
_SKIPPED = {"/proc", "/sys", "/dev", "/run", "/opt/python", "/opt/nvcc"}


def owned() -> set[str]:
    paths = [str(found.locate_file(file)) for found in metadata.distributions() for file in found.files or ()]
    for listing in Path("/var/lib/dpkg/info").glob("*.list"):
        paths += os.fsdecode(listing.read_bytes()).splitlines()
    if shutil.which("rpm"):
        paths += os.fsdecode(subprocess.check_output(["rpm", "--query", "--all", "--list"])).splitlines()
    folders = {folder: os.path.realpath(folder) for folder in set(map(os.path.dirname, paths))}
    return {os.path.join(folders[os.path.dirname(path)], os.path.basename(path)) for path in paths}


def unowned_binaries() -> Iterator[dict[str, str]]:
    known = owned()
    for parent, folders, names in os.walk("/"):
        folders[:] = sorted(name for name in folders if os.path.join(parent, name) not in _SKIPPED)
        for path in (os.path.join(parent, name) for name in sorted(names)):
            if path not in known and os.path.isfile(path) and not os.path.islink(path):
                with open(path, "rb") as stream:
                    if (chunk := stream.read(4)) == b"\x7fELF":
                        digest = hashlib.sha256(chunk)
                        while chunk := stream.read(1 << 20):
                            digest.update(chunk)
                        yield {
                            "path": os.fsencode(path).decode(errors="replace"),
                            "sha256": digest.hexdigest(),
                        }


if __name__ == "__main__":
    print(json.dumps({**inventory(), "binaries": list(unowned_binaries())}))
