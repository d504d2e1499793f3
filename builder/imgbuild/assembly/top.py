"""The layers that are written on the whole image: the wiring, and the spec's own steps."""

import json
import time
from collections.abc import Callable
from functools import cached_property

from imgbuild import layers
from imgbuild.assembly.repeats import is_empty
from imgbuild.assembly.workspace import Workspace
from imgbuild.files import Json
from imgbuild.oci import Layer
from imgbuild.oci.model import digest_of
from imgbuild.recipe.part import Draft

Made = tuple[list[Layer], Json]
"""Layers, and what else came of making them."""


class Top:
    def __init__(self, work: Workspace) -> None:
        self._work, self._store = work, work.store

    def key(self, below: Draft, inputs: list[str]) -> str:
        assert below.start
        beneath = [below.start.id, *(step.layer.diff_id for step in below.steps)]
        return f"on top {digest_of(json.dumps([beneath, self._work.file_time(below), inputs]).encode())}"

    def cached(self, key: str, *, is_a_step: bool, newer_than: float) -> Made | None:
        """A step's layers come only from the image as last built, so that dropping it runs them again."""
        note = self._store.read_note(key)
        if not note or note.get("time", 0) < newer_than:
            return None
        if self._last_layers and self._last_layers.keys() >= set(note["layers"]):
            return [self._last_layers[diff_id] for diff_id in note["layers"]], note["config"]
        if not is_a_step and all(known := list(map(self._store.recall, note["layers"]))):
            return list(filter(None, known)), note["config"]
        return None

    def make(self, key: str, below: Draft, make: Callable[[], Made], *, may_take: bool) -> Made:
        """Take the layers from the spec's release, or else make them and clamp their times."""
        taker, store, made_at = self._work.taker, self._store, 0.0
        if taken := taker.on_top(key) if taker and may_take else None:
            made, config = taken
        else:
            raw, config = make()
            clamped = (layers.normalise_layer(store, layer, self._work.file_time(below)) for layer in raw)
            made, made_at = [layer for layer in clamped if not is_empty(store, layer)], time.time()
        facts = {"layers": [layer.diff_id for layer in made], "config": config, "time": made_at}
        store.write_note(key, (made or [below.steps[-1].layer])[-1].blob, facts)
        return made, config

    @cached_property
    def _last_layers(self) -> dict[str, Layer]:
        image = self._store.get(self._work.recipe.tag)
        return {layer.diff_id: layer for layer in image.layers} if image else {}
