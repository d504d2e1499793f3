"""Whole images, between a registry and the cache."""

from collections.abc import Iterator

from imgbuild.errors import BadInput
from imgbuild.files import read_chunks
from imgbuild.oci.codecs import BAD_GZIP, GZIP_TYPES, TAR_TYPES, diff_id_of, is_gzip
from imgbuild.oci.model import LAYER_GZIP, Image, Layer
from imgbuild.oci.reference import Reference
from imgbuild.oci.store import Store
from imgbuild.progress import Advance, step
from imgbuild.registry.manifests import list_platforms, read_images
from imgbuild.registry.repository import Damaged, Manifest, Repository
from imgbuild.registry.uploads import note_damaged, remember_repository, upload_blobs


def resolve_digest(reference: Reference | str) -> str:
    """Return the digest of the manifest or index that `reference` names now."""
    reference = _parsed(reference)
    with Repository(reference) as repository:
        return repository.find_digest(reference.target)


def offered_platforms(reference: Reference, store: Store) -> list[str]:
    """Return the platforms under a reference with a digest.

    They never change, so the registry is asked once.
    """
    key = f"platforms of {reference.digest}"
    if known := store.read_note(key):
        return list(known["platforms"])
    with Repository(reference) as repository:
        top = repository.require_manifest(reference.target)
        platforms = list_platforms(repository, top)
    store.write_note(key, store.put(top.media_type, [top.data]), {"platforms": platforms})
    return platforms


def pull_image(reference: Reference | str, platform: str, store: Store) -> Image:
    """Copy one platform's image into `store`, with its ID intact and its layers as gzip."""
    reference = _parsed(reference)
    with Repository(reference) as repository:
        (remote,) = read_images(repository, repository.require_manifest(reference.target), platform)
        wanted = {layer.diff_id: layer for layer in remote.image.layers}
        held = {diff_id: layer for diff_id in wanted if (layer := store.recall(diff_id))}
        missing = [layer for diff_id, layer in wanted.items() if diff_id not in held]
        for layer in missing:
            if layer.blob.media_type not in GZIP_TYPES + TAR_TYPES:
                raise BadInput(
                    f"{reference} has a layer of type {layer.blob.media_type}, which imgbuild cannot read",
                    "Use a gzip copy of it: `skopeo copy --dest-compress-format gzip` makes one.",
                )
        if missing:
            with step(f"Pulling {reference}", sum(layer.blob.size for layer in missing)) as advance:
                pulled = repository.in_parallel(
                    lambda it: pull_layer(repository, it, store, advance), missing
                )
            held |= {layer.diff_id: layer for layer in pulled}
    return store.put_config(remote.config_data, [held[layer.diff_id] for layer in remote.image.layers])


def push_image(store: Store, image: Image, reference: Reference | str) -> str:
    """Push with no gate and no attachments, and return the manifest's digest."""
    reference = _parsed(reference)
    with Repository(reference, push=True) as repository:
        upload_blobs(repository, store, [image.config, *(layer.blob for layer in image.layers)])
        manifest = Manifest(image.manifest.media_type, store.read(image.manifest))
        repository.put_manifest(manifest, reference.target)
    return manifest.digest


def _parsed(reference: Reference | str) -> Reference:
    return Reference.parse(reference) if isinstance(reference, str) else reference


def pull_layer(
    repository: Repository, layer: Layer, store: Store, advance: Advance = lambda _: None
) -> Layer:
    """Copy a layer into `store` as gzip, checked against both its digest and its diff ID."""

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))

    was_here = store.has(layer.blob)
    try:
        blob = repository.stream_blob(layer.blob, lambda chunks: store.put(LAYER_GZIP, counted(chunks)))
    except Damaged:
        note_damaged(repository.reference, layer.blob)
        raise
    path = store.path(blob.digest)
    try:
        fault = "" if diff_id_of(path) == layer.diff_id else "does not match its diff ID"
    except BAD_GZIP:
        fault = "is not valid gzip"
    if fault:
        if not was_here:
            store.evict(blob.digest)
        raise repository.damaged(f"the layer {layer.blob.digest} {fault}")
    with path.open("rb") as stream:
        kept = Layer(blob, layer.diff_id) if is_gzip(stream) else store.put_tar(read_chunks(stream))
    store.remember(kept.diff_id, kept)
    remember_repository(repository.reference, layer.blob)
    return kept
