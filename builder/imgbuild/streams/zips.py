"""A zip member as a DEFLATE run, without compressing it again."""

import struct
import zipfile
from typing import IO

from imgbuild.streams import deflate
from imgbuild.streams.blocks import BadStream
from imgbuild.streams.deflate import Content

_LOCAL_HEADER = struct.Struct("<4s22xHH")


def zip_content(archive: zipfile.ZipFile, raw: IO[bytes], member: zipfile.ZipInfo) -> Content:
    """Yield a zip member as a DEFLATE run.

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
        yield from deflate.stored_run(iter(lambda: stream.read(deflate.CHUNK), b""))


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
    yield from deflate.copied_run(raw, min(member.compress_size, deflate.CHUNK))
    if raw.tell() > start + member.compress_size:
        raise BadStream("its compressed data ends early")
    if raw.tell() < start + member.compress_size:
        raise BadStream("other bytes follow its compressed data")
