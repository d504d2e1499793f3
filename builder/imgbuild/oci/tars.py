"""Writes tars, and recognises, inflates and compresses layers. Plain tars, gzip and zstd can be read."""

import hashlib
import io
import struct
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, cast

import zstandard
from isal import igzip, igzip_lib, isal_zlib

from imgbuild.host.files import file_chunks, read_chunks
from imgbuild.host.tasks import overlapped
from imgbuild.oci import model

GZIP_TYPES = (model.LAYER_GZIP, "application/vnd.docker.image.rootfs.diff.tar.gzip")
TAR_TYPES = (model.LAYER_TAR, "application/vnd.docker.image.rootfs.diff.tar")
LAYER_TYPES = (*GZIP_TYPES, *TAR_TYPES, model.LAYER_ZSTD)
GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

BAD_LAYER = cast(
    tuple[type[Exception], ...], (igzip_lib.IsalError, igzip.BadGzipFile, EOFError, zstandard.ZstdError)
)
"""What reading a damaged layer raises."""

END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
# A header's name, its five numbers, its checksum, its type, no link, and the format's mark.
_USTAR = struct.Struct("100s48s8sc100x8s247x")
_BATCH = 1 << 18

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
            return _plain_header(member) or member.tobuf(tarfile.USTAR_FORMAT, "ascii", "strict")
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _plain_header(member: tarfile.TarInfo) -> bytes | None:
    """Give tarfile's bytes for an ordinary file. It takes as long over one as the rest of a layer does."""
    name = member.name.encode("ascii")
    values = (member.mode, member.uid, member.gid, member.size, int(member.mtime))
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % values
    is_short = len(name) <= tarfile.LENGTH_NAME and len(numbers) == 48 and min(values) >= 0
    if not (is_short and member.isreg()) or member.uname or member.gname:
        return None
    checksum = sum(name + numbers + b" " * 8 + member.type + tarfile.POSIX_MAGIC)
    return _USTAR.pack(name, numbers, b"%06o\0 " % checksum, member.type, tarfile.POSIX_MAGIC)


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def file_entry(name: str, content: bytes | Path, mode: int = 0o644) -> TarEntry:
    """Describe a file of root's. One on the disk is opened only when its turn comes."""
    if isinstance(content, bytes):
        return header(name, mode=mode, size=len(content)), [content]
    return header(name, mode=mode, size=content.stat().st_size), file_chunks(content)


def tree_entries(root: Path, name: str, without: Collection[str] = ()) -> Iterator[TarEntry]:
    """Describe a file or a whole folder of the host as root's, with its modes, times and links.

    What has a name in `without` is left out, at any depth.
    """
    # It remembers inodes, and so finds the hard links.
    describer = tarfile.TarFile(fileobj=io.BytesIO(), mode="w")

    def entries(path: Path, name: str) -> Iterator[TarEntry]:
        member = describer.gettarinfo(path, name)
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        yield member, file_chunks(path) if member.isreg() else ()
        for child in sorted(path.iterdir()) if member.isdir() else ():
            if child.name not in without:
                yield from entries(child, f"{name}/{child.name}")

    return entries(root, name)


def tar_chunks(entries: Iterable[TarEntry], *, compact: bool = False) -> Iterator[bytes]:
    """Yield a tar in large pieces. None is empty, which would end a chunked upload."""
    batch, size = list[bytes](), 0
    for member, content in entries:
        for piece in chain([header_bytes(member, compact=compact)], content, [padding(member.size)]):
            batch.append(piece)
            size += len(piece)
            if size >= _BATCH:
                yield b"".join(batch)
                batch, size = [], 0
    yield b"".join([*batch, END_OF_TAR])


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
    if is_zstd(stream):
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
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
    yield from overlapped(deflater.compress, chunks)
    yield deflater.flush()
