"""The build itself: one loop over a recipe's parts, which ends in the store."""

import json
from dataclasses import replace

from imgbuild import progress
from imgbuild.assembly.config import age_in_days, finished
from imgbuild.assembly.jobs import BuildJob, NeedsSnapshot, cached_prefix
from imgbuild.assembly.stages import refuse_copied_leaks
from imgbuild.assembly.unpacking import EarlyUnpacking
from imgbuild.assembly.workspace import Workspace
from imgbuild.cache.scratch import scratch_dir
from imgbuild.layers.copies import FileChanged
from imgbuild.oci import Image, read_files
from imgbuild.pruning import keep_with
from imgbuild.recipe.copies import copied_files, warn_of_strays
from imgbuild.recipe.folders import write_files
from imgbuild.recipe.labels import measured_labels
from imgbuild.recipe.part import Draft
from imgbuild.recipe.parts.system import OsStage

_FACTS = "/opt/imgbuild/facts.json"
OLD_AFTER_DAYS = 30


def make_image(work: Workspace) -> Image:
    """Put the image into the store. The engine is asked for only if something must run."""
    draft, job, whole = cached_prefix(work)
    unpacking = EarlyUnpacking(work)
    # The engine builds nothing, not even the os stage, before the wheels' binaries have been checked.
    fetching = BuildJob(work, while_waiting=unpacking if OsStage.name in whole else None)
    for part in work.recipe.parts:
        part.fetch(fetching)

    if len(whole) < len(work.recipe.parts):
        warn_of_strays(work.recipe.spec, work.recipe.copied)
        needs_engine = work.recipe.spec.run or work.recipe.spec.template
        work = _with_snapshot(work) if needs_engine else work
        try:
            draft, job = _assembled(work, unpacking)
        except (NeedsSnapshot, FileChanged):
            work = _with_snapshot(work)
            draft, job = _assembled(work, unpacking)

    assert draft.start
    if (days := age_in_days(draft.start)) > OLD_AFTER_DAYS:
        progress.say(
            f"The os stage is {days} days old. `build --refresh-os` takes the current security updates."
        )
    image = _finished(work, draft)
    if job.copies and not work.store.read_note(f"searched {image.id}"):
        refuse_copied_leaks(work, image, job.copies, draft.start)
        work.store.write_note(f"searched {image.id}", image.config, {})
    keep_with(work.store, image, job.used)
    return image


def _assembled(work: Workspace, unpacking: EarlyUnpacking) -> tuple[Draft, BuildJob]:
    draft, job = Draft(), BuildJob(work, while_waiting=unpacking)
    for part in work.recipe.parts:
        part.add_to(draft, job)
    return draft, job


def _with_snapshot(work: Workspace) -> Workspace:
    """Take a private copy of the copied files, so that the image's record and key are of its own bytes."""
    if not work.recipe.spec.copy:
        return work
    folder = work.held.enter_context(scratch_dir())
    write_files(copied_files(work.recipe.spec), folder)
    return replace(work, recipe=replace(work.recipe, snapshot=folder))


def _finished(work: Workspace, draft: Draft) -> Image:
    recipe, image = work.recipe, work.image_of(draft)
    config = draft.config or recipe.config.apply(image.settings.get("config") or {})
    labels = _measured_labels(work, image) | recipe.own_labels
    return finished(work.store, image, config, labels, work.created(draft))


def _measured_labels(work: Workspace, image: Image) -> dict[str, str]:
    """Read the labels from the image's own files, once: a large layer may lie above them."""
    key = f"facts of {image.id}"
    note = work.store.read_note(key)
    if note is None:
        note = {"facts": read_files(work.store, image, [_FACTS])[_FACTS].decode()}
        work.store.write_note(key, image.layers[-1].blob, note)
    return measured_labels(work.recipe.stack, json.loads(note["facts"]))
