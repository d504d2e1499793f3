"""Packs the `check` package into one executable file."""

import hashlib
import io
import json
import stat
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import imgbuild

PYTHON = "/opt/venv/bin/python"
TOO_OLD = 96
"""The program's exit status under a Python older than 3.8."""

# Any Python, 2.7 included, can parse this far.
_MAIN = f"""\
import sys

if sys.version_info < (3, 8):
    sys.stderr.write("imgbuild-check needs Python 3.8 or newer\\n")
    sys.exit({TOO_OLD})

from imgbuild.check.main import main

sys.exit(main())
"""


@cache
def program() -> bytes:
    """Return a zipapp with the same bytes on every machine.

    It is not compressed, as an image may lack zlib.
    """
    root = Path(imgbuild.__file__).parent
    paths = [*root.glob("check/**/*.py"), *root.glob("check/*.txt")]
    members = {path.relative_to(root.parent).as_posix(): path.read_bytes() for path in paths}
    # The real one would import the rest of imgbuild.
    members |= {"imgbuild/__init__.py": b""}
    members["__main__.py"] = _MAIN.encode()
    stream = io.BytesIO()
    stream.write(f"#!{PYTHON}\n".encode())
    with zipfile.ZipFile(stream, "w") as archive:
        for name in sorted(members):
            write_member(archive, name, members[name])
    return stream.getvalue()


def program_for(parcel: bytes, config: Mapping[str, Any]) -> bytes:
    """Return the program with an image's parcel in it, and with what that image's containers start."""
    command = [*(config.get("Entrypoint") or ()), *(config.get("Cmd") or ())]
    start = json.dumps({"command": command, "signal": config.get("StopSignal")}).encode()
    return (
        _with(program(), "imgbuild/parcel.zip", _with(parcel, "start.json", start)) if parcel else program()
    )


def _with(zipped: bytes, name: str, content: bytes) -> bytes:
    stream = io.BytesIO(zipped)
    with zipfile.ZipFile(stream, "a") as archive:
        write_member(archive, name, content)
    return stream.getvalue()


def write_member(archive: zipfile.ZipFile, name: str, content: bytes, mode: int = 0o644) -> None:
    """Add a file, with nothing of this machine or this time."""
    member = zipfile.ZipInfo(name)
    member.create_system = 3
    member.external_attr = (stat.S_IFREG | mode) << 16
    archive.writestr(member, content)


def probe_version() -> str:
    """Name this probe. Any change to a check changes that, so an old receipt is never taken for a new one."""
    return f"{imgbuild.__version__}+{hashlib.sha256(program()).hexdigest()[:12]}"
