"""Image configs: adding layers, settings and fixed times to an image in the store.

A base or a stage has two dates. Its config has that of its newest package, so that the same packages give
the same image ID. When the archive was last asked for newer ones is in the cache's record of it.
"""

import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

from imgbuild.errors import BadInput
from imgbuild.host.files import Json, read_chunks
from imgbuild.image.config import PARENT_LABEL
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.reading import member_path, read_layer
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.store import Store
from imgbuild.oci.tars import END_OF_TAR, inflated

SOURCE_LABEL = "imgbuild.base.source"

# dpkg leaves this file the time that it has in its package.
_CHECKSUMS = re.compile(r"/var/lib/dpkg/info/[^/]+\.md5sums")
# An engine's record of the container that it built in differs on every run.
_VOLATILE = ("Image", "Hostname", "ArgsEscaped")
_ENGINE_LABEL = "io.buildah.version"
_DOCKERS_OWN = re.compile(r"^\s*(HEALTHCHECK|SHELL|ONBUILD|MAINTAINER)\b", re.IGNORECASE | re.MULTILINE)
_COMMANDS = re.compile(r"^\s*(SHELL|CMD|ENTRYPOINT)\s+(.*)", re.IGNORECASE | re.MULTILINE)
_DEFAULT_SHELL = ["/bin/sh", "-c"]
_AUTHOR = "author"
"""MAINTAINER's key lies beside an image's config. Between an engine and the store it travels inside."""


class Step(NamedTuple):
    history: str
    layer: Layer


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def created_at(settings: Json) -> int:
    return int(datetime.fromisoformat(settings.get("created") or timestamp(0)).timestamp())


def newest_package(store: Store, layers: Iterable[Layer]) -> int:
    """Return the date of the newest Debian package that these layers install, or 0."""
    times = [0]
    for layer in layers:
        with read_layer(store, layer) as archive:
            times += (int(it.mtime) for it in archive if _CHECKSUMS.fullmatch(member_path(it.name)))
    return max(times)


def note_checked(store: Store, image: Image) -> None:
    update_record(store, image.config, checked=time.time())


def checked_at(store: Store, image: Image) -> float:
    """Return the last time at which the image is known to have had the current packages."""
    return read_record(store, image.id).get("checked") or created_at(image.settings)


def source_date_epoch() -> int | None:
    text = os.environ.get("SOURCE_DATE_EPOCH", "")
    if text and not (text.isascii() and text.isdigit() and len(text) <= 11):
        raise BadInput(f"SOURCE_DATE_EPOCH is {text!r}", "Set it to a whole number of seconds since 1970.")
    return int(text) if text else None


def has_docker_settings(parent: Image, dockerfile: str) -> bool:
    """Tell whether a build inherits or sets something that OCI's own config has no place for."""
    inherited = map((parent.settings.get("config") or {}).get, ("Healthcheck", "Shell", "OnBuild"))
    return any(inherited) or bool(_DOCKERS_OWN.search(dockerfile))


def _apart(image: Image, config: Json) -> Json:
    """Return the lasting config, and the author beside it."""
    config = lasting(config)
    author = config.pop(_AUTHOR, None) or image.settings.get(_AUTHOR)
    return {"config": config} | ({_AUTHOR: author} if author else {})


def lasting(config: Json) -> Json:
    """Drop what an engine's config says about the build."""
    labels = {name: it for name, it in (config.get("Labels") or {}).items() if name != _ENGINE_LABEL}
    return {name: it for name, it in (config | {"Labels": labels}).items() if it and name not in _VOLATILE}


def stage_on(store: Store, parent: Image, steps: Sequence[Step], config: Json, epoch: int) -> Image:
    """Make a stage of the layers and settings that an engine gave, with none of the engine's own words."""
    settings = {"created": timestamp(epoch), **_apart(parent, config)}
    return stacked(store, replace(parent, settings=parent.settings | settings), steps)


