"""Writes tars, and recognises, inflates and compresses layers. Only plain tars and gzip can be read."""

import hashlib
import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, cast

from isal import igzip, igzip_lib, isal_zlib

from imgbuild.host.files import read_chunks
from imgbuild.oci import model

GZIP_TYPES = (model.LAYER_GZIP, "application/vnd.docker.image.rootfs.diff.tar.gzip")
TAR_TYPES = ("application/vnd.oci.image.layer.v1.tar", "application/vnd.docker.image.rootfs.diff.tar")
GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

BAD_GZIP = cast(tuple[type[Exception], ...], (igzip_lib.IsalError, igzip.BadGzipFile, EOFError))
"""What reading a damaged layer raises."""

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)

TarEntry = tuple[tarfile.TarInfo, Iterable[bytes]]
"""A header, and as many bytes as it announces."""


def header(
    name: str,
    *,
    kind: bytes = tarfile.REGTYPE,
    mode: int = 0o644,
    size: int = 0,
    mtime: int = 0,
    owner: tuple[int, int] = (0, 0),
    link: str = "",
) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name.lstrip("/"))
    member.type, member.mode, member.size, member.mtime, member.linkname = kind, mode, size, mtime, link
    member.uid, member.gid = owner
    return member


def header_bytes(member: tarfile.TarInfo, *, compact: bool = False) -> bytes:
    """Encode a header as pax or, if `compact`, as ustar wherever that can hold it.

    Half of a large wheel's paths pass 100 bytes. ustar holds them in one block, where pax takes three.
    """
    if compact and not member.pax_headers:
        with suppress(ValueError):
            return member.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def file_entry(name: str, content: bytes | Path, mode: int = 0o644) -> TarEntry:
    """Describe a file of root's. One on the disk is opened only when its turn comes."""
    if isinstance(content, bytes):
        return header(name, mode=mode, size=len(content)), [content]
    return header(name, mode=mode, size=content.stat().st_size), _content_of(content)


def tree_entries(root: Path, name: str) -> Iterator[TarEntry]:
    """Describe a file or a whole folder of the host as root's, with its modes, times and links."""
    # It remembers inodes, and so finds the hard links.
    describer = tarfile.TarFile(fileobj=io.BytesIO(), mode="w")

    def entries(path: Path, name: str) -> Iterator[TarEntry]:
        member = describer.gettarinfo(path, name)
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        yield member, _content_of(path) if member.isreg() else ()
        for child in sorted(path.iterdir()) if member.isdir() else ():
            yield from entries(child, f"{name}/{child.name}")

    return entries(root, name)


def _content_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        yield from read_chunks(stream)


def tar_chunks(entries: Iterable[TarEntry], *, compact: bool = False) -> Iterator[bytes]:
    """Yield a tar piece by piece. No piece is empty, which would end a chunked upload."""
    for member, content in entries:
        yield header_bytes(member, compact=compact)
        yield from filter(None, chain(content, [padding(member.size)]))
    yield END_OF_TAR


def write_tar(path: Path, entries: Iterable[TarEntry]) -> None:
    with path.open("wb") as stream:
        stream.writelines(tar_chunks(entries))


def write_parcel(path: Path, folder: str, files: Mapping[str, bytes | Path]) -> None:
    """Write the tar that puts files into a folder at a container's root."""
    write_tar(path, (file_entry(f"{folder}/{name}", content) for name, content in files.items()))


def is_gzip(stream: io.BufferedReader) -> bool:
    return stream.peek(2).startswith(GZIP_MAGIC)


def is_zstd(stream: io.BufferedReader) -> bool:
    return stream.peek(4).startswith(_ZSTD_MAGIC)


def inflated(stream: io.BufferedReader) -> IO[bytes]:
    """Open a layer's tar. Unlike tarfile's own stream, this reads on past the first gzip member."""
    return igzip.open(stream) if is_gzip(stream) else stream  # type: ignore[no-untyped-call]


def diff_id_of(path: Path) -> str:
    sha = hashlib.sha256()
    with path.open("rb") as stream:
        for chunk in read_chunks(inflated(stream)):
            sha.update(chunk)
    return f"sha256:{sha.hexdigest()}"


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Compress a stream into one gzip member."""
    deflater = isal_zlib.compressobj(3, isal_zlib.DEFLATED, 31)
    for chunk in chunks:
        yield deflater.compress(chunk)
    yield deflater.flush()
