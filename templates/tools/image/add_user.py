"""Creates the spec's user unless the base has it, and gives it a new working folder and one for pip.

Usage: add_user.py [--taken=ID]... USER[:GROUP] [WORKDIR]

A taken ID is one that a later step gives to an account of its own.

It edits the account files itself, because not every base has useradd.
"""

from __future__ import annotations

import grp
import itertools
import json
import os
import pwd
import re
import sys
from pathlib import Path

TAKEN = {int(word.partition("=")[2]) for word in sys.argv if word.startswith("--taken=")}
USERS_PREFIX = "/opt/user-packages"
MODELS = Path("/opt/imgbuild/models.json")
CHANGED: list[Path] = []
OWNERS: dict[Path, tuple[int, int]] = {}
"""In a container with a single ID, chown succeeds and does nothing."""


def append(path: str, line: str) -> None:
    with open(path, "a") as stream:
        stream.write(f"{line}\n")
    CHANGED.append(Path(path))


def free_id() -> int:
    taken = TAKEN | {entry.pw_uid for entry in pwd.getpwall()} | {entry.gr_gid for entry in grp.getgrall()}
    return next(number for number in itertools.count(1000) if number not in taken)


def group_id(name: str, new: int) -> int:
    if name.isdigit():
        return int(name)
    if name not in {entry.gr_name for entry in grp.getgrall()}:
        append("/etc/group", f"{name}:x:{new}:")
    return grp.getgrnam(name).gr_gid


def ensure_user(user: str, group: str) -> tuple[int, int]:
    entry = next((entry for entry in pwd.getpwall() if user in (entry.pw_name, str(entry.pw_uid))), None)
    if entry:
        return entry.pw_uid, group_id(group, free_id()) if group else entry.pw_gid
    # A bare number gets a name too: Python's getpass, which torch calls, fails without one.
    name, uid = (f"user{user}", int(user)) if user.isdigit() else (user, free_id())
    gid = group_id(group or name, uid)
    append("/etc/passwd", f"{name}:*:{uid}:{gid}::/home/{name}:/bin/sh")
    make_folder(Path("/home", name), uid, gid)
    return uid, gid


def is_free(path: Path) -> bool:
    """Tell whether a folder is empty, as a parent's working folder may be, or came only with a model."""
    models = json.loads(MODELS.read_bytes()) if MODELS.exists() else []
    is_above = any(path in Path(it["folder"], "file").parents for it in models)
    is_systems = re.fullmatch(
        r"/(boot|dev|home|media|mnt|opt|root|run|srv|tmp|(etc|usr|var)(/.*)?|)", str(path)
    )
    return path.is_dir() and (is_above or not any(path.iterdir())) and not is_systems


def make_folder(path: Path, uid: int, gid: int) -> None:
    if not path.exists() or is_free(path):
        path.mkdir(parents=True, exist_ok=True)
        os.chown(path, uid, gid)
        CHANGED.append(path)
        OWNERS[path.resolve()] = uid, gid


def add_user(account: str, workdirs: list[str]) -> tuple[int, int]:
    user, _, group = account.partition(":")
    owner = ensure_user(user, group)
    for folder in (*workdirs, USERS_PREFIX):
        make_folder(Path(folder), *owner)
    return owner


if __name__ == "__main__":
    os.umask(0o022)
    add_user(sys.argv[1 + len(TAKEN)], sys.argv[2 + len(TAKEN) :])
