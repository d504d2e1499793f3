"""Finds that a spec's image is the one already published, and then leaves its layers in the registry."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from imgbuild.context import Context
from imgbuild.engine.jobs import require_emulator
from imgbuild.errors import SurroundingsError
from imgbuild.image.assembler import STAGES, Assembler
from imgbuild.image.assembly import inputs_digest
from imgbuild.image.base import base_tags, parent_tag
from imgbuild.image.remote_cache import Published
from imgbuild.image.workspace import Workspace
from imgbuild.oci.model import Image
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import is_damaged, missing_blobs, pull_image
from imgbuild.probe.gate import receipts_for, store_receipt
from imgbuild.probe.model import Receipt


class CacheSource(Protocol):
    """A repository to take layers from, and whom to trust there. `publish.RegistryCache` is one."""

    @property
    def reference(self) -> Reference: ...

    def objection(self, repository: Repository, digest: str) -> str | None:
        """Say why that manifest is not to be trusted, if it is not."""

    def receipts(self, repository: Repository, image: Image) -> Sequence[Receipt]: ...


def unchanged_release(work: Workspace) -> Published | None:
    """Return the spec's release or candidate, if a build would only make it again."""
    # On a refreshed OS, only a build can tell whether steps and compiled sources give the same files.
    compiles = any(it.compiler != "none" for it in work.recipe.stack.sources)
    if not work.remote or (work.os_newer_than and (work.recipe.spec.runs_steps or compiles)):
        return None
    recipe, releases, inputs = work.recipe, work.remote.releases, inputs_digest(work)
    bases = base_tags(recipe.lock.base, recipe.platform, work.context.settings)
    bases = [parent_tag(recipe.spec.published.pin, recipe.platform)] if recipe.spec.published else bases
    for release in releases.own(lambda it: it.origins.inputs == inputs and it.origins.stages.keys() & bases):
        if work.os_newer_than:
            require_emulator(work.engine, recipe.platform)
            Assembler(work).add(STAGES)
        own = {tag: work.store.get(tag) for tag in release.origins.stages}
        if all(
            not it or work.store.read(it.config).decode() == release.origins.stages[tag]
            for tag, it in own.items()
        ):
            with suppress(SurroundingsError):
                if _is_whole(releases.repository, release.image):
                    return release
    return None


def _is_whole(repository: Repository, image: Image) -> bool:
    blobs = [layer.blob for layer in image.layers]
    return not any(is_damaged(repository.reference, it) for it in blobs) and not missing_blobs(
        repository, blobs
    )


def take_receipts(source: CacheSource, repository: Repository, image: Image) -> None:
    """Add a published image's receipts to the cache's, of which the newest from each kind of host stays."""
    with suppress(SurroundingsError):
        if published := source.receipts(repository, image):
            for receipt in sorted([*published, *receipts_for(image.id)], key=lambda it: it.created):
                store_receipt(receipt)


def borrow(store: Store, repository: Repository, release: Published) -> Image:
    """Copy the manifest and the config alone, and note where the layers are."""
    image = release.image
    store.put(image.config.media_type, [repository.read_blob(image.config)])
    store.put(image.manifest.media_type, [repository.require_manifest(image.manifest.digest).data])
    home = str(repository.reference.with_digest(image.manifest.digest))
    update_record(store, image.config, borrowed=home)
    return image


def borrowed(store: Store, tag: str) -> tuple[Image, Reference] | None:
    """Return the image under a tag, with where it is, if its layers were left in a registry."""
    manifest = store.tags().get(tag)
    if manifest and not store.whole_image(manifest):
        with suppress(SurroundingsError):
            image = store.read_image(manifest)
            home = read_record(store, image.id).get("borrowed", "")
            if home.endswith(manifest.digest):
                return image, Reference.parse(home)
    return None


def fetch_borrowed(context: Context, tag: str, unless: str | None = None) -> None:
    """Download those layers, unless the image's ID is `unless`."""
    store = context.store
    if (found := borrowed(store, tag)) and found[0].id != unless:
        image, home = found
        try:
            with context.repository(home) as repository:
                store.tag(tag, pull_image(repository, home, image.platform, store))
        except SurroundingsError as error:
            remedy = "`build --cache-from` left the layers there. Add --load, and it builds what is lost."
            raise SurroundingsError(error.message, remedy) from None
