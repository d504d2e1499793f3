"""Just enough of DEFLATE (RFC 1951) and gzip (RFC 1952) to write both without a compressor.

A compressor's output varies with its version and with the CPU. Everything here is fixed for ever.
"""

import re
import struct
from collections.abc import Iterator
from functools import cache
from typing import IO

from isal import igzip_lib, isal_zlib

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
GZIP_TRAILER = struct.Struct("<II")
LAST_BLOCK = b"\x03\x00"
"""An empty block that ends a stream."""

# Small enough that a chunk is still in the CPU's cache when its hashes read it.
CHUNK = 1 << 18

_MOST_STORED = 0xFFFF
_ZERO_RUN = re.compile(rb"(\0{4,258})")
_LITERALS = [f"{0x30 + byte:08b}" if byte < 144 else f"{0x100 + byte:09b}" for byte in range(256)]


class BadStream(ValueError):
    pass


def gzip_trailer(crc: int, size: int) -> bytes:
    return GZIP_TRAILER.pack(crc, size & 0xFFFFFFFF)


def stored_blocks(data: bytes) -> bytes:
    """`data` as it is, in blocks that do not end the stream."""
    pieces = (data[start : start + _MOST_STORED] for start in range(0, len(data), _MOST_STORED))
    return b"".join(struct.pack("<BHH", 0, len(piece), len(piece) ^ 0xFFFF) + piece for piece in pieces)


def sparse_member(data: bytes) -> bytes:
    """A whole gzip member for tar headers and padding, which are mostly zeros.

    It is one block with the fixed Huffman code, in which only runs of zeros are shortened.
    """
    parts = _ZERO_RUN.split(data)
    codes = (
        _zeros(len(part)) if index % 2 else "".join(map(_LITERALS.__getitem__, part))
        for index, part in enumerate(parts)
    )
    bits = "110" + "".join(codes) + "0000000"
    block = int(bits[::-1], 2).to_bytes((len(bits) + 7) // 8, "little")
    return GZIP_HEADER + block + gzip_trailer(isal_zlib.crc32(data), len(data))


@cache
def _zeros(count: int) -> str:
    """One zero, then a match at distance one for the rest."""
    length = count - 1 - 3
    extra = max(length.bit_length() - 3, 0)
    symbol = 257 + 4 * extra + (length >> extra)
    code = f"{symbol - 256:07b}" if symbol < 280 else f"{0xC0 + symbol - 280:08b}"
    return _LITERALS[0] + code + f"{length:08b}"[::-1][:extra] + "00000"


def inflate(
    source: IO[bytes], offset: int, limit: int, read_size: int = CHUNK
) -> Iterator[tuple[bytes, bytes]]:
    """One stream of at most `limit` bytes, as pairs of its own bytes and what they inflate to."""
    inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)
    end = offset + limit
    held = b""
    while not inflater.eof:
        ready = fresh = b""
        exhausted = False
        if inflater.needs_input:
            source.seek(offset)
            fresh = source.read(min(read_size, end - offset))
            offset += len(fresh)
            exhausted = not fresh
            # The inflater reads a few bytes ahead, so the stream may yet turn out to end inside them.
            ready, held = (held[:-16], held[-16:] + fresh)
        try:
            plain = inflater.decompress(fresh, 4 * CHUNK)
        except igzip_lib.IsalError as error:  # type: ignore[misc]
            raise BadStream(f"its compressed data is damaged ({error})") from error
        if exhausted and not plain and not inflater.eof:
            raise BadStream("its compressed data ends early")
        yield ready, plain
    yield held[: len(held) - len(inflater.unused_data)], b""
