"""The same layer as gzip and as zstd. Its diff ID stays, and so does the ID of an image that holds it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import zstandard
from filelock import FileLock

from imgbuild.host import progress
from imgbuild.host.cache import Folder, require_free_space
from imgbuild.host.files import Json, read_chunks
from imgbuild.host.tasks import CORES, check_stopped, run_tasks, stop_event
from imgbuild.oci.model import LAYER_GZIP, LAYER_TAR, LAYER_ZSTD, Descriptor, Image, Layer
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.oci.tars import BAD_LAYER, compressed, inflated

Compression = Literal["gzip", "zstd", "both"]

# docs/measurements.md has the choice. With one thread, one release of zstd gives the same bytes everywhere.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    compression_level=3, window_log=22, enable_ldm=True, write_checksum=True, threads=0
)
_ANNOUNCED_FROM = 20_000_000

Elsewhere = Callable[[Descriptor], bool]
"""Tells whether a blob is already where it is wanted, so that the store need not have it."""


def form_names(compression: Compression) -> tuple[str, ...]:
    """gzip comes first, since a client that knows nothing of zstd takes the first image that fits."""
    return ("gzip", "zstd") if compression == "both" else (compression,)


def compression_of(images: Iterable[Image]) -> Compression:
    names = {form.compression for image in images for form in image.forms}
    return "both" if len(names) > 1 else "zstd" if "zstd" in names else "gzip"


def describe_forms(images: Iterable[Image]) -> list[Json]:
    return [
        {
            "platform": it.platform,
            "compression": it.compression,
            "digest": it.manifest.digest,
            "size": it.size,
        }
        for image in images
        for it in image.forms
    ]


def in_gzip(store: Store, image: Image) -> Image:
    """Return the image with no zstd layer."""
    return _converted(store, image, "gzip", lambda it: _held_gzip(store, it), lambda it: _gzip(store, it))


def in_zstd(store: Store, image: Image, elsewhere: Elsewhere = lambda blob: False) -> Image:
    """Return the image with no gzip layer. Plain ones hold weights, which do not compress."""

    def held(layer: Layer) -> Layer | None:
        return _held_zstd(store, layer, elsewhere)

    return _converted(store, image, "zstd", held, lambda it: zstd_layer(store, it))


def _converted(
    store: Store,
    image: Image,
    name: str,
    held: Callable[[Layer], Layer | None],
    make: Callable[[Layer], Layer],
) -> Image:
    found = {layer: held(layer) for layer in image.layers}
    if lacking := sorted((it for it in found if not found[it]), key=lambda it: -it.blob.size):
        size = sum(layer.blob.size for layer in lacking)
        require_free_space(store.root, size)
        title = f"Compressing {len(lacking)} layer{'s' * (len(lacking) > 1)} with {name}"
        with progress.step(title) if size >= _ANNOUNCED_FROM else nullcontext():
            found.update(zip(lacking, run_tasks(make, lacking, CORES, patience=None), strict=True))
    layers = tuple(found[layer] or layer for layer in image.layers)
    if layers == image.layers:
        return replace(image, twins=())
    return store.put_config(store.read(image.config), layers)


def zstd_layer(store: Store, layer: Layer, elsewhere: Elsewhere = lambda blob: False) -> Layer:
    """Return a layer's zstd form, which is made only once, whichever thread or process asks."""
    lock = FileLock(Folder.LOCKS.path() / f"zstd-{layer.diff_id[7:23]}")
    with lock.acquire(cancel_check=stop_event().is_set):
        if held := _held_zstd(store, layer, elsewhere):
            return held
        blob = store.put(LAYER_ZSTD, _zstd_frame(_tar(store, layer)))
        _note_zstd(store, layer, blob)
    return Layer(blob, layer.diff_id)


def note_twins(store: Store, image: Image, held: Iterable[Layer]) -> None:
    """Remember the zstd blobs that a published image has for these layers, which then need not be made."""
    blobs = {it.diff_id: it.blob for twin in image.twins for it in twin.layers if it.is_zstd}
    for layer in held:
        if layer.diff_id in blobs and not store.read_note(_zstd_key(layer)):
            _note_zstd(store, layer, blobs[layer.diff_id])


def _note_zstd(store: Store, layer: Layer, blob: Descriptor) -> None:
    """The note lasts as long as the layer, since a registry may have the blob that `prune` has taken."""
    store.write_note(_zstd_key(layer), layer.blob, {"zstd": blob.to_json()})


def _zstd_key(layer: Layer) -> str:
    return f"zstd {layer.diff_id}"


def _held_zstd(store: Store, layer: Layer, elsewhere: Elsewhere) -> Layer | None:
    if layer.blob.media_type in (LAYER_ZSTD, LAYER_TAR):
        return layer
    note = store.read_note(_zstd_key(layer))
    blob = Descriptor.from_json(note["zstd"]) if note else None
    return Layer(blob, layer.diff_id) if blob and (store.has(blob) or elsewhere(blob)) else None


def _zstd_frame(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj()
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


def _held_gzip(store: Store, layer: Layer) -> Layer | None:
    if not layer.is_zstd:
        return layer
    held = map(store.recall, (layer.diff_id, f"gzip {layer.diff_id}"))
    return next((it for it in held if it and not it.is_zstd), None)


def _gzip(store: Store, layer: Layer) -> Layer:
    made = Layer(store.put(LAYER_GZIP, compressed(_tar(store, layer))), layer.diff_id)
    store.remember(f"gzip {layer.diff_id}", made)
    _note_zstd(store, made, layer.blob)
    return made


def _tar(store: Store, layer: Layer) -> Iterator[bytes]:
    """Each form has a checksum, so that damage does not pass into the other under a valid digest."""
    if not store.has(layer.blob):
        raise DamagedLayer
    try:
        with store.path(layer.blob.digest).open("rb") as blob:
            for chunk in read_chunks(inflated(blob)):
                check_stopped()
                yield chunk
    except BAD_LAYER as error:
        store.evict(layer.blob.digest)
        raise DamagedLayer from error
