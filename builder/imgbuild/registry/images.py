"""Whole images, between a registry and the cache."""

import hashlib
from collections.abc import Iterator

from isal import isal_zlib

from imgbuild.errors import BadInput
from imgbuild.oci import model
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import Store
from imgbuild.progress import Advance, step
from imgbuild.registry.manifests import list_platforms, read_images
from imgbuild.registry.reference import Reference
from imgbuild.registry.repository import CHUNK, Manifest, Repository
from imgbuild.registry.uploads import remember_home, upload_blobs

_GZIP_TYPES = (model.LAYER_GZIP, "application/vnd.docker.image.rootfs.diff.tar.gzip")
_TAR_TYPES = ("application/vnd.oci.image.layer.v1.tar", "application/vnd.docker.image.rootfs.diff.tar")


def resolve_digest(reference: Reference | str) -> str:
    """The digest of the manifest or index that `reference` names now."""
    reference = _parsed(reference)
    with Repository(reference) as repository:
        return repository.find_digest(reference.target)


def offered_platforms(reference: Reference, store: Store) -> list[str]:
    """The platforms under a reference with a digest. They never change, so the registry is asked once."""
    key = f"platforms of {reference.digest}"
    if note := store.read_note(key):
        return list(note["platforms"])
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
            if layer.blob.media_type not in _GZIP_TYPES + _TAR_TYPES:
                raise BadInput(
                    f"{reference} has a layer of type {layer.blob.media_type}, which imgbuild cannot read",
                    "Use a gzip copy of it: `skopeo copy --dest-compress-format gzip` makes one.",
                )
        if missing:
            with step(f"Pulling {reference}", sum(layer.blob.size for layer in missing)) as advance:
                pulled = repository.in_parallel(
                    lambda it: _pull_layer(repository, it, store, advance), missing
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


def _pull_layer(repository: Repository, layer: Layer, store: Store, advance: Advance) -> Layer:
    compressed = layer.blob.media_type in _GZIP_TYPES

    def checked(chunks: Iterator[bytes]) -> Iterator[bytes]:
        sha, inflater = hashlib.sha256(), isal_zlib.decompressobj(31)
        for chunk in chunks:
            yield chunk
            advance(len(chunk))
            if not compressed:
                sha.update(chunk)
                continue
            # Small slices: each of a layer's many gzip members copies what is left of its input.
            for start in range(0, len(chunk), CHUNK // 16):
                data, full = chunk[start : start + CHUNK // 16], False
                while data or full:
                    if inflater.eof:
                        inflater = isal_zlib.decompressobj(31)
                    output = inflater.decompress(data, CHUNK)
                    sha.update(output)
                    data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    full = len(output) == CHUNK and not inflater.eof
        if f"sha256:{sha.hexdigest()}" != layer.diff_id:
            raise repository.damaged(f"the layer {layer.blob.digest} does not match its diff ID")

    def keep(chunks: Iterator[bytes]) -> Layer:
        if compressed:
            return Layer(store.put(model.LAYER_GZIP, checked(chunks)), layer.diff_id)
        return store.put_tar(checked(chunks))

    try:
        kept = repository.stream_blob(layer.blob, keep)
    except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
        raise repository.damaged(f"the layer {layer.blob.digest} is not valid gzip") from None
    store.remember(kept.diff_id, kept)
    remember_home(repository.reference, layer.blob)
    return kept
