"""The small files that make a folder or an archive of blobs into an image that every engine loads."""

from collections.abc import Sequence

from imgbuild.oci import model
from imgbuild.oci.model import Image, Json, canonical_json

LAYOUT_MARKER = b'{"imageLayoutVersion":"1.0.0"}'
_CONTAINERD_NAME = "io.containerd.image.name"


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def index_json(entries: Sequence[Json]) -> bytes:
    return canonical_json({"schemaVersion": 2, "mediaType": model.INDEX, "manifests": entries})


def layout_files(
    image: Image, name: str, entries: Sequence[Json] = (), docker_entries: Sequence[Json] = ()
) -> dict[str, bytes]:
    """Return the files that list `image` as `name`, after those earlier entries that have other names.

    Docker's classic store reads manifest.json in place of the index.
    """
    own = {**image.manifest.to_json(), "annotations": {model.REF_NAME: name, _CONTAINERD_NAME: name}}
    others = [it for it in entries if it.get("annotations", {}).get(model.REF_NAME) != name]
    layers = [blob_name(layer.blob.digest) for layer in image.layers]
    for_docker = [it for it in docker_entries if name not in (it.get("RepoTags") or [])]
    for_docker.append({"Config": blob_name(image.id), "RepoTags": [name], "Layers": layers})
    return {
        "oci-layout": LAYOUT_MARKER,
        "index.json": index_json([*others, own]),
        "manifest.json": canonical_json(for_docker),
    }
