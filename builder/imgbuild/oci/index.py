"""A layout's index.json, which may list other programs' images too."""

import json
from contextlib import suppress
from pathlib import Path

from imgbuild.files import MALFORMED, write_atomic
from imgbuild.oci import model
from imgbuild.oci.layout_files import index_json
from imgbuild.oci.manifests import parse_descriptor
from imgbuild.oci.model import Descriptor, Json


def index_entries(root: Path) -> list[Json]:
    """A damaged index lists nothing. Its images are then put together again from the layers."""
    try:
        return [dict(entry) for entry in json.loads((root / "index.json").read_bytes())["manifests"]]
    except (FileNotFoundError, *MALFORMED):
        return []


def entry_name(entry: Json) -> str:
    with suppress(*MALFORMED):
        return str(entry["annotations"][model.REF_NAME])
    return ""


def read_index(root: Path) -> dict[str, Descriptor]:
    names = {}
    for entry in filter(entry_name, index_entries(root)):
        with suppress(*MALFORMED):
            names[entry_name(entry)] = parse_descriptor(entry)
    return names


def set_name(root: Path, name: str, manifest: Descriptor | None) -> None:
    """Move or remove one name, and leave the other entries as they are."""
    if read_index(root).get(name) != manifest:
        own = [{**manifest.to_json(), "annotations": {model.REF_NAME: name}}] if manifest else []
        others = [entry for entry in index_entries(root) if entry_name(entry) != name]
        write_atomic(root / "index.json", index_json([*others, *own]))
