"""Merging spliced layers, still without a compressor."""

import csv
import io
import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace

from imgbuild.engine.jobs import require_whole
from imgbuild.errors import Refused
from imgbuild.layers import splice, venv
from imgbuild.layers.joining import joined_layer
from imgbuild.layers.unpacked import Unpacked
from imgbuild.oci import Layer, Store

_RECORD = re.compile(rf"{venv.SITE_PACKAGES}/[^/]+\.dist-info/RECORD")
_BYTECODE = re.compile(r"/__pycache__/([^/]*)\.[^./]+\.pyc$")


def group_layers(store: Store, layers: Iterable[Layer], unpacked: Unpacked | None = None) -> Layer:
    """Merge wheel and bytecode layers into one, with the files that they give when stacked in this order."""
    members = list(layers)
    key = group_key(layer.diff_id for layer in members)
    if cached := splice.recall_spliced(store, key):
        return cached
    require_whole(store, members)
    blobs = [store.path(joined_layer(store, layer).blob.digest) for layer in members]
    files = (file for blob in blobs for file in splice.read_spliced(blob))
    try:
        return splice.write_spliced(store, key, files, unpacked)
    except splice.PathClash as error:
        raise Refused(
            f"two packages cannot be installed together: {error}",
            "Remove one of the packages that install that path.",
        ) from error


def group_key(diff_ids: Iterable[str]) -> splice.Key:
    return splice.Key("group", " ".join(diff_ids))


def split_group(store: Store, group: Layer) -> None:
    """Take a merged layer apart, by each wheel's RECORD.

    The pieces are remembered by diff ID. One that lost a file to a later wheel gets an ID that nobody seeks.
    """
    files = {file.path: file for file in splice.read_spliced(store.path(group.blob.digest))}
    compiled = {_BYTECODE.sub(r"/\1.py", path): it for path, it in files.items() if _BYTECODE.search(path)}
    for record in [file for path, file in files.items() if _RECORD.fullmatch(path)]:
        rows = csv.reader(io.StringIO(b"".join(plain for _, plain in record.content()).decode(), newline=""))
        paths = [venv.real_path(posixpath.normpath(f"{venv.SITE_PACKAGES}/{row[0]}")) for row in rows if row]
        own = [files[path] for path in paths if path in files]
        for members in ([*own, replace(record, last=True)], [compiled[it] for it in paths if it in compiled]):
            splice.write_spliced(store, None, members)
