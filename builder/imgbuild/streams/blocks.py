"""Inflates a DEFLATE stream and finds where its blocks end, to the bit.

Only zlib's Z_BLOCK mode tells that, and no Python binding offers it, so this calls zlib-ng directly.
"""

import ctypes
from collections.abc import Iterator
from typing import Self

from zlib_ng import zlib_ng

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
        ("adler", ctypes.c_uint),
        ("reserved", ctypes.c_ulong),
    )


_ZLIB = ctypes.CDLL(zlib_ng.__file__)


class BlockInflater:
    """For one stream. Positions count from its start."""

    def __init__(self, read_size: int = _OUTPUT) -> None:
        self.consumed = 0
        """Bytes of the stream."""
        self.block_start = 0
        """The bit at which the block starts that is being read, or else the last block."""
        self.end: int | None = None
        """The bit at which the stream ends, once that has been read."""
        self._stream = _ZStream()
        self._output = ctypes.create_string_buffer(min(_OUTPUT, 8 * read_size + 1024))

    def __enter__(self) -> Self:
        if _ZLIB.zng_inflateInit2(ctypes.byref(self._stream), _RAW):
            raise MemoryError
        return self

    def __exit__(self, *_: object) -> None:
        _ZLIB.zng_inflateEnd(ctypes.byref(self._stream))

    def feed(self, data: bytes, *, by_block: bool = True) -> Iterator[tuple[bytes, int | None]]:
        """Inflate `data`, and yield its pieces, each with the bit at which it ends a block, if it does.

        Without `by_block` a piece may span blocks. Those are small, and each piece has its cost.
        """
        stream, inflate = self._stream, _ZLIB.zng_inflate
        pointer, output, room = ctypes.byref(stream), ctypes.addressof(self._output), len(self._output)
        stream.next_in, stream.avail_in = data, len(data)
        stream.next_out, stream.avail_out = output, room
        fed = self.consumed + len(data)
        while self.end is None:
            if inflate(pointer, _Z_BLOCK) not in (0, _Z_STREAM_END, _Z_BUF_ERROR):
                raise BadStream(f"its compressed data is damaged ({(stream.msg or b'').decode()})")
            state, left, boundary = stream.data_type, stream.avail_out, None
            self.consumed = fed - stream.avail_in
            if state & _AT_BOUNDARY:
                boundary = 8 * self.consumed - (state & _SPARE_BITS)
                if state & _IN_LAST_BLOCK:
                    self.end = boundary
                else:
                    self.block_start = boundary
                    if left and not by_block:
                        continue
            yield ctypes.string_at(output, room - left), boundary
            if left and boundary is None:
                return
            stream.next_out, stream.avail_out = output, room
