"""Merging spliced layers, still without a compressor."""

from collections.abc import Iterable

from imgbuild.errors import Refused
from imgbuild.layers import splice
from imgbuild.oci import Layer, Store


def group_layers(store: Store, layers: Iterable[Layer]) -> Layer:
    """One layer with the files that wheel and bytecode `layers` give when they are stacked in this order."""
    digests = [layer.blob.digest for layer in layers]
    key = f"group {splice.FORMAT} {' '.join(digests)}"
    if cached := splice.recall_spliced(store, key):
        return cached
    files = (file for digest in digests for file in splice.read_spliced(store.path(digest)))
    try:
        return splice.write_spliced(store, key, files)
    except splice.PathClash as error:
        raise Refused(
            f"two packages cannot be installed together: {error}",
            "Remove one of the packages that install that path.",
        ) from error
