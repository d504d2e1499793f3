"""Brings the loader's cache and the image's description of itself up to date."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from changes import Changes
from inventory import inventory

HOME = Path("/opt/imgbuild")
CHECK = Path("/usr/local/bin/imgbuild-check")


def ldconfig(*arguments: str) -> str:
    return subprocess.check_output([shutil.which("ldconfig") or "/sbin/ldconfig", *arguments], text=True)


def refresh(changes: Changes, *options: str) -> None:
    ldconfig(*options)
    changes.note(Path("/etc/ld.so.cache"))
    Path("/var/cache/ldconfig/aux-cache").unlink(missing_ok=True)
    changes.write(HOME / "inventory.json", json.dumps(inventory(), indent=1) + "\n")
    facts = subprocess.check_output([CHECK, "--facts"], env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
    changes.write(HOME / "facts.json", facts)


if __name__ == "__main__":
    refresh(Changes())
