"""Takes layers from published images, in place of making them.

Each image has a record of which input gave each of its layers. That is a blob of its own, whose digest is in
the image's last line of history, so the image's signature covers it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from threading import Lock, RLock
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel

from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.fetch.binaries import Scan, store_scan
from imgbuild.host import progress
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.image.splice import group_key, remember_spliced, split_group
from imgbuild.image.stacking import created_at
from imgbuild.image.wheels import wheel_key
from imgbuild.lock import Wheel
from imgbuild.oci.compression import note_twins
from imgbuild.oci.joining import note_joined
from imgbuild.oci.model import Descriptor, Image, Layer, parse_descriptor
from imgbuild.oci.reference import Reference, candidate_tag
from imgbuild.oci.repository import Repository, read_images
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import pull_layer
from imgbuild.spec.model import Spec

MEDIA_TYPE = "application/vnd.imgbuild.layers.v1+json"
_HISTORY = "imgbuild: the record of its layers"
_MOST_IMAGES = 64
# Attachments, signatures, and the immutable tags of past releases.
_NOT_A_NAME = re.compile(r"sha256-.*|.*-[0-9a-f]{12}")
Check = Callable[[Repository, str], str | None]
"""Says why the manifest with this digest is not to be trusted, if it is not."""


class OnTop(BaseModel):
    layers: list[str]
    config: Json


def _stage_of(config: str) -> tuple[list[str], int]:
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
    stages: dict[str, Annotated[str, AfterValidator(lambda config: _stage_of(config) and config)]] = {}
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

    def diff_ids(self, key: str) -> list[str] | None:
        """Return the layers that a key of the cache names, if the image has them."""
        match key.split(" "):
            case [tag] if tag in self.stages:
                return _stage_of(self.stages[tag])[0]
            case ["on", "top", _] if key in self.on_top:
                return self.on_top[key].layers
            case ["wheel", _, sha256] if key in self.layers and sha256 in self.scans:
                return [self.layers[key]]
            case ["conda" | "bytecode" | "model", *_] if key in self.layers:
                return [self.layers[key]]
        return None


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


@dataclass(frozen=True)
class Published:
    reference: Reference
    """With its tag, and the digest that the tag named."""
    image: Image
    origins: Origins


class Releases:
    """Reads a repository only as far as a build needs. Nothing that goes wrong there fails the build."""

    def __init__(self, repository: Repository, spec: Spec, platform: str, check: Check) -> None:
        self.repository = repository
        self._spec, self._platform, self._check = spec, platform, check
        self._read: dict[str, Published | None] = {}
        self._trusted: dict[str, bool] = {}
        self._others: list[str] | None = None
        self._answers = True
        self._lock = RLock()

    def own(self, wanted: Callable[[Published], object]) -> Iterator[Published]:
        """Yield the spec's release, then its staged candidate, if they are wanted and trusted."""
        return self._among([self._spec.name, candidate_tag(self._spec.name)], wanted)

    def all(self, wanted: Callable[[Published], object]) -> Iterator[Published]:
        """Yield those, then the other images'. The spec's own come first, since its hosts have them."""
        yield from self.own(wanted)
        yield from self._among(self._other_tags(), wanted)

    def _among(self, tags: list[str], wanted: Callable[[Published], object]) -> Iterator[Published]:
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

    def _release(self, tag: str) -> Published | None:
        repository = self.repository
        try:
            top = repository.get_manifest(tag) if self._answers else None
        except SurroundingsError as error:
            self._answers = False
            progress.warn(f"taking nothing more from {repository.reference}: {error}")
            return None
        try:
            image = read_images(repository, top, self._platform)[0] if top else None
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
        return Published(Reference(place.registry, place.repository, tag, top.digest), image, origins)

    def _is_trusted(self, release: Published) -> bool:
        digest, tag = str(release.reference.digest), release.reference.tag
        if digest not in self._trusted:
            if objection := self._check(self.repository, digest):
                progress.warn(f"taking nothing from {self.repository.reference}:{tag}: {objection}")
            self._trusted[digest] = not objection
        return self._trusted[digest]


class Taken(NamedTuple):
    key: str
    layers: list[Layer]
    origins: Origins
    """The record that named them."""


class RemoteCache:
    """Copies layers into the store. Each call is only an attempt: what is still lacking is built."""

    def __init__(self, store: Store, releases: Releases) -> None:
        self._store, self.releases = store, releases
        self._locks: defaultdict[str, Lock] = defaultdict(Lock)
        self._failed: set[str] = set()
        self._split: set[str] = set()
        self._taken: dict[Layer, Reference] = {}

    def take(self, *keys: str) -> Taken | None:
        """Download the layers of the first key that a published image has. A package's is remembered."""
        for key in keys:
            # What is written on the whole image can only be the spec's own.
            among = self.releases.own if key.startswith("on top ") else self.releases.all
            for release in among(lambda it: it.origins.diff_ids(key) is not None):  # noqa: B023
                if taken := self._take(release, key):
                    return taken
        return None

    def take_wheel(self, wheel: Wheel) -> bool:
        """Take a wheel's layer, and the scan of its binaries."""
        if taken := self.take(wheel_key(wheel)):
            store_scan(wheel.sha256, taken.origins.scans[wheel.sha256])
        return taken is not None

    def take_newer_stage(self, tags: Sequence[str]) -> Taken | None:
        """Take a stage that the spec's release has with later packages, lest an update be taken back."""
        if release := next(self.releases.own(lambda _: True), None):
            for tag in filter(release.origins.stages.__contains__, tags):
                own = self._store.get(tag)
                if own and created_at(own.settings) < _stage_of(release.origins.stages[tag])[1]:
                    return self._take(release, tag)
        return None

    def report(self) -> None:
        for reference in dict.fromkeys(self._taken.values()):
            sizes = [layer.blob.size for layer, source in self._taken.items() if source == reference]
            what = f"{len(sizes)} layer{'s' * (len(sizes) > 1)} ({progress.format_size(sum(sizes))})"
            progress.say(f"Took {what} from {reference.name}:{reference.tag}.")
        self._taken.clear()

    def _take(self, release: Published, key: str) -> Taken | None:
        found = [self._layer(release, diff_id) for diff_id in release.origins.diff_ids(key) or ()]
        layers = list(filter(None, found))
        if layers != found:
            return None
        if key.startswith(("conda ", "model ")):
            self._store.remember(key, layers[0])
        elif key.startswith(("wheel ", "bytecode ")):
            remember_spliced(self._store, key, layers[0])
        return Taken(key, layers, release.origins)

    def _layer(self, release: Published, diff_id: str) -> Layer | None:
        """Get one of the image's layers, or a member of one that is merged."""
        groups = release.origins.groups
        if (group := next((it for it in groups if diff_id in groups[it] and it != diff_id), None)) is None:
            return self._download(release, diff_id)
        if not self._store.recall(diff_id) and (merged := self._download(release, group)):
            with self._locks[group]:
                if group not in self._split:
                    self._split.add(group)
                    remember_spliced(self._store, group_key(groups[group]), merged)
                    split_group(self._store, merged)
        return self._store.recall(diff_id)

    def _download(self, release: Published, diff_id: str) -> Layer | None:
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
            note_twins(self._store, release.image, [kept])
            self._taken[kept] = release.reference
            return kept
