"""Keeps an image from holding one layer twice, which stops GKE from streaming it."""

import tarfile
from itertools import chain

from imgbuild import oci
from imgbuild.files import read_chunks
from imgbuild.oci import Image, Layer, Store
from imgbuild.oci.codecs import inflated


def without_repeats(store: Store, image: Image) -> Image:
    """Give each later copy of a layer another diff ID, and leave the files as they are."""
    layers: dict[str, Layer] = {}
    for layer in image.layers:
        while layer.diff_id in layers:
            layer = _padded(store, layer)
        layers[layer.diff_id] = layer
    distinct = tuple(layers.values())
    return image if distinct == image.layers else store.put_image(image.settings, distinct)


def is_empty(store: Store, layer: Layer) -> bool:
    with oci.read_layer(store, layer) as archive:
        return archive.next() is None


def _padded(store: Store, layer: Layer) -> Layer:
    """Append zeros to a layer's tar, which changes its digest and nothing else."""
    key = f"padded {layer.diff_id}"
    if cached := store.recall(key):
        return cached
    with store.path(layer.blob.digest).open("rb") as blob:
        padded = store.put_tar(chain(read_chunks(inflated(blob)), [bytes(2 * tarfile.BLOCKSIZE)]))
    store.remember(key, padded)
    return padded
