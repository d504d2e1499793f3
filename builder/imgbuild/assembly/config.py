"""Image configs: adding layers, settings and fixed times to an image in the store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from imgbuild.base import SOURCE_LABEL
from imgbuild.base.dates import created_at, timestamp
from imgbuild.errors import BadInput
from imgbuild.oci import Image, Store
from imgbuild.oci.model import Json
from imgbuild.recipe.part import Step

# An engine's record of the container that it built in differs on every run.
_VOLATILE = ("Image", "Hostname", "ArgsEscaped")
_ENGINE_LABEL = "io.buildah.version"


def source_date_epoch() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH", "")
    if text and not (text.isascii() and text.isdigit() and len(text) <= 11):
        raise BadInput(f"SOURCE_DATE_EPOCH is {text!r}", "Set it to a whole number of seconds since 1970.")
    return int(text) if text else None


def lasting(config: Json) -> Json:
    """Drop what an engine's config says about the build."""
    labels = {name: it for name, it in (config.get("Labels") or {}).items() if name != _ENGINE_LABEL}
    return {name: it for name, it in (config | {"Labels": labels}).items() if it and name not in _VOLATILE}


def stage_on(store: Store, parent: Image, steps: Sequence[Step], config: Json, epoch: int) -> Image:
    """Make a stage of the layers and settings that an engine gave, with none of the engine's own words."""
    settings = {"created": timestamp(epoch), "config": lasting(config)}
    return stacked(store, replace(parent, settings=parent.settings | settings), steps)


def without_label(store: Store, image: Image, name: str) -> Image:
    """Return `image` as if the instruction that set this label had not been there."""
    labels = {label: value for label, value in image.labels.items() if label != name}
    history = [
        entry
        for entry in image.settings["history"]
        if not (entry.get("empty_layer") and f"LABEL {name}=" in entry.get("created_by", ""))
    ]
    config = {**image.settings["config"], "Labels": labels}
    return store.put_image({**image.settings, "config": config, "history": history}, image.layers)


def stacked(store: Store, image: Image, steps: Sequence[Step]) -> Image:
    created = timestamp(created_at(image.settings))
    history = image.settings.get("history") or [{"created": created} for _ in image.layers]
    added = [{"created": created, "created_by": f"imgbuild: {what}"} for what, _ in steps]
    layers = [*image.layers, *(layer for _, layer in steps)]
    return store.put_image({**image.settings, "history": [*history, *added]}, layers)


def finished(store: Store, image: Image, config: Json, labels: Mapping[str, str], epoch: int) -> Image:
    """Give `image` its final settings, in a config that says nothing of when or where it was written."""
    created = timestamp(epoch)
    config = lasting(config)
    config["Labels"] = {
        SOURCE_LABEL: "pull",
        **config.get("Labels", {}),
        "org.opencontainers.image.created": created,
        **labels,
    }
    if config["Labels"][SOURCE_LABEL] == "bootstrap":
        # The lock's digest is that of the image which the bootstrapped base stands in for.
        config["Labels"].pop("org.opencontainers.image.base.digest", None)
    history = [
        {**entry, "created": timestamp(min(created_at(entry), epoch))} for entry in image.settings["history"]
    ]
    platform: Json = {
        key: image.settings[key] for key in ("os", "architecture", "variant") if key in image.settings
    }
    return store.put_image(
        {**platform, "created": created, "config": config, "history": history}, image.layers
    )
