"""One file from one address into the cache: resumed, retried and checked.

A file is at downloads/SHA256/FILENAME only once its hash has been checked.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.listing import local_path, with_retries
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.cache import Folder, cache_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import atomic_file, is_disk_full, sha256_of
from imgbuild.host.progress import Advance, format_size
from imgbuild.host.tasks import check_stopped, sleep
from imgbuild.lock import LockedFile

_PARTIAL = ".partial"
_CHUNK = 1 << 20


def cached_path(file: LockedFile) -> Path:
    if not re.fullmatch(r"[0-9a-f]{64}", file.sha256) or not re.fullmatch(r"\w[\w.+!=~-]*", file.filename):
        raise BadInput(
            f"the lock has no valid file name and sha256 for {file.name!r}",
            "Restore the lock, or delete it and run `imgbuild lock`.",
        )
    return Folder.DOWNLOADS.path() / file.sha256 / file.filename


def is_cached(file: LockedFile) -> bool:
    return cached_path(file).is_file()


def discard(file: LockedFile) -> None:
    with claim(file) as path:
        path.unlink(missing_ok=True)
        path.with_name(_PARTIAL).unlink(missing_ok=True)


@contextmanager
def claim(file: LockedFile) -> Iterator[Path]:
    """Lock the file's place against other threads and processes, and yield it.

    The lock is on the folder itself, which goes away if it ends up empty, so a failure leaves nothing.
    """
    path = cached_path(file)
    while True:
        path.parent.mkdir(exist_ok=True)
        try:
            descriptor = os.open(path.parent, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            if _take(descriptor, path.parent):
                try:
                    yield path
                    return
                finally:
                    with suppress(OSError):
                        path.parent.rmdir()
        finally:
            os.close(descriptor)
        sleep(0.05)


def _take(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have removed the folder since it was opened.
        return os.path.samestat(os.fstat(descriptor), folder.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


class WrongHash(SurroundingsError):
    def __init__(self, file: LockedFile, url: str, found: str) -> None:
        super().__init__(
            f"{file.filename} does not match the sha256 hash in the lock\n"
            f"  locked  {file.sha256}\n  found   {found}\n  at      {redact(url)}",
            "Nothing of it was kept. If that source has another build under the same name, and you trust it, "
            f"run `imgbuild lock --upgrade-package {file.name}`.",
        )


class DiskFull(SurroundingsError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"the disk is full: {cache_dir()} has no room for {what}",
            "Free space with `imgbuild prune`, or set IMGBUILD_CACHE to a larger disk. "
            "The next run carries on.",
        )


@dataclass
class Transfer:
    """The caller holds the claim on `path`."""

    file: LockedFile
    path: Path
    client: httpx.Client
    settings: IndexSettings
    advance: Advance
    reported: int = 0

    @property
    def partial(self) -> Path:
        return self.path.with_name(_PARTIAL)

    def run(self, url: str) -> None:
        try:
            if url.startswith("file:"):
                self._copy(url)
            else:
                self._resume(url)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self.partial.unlink(missing_ok=True)
            raise DiskFull(f"{self.file.filename} ({format_size(self.file.size)})") from None

    def run_unchecked(self, url: str) -> str:
        """Complete `partial`, with retries, and return its hash."""
        return with_retries(lambda: self._download(url), url, self.settings, self._size)

    def _copy(self, url: str) -> None:
        """Copy a local file.

        This keeps off the partial file: a folder's other build must not cost a half-done download.
        """
        original = local_path(url)
        # Another size means another build, which is not worth copying first.
        if original.stat().st_size != self.file.size and (found := sha256_of(original)) != self.file.sha256:
            raise WrongHash(self.file, url, found)
        with original.open("rb") as source, atomic_file(self.path) as target:
            found = self._write_chunks(iter(lambda: source.read(_CHUNK), b""), target, hashlib.sha256())
            if found != self.file.sha256:
                raise WrongHash(self.file, url, found)
        self.partial.unlink(missing_ok=True)

    def _resume(self, url: str) -> None:
        # If an earlier run left something, a wrong hash may be its fault, and earns one fresh start.
        for _ in range(2 if self._size() else 1):
            found = self.run_unchecked(url)
            if found == self.file.sha256:
                self.partial.replace(self.path)
                return
            self.partial.unlink()
        raise WrongHash(self.file, url, found)

    def _download(self, url: str) -> str:
        """Make one attempt, which starts where the partial file ends."""
        have = self._size()
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with self.client.stream("GET", url, headers=headers) as response:
            if have and response.status_code == 416:  # Nothing is missing.
                return sha256_of(self.partial)
            response.raise_for_status()
            continues = have > 0 and response.headers.get("Content-Range", "").startswith(f"bytes {have}-")
            if have and response.status_code == 206 and not continues:
                self.partial.unlink()
                raise httpx.RemoteProtocolError("the server sent another range than the one asked for")
            with self.partial.open("r+b") if continues else self.partial.open("wb") as target:
                digest = hashlib.file_digest(target, "sha256") if continues else hashlib.sha256()
                found = self._write_chunks(response.iter_bytes(), target, digest)
            unframed = {"content-length", "transfer-encoding"}.isdisjoint(response.headers.keys())
            if unframed and found != self.file.sha256 and self._size() < self.file.size:
                raise httpx.RemoteProtocolError("the connection closed before the end of the file")
            return found

    def _write_chunks(self, chunks: Iterable[bytes], target: BinaryIO, digest: "hashlib._Hash") -> str:
        for chunk in chunks:
            check_stopped()
            target.write(chunk)
            digest.update(chunk)
            size = target.tell()
            # A server that never stops must not fill the disk.
            if 0 < self.file.size < size - _CHUNK:
                return f"a file larger than the locked {self.file.size} bytes"
            if size > self.reported:  # Bytes that a retry fetches again count once.
                self.advance(size - self.reported)
                self.reported = size
        return digest.hexdigest()

    def _size(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0
