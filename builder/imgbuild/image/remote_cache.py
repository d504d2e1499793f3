"""Copies layers, and the notes that go with them, from published images into the cache.

Each method is only an attempt. What the cache still lacks afterwards is built.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Lock, RLock
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.fetch.binaries import Scan, store_scan
from imgbuild.host import progress
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.image import splice
from imgbuild.image.bootstrap import created_at
from imgbuild.image.bytecode import bytecode_key
from imgbuild.image.splice import group_key, split_group
from imgbuild.image.wheels import wheel_key
from imgbuild.lock import Wheel
from imgbuild.oci.joining import note_joined
from imgbuild.oci.model import Descriptor, Image, Layer, parse_descriptor
from imgbuild.oci.reference import Reference, candidate_tag
from imgbuild.oci.repository import Repository, read_images
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import pull_layer
from imgbuild.spec.model import Spec

# An image's record of which input gave each of its layers, by which another machine can take them.
#
# The record is a blob of its own. The image's last line of history has its digest, so the image's signature
# covers it.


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


# The images in a repository from which a build may take layers.


_MOST_IMAGES = 64
# Attachments, signatures, and the immutable tags of past releases.
_NOT_A_NAME = re.compile(r"sha256-.*|.*-[0-9a-f]{12}")

Check = Callable[[Repository, str], str | None]
"""Says why the manifest with this digest is not to be trusted, if it is not."""


@dataclass(frozen=True)
class Release:
    reference: Reference
    """With its tag, and the digest that the tag named."""
    image: Image
    origins: Origins


class Releases:
    """Reads a repository only as far as a build needs. Nothing that goes wrong there fails the build."""

    def __init__(self, repository: Repository, spec: Spec, platform: str, check: Check) -> None:
        self.repository = repository
        self._spec, self._platform, self._check = spec, platform, check
        self._read: dict[str, Release | None] = {}
        self._trusted: dict[str, bool] = {}
        self._others: list[str] | None = None
        self._answers = True
        self._lock = RLock()

    def own(self, wanted: Callable[[Release], object]) -> Iterator[Release]:
        """Yield the spec's release, then its staged candidate, if they are wanted and trusted."""
        return self._among([self._spec.name, candidate_tag(self._spec.name)], wanted)

    def all(self, wanted: Callable[[Release], object]) -> Iterator[Release]:
        """Yield those, then the other images'. The spec's own come first, since its hosts have them."""
        yield from self.own(wanted)
        yield from self._among(self._other_tags(), wanted)

    def _among(self, tags: list[str], wanted: Callable[[Release], object]) -> Iterator[Release]:
        for tag in tags:
            with self._lock:
                if tag not in self._read:
                    self._read[tag] = self._release(tag)
                release = self._read[tag]
                usable = release and wanted(release) and self._is_trusted(release)
            if release and usable:
                yield release

    def _other_tags(self) -> list[str]:
        with self._lock:
            if self._others is None:
                names = []
                with suppress(SurroundingsError):
                    names = self.repository.list_tags() if self._answers else []
                ancestors = [it.name for it in self._spec.ancestors]
                names = [it for it in names if it not in self._read and not _NOT_A_NAME.fullmatch(it)]
                names.sort(key=lambda name: (name not in ancestors, name.startswith("_"), name))
                self._others = names[:_MOST_IMAGES]
                found = self.repository.in_parallel(self._release, self._others)
                self._read.update(zip(self._others, found, strict=True))
            return self._others

    def _release(self, tag: str) -> Release | None:
        repository = self.repository
        try:
            top = repository.get_manifest(tag) if self._answers else None
        except SurroundingsError as error:
            self._answers = False
            progress.warn(f"taking nothing more from {repository.reference}: {error}")
            return None
        try:
            image = read_images(repository, top, self._platform)[0].image if top else None
            if not (top and image and (blob := origins_blob(image))):
                return None
            origins = Origins.model_validate_json(repository.read_blob(blob))
        except BadInput:
            return None  # Another platform's image, or no image at all.
        except (ImgbuildError, ValueError) as error:
            reason = (
                error.message if isinstance(error, ImgbuildError) else "its record of layers is malformed"
            )
            progress.warn(f"taking nothing from {repository.reference}:{tag}: {reason}")
            return None
        place = repository.reference
        return Release(Reference(place.registry, place.repository, tag, top.digest), image, origins)

    def _is_trusted(self, release: Release) -> bool:
        digest, tag = str(release.reference.digest), release.reference.tag
        if digest not in self._trusted:
            if objection := self._check(self.repository, digest):
                progress.warn(f"taking nothing from {self.repository.reference}:{tag}: {objection}")
            self._trusted[digest] = not objection
        return self._trusted[digest]


