"""Gives a recipe's parts their layers: from the store, from the remote cache, or by making them."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import TypeVar

from imgbuild.engine.jobs import require_emulator
from imgbuild.fetch.binaries import check_binaries, is_scanned
from imgbuild.fetch.download import fetch_files
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.host.tasks import run_tasks
from imgbuild.image.base import base_image, base_tag, base_tags, cached_base, parent_tag, pull_parent
from imgbuild.image.builders import SourceBuild
from imgbuild.image.bytecode import bytecode_key, cached_bytecode, compile_bytecode
from imgbuild.image.config import user_steps
from imgbuild.image.copies import copy_key, copy_layer, placed_copies
from imgbuild.image.folders import Files, entries_digest, files_digest, json_file
from imgbuild.image.models import ModelLayer, pack_models, warn_of_limits
from imgbuild.image.normalising import normalise_layer
from imgbuild.image.packages import conda_key, conda_layer, splice_wheels
from imgbuild.image.parts import REPLACING_COMMAND, WIRING_COMMAND
from imgbuild.image.recipe import Part, Recipe
from imgbuild.image.remote_cache import OnTop, Origins, Taken
from imgbuild.image.source_builds import build_wheel, cached_wheel, libraries_digest, recorded_key, take_wheel
from imgbuild.image.splice import EMPTY_DIFF_ID, group_key, group_layers, recall_spliced
from imgbuild.image.stacking import is_empty, lasting
from imgbuild.image.stages import (
    build_section,
    build_stage,
    cached_stage,
    is_clean,
    refuse_copied_leaks,
    run_script,
    stage_tag,
)
from imgbuild.image.wheels import spliced, wheel_key
from imgbuild.image.workspace import Draft, Workspace
from imgbuild.lock import CondaPackage, Wheel
from imgbuild.oci.model import Descriptor, Image, Layer, digest_of
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.reference import is_image_tag
from imgbuild.oci.store import DamagedLayer
from imgbuild.spec.model import Section

T = TypeVar("T")
Made = tuple[list[Layer], Json]
"""Layers, and what else came of making them."""

STAGES = (Part.BASE, Part.PYTHON, Part.OS, Part.PACKAGES)
"""The parts that `--refresh-os` renews, with what lies beneath them."""
DOWNLOADING = (*STAGES, Part.SOURCES, Part.NVCC, Part.CONDA, Part.MODELS)
"""The parts that may need the network once the packages have been fetched."""

_PREPARE_COMMAND = ("tools/image/prepare.py", "plan.json")
_PREPARE_SCRIPTS = ("tools/image/prepare.py", "tools/image/add_user.py", "tools/image/changes.py")
_OWN_BUILT_LAYERS = 8


class NotCached(Exception):
    """An assembler that may make nothing has come to something that must be made."""


class NeedsSnapshot(Exception):
    """The engine must be given the copied files, and they could change while it reads them."""


class Assembler:
    """One pass over a recipe's parts. `while_waiting` is called while other threads are at work."""

    draft: Draft
    """The image so far, once the base has been added."""

    def __init__(
        self,
        work: Workspace,
        *,
        may_make: bool = True,
        may_take: bool = True,
        while_waiting: Callable[[], bool] | None = None,
    ) -> None:
        self._work, self._store, self._recipe = work, work.store, work.recipe
        self._may_make, self._while_waiting = may_make, while_waiting
        self._remote = work.remote if may_take else None
        self._is_builder = work.recipe.builds is not None
        """A builder runs once, and so goes without bytecode. What it lacks is no fault of the image's."""
        self._python = f"cpython {work.recipe.stack.python}"
        """Bytecode is the same across a minor version's patch releases, and across bases."""
        self.added: list[Part] = []
        self.config: Json | None = None
        """The engine's, where a fork's template may have changed it."""
        self.copies = 0
        """How many of the last layers are copied files that were packed on the host."""
        self.used: set[Descriptor] = set()
        """The blobs without which the next build would have to make something again."""
        self.origins = Origins()
        self._layers_of = cache(self._read_layers)
        self.wheels: list[Wheel] = []
        self.os_stage: Image | None = None
        """None on a published parent."""

    @property
    def is_whole(self) -> bool:
        return len(self.added) == len(self._recipe.parts)

    def add(self, parts: Collection[Part] = tuple(Part)) -> "Assembler":
        """Add those parts in the recipe's order. If nothing may be made, stop at the first that must be."""
        with suppress(NotCached):
            for part in filter(parts.__contains__, self._recipe.parts):
                self._add(part)
                self.added.append(part)
        return self

    def work_ahead(self) -> None:
        """Put the bytecode and the merged layers of the wheels that are there into the cache."""
        self._compile(self._recipe.added.wheels, self.draft)
        for group in self._recipe.plan.groups:
            if all(spliced(self._store, wheel) for wheel in group):
                self._add_group(group)

    def _add(self, part: Part) -> None:
        work, recipe = self._work, self._recipe
        match part:
            case Part.BASE:
                self.draft = Draft(self._parent() if recipe.below else self._base())
            case Part.PYTHON | Part.OS if recipe.below:
                pass
            case Part.REPLACED:
                files, title = (
                    work.rendered.under("tools/image/", REPLACING_COMMAND[1]),
                    "Removing what is replaced",
                )
                self._add_script("without what is replaced", title, files, REPLACING_COMMAND)
            case Part.PYTHON | Part.NVCC:
                title = f"Python {recipe.stack.python}" if part is Part.PYTHON else "nvcc"
                self.draft.add(f"{title} from conda-forge", self._conda(recipe.conda[part.value]))
            case Part.CONDA:
                for packages in recipe.conda_layers:
                    title = ", ".join(f"{it.name} {it.version}" for it in packages)
                    self.draft.add(f"conda: {title}", self._conda(packages))
            case Part.MODELS:
                for planned in recipe.model_layers:
                    self.draft.add(planned.title, self._model(planned))
            case Part.OS:
                self.draft = Draft(self._stage(part, work.stacked(self.draft), "Building the os stage"))
                self.os_stage = self.draft.start
            case Part.SOURCES if self._may_make:
                for build in _unbuilt(work):
                    fetch_and_add(work.for_builder(build), DOWNLOADING)
            case Part.WHEELS:
                self._compile(recipe.added.wheels, self.draft)
                for wheel in recipe.plan.own:
                    titles = (f"{wheel.name} {wheel.version}", f"bytecode for {wheel.name}")
                    for title, layer in zip(titles, self._wheel_layers(wheel), strict=False):
                        self.draft.add(title, layer)
            case Part.PACKAGES if recipe.packages:
                # They touch none of the stack's files, so they go on the os stage alone, and fit any stack.
                start = self.draft.start
                added = self._stage(part, start, f"Installing {', '.join(recipe.packages)}").layers
                self.draft.add(f"apt-get install {' '.join(recipe.packages)}", *added[len(start.layers) :])
            case Part.BUILT_WHEELS:
                self._add_built_wheels()
            case Part.SMALL_WHEELS:
                for group in recipe.plan.groups:
                    self._add_group(group)
            case Part.WIRING:
                self._add_wiring()
            case Part.STEPS:
                self._add_steps()

    def _cached(
        self,
        keys: Sequence[str],
        recall: Callable[[], T | None],
        adopt: Callable[[Taken], T | None] | None,
        make: Callable[[], T],
    ) -> T:
        """Try the store, then the remote cache under `keys`, then making.

        `adopt` turns what was taken into the result. Without it, the remote cache is not asked.
        """
        found = recall()
        if found is None and adopt and self._remote and (taken := self._remote.take(*keys)):
            found = adopt(taken)
        if found is None and not self._may_make:
            raise NotCached
        return make() if found is None else found

    def _lost(self) -> Exception:
        """Return what to raise for something that an earlier step should have put into the cache."""
        return DamagedLayer() if self._may_make else NotCached()

    def _use(self, layer: Layer, key: str | None = None) -> Layer:
        """Keep a layer for the next build and, under `key`, offer it to other machines."""
        if key:
            self.origins.layers[key] = layer.diff_id
        self.used.add(layer.blob)
        return layer

    def _base(self) -> Image:
        base, platform, context = self._recipe.lock.base, self._recipe.platform, self._work.context
        arguments = (base, platform, context, 0 if context.offline else self._work.os_newer_than)
        tags = base_tags(base, platform, context.settings)
        image = self._cached_image(tags, partial(cached_base, *arguments), partial(base_image, *arguments))
        return self._use_image(image, base_tag(base, image, platform))

    def _parent(self) -> Image:
        """Return the image below, set to run as root."""
        work, published = self._work, self._recipe.spec.published
        if work.parent:
            done = Assembler(
                work.parent,
                may_make=self._may_make,
                may_take=bool(self._remote),
                while_waiting=self._while_waiting,
            )
            done.used, done.origins, done.wheels = self.used, self.origins, self.wheels
            if not done.add().is_whole:
                raise NotCached
            image, self.os_stage = work.image_of(done.draft), done.os_stage
            done.search_copies(image)
            config = work.parent.recipe.config.apply(image.settings.get("config") or {})
        else:
            assert published
            tag = parent_tag(published.pin, self._recipe.platform)
            pull = partial(pull_parent, published.pin, self._recipe.platform, work.context)
            image = self._use_image(self._cached([], partial(self._store.get, tag), None, pull), tag)
            config = image.settings["config"]
        return self._store.put_image({**image.settings, "config": config | {"User": "root"}}, image.layers)

    def search_copies(self, image: Image) -> None:
        """Search the layers that were packed on the host for secrets, once for each image."""
        if self.copies and not read_record(self._store, image.id).get("searched"):
            refuse_copied_leaks(self._work, image, self.copies, self.draft.start)
            update_record(self._store, image.config, searched=True)

    def _stage(self, part: Part, parent: Image, title: str) -> Image:
        work, tag = self._work, stage_tag(self._work, parent, part)
        recall, make = (
            partial(cached_stage, work, parent, part),
            partial(build_stage, work, parent, part, title),
        )
        return self._use_image(self._cached_image([tag], recall, make, partial(is_clean, work, parent)), tag)

    def _cached_image(
        self,
        tags: Sequence[str],
        recall: Callable[[], Image | None],
        make: Callable[[], Image],
        is_usable: Callable[[Image], bool] = lambda image: True,
    ) -> Image:
        def adopt(taken: Taken) -> Image | None:
            image = self._store.put_config(taken.origins.stages[taken.key].encode(), taken.layers)
            if not is_usable(image):
                return None
            self._store.tag(taken.key, image)
            return image

        may_take = not self._work.os_newer_than
        if may_take and self._remote and (newer := self._remote.take_newer_stage(tags)):
            adopt(newer)
        return self._cached(tags, recall, adopt if may_take else None, make)

    def _use_image(self, image: Image, tag: str) -> Image:
        self.origins.stages[tag] = self._store.read(image.config).decode()
        self.used.update(image.blobs)
        return image

    def _conda(self, packages: Sequence[CondaPackage]) -> Layer:
        key, make = conda_key(self._recipe, packages), partial(conda_layer, self._work, packages)
        layer = self._cached([key], partial(self._store.recall, key), _first_layer, make)
        return self._use(layer, key)

    def _model(self, planned: ModelLayer) -> Layer:
        def make() -> Layer:
            return pack_models(self._store, planned, self._recipe.spec, self._work.context.indexes)

        key = planned.key
        return self._use(self._cached([key], partial(self._store.recall, key), _first_layer, make), key)

    def _compile(self, wheels: Sequence[Wheel], below: Draft) -> None:
        """Put the wheels' bytecode into the cache, all at once, since a container is slow to start."""
        if not self._may_make or self._is_builder:
            return
        work, store, python = self._work, self._store, self._python
        layers = dict.fromkeys(filter(None, (spliced(store, wheel) for wheel in wheels)))

        def lacking() -> list[Layer]:
            return [layer for layer in layers if not cached_bytecode(store, python, layer)]

        if remote := self._remote:
            remote.releases.repository.in_parallel(
                remote.take, [bytecode_key(python, it) for it in lacking()]
            )
        if sources := lacking():
            sandbox = work.sandbox(work.image_of(below))
            compile_bytecode(store, *sandbox, python, sources, self._while_waiting, work.unpacked or ())

    def _wheel_layers(self, wheel: Wheel) -> Iterator[Layer]:
        """Yield the wheel's layer, which can be unpacked early, then that of its bytecode if it has any."""
        if not (layer := spliced(self._store, wheel)):
            raise self._lost()
        yield self._use(layer, wheel_key(wheel))
        if self._is_builder:
            return
        self.wheels.append(wheel)
        if not (bytecode := cached_bytecode(self._store, self._python, layer)):
            raise self._lost()
        if bytecode.diff_id != EMPTY_DIFF_ID:
            yield self._use(bytecode, bytecode_key(self._python, layer))

    def _add_group(self, wheels: Sequence[Wheel], suffix: str = "") -> None:
        members = [layer for wheel in wheels for layer in self._wheel_layers(wheel)]
        diff_ids = [member.diff_id for member in members]

        def make() -> Layer:
            merge = partial(group_layers, self._store, unpacked=self._work.unpacked)
            return run_tasks(merge, [members], 1, while_waiting=self._while_waiting)[0]

        group = self._cached([], partial(recall_spliced, self._store, group_key(diff_ids)), None, make)
        self.origins.groups[group.diff_id] = diff_ids
        self.draft.add(", ".join(f"{it.name} {it.version}" for it in wheels) + suffix, self._use(group))

    def _add_built_wheels(self) -> None:
        """Compiled ones get a layer each. The others share one, and the folders that people edit another."""
        work, recipe, wheels = self._work, self._recipe, []
        groups: dict[tuple[int, str], list[Wheel]] = {}
        for build in recipe.source_builds:
            wheel = self._cached(
                [], partial(cached_wheel, work, build), None, partial(_built_wheel, work, build)
            )
            self.origins.built[recorded_key(work, build)] = wheel
            wheels.append(wheel)
            is_alone = build.source.compiler != "none" and len(groups) < _OWN_BUILT_LAYERS
            place = (2, "") if build.source.kind == "folder" else (0, wheel.name) if is_alone else (1, "")
            groups.setdefault(place, []).append(wheel)
        if wheels and not self._is_builder:
            if not all(map(is_scanned, (*recipe.added.wheels, *wheels))):
                raise self._lost()
            _check_binaries(recipe, wheels)
        self._compile(wheels, Draft(self.draft.start))
        for place in sorted(groups):
            self._add_group(groups[place], " from source")

    def _add_wiring(self) -> None:
        work = self._work
        for layer in work.image_of(self.draft).layers if self._may_make else ():
            work.on_layer(layer)
        self._add_script(
            "loader wiring",
            "Wiring the loader",
            work.rendered.under("tools/image/", "image/"),
            WIRING_COMMAND,
        )

    def _add_script(self, history: str, title: str, files: Files, command: Sequence[str]) -> None:
        def run() -> Made:
            return [run_script(self._work, self._work.image_of(self.draft), title, files, command)[0]], {}

        self.draft.add(history, *self._on_top([files_digest(files), *command], run)[0])

    def _add_steps(self) -> None:
        """Run the steps, if there are any.

        Settings alone need no engine. Only a fork's template can set what the recipe's config does not.
        """
        spec = self._recipe.spec
        *earlier, (last, lines) = zip(self._recipe.sections, self._work.rendered.steps, strict=True)
        for section, text in earlier:
            self._run_section(section, text)
        # A user that the steps create is given the earlier copies only at the end.
        owes_files = last.copies.start and spec.user and not user_steps(spec).before
        is_plain = not (last.run or spec.template or owes_files)
        if not is_plain or ((last.copies or spec.user or spec.workdir) and not self._add_directly()):
            config = self._run_section(last, lines)
            self.config = config if spec.template else None

    def _run_section(self, section: Section, lines: str) -> Json:
        """Have the engine run some of the steps, and return its config if the spec has a template."""
        work, spec = self._work, self._recipe.spec

        def run() -> Made:
            if section.copies and not self._recipe.snapshot:
                raise NeedsSnapshot
            parent = work.image_of(self.draft)
            with progress.step(f"Running the spec's {'setup' if section.setup else 'own'} steps"):
                built = build_section(work, parent, lines, self.draft.start)
            config = lasting(built.settings["config"]) if spec.template else {}
            return list(built.layers[len(parent.layers) :]), config

        copied = {
            name: it for name, it in self._recipe.copied.items() if int(name.split("/")[1]) in section.copies
        }
        inputs = [lines, files_digest(work.rendered.under("tools/")), entries_digest(copied)]
        # They may install OS packages too.
        layers, config = self._on_top(inputs, run, newer_than=work.os_newer_than if spec.runs_steps else 0)
        self.draft.add("a step of the spec", *layers)
        return config

    def _add_directly(self) -> bool:
        """Try to make the copies into layers on the host, so that an edit starts no container."""
        work, store, spec = self._work, self._store, self._recipe.spec
        numbers = self._recipe.sections[-1].copies
        plan = {"user": spec.user, "workdir": spec.workdir, "targets": [copy.target for copy in spec.copy]}
        files: Files = work.rendered.under(*_PREPARE_SCRIPTS) | {"plan.json": json_file(plan)}

        def run() -> Made:
            title = "Preparing the user and the folders"
            layer, output = run_script(work, work.image_of(self.draft), title, files, _PREPARE_COMMAND)
            return [layer], json.loads(output)

        prepared, facts = self._on_top([files_digest(files), *_PREPARE_COMMAND], run, is_a_step=False)
        self.used.update(layer.blob for layer in prepared)
        if (
            copies := placed_copies(spec, numbers, self._recipe.copied, self._recipe.snapshot, facts)
        ) is None:
            return False
        self.draft.add("the user and the working folder", *prepared)
        mtime = work.file_time(self.draft)
        for copy, members in zip(spec.copy[numbers.start :], copies, strict=True):
            if members:
                recall = partial(store.recall, copy_key(members, mtime))
                layer = self._cached([], recall, None, partial(copy_layer, store, members, mtime))
                self.draft.add(f"files in {copy.target}", layer)
                self.copies += 1
        return True

    def _on_top(
        self, inputs: list[str], run: Callable[[], Made], *, is_a_step: bool = True, newer_than: float = 0
    ) -> Made:
        """Get the layers that `run` writes on the whole draft, with their times clamped."""
        store, below, file_time = self._store, self.draft, self._work.file_time(self.draft)
        beneath = [below.start.id, *(step.layer.diff_id for step in below.steps)]
        key = f"on top {digest_of(json.dumps([beneath, file_time, inputs]).encode())}"

        def recall() -> Made | None:
            note = store.read_note(key)
            if not note or note.get("time", 0) < newer_than:
                return None
            if fresh := self._work.made.get(key):
                return fresh
            for built in map(self._layers_of, self._tags):
                if built and built.keys() >= set(note["layers"]):
                    return [built[diff_id] for diff_id in note["layers"]], note["config"]
            # A step's layers come only from a built image, so that dropping it runs them again.
            if not is_a_step and all(known := list(map(store.recall, note["layers"]))):
                return list(filter(None, known)), note["config"]
            return None

        def noted(layers: list[Layer], config: Json, made_at: float) -> Made:
            facts = {"layers": [layer.diff_id for layer in layers], "config": config, "time": made_at}
            store.write_note(
                key, (layers or [*below.start.layers, *(it.layer for it in below.steps)])[-1].blob, facts
            )
            return layers, config

        def adopt(taken: Taken) -> Made:
            return noted(taken.layers, taken.origins.on_top[key].config, 0.0)

        def make() -> Made:
            raw, config = run()
            clamped = (normalise_layer(store, layer, file_time) for layer in raw)
            kept = [layer for layer in clamped if not is_empty(store, layer)]
            return self._work.made.setdefault(key, noted(kept, config, time.time()))

        layers, config = self._cached([key], recall, None if newer_than else adopt, make)
        self.origins.on_top[key] = OnTop(layers=[layer.diff_id for layer in layers], config=config)
        return layers, config

    @cached_property
    def _tags(self) -> list[str]:
        """The image's own, and then those of the others, among which may be its parent or its child."""
        return list(dict.fromkeys([self._recipe.tag, *filter(is_image_tag, self._store.tags())]))

    def _read_layers(self, tag: str) -> dict[str, Layer]:
        image = self._store.get(tag)
        return {layer.diff_id: layer for layer in image.layers} if image else {}


