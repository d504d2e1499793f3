"""Copied files as a layer, made on the host."""

import hashlib
import marshal
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Sequence
from functools import cache

from imgbuild.files import read_chunks
from imgbuild.layers.splice import header_bytes
from imgbuild.oci import Layer, Store, note_confined
from imgbuild.recipe.placement import Member

_FORMAT = 1
_BATCH = 1 << 18


class FileChanged(Exception):
    """A file is no longer what it was when the image's record was made."""


def copy_key(members: Sequence[Member], mtime: int) -> str:
    described = marshal.dumps([member[:5] for member in members], 2)
    return f"copy {_FORMAT} {mtime} {hashlib.sha256(described).hexdigest()}"


def copy_layer(store: Store, members: Sequence[Member], mtime: int) -> Layer:
    def batches() -> Iterator[bytes]:
        batch = bytearray()
        for member in members:
            for chunk in _chunks(member, mtime):
                batch += chunk
                if len(batch) > _BATCH:
                    yield bytes(batch)
                    batch.clear()
        yield bytes(batch + bytes(2 * tarfile.BLOCKSIZE))

    layer = store.put_tar(batches())
    note_confined(store, layer, posixpath.commonpath([it.path for it in members if it.source] or ["/"]))
    store.remember(copy_key(members, mtime), layer)
    return layer


def _chunks(member: Member, mtime: int) -> Iterator[bytes]:
    if not stat.S_ISREG(member.mode):
        info = _info(member.path[1:], member.mode, member.uid, member.gid, mtime)
        info.type = tarfile.DIRTYPE if stat.S_ISDIR(member.mode) else tarfile.SYMTYPE
        info.linkname = member.digest
        yield header_bytes(info)
        return
    digest, size = hashlib.sha256(), 0
    try:
        with open(member.source, "rb", buffering=0) as stream:
            expected = os.fstat(stream.fileno()).st_size
            yield file_header(member, expected, mtime)
            for chunk in read_chunks(stream, 1 << 16):
                digest.update(chunk)
                size += len(chunk)
                yield chunk
    except FileNotFoundError:
        raise FileChanged from None
    if (digest.hexdigest(), size) != (member.digest, expected):
        raise FileChanged
    yield bytes(-size % tarfile.BLOCKSIZE)


def file_header(member: Member, size: int, mtime: int) -> bytes:
    """Return what tarfile would, which takes longer over a header than a small file takes to read."""
    name, blank = member.path[1:], _blank_header(member.mode, member.uid, member.gid, mtime)
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11 or blank is None:
        return header_bytes(_info(name, member.mode, member.uid, member.gid, mtime, size))
    (header, rest), encoded, digits = blank, name.encode(), b"%011o" % size
    checksum = b"%06o" % (rest + sum(encoded) + sum(digits))
    return b"".join((encoded, header[len(encoded) : 124], digits, header[135:148], checksum, header[154:]))


@cache
def _blank_header(mode: int, uid: int, gid: int, mtime: int) -> tuple[bytes, int] | None:
    """Return the header of a file with no name, and its checksum without the size. None if it needs pax."""
    header = header_bytes(_info("", mode, uid, gid, mtime))
    return (header, int(header[148:154], 8) - sum(header[124:135])) if len(header) == 512 else None


def _info(name: str, mode: int, uid: int, gid: int, mtime: int, size: int = 0) -> tarfile.TarInfo:
    info = tarfile.TarInfo(name)
    info.mode, info.uid, info.gid, info.mtime, info.size = stat.S_IMODE(mode), uid, gid, mtime, size
    return info
