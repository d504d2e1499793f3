"""A file on an index, read in parts by range requests."""

import io
from typing import Any

import httpx

from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.network import with_retries
from imgbuild.fetch.settings import IndexSettings
from imgbuild.net.retries import is_transient_status

_BLOCK = 256 * 1024
_SMALL = 8 * 1024 * 1024
"""Up to this size, a file is read whole from a server that has no ranges."""


class NoRanges(Exception):
    """The server does not give parts of this file."""


class RemoteFile(io.RawIOBase):
    def __init__(self, file: IndexFile, client: httpx.Client, settings: IndexSettings) -> None:
        self._url, self._client, self._settings = file.url, client, settings
        self._position, self._start, self._block = 0, 0, b""
        self._size = file.size or 0
        if not self._size:
            self._fetch(0, _BLOCK)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        first, end = self._position, min(self._position + len(view), self._size)
        if first >= end:
            return 0
        if first < self._start or end > self._start + len(self._block):
            # A zip is read from its end, so near the end a block reaches backwards.
            start = max(0, min(first, self._size - _BLOCK))
            self._fetch(start, min(self._size, max(end, start + _BLOCK)))
        data = self._block[first - self._start : end - self._start]
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, end: int) -> None:
        headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}

        def attempt() -> None:
            with self._client.stream("GET", self._url, headers=headers) as response:
                if is_transient_status(response.status_code):
                    response.raise_for_status()
                part, _, size = response.headers.get("Content-Range", "").partition("/")
                length = response.headers.get("Content-Length", "")
                if response.status_code == 206 and part.startswith(f"bytes {start}-") and size.isdecimal():
                    self._start, self._block, self._size = start, response.read(), int(size)
                elif response.status_code == 200 and length.isdecimal() and int(length) <= _SMALL:
                    self._start, self._block, self._size = 0, response.read(), int(length)
                else:
                    raise NoRanges

        with_retries(attempt, self._url, self._settings)
