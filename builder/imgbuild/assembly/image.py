"""The build itself: one loop over a recipe's parts, which ends in the store."""

import json
import time
from dataclasses import replace

from imgbuild import progress
from imgbuild.assembly.config import finished
from imgbuild.assembly.jobs import BuildJob, NeedsSnapshot, cached_prefix
from imgbuild.assembly.origins import with_origins
from imgbuild.assembly.stages import refuse_copied_leaks
from imgbuild.assembly.unpacking import EarlyUnpacking
from imgbuild.assembly.workspace import Workspace
from imgbuild.base.dates import checked_at
from imgbuild.binaries.scan import stored_scan
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.emulation import require_emulator
from imgbuild.layers.copies import FileChanged
from imgbuild.oci import Image, read_files
from imgbuild.oci.model import digest_of
from imgbuild.platforms import own_platform
from imgbuild.pruning import keep_with
from imgbuild.recipe.copies import copied_files
from imgbuild.recipe.folders import Files, entries_digest, files_digest, write_files
from imgbuild.recipe.labels import measured_labels
from imgbuild.recipe.part import Draft
from imgbuild.recipe.parts.system import OsStage
from imgbuild.recipe.parts.wiring import Wiring

_FACTS = "/opt/imgbuild/facts.json"
OLD_AFTER_DAYS = 30


def make_image(work: Workspace) -> Image:
    """Put the image into the store. The engine is asked for only if something must run."""
    if work.recipe.platform != own_platform() and len(cached_prefix(work)[2]) < len(work.recipe.parts):
        require_emulator(work.engine, work.recipe.platform)
    if work.taker and not work.os_newer_than:
        work.taker.newer_stages()
    draft, job, whole = cached_prefix(work, may_take=True)
    unpacking = None if work.tree else EarlyUnpacking(work)
    # The engine builds nothing, not even the os stage, before the wheels' binaries have been checked.
    fetching = BuildJob(work, while_waiting=unpacking if OsStage.name in whole else None)
    for part in work.recipe.parts:
        part.fetch(fetching)

    if len(whole) < len(work.recipe.parts):
        work = _with_snapshot(work) if work.recipe.spec.runs_steps else work
        try:
            draft, job = _assembled(work, unpacking)
        except (NeedsSnapshot, FileChanged):
            work = _with_snapshot(work)
            draft, job = _assembled(work, unpacking)

    if work.taker:
        work.taker.report()
    assert draft.start
    if (days := int(time.time() - checked_at(work.store, draft.start)) // 86400) > OLD_AFTER_DAYS:
        progress.say(
            f"The os stage is {days} days old. `build --refresh-os` takes the current security updates."
        )
    image = _finished(work, draft, job)
    if job.copies and not work.store.read_note(f"searched {image.id}"):
        refuse_copied_leaks(work, image, job.copies, draft.start)
        work.store.write_note(f"searched {image.id}", image.config, {})
    keep_with(work.store, image, job.used)
    return image


def inputs_digest(work: Workspace) -> str:
    """Hash all that gives the image but the OS packages: the rendered context, which builds the same one."""
    rendered: Files = {name: it for name, it in work.context.files.items() if isinstance(it, bytes)}
    return digest_of(f"{files_digest(rendered)} {entries_digest(work.recipe.copied)} {work.epoch}".encode())


def _assembled(work: Workspace, unpacking: EarlyUnpacking | None) -> tuple[Draft, BuildJob]:
    draft, job = Draft(), BuildJob(work, while_waiting=unpacking)
    for part in work.recipe.parts:
        if isinstance(part, Wiring):
            for layer in work.image_of(draft).layers:
                work.on_layer(layer)
        part.add_to(draft, job)
    return draft, job


def _with_snapshot(work: Workspace) -> Workspace:
    """Take a private copy of the copied files, so that the image's record and key are of its own bytes."""
    if not work.recipe.spec.copy:
        return work
    folder = work.held.enter_context(scratch_dir())
    write_files(copied_files(work.recipe.spec), folder)
    return replace(work, recipe=replace(work.recipe, snapshot=folder))


def _finished(work: Workspace, draft: Draft, job: BuildJob) -> Image:
    recipe, image = work.recipe, work.image_of(draft)
    config = draft.config or recipe.config.apply(image.settings.get("config") or {})
    labels = _measured_labels(work, image) | recipe.own_labels
    scans = {wheel.sha256: scan for wheel in job.wheels if (scan := stored_scan(wheel))}
    origins = job.origins.model_copy(update={"inputs": inputs_digest(work), "scans": scans})
    image, record = with_origins(work.store, image, origins)
    job.used.add(record)
    return finished(work.store, image, config, labels, work.created(draft))


def _measured_labels(work: Workspace, image: Image) -> dict[str, str]:
    """Read the labels from the image's own files, once: a large layer may lie above them."""
    key = f"facts of {image.id}"
    note = work.store.read_note(key)
    if note is None:
        note = {"facts": read_files(work.store, image, [_FACTS])[_FACTS].decode()}
        work.store.write_note(key, image.layers[-1].blob, note)
    return measured_labels(work.recipe.stack, json.loads(note["facts"]))
