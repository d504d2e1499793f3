"""Makes every layer one gzip member, with no compressor and no change to its diff ID.

Some readers stop after the first member without a word. Under SOCI before 0.14 the rest then reads as zeros.
The streams are joined as in zlib's example gzjoin.c.
"""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from typing import IO

from isal import isal_zlib

from imgbuild.host import deflate, progress
from imgbuild.host.deflate import BadStream
from imgbuild.host.files import read_chunks
from imgbuild.oci.model import LAYER_GZIP, LAYER_TAR, LAYER_ZSTD, Image, Layer
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.oci.tars import GZIP_MAGIC, GZIP_TYPES

_START = struct.Struct("<4sI")
_SKIPPED_FRAME = struct.pack("<II", 0x184D2A50, 0)
_HAS_CRC, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 2, 4, 8, 16
# Most members are a tar header or a small file.
_READ_SIZE = 1 << 15
_ANNOUNCED_FROM = 50_000_000


def put_runs(store: Store, runs: deflate.Content) -> Layer:
    """Store a tar that is given as runs."""
    diff = hashlib.sha256()

    def chunks() -> Iterator[bytes]:
        for packed, plain in deflate.gzip_member(runs):
            diff.update(plain)
            yield packed

    layer = Layer(store.put(LAYER_GZIP, chunks()), f"sha256:{diff.hexdigest()}")
    note_joined(store, layer)
    return layer


def note_joined(store: Store, layer: Layer) -> None:
    store.remember(_key(layer), layer)


def joined_image(store: Store, image: Image) -> Image:
    """Return the image under the same ID, with each layer as one member."""
    layers = tuple(joined_layer(store, layer) for layer in image.layers)
    return image if layers == image.layers else store.put_config(store.read(image.config), layers)


def joined_layer(store: Store, layer: Layer) -> Layer:
    """Return the layer as one gzip member. Each blob is examined once."""
    if known := store.recall(_key(layer)) if layer.blob.media_type in GZIP_TYPES else layer:
        return known
    try:
        with store.path(layer.blob.digest).open("rb") as source:
            joined = layer if _is_one_member(source) else _join(store, layer, source)
    except (BadStream, isal_zlib.error) as error:  # type: ignore[misc]
        store.evict(layer.blob.digest)
        raise DamagedLayer from error
    store.remember(_key(layer), joined)
    return joined


def with_another_digest(store: Store, layer: Layer) -> Layer:
    """Return the same stream with a later time in its gzip header, or with a frame that zstd skips."""
    with store.path(layer.blob.digest).open("rb") as source:
        if layer.blob.media_type == LAYER_TAR:
            return put_runs(store, deflate.stored_run(read_chunks(source)))
        if layer.is_zstd:
            return Layer(store.put(LAYER_ZSTD, chain(read_chunks(source), [_SKIPPED_FRAME])), layer.diff_id)
        start, seconds = _START.unpack(source.read(_START.size))
        blob = store.put(LAYER_GZIP, chain([_START.pack(start, seconds + 1)], read_chunks(source)))
    return Layer(blob, layer.diff_id)


def is_known_to_be_split(store: Store, layer: Layer) -> bool:
    """Tell whether this cache has joined that blob. It need not hold the blob any more."""
    return store.recall(_key(layer)) not in (None, layer)


def _key(layer: Layer) -> str:
    return f"joined {layer.blob.digest}"


def _is_one_member(source: IO[bytes]) -> bool:
    inflater = isal_zlib.decompressobj(31)
    while not inflater.eof:
        data = inflater.unconsumed_tail or source.read(_READ_SIZE)
        if not inflater.decompress(data, deflate.CHUNK) and not data and not inflater.eof:
            raise BadStream("it ends early")
    return not (inflater.unused_data + source.read(2)).startswith(GZIP_MAGIC)


def _join(store: Store, layer: Layer, source: IO[bytes]) -> Layer:
    def runs() -> deflate.Content:
        source.seek(0)
        while _skip_header(source):
            yield from deflate.copied_run(source, _READ_SIZE)
            source.read(deflate.GZIP_TRAILER.size)

    title = f"Joining a layer of {progress.format_size(layer.blob.size)} into one gzip member"
    with progress.step(title) if layer.blob.size >= _ANNOUNCED_FROM else nullcontext():
        joined = put_runs(store, runs())
    if joined.diff_id != layer.diff_id:
        store.evict(joined.blob.digest)
        raise BadStream("it does not match its diff ID")
    store.remember(joined.diff_id, joined, preferred=True)
    return joined


def _skip_header(source: IO[bytes]) -> bool:
    """Move to a member's stream, and return whether there is another member."""
    header = source.read(len(deflate.GZIP_HEADER))
    if len(header) < len(deflate.GZIP_HEADER) or not header.startswith(GZIP_MAGIC):
        return False
    flags = header[3]
    if flags & _HAS_EXTRA:
        source.read(*struct.unpack("<H", source.read(2).ljust(2)))
    for text in (_HAS_NAME, _HAS_COMMENT):
        while flags & text and source.read(1).strip(b"\0"):
            pass
    source.read(2 if flags & _HAS_CRC else 0)
    return True
