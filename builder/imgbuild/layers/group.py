"""Merging spliced layers, still without a compressor."""

from collections.abc import Iterable

from imgbuild.engine.jobs import require_whole
from imgbuild.errors import Refused
from imgbuild.layers import splice
from imgbuild.layers.joining import joined_layer
from imgbuild.oci import Layer, Store


def group_layers(store: Store, layers: Iterable[Layer]) -> Layer:
    """Merge wheel and bytecode layers into one, with the files that they give when stacked in this order."""
    members = list(layers)
    key = splice.Key("group", " ".join(layer.diff_id for layer in members))
    if cached := splice.recall_spliced(store, key):
        return cached
    require_whole(store, members)
    blobs = [store.path(joined_layer(store, layer).blob.digest) for layer in members]
    files = (file for blob in blobs for file in splice.read_spliced(blob))
    try:
        return splice.write_spliced(store, key, files)
    except splice.PathClash as error:
        raise Refused(
            f"two packages cannot be installed together: {error}",
            "Remove one of the packages that install that path.",
        ) from error