class Taker:
    def __init__(self, store: Store, releases: Releases) -> None:
        self._store, self.releases = store, releases
        self._locks: defaultdict[str, Lock] = defaultdict(Lock)
        self._failed: set[str] = set()
        self._split: set[str] = set()
        self._taken: dict[Layer, Reference] = {}

    def stage(self, tag: str) -> Image | None:
        """Take a base or a stage."""
        for release in self.releases.all(lambda it: tag in it.origins.stages):
            if image := self._stage(release, tag):
                return image
        return None

    def newer_stages(self) -> None:
        """Replace the cache's stages where the spec's release has later packages, lest it be taken back."""
        for release in self.releases.own(lambda _: True):
            for tag, config in release.origins.stages.items():
                if (own := self._store.get(tag)) and created_at(own.settings) < stage_of(config)[1]:
                    self._stage(release, tag)
            break

    def layer(self, key: str) -> Layer | None:
        for release in self.releases.all(lambda it: key in it.origins.layers):
            if layer := self._layer(release, release.origins.layers[key]):
                self._store.remember(key, layer)
                return layer
        return None

    def wheel(self, wheel: Wheel, advance: progress.Advance = lambda _: None) -> bool:
        key = wheel_key(wheel)
        for release in self.releases.all(lambda it: key.text() in it.origins.layers):
            diff_id, scan = release.origins.layers[key.text()], release.origins.scans.get(wheel.sha256)
            if scan and (layer := self._layer(release, diff_id)):
                splice.remember_spliced(self._store, key, layer)
                store_scan(wheel, scan)
                advance(wheel.size)
                return True
        return False

    def bytecode(self, python_key: str, source: Layer) -> None:
        key = bytecode_key(python_key, source)
        if layer := self.layer(key.text()):
            splice.remember_spliced(self._store, key, layer)

    def built(self, key: str) -> Wheel | None:
        for release in self.releases.all(lambda it: key in it.origins.built):
            if self.wheel(wheel := release.origins.built[key]):
                return wheel
        return None

    def on_top(self, key: str) -> tuple[list[Layer], Json] | None:
        for release in self.releases.own(lambda it: key in it.origins.on_top):
            note = release.origins.on_top[key]
            if (layers := self._layers(release, note.layers)) is not None:
                return layers, note.config
        return None

    def report(self) -> None:
        for reference in dict.fromkeys(self._taken.values()):
            sizes = [layer.blob.size for layer, source in self._taken.items() if source == reference]
            what = f"{len(sizes)} layer{'s' * (len(sizes) > 1)} ({progress.format_size(sum(sizes))})"
            progress.say(f"Took {what} from {reference.name}:{reference.tag}.")
        self._taken.clear()

    def _stage(self, release: Release, tag: str) -> Image | None:
        config = release.origins.stages[tag]
        if (layers := self._layers(release, stage_of(config)[0])) is None:
            return None
        image = self._store.put_config(config.encode(), layers)
        self._store.tag(tag, image)
        return image

    def _layers(self, release: Release, diff_ids: Sequence[str]) -> list[Layer] | None:
        layers = [self._layer(release, diff_id) for diff_id in diff_ids]
        return None if None in layers else list(filter(None, layers))

    def _layer(self, release: Release, diff_id: str) -> Layer | None:
        """Get one of the image's layers, or a member of one that is merged."""
        groups = release.origins.groups
        if (group := next((it for it in groups if diff_id in groups[it] and it != diff_id), None)) is None:
            return self._download(release, diff_id)
        if not self._store.recall(diff_id) and (merged := self._download(release, group)):
            with self._locks[group]:
                if group not in self._split:
                    self._split.add(group)
                    splice.remember_spliced(self._store, group_key(groups[group]), merged)
                    split_group(self._store, merged)
        return self._store.recall(diff_id)

    def _download(self, release: Release, diff_id: str) -> Layer | None:
        layer = next((it for it in release.image.layers if it.diff_id == diff_id), None)
        with self._locks[diff_id]:
            if (held := self._store.recall(diff_id)) or not layer or layer.blob.digest in self._failed:
                return held
            try:
                kept = pull_layer(self.releases.repository, layer, self._store)
            except SurroundingsError as error:
                self._failed.add(layer.blob.digest)
                progress.warn(f"{error.message}; building that layer instead")
                return None
            note_joined(self._store, kept)
            self._taken[kept] = release.reference
            return kept
