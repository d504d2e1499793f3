"""Gives a recipe's parts their layers: from the cache alone, or by making what it lacks."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NoReturn, TypeVar

from imgbuild import fetch, layers, progress
from imgbuild.assembly.conda import cached_conda_layer, conda_layer
from imgbuild.assembly.repeats import is_empty
from imgbuild.assembly.scripts import run_script
from imgbuild.assembly.sources import build_wheel, cached_wheel
from imgbuild.assembly.stages import build_section, build_stage, cached_stage
from imgbuild.assembly.wheels import splice_wheels
from imgbuild.assembly.workspace import Workspace
from imgbuild.base.source import base_image, cached_base
from imgbuild.binaries.check import check_binaries
from imgbuild.binaries.scan import is_scanned
from imgbuild.engine.jobs import DamagedLayer
from imgbuild.files import Json
from imgbuild.layers.copies import copy_key, copy_layer
from imgbuild.lock.model import CondaPackage, Wheel
from imgbuild.oci import Descriptor, Image, Layer
from imgbuild.oci.model import digest_of
from imgbuild.recipe.folders import Files, entries_digest, files_digest
from imgbuild.recipe.part import Draft
from imgbuild.recipe.parts.steps import Steps
from imgbuild.recipe.parts.wiring import Wiring
from imgbuild.recipe.placement import Member
from imgbuild.recipe.sources import SourceBuild
from imgbuild.tasks import run_tasks, stop_event

T = TypeVar("T")


class NotCached(Exception):
    """A job that may make nothing has come to something that must be made."""


class NeedsSnapshot(Exception):
    """The engine must be given the copied files, and they could change while it reads them."""


class BuildJob:
    """Carries out `recipe.part.Job` with the cache and an engine."""

    def __init__(
        self, work: Workspace, *, may_make: bool = True, while_waiting: Callable[[], bool] | None = None
    ) -> None:
        self._work, self._store = work, work.store
        self._may_make, self._while_waiting = may_make, while_waiting
        self._is_builder = work.recipe.builds is not None
        """A builder runs once, and so goes without bytecode. What it lacks is no fault of the image's."""
        self.copies = 0
        """How many of the last layers are copied files that were packed on the host."""
        self.used: set[Descriptor] = set()
        """The blobs without which the next build would have to make something again."""

    def dockerfile(self, name: str) -> str:
        return self._work.context.sections[name]

    def fetch_wheels(self, wheels: Sequence[Wheel]) -> None:
        splice_wheels(self._work, wheels, self._while_waiting)
        if not self._is_builder:
            check_binaries(self._work.recipe.spec, self._work.recipe.stack)

    def fetch_archives(self, builds: Sequence[SourceBuild]) -> None:
        work = self._work
        if sources := [build.source for build in self._unbuilt(builds)]:
            fetch.fetch_files(sources, work.recipe.spec, offline=work.offline, settings=work.indexes)

    def equip_builders(self, builds: Sequence[SourceBuild]) -> None:
        for build in self._unbuilt(builds) if self._may_make else ():
            fetch_parts(self._work.for_builder(build))

    def built_wheels(self, builds: Sequence[SourceBuild]) -> list[Wheel]:
        work, recipe = self._work, self._work.recipe
        wheels = [
            cached_wheel(work, build)
            or self._make(partial(build_wheel, work, build, partial(load_builder, work, build)))
            for build in builds
        ]
        if wheels and not self._is_builder:
            whole = recipe.stack.model_copy(update={"wheels": (*recipe.stack.wheels, *wheels)})
            if all(map(is_scanned, whole.wheels)):
                check_binaries(recipe.spec, whole)
            else:
                self._make(_vanished)
        return wheels

    def _unbuilt(self, builds: Sequence[SourceBuild]) -> list[SourceBuild]:
        return [build for build in builds if not cached_wheel(self._work, build)]

    def base(self) -> Image:
        work, base, platform = self._work, self._work.recipe.lock.base, self._work.recipe.platform

        def make() -> Image:
            return base_image(
                base, platform, work.store, work.engine, offline=work.offline, settings=work.settings
            )

        return self._image(cached_base(base, platform, work.store, work.settings) or self._make(make))

    def conda(self, role: str, packages: Sequence[CondaPackage]) -> Layer:
        cached = cached_conda_layer(self._store, role, packages)
        return self._layer(cached or self._make(lambda: conda_layer(self._work, role, packages)))

    def stage(self, name: str, title: str, below: Draft) -> Image:
        parent = self._work.stacked(below)
        cached = cached_stage(self._work, parent, name)
        return self._image(cached or self._make(lambda: build_stage(self._work, parent, name, title)))

    def compile_bytecode(self, wheels: Sequence[Wheel], below: Draft) -> None:
        if not self._may_make or self._is_builder:
            return
        spliced = {wheel: layer for wheel in wheels if (layer := layers.spliced(self._store, wheel))}
        if layers.cached_bytecode(self._store, self._python, spliced) is None:
            engine, python_image = self._work.engine, self._work.load(self._work.image_of(below))

            def compile_all(_: None) -> None:
                layers.bytecode_layers(self._store, engine, python_image, self._python, spliced, stop_event())

            run_tasks(compile_all, [None], 1, while_waiting=self._while_waiting, patience=None)

    def wheel_layers(self, wheel: Wheel) -> Iterator[Layer]:
        layer = layers.spliced(self._store, wheel) or self._make(_vanished)
        yield self._layer(layer)
        if self._is_builder:
            return
        bytecode = layers.cached_bytecode(self._store, self._python, {wheel: layer})
        yield from map(self._layer, (self._make(_vanished) if bytecode is None else bytecode).values())

    def merged(self, members: Sequence[Layer]) -> Layer:
        return self._layer(layers.group_layers(self._store, members))

    def script(self, title: str, files: Files, arguments: Sequence[str], below: Draft) -> Layer:
        def make() -> tuple[list[Layer], Json]:
            reference = self._work.load(self._work.image_of(below))
            with progress.step(title):
                return [run_script(self._work, reference, title, files, arguments)[0]], {}

        return self._on_top(below, [files_digest(files), *arguments], make)[0][0]

    def preparation(self, files: Files, arguments: Sequence[str], below: Draft) -> tuple[list[Layer], Json]:
        def make() -> tuple[list[Layer], Json]:
            reference, title = (
                self._work.load(self._work.image_of(below)),
                "Preparing the user and the folders",
            )
            with progress.step(title):
                layer, output = run_script(self._work, reference, title, files, arguments)
            return [layer], json.loads(output)

        layers, facts = self._on_top(below, [files_digest(files), *arguments], make, is_a_step=False)
        return list(map(self._layer, layers)), facts

    def copy(self, members: Sequence[Member], below: Draft) -> Layer:
        mtime, self.copies = self._work.file_time(below), self.copies + 1
        cached = self._store.recall(copy_key(members, mtime))
        return cached or self._make(lambda: copy_layer(self._store, members, mtime))

    def steps(self, name: str, below: Draft) -> tuple[list[Layer], Json]:
        def make() -> tuple[list[Layer], Json]:
            if self._work.recipe.spec.copy and not self._work.recipe.snapshot:
                raise NeedsSnapshot
            parent = self._work.image_of(below)
            with progress.step("Running the spec's own steps"):
                built = build_section(self._work, parent, name, below.start)
            return list(built.layers[len(parent.layers) :]), built.settings["config"]

        tools = files_digest(self._work.context.under("tools/"))
        return self._on_top(
            below, [self.dockerfile(name), tools, entries_digest(self._work.recipe.copied)], make
        )

    def _on_top(
        self,
        below: Draft,
        inputs: list[str],
        make: Callable[[], tuple[list[Layer], Json]],
        *,
        is_a_step: bool = True,
    ) -> tuple[list[Layer], Json]:
        """Recall or make layers that are written on the whole image, with their times clamped.

        A step's layers are taken only from the image as last built, so that dropping it runs the steps again.
        """
        assert below.start
        file_time = self._work.file_time(below)
        beneath = [below.start.id, *(step.layer.diff_id for step in below.steps)]
        key = f"on top {digest_of(json.dumps([beneath, file_time, inputs]).encode())}"
        note = self._store.read_note(key)
        if note and self._last_layers and self._last_layers.keys() >= set(note["layers"]):
            return [self._last_layers[diff_id] for diff_id in note["layers"]], note["config"]
        if note and not is_a_step and all(known := list(map(self._store.recall, note["layers"]))):
            return list(filter(None, known)), note["config"]
        raw, config = self._make(make)
        clamped = (layers.normalise_layer(self._store, layer, file_time) for layer in raw)
        made = [layer for layer in clamped if not is_empty(self._store, layer)]
        facts = {"layers": [layer.diff_id for layer in made], "config": config}
        self._store.write_note(key, (made or [below.steps[-1].layer])[-1].blob, facts)
        return made, config

    @cached_property
    def _last_layers(self) -> dict[str, Layer]:
        image = self._store.get(self._work.recipe.tag)
        return {layer.diff_id: layer for layer in image.layers} if image else {}

    @property
    def _python(self) -> str:
        """Bytecode is the same across a minor version's patch releases, and across bases."""
        return f"cpython {self._work.recipe.stack.python}"

    def _make(self, make: Callable[[], T]) -> T:
        if not self._may_make:
            raise NotCached
        return make()

    def _image(self, image: Image) -> Image:
        self.used.update(image.blobs)
        return image

    def _layer(self, layer: Layer) -> Layer:
        self.used.add(layer.blob)
        return layer


def _vanished() -> NoReturn:
    raise DamagedLayer


def cached_prefix(work: Workspace) -> tuple[Draft, BuildJob, list[str]]:
    """Add the recipe's parts for as long as the cache has them. The names are of the parts that are whole."""
    draft, job, whole = Draft(), BuildJob(work, may_make=False), []
    with suppress(NotCached):
        for part in work.recipe.parts:
            part.add_to(draft, job)
            whole.append(part.name)
    return draft, job, whole


def fetch_parts(work: Workspace) -> None:
    """Make the parts that need the network, and no others."""
    draft, job = Draft(), BuildJob(work)
    for part in work.recipe.parts:
        part.fetch(job)
    for part in work.recipe.parts:
        if part.downloads:
            part.add_to(draft, job)


def load_builder(work: Workspace, build: SourceBuild) -> str:
    """Make the image that a source is built in, and return its name in the engine."""
    work = work.for_builder(build)
    draft, job = Draft(), BuildJob(work)
    for part in work.recipe.parts:
        part.fetch(job)
    for part in work.recipe.parts:
        if not isinstance(part, Steps) and (build.is_wired or not isinstance(part, Wiring)):
            part.add_to(draft, job)
    return work.load(work.image_of(draft))
