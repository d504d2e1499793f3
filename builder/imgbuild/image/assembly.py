"""The build itself: the passes over a recipe's parts, which end with the image in the store."""

import json
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from imgbuild.context import Context
from imgbuild.engine.jobs import load_checked, require_emulator, temporary_tag
from imgbuild.fetch.binaries import stored_scan
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use, scratch_dir
from imgbuild.host.files import Json
from imgbuild.host.platforms import own_platform
from imgbuild.image.assembler import Assembler, NeedsSnapshot, fetch_packages, load_builder
from imgbuild.image.builders import SourceBuild
from imgbuild.image.config import measured_labels
from imgbuild.image.copies import FileChanged, copied_files
from imgbuild.image.folders import Files, entries_digest, files_digest, write_files
from imgbuild.image.parcel import PARCEL
from imgbuild.image.recipe import Part, Recipe, is_nvidia
from imgbuild.image.remote_cache import with_origins
from imgbuild.image.source_builds import describe
from imgbuild.image.stacking import checked_at, finished
from imgbuild.image.wheels import spliced
from imgbuild.image.workspace import Draft, Workspace
from imgbuild.oci.model import Image, digest_of
from imgbuild.oci.reading import read_files
from imgbuild.oci.records import update_record

# Each load has a fixed cost, but a failed download is reported only between two loads.
BATCH_BYTES = 200_000_000
OLD_AFTER_DAYS = 30
_FACTS = "/opt/imgbuild/facts.json"
_making_a_builder = threading.Lock()
"""Sources are described side by side, and their builders have the base and the os stage in common."""


class _Meanwhile:
    """What the calling thread does while others make layers. Each call returns whether it did anything."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._loaded = 0
        self._awaited = (
            None if work.recipe.below else [it for it in work.recipe.added.wheels if not is_nvidia(it)]
        )
        """The wheels that the bytecode still waits for. None if it is not to be made early."""

    def while_splicing(self) -> bool:
        return self._compile() if self._work.unpacked else self.unpack()

    def _compile(self) -> bool:
        """Make the bytecode and the merged layers, once only NVIDIA's wheels are still on their way."""
        work = self._work
        while self._awaited and spliced(work.store, self._awaited[-1]):
            self._awaited.pop()
        if self._awaited != []:
            return False
        self._awaited = None
        if sum(it.size for it in work.recipe.added.wheels if not spliced(work.store, it)) < BATCH_BYTES:
            return False
        Assembler(work).add((Part.BASE, Part.PYTHON, Part.OS)).work_ahead()
        return True

    def unpack(self) -> bool:
        """Load the next batch of the layers that are ready.

        Unpacking is most of a first build, and an engine does it a layer at a time, with cores to spare.
        """
        if self._work.unpacked:
            return False
        work, ready = self._work, _in_the_store(self._work)
        waiting = ready.draft.steps[self._loaded :] if Part.OS in ready.added else []
        for count, size in enumerate(accumulate(step.layer.blob.size for step in waiting), 1):
            if size >= BATCH_BYTES:
                self._loaded += count
                image = work.image_of(Draft(ready.draft.start, ready.draft.steps[: self._loaded]))
                load_checked(work.engine, work.store, image, self._tag)
                return True
        return False

    @cached_property
    def _tag(self) -> str:
        return self._work.held.enter_context(temporary_tag(self._work.engine))


def make_image(work: Workspace) -> Image:
    """Put the image into the store. The engine is asked for only if something must run."""
    if work.recipe.platform != own_platform() and not _in_the_store(work).is_whole:
        require_emulator(work.engine, work.recipe.platform)
    done = Assembler(work, may_make=False).add()
    meanwhile = _Meanwhile(work)
    # The engine builds nothing, not even the os stage, before the wheels' binaries have been checked.
    fetch_packages(work, meanwhile.while_splicing if Part.OS in done.added else None)

    if not done.is_whole:
        work = _with_snapshot(work) if work.recipe.sections[-1].run else work
        try:
            done = Assembler(work, while_waiting=meanwhile.unpack).add()
        except (NeedsSnapshot, FileChanged):
            work = _with_snapshot(work)
            done = Assembler(work, while_waiting=meanwhile.unpack).add()

    if work.remote:
        work.remote.report()
    if (
        done.os_stage
        and (days := int(time.time() - checked_at(work.store, done.os_stage)) // 86400) > OLD_AFTER_DAYS
    ):
        progress.say(
            f"The os stage is {days} days old. `build --refresh-os` takes the current security updates."
        )
    image = _finished(work, done)
    done.search_copies(image)
    update_record(work.store, image.config, kept=sorted({blob.digest for blob in done.used}))
    return image


def inputs_digest(work: Workspace) -> str:
    """Hash all that gives the image but the OS packages: the rendered context, which builds the same one."""
    rendered: Files = {name: it for name, it in work.rendered.files.items() if isinstance(it, bytes)}
    return digest_of(f"{files_digest(rendered)} {entries_digest(work.recipe.copied)} {work.epoch}".encode())


def _in_the_store(work: Workspace) -> Assembler:
    return Assembler(work, may_make=False, may_take=False).add()


def _with_snapshot(work: Workspace) -> Workspace:
    """Take a private copy of the copied files, so that the image's record and key are of its own bytes."""
    if not work.recipe.spec.copy:
        return work
    folder = work.held.enter_context(scratch_dir())
    write_files(copied_files(work.recipe.spec), folder)
    return replace(work, recipe=replace(work.recipe, snapshot=folder))


def _finished(work: Workspace, done: Assembler) -> Image:
    recipe, image = work.recipe, work.image_of(done.draft)
    config = done.config or recipe.config.apply(image.settings.get("config") or {})
    labels = _measured_labels(work, image) | recipe.own_labels
    scans = {wheel.sha256: scan for wheel in done.wheels if (scan := stored_scan(wheel))}
    origins = done.origins.model_copy(update={"inputs": inputs_digest(work), "scans": scans})
    image, record = with_origins(work.store, image, origins)
    done.used.add(record)
    if recipe.parcel:
        done.used.add(work.store.put(PARCEL, [recipe.parcel]))
    return finished(work.store, image, config, labels, work.created(done.draft))


def _measured_labels(work: Workspace, image: Image) -> dict[str, str]:
    """Read the labels from the image's own files, once: a large layer may lie above them."""
    key = f"facts of {image.id}"
    note = work.store.read_note(key)
    if note is None:
        note = {"facts": read_files(work.store, image, [_FACTS])[_FACTS].decode()}
        work.store.write_note(key, image.layers[-1].blob, note)
    return measured_labels(work.recipe.stack, json.loads(note["facts"]))


def description_of(build: SourceBuild, context: Context, is_last_try: bool) -> Json:
    """Ask a source for `requires` and `metadata` while a lock is solved, before there is any image.

    The metadata is empty if the build must first be given those requirements.
    """
    with cache_in_use(), ExitStack() as held:
        outer = Workspace(Recipe(build.owner, build.lock, build.platform), context, held)
        work = outer.for_builder(build)

        def builder() -> str:
            with _making_a_builder:
                return load_builder(work, build)

        return describe(work, build, builder, is_last_try)