def _first_layer(taken: Taken) -> Layer:
    return taken.layers[0]


def fetch_packages(work: Workspace, while_waiting: Callable[[], bool] | None = None) -> None:
    """Fetch the sources that have no wheel yet, turn the wheels into layers, and check their binaries."""
    recipe, published = work.recipe, work.recipe.spec.published
    if work.parent:
        fetch_packages(work.parent, while_waiting)
    elif published and not work.store.get(parent_tag(published.pin, recipe.platform)):
        pull_parent(published.pin, recipe.platform, work.context)
    warn_of_limits([it for it in recipe.model_layers if not work.store.recall(it.key)])
    for build in _unbuilt(work):
        take_wheel(work, build)
    if sources := [build.source for build in _unbuilt(work)]:
        fetch_files(sources, recipe.spec, work.context.indexes)
    splice_wheels(work, recipe.added.wheels, while_waiting)
    if not recipe.builds:
        _check_binaries(recipe)


def _check_binaries(recipe: Recipe, built: Sequence[Wheel] = ()) -> None:
    """A parent that was published without the scans of its wheels leaves this to the probe."""
    wheels = (*recipe.stack.wheels, *built)
    if not recipe.below or all(map(is_scanned, wheels)):
        check_binaries(recipe.spec, recipe.stack.model_copy(update={"wheels": wheels}))


def fetch_and_add(work: Workspace, parts: Collection[Part]) -> Draft:
    require_emulator(work.engine, work.recipe.platform)
    fetch_packages(work)
    return Assembler(work).add(parts).draft


def load_builder(work: Workspace, build: SourceBuild) -> str:
    """Make the image that a source is built in, and return its name in the engine."""
    work, left_out = work.for_builder(build), {Part.STEPS} if build.is_wired else {Part.STEPS, Part.WIRING}
    return work.load(work.image_of(fetch_and_add(work, set(Part) - left_out)))


def _unbuilt(work: Workspace) -> list[SourceBuild]:
    return [build for build in work.recipe.source_builds if not cached_wheel(work, build)]


def _built_wheel(work: Workspace, build: SourceBuild) -> Wheel:
    libraries = ""
    if build.source.compiler != "none":
        builder = work.stacked(fetch_and_add(work.for_builder(build), DOWNLOADING))
        libraries = libraries_digest(work, build, builder)
    return build_wheel(work, build, partial(load_builder, work, build), libraries)
