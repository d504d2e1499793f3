"""Just enough of DEFLATE (RFC 1951) and gzip (RFC 1952) to write both without a compressor.

A compressor's output varies with its version and with the CPU. All but `packed_run` is fixed for ever.

A *run* is a series of blocks that ends on a byte and does not end the stream, so runs can follow one another.
"""

import ctypes
import re
import struct
import zipfile
from collections.abc import Iterable, Iterator
from functools import cache
from typing import IO, Self

from isal import isal_zlib
from zlib_ng import zlib_ng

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
_LOCAL_HEADER = struct.Struct("<4s22xHH")

_ZLIB = ctypes.CDLL(zlib_ng.__file__)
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


class BlockInflater:
    """Inflates one stream and finds where its blocks end, to the bit. Positions count from its start.

    Only zlib's Z_BLOCK mode tells that, and no Python binding offers it, so this calls zlib-ng directly.
    """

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


def packed_run(chunks: Iterable[bytes]) -> Content:
    """Compress data that has lost its own stream. These bytes alone may differ between machines."""
    deflater = isal_zlib.compressobj(2, isal_zlib.DEFLATED, _RAW)
    for chunk in chunks:
        yield deflater.compress(chunk), chunk
    yield deflater.flush(isal_zlib.Z_SYNC_FLUSH), b""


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


def zip_content(archive: zipfile.ZipFile, raw: IO[bytes], member: zipfile.ZipInfo) -> Content:
    """Yield a zip member as a run, without compressing it again.

    `raw` is the archive's file. Sizes come from the central directory, which has them in every case.
    """
    size = 0
    deflated = member.compress_type == zipfile.ZIP_DEFLATED
    for packed, plain in _copied(raw, member) if deflated else _unpacked(archive, member):
        size += len(plain)
        if size > member.file_size:
            break
        yield packed, plain
    if size != member.file_size:
        raise BadStream("its size is not the one that the archive states")


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Content:
    with archive.open(member) as stream:
        yield from stored_run(iter(lambda: stream.read(CHUNK), b""))


def _copied(raw: IO[bytes], member: zipfile.ZipInfo) -> Content:
    if member.header_offset < 0:
        raise BadStream("its local header is missing")
    raw.seek(member.header_offset)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(
        raw.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    )
    if magic != b"PK\x03\x04":
        raise BadStream("its local header is missing")
    if member.compress_size == 0:
        return
    start = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    raw.seek(start)
    yield from copied_run(raw, min(member.compress_size, CHUNK))
    if raw.tell() > start + member.compress_size:
        raise BadStream("its compressed data ends early")
    if raw.tell() < start + member.compress_size:
        raise BadStream("other bytes follow its compressed data")
