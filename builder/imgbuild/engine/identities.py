"""Which user IDs a container of the embedded Podman can have."""

import os
import pwd
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from imgbuild.oci.model import Json

Mode = Literal["root", "rootless", "single-id"]

_OWNERS = ("chown", "fchown", "lchown", "fchownat")
_SWITCHES = ("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid", "setgroups")


def current_mode() -> Mode:
    if os.geteuid() == 0:
        return "root"
    mappable = shutil.which("newuidmap") and shutil.which("newgidmap")
    return "rootless" if mappable and _has_range("subuid") and _has_range("subgid") else "single-id"


def _has_range(table: str) -> bool:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError):
        return any(line.partition(":")[0] in names for line in Path("/etc", table).read_text().splitlines())
    return False


def single_id_profile(profile: Json) -> Json:
    """Make a seccomp profile under which calls that need a second ID do nothing, as dpkg needs."""
    faked = [name + width for name in (*_OWNERS, *_SWITCHES) for width in ("", "32")]
    rules = [{**rule, "names": [n for n in rule["names"] if n not in faked]} for rule in profile["syscalls"]]
    rules.append({"names": faked, "action": "SCMP_ACT_ERRNO", "errnoRet": 0})
    return {**profile, "syscalls": [rule for rule in rules if rule["names"]]}
