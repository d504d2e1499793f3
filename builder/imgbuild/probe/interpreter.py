"""A Python to bring along into an image that has none."""

import sys
import tarfile
from pathlib import PurePosixPath

from imgbuild.errors import SurroundingsError
from imgbuild.platforms import own_platform

_VERSION = "3.12"
_UNUSED = {"__pycache__", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "site-packages", "test", "tkinter"}


def add_interpreter(tar: tarfile.TarFile, folder: str, image_platform: str) -> str:
    """Add a relocatable Python under `folder`, and return the path at which it runs in the container."""
    from imgbuild.fetch import conda_environment

    if sys.platform != "linux" or image_platform != own_platform():
        raise SurroundingsError(
            f"this host cannot supply a Python for a {image_platform} image that has none",
            f"Audit it on a {image_platform} host, or add python3 to a copy of the image.",
        )
    prefix = conda_environment("audit-python", [f"python {_VERSION}.*"])
    executable = f"bin/python{_VERSION}"
    # Of its libraries only libffi goes along: its zlib or libstdc++ would hide that the image lacks them.
    libffi = [f"lib/{path.name}" for path in sorted(prefix.glob("lib/libffi.so.*"))]
    for name in (".", "bin", "lib"):
        tar.add(prefix / name, str(PurePosixPath(folder, name)), recursive=False, filter=_for_any_user)
    for name in (executable, f"lib/python{_VERSION}", *libffi):
        tar.add(prefix / name, f"{folder}/{name}", filter=_for_any_user)
    return f"/{folder}/{executable}"


def _for_any_user(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if PurePosixPath(member.name).name in _UNUSED:
        return None
    member.mode, member.uid, member.gid, member.uname, member.gname = 0o755, 0, 0, "", ""
    return member
