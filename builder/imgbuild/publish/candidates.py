"""Finds the image that `publish` means, here or in the registry, and everything known about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.layers.joining import is_known_to_be_split, joined_image, with_another_digest
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.store import Store
from imgbuild.oci.tags import image_tag
from imgbuild.progress import say, warn
from imgbuild.publish import evidence
from imgbuild.publish.evidence import Evidence
from imgbuild.publish.names import candidate_tag
from imgbuild.registry import Artifact, Manifest, Repository, missing_blobs, read_images
from imgbuild.registry.repository import BROKEN
from imgbuild.registry.uploads import is_damaged
from imgbuild.spec.model import Spec

FindEngine = Callable[[], Engine | None]


class _NoEngine(SurroundingsError):
    """A machine that only promotes needs none."""


@dataclass(frozen=True)
class Candidate:
    top: Manifest
    """What the tags will name: the one platform's manifest, or an index."""
    platforms: tuple[Evidence, ...]
    source: Literal["built", "staged", "named", "child"]
    """Built on this machine, the last that was staged, named by its digest, or built by a Dockerfile."""
    unsent: tuple[Manifest, ...] = ()
    """The manifests, if the image comes from this machine."""
    other_staged: str | None = None
    """The digest of another build, which is staged and not released."""

    @property
    def blobs(self) -> list[Descriptor]:
        return _blobs([item.image for item in self.platforms])


def find_candidate(
    spec: Spec, repository: Repository, store: Store, find_engine: FindEngine, digest: str | None
) -> Candidate:
    """Find the image to publish: the one under `digest`, else the one built here, else the one staged."""
    if digest:
        return _from_registry(spec, repository, repository.require_manifest(digest), "named")
    built = {platform: _built(spec, repository, store, find_engine, platform) for platform in spec.platforms}
    optional = {
        it: _built(spec, repository, store, find_engine, it) for it in spec.all_platforms if it not in built
    }
    built |= {platform: image for platform, image in optional.items() if image}
    images = [image for image in built.values() if image]
    staged = repository.get_manifest(candidate_tag(spec.name))
    if len(images) == len(built):
        released = repository.get_manifest(spec.name)
        candidate = _from_store(repository, store, images, [staged, released])
        return replace(
            candidate,
            other_staged=staged.digest if staged and staged not in (candidate.top, released) else None,
        )
    if staged:
        candidate = _from_registry(spec, repository, staged, "staged")
        if _ids(images) <= _ids([item.image for item in candidate.platforms]):
            say(f"{spec.name} is not built here, so this is its staged candidate, {staged.digest[:19]}")
            return candidate
    lacking = next(platform for platform, image in built.items() if not image)
    option = f" --platform {lacking}" if len(built) > 1 else ""
    raise BadInput(
        f"{spec.name} is neither built here for {lacking} nor staged in {repository.reference}",
        f"Run `imgbuild build {spec.name}{option}`, or `imgbuild publish --stage` where it was built.",
    )


def child_candidate(
    spec: Spec, repository: Repository, store: Store, engine: Engine | None, reference: str
) -> Candidate:
    from imgbuild.publish.children import read_child  # slow to import, and `verify` shares this package

    child = read_child(spec.name, reference, engine, store)
    pushed = [repository.get_manifest(tag) for tag in (candidate_tag(spec.name), spec.name)]
    return replace(_from_store(repository, store, [child.image], pushed, child.documents), source="child")


def _built(
    spec: Spec, repository: Repository, store: Store, find_engine: FindEngine, platform: str
) -> Image | None:
    from imgbuild.build.unchanged import borrowed  # slow to import, and `verify` shares this package

    found = borrowed(store, image_tag(spec.name, platform))
    if (
        found
        and found[1].name == repository.reference.name
        and not missing_blobs(repository, _blobs([found[0]]))
    ):
        return found[0]
    image = built_here(spec, find_engine, platform)
    return _undamaged(repository, store, joined_image(store, image)) if image else None


def built_here(spec: Spec, find_engine: FindEngine, platform: str) -> Image | None:
    from imgbuild import build  # slow to import

    def engine() -> Engine:
        try:
            if found := find_engine():
                return found
        except SurroundingsError as error:
            warn(f"cannot look for {spec.name} in the engine: {error.message}")
        raise _NoEngine("there is no engine")

    try:
        return build.built_image(spec, engine, platform)
    except build.NotBuilt as error:
        if error.namesake:
            say(error.message)
    except _NoEngine:
        pass
    return None


