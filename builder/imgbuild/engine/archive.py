"""The tar stream that `load` takes and `save` gives."""

import hashlib
import json
import posixpath
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from isal import igzip

from imgbuild.errors import SurroundingsError
from imgbuild.files import scratch_dir
from imgbuild.oci import model
from imgbuild.oci.model import Image, Json, Layer, canonical_json
from imgbuild.oci.store import Store

CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
_LARGEST_DOCUMENT = 4 << 20


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(CHUNK), b"")


def layout_index(image: Image, annotations: Json) -> bytes:
    entry = {**image.manifest.to_json(), "annotations": annotations}
    return canonical_json({"schemaVersion": 2, "manifests": [entry]})


def write_archive(
    store: Store, image: Image, tag: str, layers: Iterable[Layer], advance: Callable[[int], None]
) -> Iterator[bytes]:
    """An archive that is both an OCI layout and Docker's older format, with the blobs of `layers` alone."""
    legacy = {
        "Config": _blob_name(image.id),
        "RepoTags": [tag],
        "Layers": [_blob_name(layer.blob.digest) for layer in image.layers],
    }
    documents = {
        "oci-layout": b'{"imageLayoutVersion":"1.0.0"}',
        "index.json": layout_index(image, {"io.containerd.image.name": tag, model.REF_NAME: tag}),
        "manifest.json": canonical_json([legacy]),
        _blob_name(image.manifest.digest): store.path(image.manifest.digest).read_bytes(),
        _blob_name(image.id): store.path(image.id).read_bytes(),
    }
    for name, data in documents.items():
        yield from _member(name, len(data), [data])
    for blob in dict.fromkeys(layer.blob for layer in layers):
        with store.path(blob.digest).open("rb") as stream:
            for chunk in _member(_blob_name(blob.digest), blob.size, chunks_of(stream)):
                yield chunk
                advance(len(chunk))
    yield bytes(2 * tarfile.BLOCKSIZE)


def read_archive(stream: IO[bytes], store: Store, diff_ids: Collection[str]) -> Image:
    """Copy a saved image with these layers into `store`."""
    raise NotImplementedError


def keep_layer(store: Store, path: Path) -> Layer:
    with path.open("rb") as stream:
        return store.put_tar(chunks_of(stream))


def _blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _member(name: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    header = tarfile.TarInfo(name)
    header.size = size
    yield header.tobuf()
    yield from chunks
    if size % tarfile.BLOCKSIZE:
        yield bytes(-size % tarfile.BLOCKSIZE)
