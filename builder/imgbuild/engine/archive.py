"""The tar stream that `load` takes and `save` gives."""

import json
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import scratch_dir
from imgbuild.host.progress import Advance
from imgbuild.oci.model import Image, Layer, blob_name, layout_files
from imgbuild.oci.store import Store
from imgbuild.oci.tars import diff_id_of, file_entry, tar_chunks

CHUNK = 1 << 20
_LARGEST_CONFIG = 4 << 20


def write_archive(
    store: Store, image: Image, tag: str, layers: Iterable[Layer], advance: Advance
) -> Iterator[bytes]:
    """Stream an OCI layout that Docker's older format can read too, with the blobs of `layers` alone."""
    blobs = dict.fromkeys([image.manifest, image.config, *(layer.blob for layer in layers)])
    files: dict[str, bytes | Path] = {
        **layout_files(image, tag),
        **{blob_name(it.digest): store.path(it.digest) for it in blobs},
    }
    for chunk in tar_chunks(file_entry(name, content) for name, content in files.items()):
        yield chunk
        advance(len(chunk))


def read_archive(stream: IO[bytes], store: Store, diff_ids: Sequence[str], advance: Advance) -> Image:
    """Copy the saved image that has these layers into `store`, and stop reading once nothing is missing.

    Engines name and order the members differently, so each is known by its content.
    """
    layers = {diff_id: layer for diff_id in diff_ids if (layer := store.recall(diff_id))}
    known = {digest for layer in layers.values() for digest in (layer.diff_id, layer.blob.digest)}
    missing = set(diff_ids) - layers.keys()
    config = None
    with scratch_dir() as scratch:
        for member, head, rest in _files(stream):
            if _is_document(member, head):
                config = config or _as_config(head + rest.read(), diff_ids)
            elif missing and f"sha256:{Path(member.name).stem}" not in known:
                with (scratch / "layer").open("wb") as spool:
                    spool.write(head)
                    shutil.copyfileobj(rest, spool, CHUNK)
                if (diff_id := diff_id_of(scratch / "layer")) in missing:
                    layers[diff_id] = store.put_layer_file(scratch / "layer", diff_id)
                    missing.remove(diff_id)
            advance(member.size)
            if config and not missing:
                return store.put_config(config, [layers[diff_id] for diff_id in diff_ids])
    raise _incomplete()


def read_config(stream: IO[bytes], diff_ids: Sequence[str]) -> bytes:
    """Return the config of the saved image that has these layers."""
    for member, head, rest in _files(stream):
        if _is_document(member, head) and (config := _as_config(head + rest.read(), diff_ids)):
            return config
    raise _incomplete()


def _files(stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, bytes, IO[bytes]]]:
    """Yield each file with its first two bytes, which tell JSON from a layer, and the rest."""
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as tar:
            for member in tar:
                if member.isfile():
                    content = cast(IO[bytes], tar.extractfile(member))
                    yield member, content.read(2), content
    except tarfile.TarError as error:
        raise _incomplete() from error


def _is_document(member: tarfile.TarInfo, head: bytes) -> bool:
    return head in (b'{"', b"{\n", b"{ ", b"{\r", b"{\t") and member.size <= _LARGEST_CONFIG


def _as_config(document: bytes, diff_ids: Sequence[str]) -> bytes | None:
    rootfs = json.loads(document).get("rootfs")
    return document if rootfs and (rootfs.get("diff_ids") or []) == list(diff_ids) else None


def _incomplete() -> SurroundingsError:
    return SurroundingsError(
        "the engine's copy of the image lacks a part, or has a layer that is not plain, gzip or zstd",
        "Build or pull the image again.",
    )
