"""Finds the image that `publish` means, here or in the registry, and whether it is the one to release.

It must be that of the spec as it stands, and neither a step back nor the loss of a platform.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from imgbuild.build.built import NotBuilt, built_image
from imgbuild.build.unchanged import borrowed
from imgbuild.context import Context
from imgbuild.engine.model import Engine, Run
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.files import Json, shipped
from imgbuild.host.platforms import PLATFORMS
from imgbuild.host.progress import say, warn
from imgbuild.image.folders import Files
from imgbuild.image.inputs import INPUTS_LABEL, LOCK_CHANGED, changed_inputs, describe_changes
from imgbuild.image.packages import splice_again
from imgbuild.image.splice import PYTHON
from imgbuild.lock import existing_lock, lock_changes
from imgbuild.oci.compression import Compression, compression_of, form_names, in_gzip, in_zstd
from imgbuild.oci.joining import is_known_to_be_split, joined_image, with_another_digest
from imgbuild.oci.model import INDEX, ZSTD_MARK, Descriptor, Image
from imgbuild.oci.reference import candidate_tag, image_tag
from imgbuild.oci.referrers import Artifact
from imgbuild.oci.repository import BROKEN, Manifest, Repository, list_platforms, read_images
from imgbuild.oci.store import Store
from imgbuild.oci.tars import write_parcel
from imgbuild.oci.transfer import is_damaged, missing_blobs
from imgbuild.probe.gate import receipts_for
from imgbuild.probe.images import probe_image
from imgbuild.publish.attachments import (
    INVENTORY,
    PROVENANCE,
    RELEASE,
    SBOM,
    SCAN,
    Attachments,
    child_documents,
    local_attachments,
    read_attachments,
)
from imgbuild.publish.references import readable_images
from imgbuild.spec.model import Spec

_FOLDER = ".imgbuild-contents"


@dataclass(frozen=True)
class Candidate:
    top: Manifest
    """What the tags will name: the one platform's manifest, or an index."""
    platforms: tuple[Attachments, ...]
    """One for each manifest, and so two for each platform that has both gzip and zstd."""
    source: Literal["built", "staged", "named", "child"]
    """Built on this machine, the last that was staged, named by its digest, or built by a Dockerfile."""
    unsent: tuple[Manifest, ...] = ()
    """The manifests, if the image comes from this machine."""
    other_staged: str | None = None
    """The digest of another build, which is staged and not released."""

    @property
    def images(self) -> list[Image]:
        return [item.image for item in self.platforms]

    @property
    def blobs(self) -> list[Descriptor]:
        return _blobs(self.images)


@dataclass(frozen=True)
class Wish:
    """What the user has said about the image to publish."""

    digest: str | None
    compression: Compression | None
    """None is gzip, or that of the staged candidate which is being promoted."""
    stage: bool


def find_candidate(spec: Spec, repository: Repository, context: Context, wish: Wish) -> Candidate:
    """Find the image to publish: the one under the digest, else the one built here, else the one staged."""
    if wish.digest:
        return _from_registry(spec, repository, repository.require_manifest(wish.digest), "named", wish)
    built = {platform: _built(spec, repository, context, platform) for platform in spec.platforms}
    optional = {it: _built(spec, repository, context, it) for it in spec.all_platforms if it not in built}
    built |= {platform: image for platform, image in optional.items() if image}
    images = [image for image in built.values() if image]
    staged = repository.get_manifest(candidate_tag(spec.name))
    if len(images) == len(built):
        released = repository.get_manifest(spec.name)
        candidate = _from_store(spec, repository, context, images, [staged, released], wish)
        is_another = staged and staged not in (candidate.top, released)
        return replace(candidate, other_staged=staged.digest if staged and is_another else None)
    if staged:
        candidate = _from_registry(spec, repository, staged, "staged", wish)
        if _ids(images) <= _ids(candidate.images):
            say(f"{spec.name} is not built here, so this is its staged candidate, {staged.digest[:19]}")
            return candidate
    lacking = next(platform for platform, image in built.items() if not image)
    option = f" --platform {lacking}" if len(built) > 1 else ""
    raise BadInput(
        f"{spec.name} is neither built here for {lacking} nor staged in {repository.reference}",
        f"Run `imgbuild build {spec.typed}{option}`, or `imgbuild publish --stage` where it was built.",
    )


def child_candidate(
    spec: Spec, repository: Repository, context: Context, reference: str, wish: Wish
) -> Candidate:
    """Take an image that a Dockerfile built on one of imgbuild's."""
    image, documents = _read_child(spec.name, reference, context)
    pushed = [repository.get_manifest(tag) for tag in (candidate_tag(spec.name), spec.name)]
    return replace(_from_store(spec, repository, context, [image], pushed, wish, documents), source="child")


