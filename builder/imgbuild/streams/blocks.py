"""Inflates a DEFLATE stream and finds where its blocks end, to the bit.

Only zlib's Z_BLOCK mode tells that, and no Python binding offers it, so this calls the system's zlib.
"""

import ctypes
import sys
from collections.abc import Iterator
from functools import cache
from typing import Self

from imgbuild.errors import SurroundingsError

_Z_STREAM_END, _Z_BLOCK, _Z_BUF_ERROR = 1, 5, -5
_RAW = -15
_AT_BOUNDARY, _IN_LAST_BLOCK, _SPARE_BITS = 128, 64, 7
_OUTPUT = 1 << 18


class BadStream(ValueError):
    pass


class _ZStream(ctypes.Structure):
    _fields_ = (
        ("next_in", ctypes.c_char_p),
        ("avail_in", ctypes.c_uint),
        ("total_in", ctypes.c_ulong),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint),
        ("total_out", ctypes.c_ulong),
        ("msg", ctypes.c_char_p),
        ("state", ctypes.c_void_p),
        ("zalloc", ctypes.c_void_p),
        ("zfree", ctypes.c_void_p),
        ("opaque", ctypes.c_void_p),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_ulong),
        ("reserved", ctypes.c_ulong),
    )


@cache
def _zlib() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libz.1.dylib" if sys.platform == "darwin" else "libz.so.1")
    except OSError as error:
        raise SurroundingsError(
            f"cannot load the system's zlib: {error}", "Install it (Debian and Ubuntu: zlib1g)."
        ) from None
    library.zlibVersion.restype = ctypes.c_char_p
    return library


class BlockInflater:
    """For one stream. Positions count from its start."""

    def __init__(self) -> None:
        self.consumed = 0
        """Bytes of the stream."""
        self.ended = False
        self._stream = _ZStream()
        self._output = ctypes.create_string_buffer(_OUTPUT)

    def __enter__(self) -> Self:
        zlib = _zlib()
        if zlib.inflateInit2_(ctypes.byref(self._stream), _RAW, zlib.zlibVersion(), ctypes.sizeof(_ZStream)):
            raise MemoryError
        return self

    def __exit__(self, *_: object) -> None:
        _zlib().inflateEnd(ctypes.byref(self._stream))

    def feed(self, data: bytes) -> Iterator[tuple[bytes, int | None]]:
        """Inflate `data`, and yield its pieces, each with the bit at which it ends a block, if it does."""
        stream, inflate = self._stream, _zlib().inflate
        pointer, output = ctypes.byref(stream), ctypes.addressof(self._output)
        stream.next_in, stream.avail_in = data, len(data)
        fed = self.consumed + len(data)
        while not self.ended:
            stream.next_out, stream.avail_out = output, _OUTPUT
            if inflate(pointer, _Z_BLOCK) not in (0, _Z_STREAM_END, _Z_BUF_ERROR):
                raise BadStream(f"its compressed data is damaged ({(stream.msg or b'').decode()})")
            self.consumed = fed - stream.avail_in
            plain = ctypes.string_at(output, _OUTPUT - stream.avail_out)
            if stream.data_type & _AT_BOUNDARY:
                self.ended = bool(stream.data_type & _IN_LAST_BLOCK)
                yield plain, 8 * self.consumed - (stream.data_type & _SPARE_BITS)
            else:
                yield plain, None
                if stream.avail_out:
                    return
