"""Atomic writes, reading whole files, JSON with one spelling, and the files that imgbuild ships."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

Json = dict[str, Any]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading JSON of the wrong shape raises."""
_PACKAGE = Path(__file__).resolve().parents[1]


def canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a stream whose bytes replace `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes | str) -> None:
    with atomic_file(path) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def rewrite(path: Path, data: bytes | str) -> None:
    """Write one of the user's files atomically, through a link to it, keeping its owner and permissions."""
    content, real = data.encode() if isinstance(data, str) else data, Path(os.path.realpath(path))
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_bytes(content)
            return
        with atomic_file(real) as stream:
            if real.exists():
                status = real.stat()
                # Only root can give a file away, and others can still keep its group.
                for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                    with suppress(OSError):
                        os.fchown(stream.fileno(), *owner)
                with suppress(OSError):
                    shutil.copystat(real, stream.name)
            stream.write(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def read_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Read a stream in chunks. Larger ones cost more, since each copy takes fresh pages from the kernel."""
    while chunk := stream.read(1 << 18):
        yield chunk


def file_chunks(path: str | Path) -> Iterator[bytes]:
    """Read a file in chunks. A file object costs as much to make as a small file does to hash."""
    file = os.open(path, os.O_RDONLY)
    try:
        while chunk := os.read(file, 1 << 16):
            yield chunk
    finally:
        os.close(file)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_installed() -> bool:
    """Tell whether this is an installed wheel, whose catalog is read-only, and not a checkout."""
    return (_PACKAGE / "data").is_dir()


def shipped(name: str) -> Path:
    """Return the `images` or `templates` folder that comes with imgbuild."""
    return _PACKAGE / "data" / name if is_installed() else _PACKAGE.parents[1] / name
