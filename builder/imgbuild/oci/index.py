"""A layout's index.json, as a map from names to manifests."""

import json
from collections.abc import Mapping
from pathlib import Path

from imgbuild.files import write_atomic
from imgbuild.oci import model
from imgbuild.oci.blobs import DIGEST
from imgbuild.oci.model import Descriptor, Json, canonical_json

LAYOUT_MARKER = b'{"imageLayoutVersion":"1.0.0"}'
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of the wrong shape raises."""


def checked_descriptor(value: Json) -> Descriptor:
    blob = Descriptor.from_json(value)
    if not DIGEST.fullmatch(blob.digest):
        raise ValueError(f"bad digest {blob.digest!r}")
    return blob


def read_index(root: Path) -> dict[str, Descriptor]:
    """A damaged index names nothing. Its images are then put together again from the layers."""
    try:
        entries = json.loads((root / "index.json").read_bytes())["manifests"]
        return {entry["annotations"][model.REF_NAME]: checked_descriptor(entry) for entry in entries}
    except (FileNotFoundError, *MALFORMED):
        return {}


def write_index(root: Path, names: Mapping[str, Descriptor]) -> None:
    entries = [{**blob.to_json(), "annotations": {model.REF_NAME: name}} for name, blob in names.items()]
    write_index_entries(root, entries)


def write_index_entries(root: Path, entries: list[Json]) -> None:
    index = {"schemaVersion": 2, "mediaType": model.INDEX, "manifests": entries}
    write_atomic(root / "index.json", canonical_json(index))