def _undamaged(repository: Repository, store: Store, image: Image) -> Image:
    """Give another digest to each layer that the registry holds damaged, and so would not take again."""
    layers = list(image.layers)
    for number in range(len(layers)):
        while is_damaged(repository.reference, layers[number].blob):
            layers[number] = with_another_digest(store, layers[number])
    return image if tuple(layers) == image.layers else store.put_config(store.read(image.config), layers)


def _from_store(
    repository: Repository,
    store: Store,
    images: list[Image],
    pushed: Sequence[Manifest | None],
    given: dict[str, Artifact] | None = None,
) -> Candidate:
    manifests = [Manifest(image.manifest.media_type, store.read(image.manifest)) for image in images]
    if len(images) > 1:
        manifests.append(Manifest.of(model.INDEX, manifests=[_index_entry(image) for image in images]))
    top, unsent, sent_as = manifests[-1], tuple(manifests), images

    # The same image may have gone up with its layers compressed otherwise. Receipts hang on that digest.
    twins: list[Image] = []
    for manifest in filter(None, pushed):
        if manifest.digest == top.digest:
            break
        try:
            theirs = [remote.image for remote in read_images(repository, manifest)]
        except BROKEN:
            continue  # a broken release must not block the one that replaces it
        if _ids(theirs) != _ids(images):
            continue
        layers = [layer for image in theirs for layer in image.layers]
        if any(is_known_to_be_split(store, it) or is_damaged(repository.reference, it.blob) for it in layers):
            twins += theirs
        elif not missing_blobs(repository, _blobs(theirs)):
            top, unsent, sent_as = manifest, (), theirs
            break

    # An image whose layers were left in this repository has its documents there.
    here = [image for image in images if store.whole_image(image.manifest)]
    documents = {image.id: given or evidence.local_evidence(store, image).documents for image in here}
    gathered = (_gather(repository, image, twins) for image in sent_as)
    platforms = [
        replace(it, documents=documents[it.image.id], found={}) if it.image.id in documents else it
        for it in gathered
    ]
    return Candidate(top, tuple(platforms), "built", unsent)


def _from_registry(
    spec: Spec, repository: Repository, top: Manifest, source: Literal["staged", "named"]
) -> Candidate:
    images = [remote.image for remote in read_images(repository, top)]
    platforms = tuple(_gather(repository, image) for image in images)
    lacking = set(spec.platforms) - {image.platform for image in images}
    others = {item.summary.name for item in platforms if item.summary} - {spec.name}
    if others:
        fault = f"is a build of {others.pop()}"
    elif lacking:
        fault = f"has no image for {lacking.pop()}"
    elif not all(item.summary and item.stack and evidence.SBOM in item.documents for item in platforms):
        fault = "lacks its lock, its stack.json or its SBOM"
    elif missing_blobs(repository, _blobs(images)):
        fault = "has lost layers"
    else:
        return Candidate(top, platforms, source)
    raise Refused(
        f"cannot release {repository.reference.with_digest(top.digest)} as {spec.name}: it {fault}",
        f"Run `imgbuild publish {spec.name} --stage` where the image was built.",
    )


def _gather(repository: Repository, image: Image, twins: Sequence[Image] = ()) -> Evidence:
    """Gather an image's attachments and receipts.

    Receipts are bound to an image's ID, so those that `twins` has under another manifest count too.
    """
    also = (evidence.SBOM, evidence.PROVENANCE, evidence.SCAN)
    own, *others = (
        evidence.remote_evidence(repository, it, also=also) for it in (image, *twins) if it.id == image.id
    )
    receipts = tuple(receipt for each in (own, *others) for receipt in each.receipts)
    unreadable = tuple(digest for each in (own, *others) for digest in each.unreadable)
    return replace(own, receipts=receipts + evidence.stored_receipts(image), unreadable=unreadable)


def _index_entry(image: Image) -> model.Json:
    platform = {
        key: image.settings[key] for key in ("os", "architecture", "variant") if key in image.settings
    }
    return {**image.manifest.to_json(), "platform": platform}


def _ids(images: Sequence[Image]) -> set[str]:
    return {image.id for image in images}


def _blobs(images: Sequence[Image]) -> list[Descriptor]:
    return [blob for image in images for blob in image.blobs if blob != image.manifest]
