"""Parses descriptors and manifests, wherever they come from. A wrong shape raises one of MALFORMED."""

import json
from collections.abc import Callable

from imgbuild.oci.model import Descriptor, Image, Json, Layer
from imgbuild.oci.reference import DIGEST


def parse_descriptor(entry: Json) -> Descriptor:
    """Read a descriptor, and check it, since its digest becomes a path or a URL."""
    blob = Descriptor.from_json(entry)
    if not (
        DIGEST.fullmatch(blob.digest) and isinstance(blob.size, int) and isinstance(blob.media_type, str)
    ):
        raise ValueError(f"not a sha256 descriptor: {blob.digest!r}")
    return blob


def parse_image(manifest: Descriptor, content: Json, read: Callable[[Descriptor], bytes]) -> Image:
    """Put an image together from its manifest's content, and the config that `read` gives."""
    config = parse_descriptor(content["config"])
    settings = json.loads(read(config))
    pairs = zip(content["layers"], settings["rootfs"]["diff_ids"], strict=True)
    layers = tuple(Layer(parse_descriptor(blob), diff_id) for blob, diff_id in pairs)
    if not all(DIGEST.fullmatch(layer.diff_id) for layer in layers):
        raise ValueError("not an image config")
    return Image(manifest, config, settings, layers)
