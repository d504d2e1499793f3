"""Recognises, inflates and compresses layers. Only plain tars and gzip can be read."""

import hashlib
import io
from collections.abc import Iterable, Iterator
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
