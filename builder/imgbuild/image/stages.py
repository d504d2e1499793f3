"""Has the engine run one part's Dockerfile lines, and keeps the os and packages stages in the cache."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

from imgbuild.engine.jobs import layer_and_output, load_checked, temporary_build
from imgbuild.engine.model import Build, Run, Work
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import Json
from imgbuild.image.base import check_support, is_bootstrapped
from imgbuild.image.bootstrap import checked_at, created_at, newest_package, note_checked
from imgbuild.image.folders import FileEntry, Files, entries_digest, read_entries, write_files
from imgbuild.image.normalising import normalise_layer
from imgbuild.image.parts import Draft, Step
from imgbuild.image.secrets import Leak, Secrets, build_secrets, refuse_leaks
from imgbuild.image.splice import MTIME, PYTHON
from imgbuild.image.stacking import as_built, has_docker_settings, is_empty, stage_on
from imgbuild.image.workspace import Workspace
from imgbuild.migrations import migrate_stage
from imgbuild.oci.model import Image, Layer, digest_of
from imgbuild.oci.tars import write_parcel

_OS_TOOLS = "tools/os/"


def stage_tag(work: Workspace, parent: Image, section: str, script: str = "") -> str:
    """Name a stage by its inputs. `script` is a SHA-256 to take in place of build.sh's."""
    inputs = {"text": work.rendered.sections[section].encode(), "parent": parent.id.encode()}
    if has_docker_settings(parent, work.rendered.sections[section]):
        inputs["format"] = b"docker"
    entries = read_entries({**work.rendered.under(_OS_TOOLS), **inputs})
    if script:
        entries[f"{_OS_TOOLS}build.sh"] = FileEntry(0, script)
    return f"stage/{section}/{entries_digest(entries)}"


def cached_stage(work: Workspace, parent: Image, section: str) -> Image | None:
    store, tag = work.store, partial(stage_tag, work, parent, section)
    cached = store.get(tag()) or migrate_stage(store, tag(), tag, partial(is_clean, work, parent))
    return cached if cached and checked_at(store, cached) >= work.os_newer_than else None


def is_clean(work: Workspace, parent: Image, stage: Image) -> bool:
    """Search a stage that was built elsewhere for this build's passwords. What holds one is evicted."""
    try:
        _refuse_leaks(work, stage, parent, None)
    except Leak:
        return False
    return True


def build_stage(work: Workspace, parent: Image, section: str, title: str) -> Image:
    if work.context.offline and work.recipe.lock.base.apt:
        raise SurroundingsError(
            f"the OS packages for {work.recipe.spec.name} are not in the cache",
            f"Run `imgbuild fetch {work.recipe.spec.name}` with the network first.",
        )
    check_support(work.recipe.lock.base, work.context.settings)
    with progress.step(title):
        image = _reproducible(work, build_section(work, parent, section, None), parent, section)
    note_checked(work.store, image)
    work.store.tag(stage_tag(work, parent, section), image)
    return image


def _reproducible(work: Workspace, built: Image, parent: Image, section: str) -> Image:
    """Date a stage by its newest package, and clamp its files' times to that."""
    store, added = work.store, built.layers[len(parent.layers) :]
    epoch = max(MTIME, created_at(parent.settings), newest_package(store, added))
    steps: list[Step] = []
    for layer in added:
        below = [*parent.layers, *(step.layer for step in steps)]
        steps.append(Step(f"the {section} stage", normalise_layer(store, layer, epoch, below)))
    return stage_on(store, parent, steps, built.settings["config"], epoch)


def build_section(work: Workspace, parent: Image, section: str, os_stage: Image | None) -> Image:
    """Have the engine run one section on `parent`. `os_stage` is given for the spec's own steps."""
    names = work.held.enter_context(temporary_build(work.engine))
    load_checked(work.engine, work.store, parent, names.start)
    dockerfile = f"FROM {names.start}\nLABEL {Work.LABEL}={names.name}\n{work.rendered.sections[section]}"
    tools = work.rendered.under(_OS_TOOLS, "tools/image/")
    secrets = _secrets(work, parent)
    # A snapshot of the copied files is already laid out as a context.
    snapshot = work.recipe.snapshot
    with nullcontext(snapshot) if snapshot else scratch_dir() as folder, secrets.files() as files:
        write_files({**tools, "Dockerfile": dockerfile.encode()}, folder)
        # The store is the cache. The engine's own would serve stale OS packages, and pin gigabytes.
        build = Build(
            folder,
            names.tag,
            work.recipe.platform,
            secrets=files,
            network=not work.context.offline,
            cache=False,
        )
        work.engine.build(
            replace(
                build,
                confidential=bool(secrets.logins),
                docker_format=has_docker_settings(parent, dockerfile),
            )
        )
    image = work.engine.export(names.tag, work.store)
    _refuse_leaks(work, image, parent, os_stage)
    return as_built(work.store, image, parent, dockerfile, Work.LABEL)


def refuse_copied_leaks(work: Workspace, image: Image, copies: int, os_stage: Image) -> None:
    """Search the settings and the last layers, which were made on the host, as a step's would be."""
    _refuse_leaks(work, image, replace(image, layers=image.layers[: len(image.layers) - copies]), os_stage)


def _refuse_leaks(work: Workspace, image: Image, parent: Image, os_stage: Image | None) -> None:
    # With no template, a stage is nothing but the OS's own files.
    os_files = os_stage or (parent if work.recipe.spec.template else image)
    refuse_leaks(work.store, image, parent, os_files, _secrets(work, parent).logins)


def _secrets(work: Workspace, parent: Image) -> Secrets:
    return build_secrets(work, bootstrapped=is_bootstrapped(parent))


# Runs a script that packs what it wrote as a layer. Engines export only whole images.


_FOLDER = ".imgbuild-wiring"


def run_script(
    work: Workspace, image: Image, title: str, files: Files, arguments: Sequence[str]
) -> tuple[Layer, str]:
    """Run a script in an image. `arguments` are paths among `files`, the script's first."""
    sandbox, reference = work.sandbox(image)
    with progress.step(title), scratch_dir() as folder:
        write_parcel(folder / "files.tar", _FOLDER, files)
        result = f"/{_FOLDER}/layer.tar"
        command = [PYTHON, "-BE", *(f"/{_FOLDER}/{path}" for path in arguments), result]
        run = Run(command, send=folder / "files.tar")
        return layer_and_output(sandbox, work.store, reference, run, result, title.lower())


# The layers that are written on the whole image: the wiring, and the spec's own steps.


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
            clamped = (normalise_layer(store, layer, self._work.file_time(below)) for layer in raw)
            made, made_at = [layer for layer in clamped if not is_empty(store, layer)], time.time()
        facts = {"layers": [layer.diff_id for layer in made], "config": config, "time": made_at}
        store.write_note(key, (made or [below.steps[-1].layer])[-1].blob, facts)
        return made, config

    @cached_property
    def _last_layers(self) -> dict[str, Layer]:
        image = self._store.get(self._work.recipe.tag)
        return {layer.diff_id: layer for layer in image.layers} if image else {}