def _built(spec: Spec, repository: Repository, context: Context, platform: str) -> Image | None:
    found = borrowed(context.store, image_tag(spec.name, platform))
    if (
        found
        and found[1].name == repository.reference.name
        and not missing_blobs(repository, _blobs([found[0]]))
    ):
        return found[0]
    try:
        return joined_image(context.store, built_image(spec, context, platform))
    except NotBuilt as error:
        if error.namesake:
            say(error.message)
        return None


def _from_store(
    spec: Spec,
    repository: Repository,
    context: Context,
    images: list[Image],
    pushed: Sequence[Manifest | None],
    wish: Wish,
    given: dict[str, Artifact] | None = None,
) -> Candidate:
    """`pushed` are the staged candidate and the release."""
    # The same image may have gone up with its layers compressed otherwise. Receipts hang on that digest.
    store, earlier = context.store, [(it, readable_images(repository, it)) for it in pushed if it]
    same = [(top, theirs) for top, theirs in earlier if _ids(theirs) == _ids(images)]
    is_promotion = same and same[0][0] == pushed[0] and not wish.stage
    compression = wish.compression or (compression_of(same[0][1]) if is_promotion else "gzip")
    twins = _forms(image for _, theirs in earlier for image in theirs)

    fitting = ((top, _forms(theirs)) for top, theirs in same if compression_of(theirs) == compression)
    if kept := next((it for it in fitting if _is_sound(repository, store, it[1])), None):
        (top, forms), unsent = kept, []
    else:
        forms = [
            _form(spec, repository, context, image, name, twins)
            for name in form_names(compression)
            for image in images
        ]
        unsent = [_manifest(repository, store, image) for image in forms]
        if len(forms) > 1:
            unsent.append(Manifest.of(INDEX, manifests=list(map(_index_entry, forms))))
        top = unsent[-1]

    # An image whose layers were left in this repository has its documents there.
    here = [image for image in images if store.whole_image(image.manifest)]
    documents = {image.id: given or local_attachments(store, image).documents for image in here}
    gathered = (_gather(repository, image, [*forms, *twins]) for image in forms)
    platforms = [
        replace(it, documents=documents[it.image.id], found={}) if it.image.id in documents else it
        for it in gathered
    ]
    return Candidate(top, tuple(platforms), "built", tuple(unsent))


def _form(
    spec: Spec, repository: Repository, context: Context, image: Image, name: str, twins: Sequence[Image]
) -> Image:
    """Return the image with its layers compressed in one way, from the registry if it left them there."""
    store = context.store
    if not store.whole_image(image.manifest):
        for form in (image, *twins):
            if (form.id, form.compression) == (image.id, name) and _is_sound(repository, store, [form]):
                return form
        image = built_image(spec, context, image.platform)

    def is_there(blob: Descriptor) -> bool:
        return not is_damaged(repository.reference, blob) and repository.has_blob(blob)

    if name == "zstd":
        return _undamaged(repository, store, in_zstd(store, image, is_there))
    if image.compression == "zstd":
        splice_again(spec, image, context)
    return _undamaged(repository, store, in_gzip(store, image))


def _is_sound(repository: Repository, store: Store, images: Sequence[Image]) -> bool:
    layers = [layer for image in images for layer in image.layers]
    is_bad = any(
        is_known_to_be_split(store, it) or is_damaged(repository.reference, it.blob) for it in layers
    )
    return not is_bad and not missing_blobs(repository, _blobs(images))


def _undamaged(repository: Repository, store: Store, image: Image) -> Image:
    """Give another digest to each layer that the registry holds damaged, and so would not take again."""
    layers = list(image.layers)
    for number in range(len(layers)):
        while is_damaged(repository.reference, layers[number].blob):
            layers[number] = with_another_digest(store, layers[number])
    return image if tuple(layers) == image.layers else store.put_config(store.read(image.config), layers)


def _manifest(repository: Repository, store: Store, image: Image) -> Manifest:
    if store.has(image.manifest):
        return Manifest(image.manifest.media_type, store.read(image.manifest))
    return repository.require_manifest(image.manifest.digest)


