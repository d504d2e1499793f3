"""Decides whether an image is the one to release now: built from the spec as it stands, and no step back."""

from collections import Counter
from datetime import datetime

from imgbuild.errors import ImgbuildError, Refused
from imgbuild.lock import lock_changes
from imgbuild.lock.text import existing_lock
from imgbuild.oci.model import Image
from imgbuild.progress import warn
from imgbuild.publish.candidates import Candidate
from imgbuild.publish.evidence import Evidence, remote_evidence
from imgbuild.recipe.inputs import INPUTS_LABEL, LOCK_CHANGED, changed_inputs, describe_changes
from imgbuild.registry import Repository, read_images
from imgbuild.spec.model import Spec


def require_current(spec: Spec, candidate: Candidate, repository: Repository, *, stage: bool) -> None:
    """Refuse an image that is stale, or older than the release.

    Only a candidate that the user named by its digest may take a release back. A child has no spec.
    """
    if candidate.source == "child":
        return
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
            f"To release a newer one, run `imgbuild build {spec.name} --refresh-os`.\n"
            f"To go back to this one, {first}pass `--candidate {candidate.top.digest}`.",
        )
    elif changes:
        again = "" if candidate.source == "built" else " and `publish --stage`"
        stale = [it.image.platform for it in candidate.platforms if changed_inputs(spec, it.image.labels)]
        options = [f" --platform {it}" for it in stale] if len(candidate.platforms) > 1 else [""]
        builds = " and ".join(f"`imgbuild build {spec.name}{option}`" for option in options)
        raise Refused(
            f"will not publish {spec.name}: its image is not that of the spec as it stands\n"
            + describe_changes(changes),
            f"Run {builds}{again} again, or undo these changes.",
        )
    for item in candidate.platforms:
        _warn_of_gaps(spec, item, here=candidate.source == "built")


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
    try:
        images = [remote.image for remote in read_images(repository, top)]
    except ImgbuildError:
        return []  # A broken release must not block the one that replaces it.
    if {image.id for image in images} == {item.image.id for item in candidate.platforms}:
        return []
    released = _built_at([remote_evidence(repository, image) for image in images])
    built = _built_at(list(candidate.platforms))
    return images if released and built and built < released else []


def _built_at(platforms: list[Evidence]) -> datetime | None:
    firsts = (min(receipt.created for receipt in item.receipts) for item in platforms if item.receipts)
    return max(firsts, default=None)


def _same_inputs(candidate: Candidate, release: list[Image]) -> bool:
    """Tell whether both were built from the same inputs.

    Otherwise the spec has been changed back, and its older image is the right one.
    """
    record = candidate.platforms[0].image.labels.get(INPUTS_LABEL)
    return record is not None and record == release[0].labels.get(INPUTS_LABEL)


def _warn_of_gaps(spec: Spec, item: Evidence, *, here: bool) -> None:
    if INPUTS_LABEL not in item.image.labels:
        split = "" if here else " Its layers may also be of a form that SOCI before 0.14 reads as zeros."
        warn(
            f"this image of {spec.name} has no record of its inputs, so it may not be that of the spec as it "
            f"stands.{split} `imgbuild build {spec.name}` makes one that has."
        )
        if existing_lock(spec) not in (None, item.lock):
            warn(f"it was built from another lock than {spec.lock_path.name} holds now")
    elif not spec.lock_path.exists():
        warn(f"there is no {spec.lock_path.name} here to compare with the image's lock")
    if max(Counter(layer.diff_id for layer in item.image.layers).values(), default=0) > 1:
        warn(f"{spec.name} holds a layer twice, so GKE will not stream it. `imgbuild build` avoids that.")
