"""One file from one address into the cache: resumed, retried and checked."""

import errno
import hashlib
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.cache import PARTIAL, sha256_of
from imgbuild.fetch.credentials import redact
from imgbuild.fetch.listing import local_path
from imgbuild.fetch.network import Stopped, retrying
from imgbuild.fetch.settings import IndexSettings
from imgbuild.lock.model import LockedFile
from imgbuild.progress import Advance, format_size

_CHUNK = 1 << 20


class WrongHash(SurroundingsError):
    def __init__(self, file: LockedFile, url: str, found: str) -> None:
        super().__init__(
            f"{file.filename} does not match the sha256 hash in the lock\n"
            f"  locked  {file.sha256}\n  found   {found}\n  at      {redact(url)}",
            "Nothing of it was kept. If that source has another build under the same name, and you trust it, "
            f"run `imgbuild lock --upgrade-package {file.name}`.",
        )


@dataclass
class Transfer:
    """The caller holds the claim on `path`."""

    file: LockedFile
    path: Path
    client: httpx.Client
    settings: IndexSettings
    advance: Advance
    stop: threading.Event
    reported: int = 0

    @property
    def partial(self) -> Path:
        return self.path.with_name(PARTIAL)

    def run(self, url: str) -> None:
        try:
            resumed = self._size() > 0
            found = self._receive(url)
            if found != self.file.sha256 and resumed:
                # The fault may lie in what an earlier run left.
                self.partial.unlink()
                found = self._receive(url)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.partial.unlink(missing_ok=True)
            raise SurroundingsError(
                f"the disk is full: no room for {self.file.filename} ({format_size(self.file.size)}) "
                f"in {self.path.parents[1]}",
                "Free space with `imgbuild prune`, or set IMGBUILD_CACHE to a larger disk. The next run carries on.",
            ) from None
        if found != self.file.sha256:
            self.partial.unlink()
            raise WrongHash(self.file, url, found)
        self.partial.replace(self.path)

    def _receive(self, url: str) -> str:
        """Fill the partial file, and return its hash."""
        if url.startswith("file:"):
            with local_path(url).open("rb") as source:
                return self._write(iter(lambda: source.read(_CHUNK), b""), 0)
        return retrying(lambda: self._download(url), url, self.settings, self.stop, self._size)

    def _download(self, url: str) -> str:
        have = self._size()
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with self.client.stream("GET", url, headers=headers) as response:
            if have and response.status_code == 416:  # Nothing is missing.
                return sha256_of(self.partial)
            response.raise_for_status()
            continues = response.headers.get("Content-Range", "").startswith(f"bytes {have}-")
            if have and response.status_code == 206 and not continues:
                self.partial.unlink()
                raise httpx.RemoteProtocolError("the server sent another range than the one asked for")
            found = self._write(response.iter_bytes(), have if continues else 0)
            unframed = {"content-length", "transfer-encoding"}.isdisjoint(response.headers.keys())
            if unframed and found != self.file.sha256 and self._size() < self.file.size:
                raise httpx.RemoteProtocolError("the connection closed before the end of the file")
            return found

    def _write(self, chunks: Iterable[bytes], offset: int) -> str:
        with self.partial.open("r+b" if offset else "w+b") as stream:
            digest = hashlib.file_digest(stream, "sha256")
            for chunk in chunks:
                if self.stop.is_set():
                    raise Stopped
                stream.write(chunk)
                digest.update(chunk)
                offset += len(chunk)
                # A server that never stops must not fill the disk.
                if 0 < self.file.size < offset - _CHUNK:
                    return f"a file larger than the locked {self.file.size} bytes"
                if offset > self.reported:  # Bytes that a retry fetches again count once.
                    self.advance(offset - self.reported)
                    self.reported = offset
            stream.flush()
            os.fsync(stream.fileno())
        return digest.hexdigest()

    def _size(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0
