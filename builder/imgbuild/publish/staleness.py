"""Decides whether an image is the one to release now: of the spec as it stands, and no step back or loss."""

from datetime import datetime

from imgbuild.errors import Refused
from imgbuild.host.platforms import PLATFORMS
from imgbuild.host.progress import warn
from imgbuild.image.inputs import INPUTS_LABEL, LOCK_CHANGED, changed_inputs, describe_changes
from imgbuild.lock import existing_lock, lock_changes
from imgbuild.oci.model import Image
from imgbuild.oci.repository import BROKEN, Repository, list_platforms
from imgbuild.publish.attachments import Attachments, read_attachments
from imgbuild.publish.candidates import Candidate
from imgbuild.publish.references import readable_images
from imgbuild.spec.model import Spec


def require_current(spec: Spec, candidate: Candidate, repository: Repository, *, stage: bool) -> None:
    """Refuse an image that is stale, or older than the release.

    Only a candidate that the user named by its digest may take a release back. A child has no spec.
    """
    if candidate.source == "child":
        return
    if unrecorded := [it.platform for it in candidate.images if INPUTS_LABEL not in it.labels]:
        raise Refused(
            f"will not publish {spec.name}: its image has no record of its inputs, so it may not be that "
            "of the spec as it stands",
            f"Run {_commands(spec, candidate, unrecorded)} again.",
        )
    release = [] if stage else _newer_release(spec, candidate, repository)
    changes = _changes(spec, candidate)
    if release and candidate.source == "named":
        differs = (
            f", and is not that of the spec as it stands:\n{describe_changes(changes)}" if changes else ""
        )
        warn(f"this takes {spec.name} back to an image that is older than its release{differs}")
    elif release and (candidate.source == "staged" or (not changes and _same_inputs(candidate, release))):
        where = "staged" if candidate.source == "staged" else "built here"
        first = "" if candidate.source == "staged" else "`publish --stage` it, then "
        raise Refused(
            f"will not publish {spec.name}: the image that is {where} is older than the release"
            + (f"\n{describe_changes(changes)}" if changes else ""),
            f"To release a newer one, run `imgbuild build {spec.typed} --refresh-os`.\n"
            f"To go back to this one, {first}pass `--candidate {candidate.top.digest}`.",
        )
    elif changes:
        stale = [it.platform for it in candidate.images if changed_inputs(spec, it.labels)]
        raise Refused(
            f"will not publish {spec.name}: its image is not that of the spec as it stands\n"
            + describe_changes(changes),
            f"Run {_commands(spec, candidate, stale)} again, or undo these changes.",
        )
    if not spec.lock_path.exists():
        warn(f"there is no {spec.lock_path.name} here to compare with the image's lock")
    # A plain `docker build` can repeat a layer.
    if any(len({layer.diff_id for layer in it.layers}) < len(it.layers) for it in candidate.images):
        warn(f"{spec.name} holds a layer twice, so GKE will not stream it. `imgbuild build` avoids that.")


def require_platforms(spec: Spec, candidate: Candidate, repository: Repository) -> None:
    """Refuse to take a platform from the spec's tag, unless the spec has dropped it."""
    offered, has_spec = {item.image.platform for item in candidate.platforms}, spec.path.is_file()
    if has_spec and offered >= set(spec.all_platforms):
        return
    try:
        top = repository.get_manifest(spec.name)
        released = list_platforms(repository, top) if top else []
    except BROKEN:
        return
    kept = spec.all_platforms if has_spec else PLATFORMS
    if lost := [it for it in kept if it in released and it not in offered]:
        if candidate.source == "child":
            remedy = f"Publish it under another name, or list only its platform in a spec called {spec.name}."
        else:
            remedy = (
                f"Run {_commands(spec, candidate, lost)}. To stop publishing a platform, "
                f"remove it from `optional_platforms` in {spec.path.name}."
            )
        raise Refused(
            f"will not publish {spec.name}: its last release has {' and '.join(lost)}, and this one has not",
            remedy,
        )


def _commands(spec: Spec, candidate: Candidate, platforms: list[str]) -> str:
    """Name the commands that make these platforms anew."""
    options = [f" --platform {it}" for it in platforms] if len(spec.all_platforms) > 1 else [""]
    builds = " and ".join(f"`imgbuild build {spec.typed}{option}`" for option in options)
    return builds if candidate.source == "built" else f"{builds} and `publish --stage`"


def _changes(spec: Spec, candidate: Candidate) -> list[str]:
    changes: list[str] = []
    for item in candidate.platforms:
        found = changed_inputs(spec, item.image.labels) or []
        changes += found
        if LOCK_CHANGED in found and item.lock and (lock := existing_lock(spec)):
            changes += [f"  {str(change).strip()}" for change in lock_changes(item.lock, lock)]
    return list(dict.fromkeys(changes))


def _newer_release(spec: Spec, candidate: Candidate, repository: Repository) -> list[Image]:
    """Return the images under the spec's tag, if they came later than the candidate.

    An image's own date is that of its os stage, or is fixed. So its first receipt says when it was built.
    """
    top = repository.get_manifest(spec.name)
    if top is None or top.digest == candidate.top.digest:
        return []
    images = readable_images(repository, top)
    if {image.id for image in images} == {image.id for image in candidate.images}:
        return []
    released = _built_at([read_attachments(repository, image) for image in images])
    built = _built_at(list(candidate.platforms))
    return images if released and built and built < released else []


def _built_at(platforms: list[Attachments]) -> datetime | None:
    firsts = (min(receipt.created for receipt in item.receipts) for item in platforms if item.receipts)
    return max(firsts, default=None)


def _same_inputs(candidate: Candidate, release: list[Image]) -> bool:
    """Tell whether both were built from the same inputs.

    Otherwise the spec has been changed back, and its older image is the right one.
    """
    return candidate.platforms[0].image.labels[INPUTS_LABEL] == release[0].labels.get(INPUTS_LABEL)