def _from_registry(
    spec: Spec, repository: Repository, top: Manifest, source: Literal["staged", "named"], wish: Wish
) -> Candidate:
    images = _forms(read_images(repository, top))
    platforms = tuple(_gather(repository, image, images) for image in images)
    lacking = set(spec.platforms) - {image.platform for image in images}
    others = {item.summary.name for item in platforms if item.summary} - {spec.name}
    if others:
        fault = f"is a build of {others.pop()}"
    elif lacking:
        fault = f"has no image for {lacking.pop()}"
    elif not all(item.summary and item.stack and SBOM in item.documents for item in platforms):
        fault = "lacks its lock, its stack.json or its SBOM"
    elif missing_blobs(repository, _blobs(images)):
        fault = "has lost layers"
    elif wish.compression not in (None, compression_of(images)):
        raise BadInput(
            f"{top.digest[:19]} went up with `--compression {compression_of(images)}`, and a candidate's "
            "layers stay as they are",
            f"Leave the option out, or run `imgbuild publish {spec.typed} --compression {wish.compression}` "
            "where the image is built.",
        )
    else:
        return Candidate(top, platforms, source)
    raise Refused(
        f"cannot release {repository.reference.with_digest(top.digest)} as {spec.name}: it {fault}",
        f"Run `imgbuild publish {spec.typed} --stage` where the image was built.",
    )


def _gather(repository: Repository, image: Image, others: Sequence[Image]) -> Attachments:
    """Gather an image's attachments, and the receipts that it has here or under another manifest."""
    twins = {it.manifest: it for it in others if it.id == image.id and it.manifest != image.manifest}
    also = (SBOM, INVENTORY, PROVENANCE, SCAN)
    found = read_attachments(repository, replace(image, twins=tuple(twins.values())), also=also)
    return replace(found, image=image, receipts=(*found.receipts, *receipts_for(image.id)))


def _index_entry(image: Image) -> Json:
    platform = {
        key: image.settings[key] for key in ("os", "architecture", "variant") if key in image.settings
    }
    mark = {"annotations": {ZSTD_MARK: "true"}} if image.compression == "zstd" else {}
    return {**image.manifest.to_json(), "platform": platform, **mark}


def _forms(images: Iterable[Image]) -> list[Image]:
    return [replace(form, twins=()) for image in images for form in image.forms]


def _ids(images: Sequence[Image]) -> set[str]:
    return {image.id for image in images}


def _blobs(images: Sequence[Image]) -> list[Descriptor]:
    return [blob for image in images for blob in image.blobs if blob != image.manifest]


def _read_child(name: str, reference: str, context: Context) -> tuple[Image, dict[str, Artifact]]:
    """Copy the image into the cache, list what it holds, and probe it if it has no receipt."""
    engine, store = context.engine_if_present(), context.store
    if not engine:
        raise SurroundingsError(
            f"there is no engine to read {reference} from", "Start the one that built it."
        )
    if not (found := engine.inspect(reference)):
        raise BadInput(
            f"{engine.describe()} has no image {reference}",
            "Build it with `docker build` or `podman build`. --engine chooses between the two.",
        )
    if "imgbuild.cuda" not in found.labels:
        raise Refused(
            f"{reference} is not built on an image of imgbuild's, so there is no stack to hold it to",
            "Start its last stage with `FROM localhost/imgbuild/NAME`. `imgbuild audit` checks any image.",
        )
    if not receipts_for(found.id):
        probe_image(engine, found.handle, name=reference)
    with progress.step(f"Listing what {reference} holds"):
        contents = _contents(engine, found.handle, reference)
    image = joined_image(store, engine.export(found.handle, store))
    return image, child_documents(store, image, name, contents)


def _contents(engine: Engine, handle: str, reference: str) -> bytes:
    """The image's own inventory is its parent's, since nothing in a Dockerfile renews it."""
    templates = shipped("templates")
    files: Files = {
        it.name: it for it in (templates / "child/contents.py", templates / "tools/image/inventory.py")
    }
    with scratch_dir() as folder:
        write_parcel(folder / "files.tar", _FOLDER, files)
        run = Run([PYTHON, "-BE", f"/{_FOLDER}/contents.py"], user="0:0", send=folder / "files.tar")
        outcome = engine.run(handle, run)
    if outcome.status:
        raise Refused(
            f"cannot list what {reference} holds: {outcome.stderr.strip()[-300:]}",
            f"Its {PYTHON} and its package database must stay as the parent has them.",
        )
    return outcome.stdout.encode()


def require_current(spec: Spec, candidate: Candidate, repository: Repository, *, stage: bool) -> None:
    """Refuse an image that is stale, or older than the release.

    Only a candidate that the user named may take a release back. A child has no spec.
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
    was_released = RELEASE in candidate.platforms[0].kinds and not stage
    if candidate.source == "named" and (release or (was_released and changes)):
        differs = (
            f", and is not that of the spec as it stands:\n{describe_changes(changes)}" if changes else ""
        )
        which = "an image that is older than its release" if release else "an image that was released before"
        warn(f"this takes {spec.name} back to {which}{differs}")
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
    offered, has_spec = {image.platform for image in candidate.images}, spec.path.is_file()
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
    options = (
        [f" --platform {it}" for it in dict.fromkeys(platforms)] if len(spec.all_platforms) > 1 else [""]
    )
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
    if _ids(images) == _ids(candidate.images):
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
