"""Content-addressed files that are known to be whole.

Hashing gigabytes on every build is too slow, so a blob that has been hashed gets a stamp of its size,
inode and times. A write, a copy or a restore changes those, and the blob is hashed again. The stamp also
tells imgbuild's blobs from those that another program put into the same layout.
"""

import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from imgbuild import progress
from imgbuild.cache.usage import disk_full
from imgbuild.errors import SurroundingsError
from imgbuild.files import is_disk_full
from imgbuild.oci.model import Descriptor, digest_of, digest_of_file
from imgbuild.oci.reference import DIGEST

# Clocks tick coarsely. With a time far in the past, even a write in the same tick changes the stamp.
_BLOB_TIME = 315619200
# A writer locks its file just after creating it, so a young unlocked file may still be alive.
_ABANDONED_AFTER = 10


class Blobs:
    def __init__(self, root: Path) -> None:
        self.root = root
        for folder in ("blobs/sha256", "incoming", "stamps"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        self._sweep_incoming()

    def path(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise SurroundingsError(f"{digest!r} is not a sha256 digest", "imgbuild reads no other kind.")
        return self.root / "blobs" / "sha256" / digest.removeprefix("sha256:")

    def has(self, blob: Descriptor) -> bool:
        """Tell whether the blob is here and whole, which counts as a use. A damaged one is evicted."""
        try:
            status = self.path(blob.digest).stat()
        except FileNotFoundError:
            return False
        stamp = self._stamp(blob.digest)
        with suppress(FileNotFoundError):
            if stamp.read_bytes() == _identity(status):
                with suppress(PermissionError):
                    os.utime(stamp)
                return status.st_size == blob.size
        return self.rehash(blob.digest) and status.st_size == blob.size

    def rehash(self, digest: str) -> bool:
        """Hash a blob whatever its stamp says, and evict it if it is damaged."""
        try:
            identity = _identity(self.path(digest).stat())
            whole = digest_of_file(self.path(digest)) == digest
        except FileNotFoundError:
            return False
        if whole:
            self.write(self._stamp(digest), identity)
        else:
            progress.warn(f"the cached blob {digest[:19]} was damaged and has been removed")
            self.evict(digest)
        return whole

    def read(self, blob: Descriptor) -> bytes:
        """Return the checked bytes of a small blob."""
        with suppress(FileNotFoundError):
            data = self.path(blob.digest).read_bytes()
            if digest_of(data) == blob.digest:
                return data
            self.evict(blob.digest)
        raise damaged(blob)

    def put(self, media_type: str, chunks: Iterable[bytes]) -> Descriptor:
        """Store a blob. If `chunks` raises, nothing is kept."""
        sha = hashlib.sha256()
        with self._incoming() as (partial, stream):
            for chunk in chunks:
                sha.update(chunk)
                stream.write(chunk)
            stream.flush()
            blob = Descriptor(media_type, f"sha256:{sha.hexdigest()}", stream.tell())
            if not self.has(blob):
                os.utime(partial, (_BLOB_TIME, _BLOB_TIME))
                self._stamp(blob.digest).touch()
                partial.replace(self.path(blob.digest))
                self.write(self._stamp(blob.digest), _identity(os.fstat(stream.fileno())))
        return blob

    def write(self, path: Path, data: bytes) -> None:
        """Replace a small file at once. It is not synced, so its reader must tolerate damage."""
        with self._incoming() as (partial, stream):
            stream.write(data)
            stream.flush()
            partial.replace(path)

    def evict(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)
        self._stamp(digest).unlink(missing_ok=True)

    def digests(self) -> list[str]:
        """List the blobs that imgbuild has written or used."""
        names = (f"sha256:{name}" for name in os.listdir(self.root / "blobs" / "sha256"))
        return [name for name in names if DIGEST.fullmatch(name) and self._stamp(name).exists()]

    def last_used(self, digest: str) -> float:
        with suppress(FileNotFoundError):
            return self._stamp(digest).stat().st_mtime
        return 0.0

    def _stamp(self, digest: str) -> Path:
        return self.root / "stamps" / self.path(digest).name

    @contextmanager
    def _incoming(self) -> Iterator[tuple[Path, BinaryIO]]:
        partial = self.root / "incoming" / secrets.token_hex(8)
        try:
            with partial.open("xb", buffering=1 << 16) as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)
                yield partial, stream
        except OSError as error:
            if is_disk_full(error):
                raise disk_full(self.root) from error
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _sweep_incoming(self) -> None:
        """Remove what killed writers left. The kernel has dropped their locks."""
        for partial in (self.root / "incoming").iterdir():
            with suppress(OSError):
                is_ours = re.fullmatch(r"[0-9a-f]{16}", partial.name)
                if is_ours and partial.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    with partial.open("r+b") as stream:
                        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        partial.unlink()


def damaged(blob: Descriptor) -> SurroundingsError:
    return SurroundingsError(
        f"the cached blob {blob.digest[:19]} is missing or damaged",
        "Build the image again: imgbuild makes such a blob anew.",
    )


def _identity(status: os.stat_result) -> bytes:
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