def as_built(store: Store, image: Image, parent: Image, dockerfile: str, label: str) -> Image:
    """Return what an engine built as Docker would have, and as if nothing had set this label."""
    labels = {name: value for name, value in image.labels.items() if name != label}
    history = [
        entry
        for entry in image.settings["history"]
        if not (entry.get("empty_layer") and f"LABEL {label}=" in entry.get("created_by", ""))
    ]
    config = {**image.settings["config"], "Labels": labels, _AUTHOR: image.settings.get(_AUTHOR)}
    config["ExposedPorts"] = {port: {} for text in config.get("ExposedPorts") or () for port in _ports(text)}
    for key, shell in _shells(parent, dockerfile).items():
        if (config.get(key) or [])[:2] == _DEFAULT_SHELL:
            config[key] = [*shell, *config[key][2:]]
    return store.put_image({**image.settings, "config": config, "history": history}, image.layers)


def _ports(text: str) -> list[str]:
    """Spell out an EXPOSE as Docker does. Podman keeps it as it was typed."""
    match = re.fullmatch(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?/(\w+)", text.lower())
    if not match:
        return [text]
    return [f"{port}/{match[3]}" for port in range(int(match[1]), int(match[2] or match[1]) + 1)]


def _shells(parent: Image, dockerfile: str) -> dict[str, list[str]]:
    """Return the SHELL of a CMD and an ENTRYPOINT in shell form. Podman gives them /bin/sh regardless."""
    shell, shells = (parent.settings.get("config") or {}).get("Shell") or _DEFAULT_SHELL, {}
    for word, rest in _COMMANDS.findall(re.sub(r"\\[ \t]*\r?\n", "", dockerfile)):
        words = None
        with suppress(ValueError):
            words = json.loads(rest) if rest.startswith("[") else None
        if word.upper() == "SHELL":
            shell = words or shell
        else:
            shells[word.title()] = shell if words is None else _DEFAULT_SHELL
    # One that starts with /bin/sh -c may have been applied already.
    return {key: it for key, it in shells.items() if it[:2] != _DEFAULT_SHELL}


def stacked(store: Store, image: Image, steps: Sequence[Step]) -> Image:
    created = timestamp(created_at(image.settings))
    history = image.settings.get("history") or [{"created": created} for _ in image.layers]
    added = [{"created": created, "created_by": f"imgbuild: {what}"} for what, _ in steps]
    layers = [*image.layers, *(layer for _, layer in steps)]
    return store.put_image({**image.settings, "history": [*history, *added]}, layers)


def finished(store: Store, image: Image, config: Json, labels: Mapping[str, str], epoch: int) -> Image:
    """Give `image` its final settings, in a config that says nothing of when or where it was written."""
    created = timestamp(epoch)
    settings = _apart(image, config)
    config = settings["config"]
    config["Labels"] = {
        SOURCE_LABEL: "pull",
        **config.get("Labels", {}),
        "org.opencontainers.image.created": created,
        **labels,
    }
    if config["Labels"][SOURCE_LABEL] == "bootstrap" and PARENT_LABEL not in config["Labels"]:
        # The lock's digest is that of the image which the bootstrapped base stands in for.
        config["Labels"].pop("org.opencontainers.image.base.digest", None)
    history = [
        {**entry, "created": timestamp(min(created_at(entry), epoch))} for entry in image.settings["history"]
    ]
    platform: Json = {
        key: image.settings[key] for key in ("os", "architecture", "variant") if key in image.settings
    }
    return store.put_image({**platform, "created": created, **settings, "history": history}, image.layers)


def without_repeats(store: Store, image: Image) -> Image:
    """Give each later copy of a layer another diff ID. GKE cannot stream an image that holds one twice."""
    layers: dict[str, Layer] = {}
    for layer in image.layers:
        while layer.diff_id in layers:
            layer = _padded(store, layer)
        layers[layer.diff_id] = layer
    distinct = tuple(layers.values())
    return image if distinct == image.layers else store.put_image(image.settings, distinct)


def is_empty(store: Store, layer: Layer) -> bool:
    with read_layer(store, layer) as archive:
        return archive.next() is None


def _padded(store: Store, layer: Layer) -> Layer:
    """Append zeros to a layer's tar, which changes its digest and nothing else."""
    key = f"padded {layer.diff_id}"
    if cached := store.recall(key):
        return cached
    with store.path(layer.blob.digest).open("rb") as blob:
        padded = store.put_tar(chain(read_chunks(inflated(blob)), [END_OF_TAR]))
    store.remember(key, padded)
    return padded
