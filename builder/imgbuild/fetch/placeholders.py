"""Wheels that hold only metadata, so that pip sees a package as installed."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Iterable

from packaging.utils import canonicalize_name


def placeholder_wheel(name: str, version: str) -> tuple[str, bytes]:
    """Return a placeholder's file name and bytes. Locks pin these by hash, so they must never change."""
    summary = "Summary: Placeholder from imgbuild: another package in this image provides the files"
    return metadata_wheel(name, version, [summary])


def metadata_wheel(name: str, version: str, fields: Iterable[str]) -> tuple[str, bytes]:
    name = canonicalize_name(name)
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    members = {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"{field}\n" for field in fields)
        ),
        f"{info}/WHEEL": (
            "Wheel-Version: 1.0\nGenerator: imgbuild\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        ),
    }
    record = "".join(f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in members.items())
    members[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n"

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in members.items():
            # Stored, since a compressor's output differs between versions of zlib.
            member = zipfile.ZipInfo(path)
            member.create_system = 3
            member.external_attr = 0o100644 << 16
            archive.writestr(member, text)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
