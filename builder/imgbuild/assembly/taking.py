"""Copies layers, and the notes that go with them, from published images into the cache.

Each method is only an attempt. What the cache still lacks afterwards is built.
"""

from collections import defaultdict
from collections.abc import Sequence
from threading import Lock

from imgbuild import progress
from imgbuild.assembly.origins import stage_of
from imgbuild.assembly.releases import Release, Releases
from imgbuild.base.dates import created_at
from imgbuild.binaries.scan import store_scan
from imgbuild.errors import SurroundingsError
from imgbuild.files import Json
from imgbuild.layers import splice
from imgbuild.layers.bytecode import bytecode_key
from imgbuild.layers.group import group_key, split_group
from imgbuild.layers.joining import note_joined
from imgbuild.layers.wheel import wheel_key
from imgbuild.lock.model import Wheel
from imgbuild.oci import Image, Layer, Store
from imgbuild.oci.reference import Reference
from imgbuild.registry.images import pull_layer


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
