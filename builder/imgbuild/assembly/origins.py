"""An image's record of which input gave each of its layers, by which another machine can take them.

The record is a blob of its own. The image's last line of history has its digest, so the image's signature
covers it.
"""

import json
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from imgbuild.base.dates import created_at
from imgbuild.binaries.scan import Scan
from imgbuild.files import MALFORMED, Json, canonical_json
from imgbuild.lock.model import Wheel
from imgbuild.oci import Descriptor, Image, Store
from imgbuild.oci.manifests import parse_descriptor

MEDIA_TYPE = "application/vnd.imgbuild.layers.v1+json"
_HISTORY = "imgbuild: the record of its layers"


class OnTop(BaseModel):
    layers: list[str]
    config: Json


def stage_of(config: str) -> tuple[list[str], int]:
    """Return the diff IDs and the date in a stage's config."""
    try:
        settings = json.loads(config)
        return list(map(str, settings["rootfs"]["diff_ids"])), created_at(settings)
    except MALFORMED:
        raise ValueError("not an image config") from None


class Origins(BaseModel):
    """Layers are named by diff ID, since their compression may differ from one machine to the next."""

    inputs: str = ""
    """A digest of all that the image was made from, but for the OS packages."""
    stages: dict[str, Annotated[str, AfterValidator(lambda config: stage_of(config) and config)]] = {}
    """The config of the base and of each stage, by its tag in the cache."""
    layers: dict[str, str] = {}
    """By their keys in the cache."""
    groups: dict[str, list[str]] = {}
    """The members of each merged layer."""
    scans: dict[str, Scan] = {}
    """By each wheel's hash."""
    built: dict[str, Wheel] = {}
    """By the key of the build from source."""
    on_top: dict[str, OnTop] = {}
    """The notes of the wiring and the steps, by their keys."""


def with_origins(store: Store, image: Image, origins: Origins) -> tuple[Image, Descriptor]:
    """Return the image with that line of history, for `finished` to write, and the record's blob."""
    blob = store.put(MEDIA_TYPE, [canonical_json(origins.model_dump(mode="json"))])
    line = {"created_by": _HISTORY, "comment": canonical_json(blob.to_json()).decode(), "empty_layer": True}
    history = [*image.settings["history"], {"created": image.settings.get("created"), **line}]
    return replace(image, settings={**image.settings, "history": history}), blob


def origins_blob(image: Image) -> Descriptor | None:
    """Find an image's own record. A child inherits its parent's line, but not as its last."""
    try:
        last = image.settings["history"][-1]
        blob = parse_descriptor(json.loads(last["comment"]))
        return blob if (last["created_by"], blob.media_type) == (_HISTORY, MEDIA_TYPE) else None
    except MALFORMED:
        return None
