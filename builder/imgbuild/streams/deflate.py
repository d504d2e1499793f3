"""Just enough of DEFLATE (RFC 1951) and gzip (RFC 1952) to write both without a compressor.

A compressor's output varies with its version and with the CPU. Everything here is fixed for ever.

A *run* is a series of blocks that ends on a byte and does not end the stream, so runs can follow one another.
"""

import re
import struct
from collections.abc import Iterable
from functools import cache
from typing import IO

from isal import isal_zlib

from imgbuild.streams.blocks import BadStream, BlockInflater

Content = Iterable[tuple[bytes, bytes]]
"""One run, as pairs of its own bytes and what they inflate to."""

GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
GZIP_TRAILER = struct.Struct("<II")

# Small enough that a chunk is still in the CPU's cache when its hashes read it.
CHUNK = 1 << 18

_LAST_BLOCK = b"\x03\x00"
_MOST_STORED = 0xFFFF
_ZERO_RUN = re.compile(rb"(\0{4,258})")
_LITERALS = [f"{0x30 + byte:08b}" if byte < 144 else f"{0x100 + byte:09b}" for byte in range(256)]


def gzip_member(content: Content) -> Content:
    """Wrap runs as one gzip member."""
    crc = size = 0
    yield GZIP_HEADER, b""
    for packed, plain in content:
        crc, size = isal_zlib.crc32(plain, crc), size + len(plain)
        yield packed, plain
    yield _LAST_BLOCK + GZIP_TRAILER.pack(crc, size & 0xFFFFFFFF), b""


def stored_run(chunks: Iterable[bytes]) -> Content:
    """Store data as it is. The empty block at its end makes it equal to a stored stream that was copied."""
    for chunk in chunks:
        pieces = (chunk[start : start + _MOST_STORED] for start in range(0, len(chunk), _MOST_STORED))
        yield b"".join(struct.pack("<BHH", 0, len(it), len(it) ^ 0xFFFF) + it for it in pieces), chunk
    yield sparse_run(b""), b""


def sparse_run(data: bytes) -> bytes:
    """Pack tar headers and padding, which are mostly zeros.

    They become one block with the fixed Huffman code, in which only runs of zeros are shortened.
    """
    parts = _ZERO_RUN.split(data)
    codes = (
        _zeros(len(part)) if index % 2 else "".join(map(_LITERALS.__getitem__, part))
        for index, part in enumerate(parts)
    )
    bits = "010" + "".join(codes) + "0000000"
    return int(bits[::-1], 2).to_bytes((len(bits) + 7) // 8, "little") + _alignment(-len(bits) % 8)


@cache
def _zeros(count: int) -> str:
    """Encode zeros as one zero, then a match at distance one for the rest."""
    length = count - 1 - 3
    extra = max(length.bit_length() - 3, 0)
    symbol = 257 + 4 * extra + (length >> extra)
    code = f"{symbol - 256:07b}" if symbol < 280 else f"{0xC0 + symbol - 280:08b}"
    return _LITERALS[0] + code + f"{length:08b}"[::-1][:extra] + "00000"


def _alignment(spare_bits: int) -> bytes:
    """Return an empty stored block, whose three bits of header start in the last byte's zeroed spare bits."""
    return b"" if spare_bits == 0 else b"\0" * (spare_bits < 3) + b"\0\0\xff\xff"


def copied_run(source: IO[bytes], read_size: int = CHUNK) -> Content:
    """Copy the stream at the position of `source` as a run, and leave the position at the stream's end.

    That takes clearing the bit that marks its last block, and filling its last byte.
    """
    start = source.tell()
    held, passed = bytearray(), 0
    with BlockInflater(read_size) as inflater:
        while inflater.end is None:
            source.seek(start + passed + len(held))
            if not (data := source.read(read_size)):
                raise BadStream("its compressed data ends early")
            held += data
            for plain, _ in inflater.feed(data, by_block=False):
                if plain:
                    yield b"", plain
            # Any block before this one was not the last, and so has no mark.
            byte, bit = divmod(inflater.block_start, 8)
            if passed <= byte < passed + len(held):
                held[byte - passed] &= ~(1 << bit)
            # The next block may start in the last byte that was read.
            ready = inflater.consumed - 1 - passed
            yield bytes(held[:ready]), b""
            del held[:ready]
            passed += ready
    spare_bits = -inflater.end % 8
    source.seek(start + inflater.consumed)
    yield bytes([held[0] & 0xFF >> spare_bits]) + _alignment(spare_bits), b""
