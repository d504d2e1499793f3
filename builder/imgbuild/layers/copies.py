"""Copied files as a layer, made on the host."""

import hashlib
import marshal
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Sequence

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
    info = tarfile.TarInfo(member.path[1:])
    info.mode, info.uid, info.gid, info.mtime = stat.S_IMODE(member.mode), member.uid, member.gid, mtime
    if not stat.S_ISREG(member.mode):
        info.type, info.linkname = (
            tarfile.DIRTYPE if stat.S_ISDIR(member.mode) else tarfile.SYMTYPE,
            member.digest,
        )
        yield header_bytes(info)
        return
    digest, size = hashlib.sha256(), 0
    try:
        with open(member.source, "rb", buffering=0) as stream:
            info.size = os.fstat(stream.fileno()).st_size
            yield header_bytes(info)
            for chunk in read_chunks(stream, 1 << 16):
                digest.update(chunk)
                size += len(chunk)
                yield chunk
    except FileNotFoundError:
        raise FileChanged from None
    if (digest.hexdigest(), size) != (member.digest, info.size):
        raise FileChanged
    yield bytes(-size % tarfile.BLOCKSIZE)
