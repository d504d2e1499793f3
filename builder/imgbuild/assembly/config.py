"""Image configs: adding layers, settings and fixed times to an image in the store."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from imgbuild.base import SOURCE_LABEL
from imgbuild.errors import BadInput
from imgbuild.oci import Image, Store
from imgbuild.oci.model import Json
from imgbuild.recipe.part import Step

# An engine's record of the container that it built in differs on every run.
_VOLATILE = ("Image", "Hostname", "ArgsEscaped")


def source_date_epoch() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH", "")
    if text and not (text.isascii() and text.isdigit() and len(text) <= 11):
        raise BadInput(f"SOURCE_DATE_EPOCH is {text!r}", "Set it to a whole number of seconds since 1970.")
    return int(text) if text else None


def created_at(settings: Json) -> int:
    return int(datetime.fromisoformat(settings.get("created") or _timestamp(0)).timestamp())


def age_in_days(image: Image) -> int:
    return (int(datetime.now(UTC).timestamp()) - created_at(image.settings)) // 86400


def dated(store: Store, image: Image, seconds: int) -> Image:
    return store.put_image({**image.settings, "created": _timestamp(seconds)}, image.layers)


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
    created = _timestamp(created_at(image.settings))
    history = image.settings.get("history") or [{"created": created} for _ in image.layers]
    added = [{"created": created, "created_by": f"imgbuild: {what}"} for what, _ in steps]
    layers = [*image.layers, *(layer for _, layer in steps)]
    return store.put_image({**image.settings, "history": [*history, *added]}, layers)


def finished(store: Store, image: Image, config: Json, labels: Mapping[str, str], epoch: int) -> Image:
    """Give `image` its final settings, in a config that says nothing of when or where it was written."""
    created = _timestamp(epoch)
    config = {name: value for name, value in config.items() if value and name not in _VOLATILE}
    config["Labels"] = {
        SOURCE_LABEL: "pull",
        **config["Labels"],
        "org.opencontainers.image.created": created,
        **labels,
    }
    if config["Labels"][SOURCE_LABEL] == "bootstrap":
        # The lock's digest is that of the image which the bootstrapped base stands in for.
        config["Labels"].pop("org.opencontainers.image.base.digest", None)
    history = [
        {**entry, "created": _timestamp(min(created_at(entry), epoch))} for entry in image.settings["history"]
    ]
    platform: Json = {
        key: image.settings[key] for key in ("os", "architecture", "variant") if key in image.settings
    }
    return store.put_image(
        {**platform, "created": created, "config": config, "history": history}, image.layers
    )


def _timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
