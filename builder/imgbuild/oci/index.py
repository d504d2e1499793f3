"""A layout's index.json, as a map from names to manifests."""

import json
from collections.abc import Mapping
from pathlib import Path

from imgbuild.files import MALFORMED, write_atomic
from imgbuild.oci import model
from imgbuild.oci.layout_files import index_json
from imgbuild.oci.manifests import parse_descriptor
from imgbuild.oci.model import Descriptor


def read_index(root: Path) -> dict[str, Descriptor]:
    """Read a layout's names.

    A damaged index names nothing. Its images are then put together again from the layers.
    """
    try:
        entries = json.loads((root / "index.json").read_bytes())["manifests"]
        return {entry["annotations"][model.REF_NAME]: parse_descriptor(entry) for entry in entries}
    except (FileNotFoundError, *MALFORMED):
        return {}


def write_index(root: Path, names: Mapping[str, Descriptor]) -> None:
    entries = [{**blob.to_json(), "annotations": {model.REF_NAME: name}} for name, blob in names.items()]
    write_atomic(root / "index.json", index_json(entries))
