"""Freeing the cache's disk.

The cache may share its folder with other files, so a thing goes only if its name or its content shows that
imgbuild wrote it.
"""

import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import (
    Folder,
    cache_to_itself,
    is_locked,
    lock_if_free,
    remove_unless_locked,
    scratch_dirs,
    secret_dirs,
)
from imgbuild.host.files import MALFORMED, Json, sha256_of
from imgbuild.host.platforms import PLATFORMS
from imgbuild.oci.model import Descriptor, Image, entry_name
from imgbuild.oci.records import built_key, decode_path, read_record
from imgbuild.oci.reference import image_tag, is_image_tag
from imgbuild.oci.store import Store

_HASH = "[0-9a-f]" * 64
_UNFINISHED = re.compile(r"\.partial|\..+\.[0-9a-f]{8}\.tmp")
_ATTACHMENTS = ("stack.json", "lock.json", "sbom.cdx.json", "inventory.json")


@dataclass(frozen=True)
class Pruned:
    freed: int
    """Bytes."""
    kept: int
    """The bytes of downloads, scratch and store that remain. Built images can hold it above `max_size`."""
    removed: int
    """How many blobs, downloads and scratch folders went."""
    tags: tuple[str, ...]
    """The store's tags that went."""
    paths: tuple[str, ...] = ()
    """The files and folders that went."""


@dataclass(frozen=True)
class _Item:
    path: Path
    size: int
    used: float
    remove: Callable[[], None]


def prune(
    store: Store,
    older_than: timedelta | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
    dropping: Collection[str] = (),
) -> Pruned:
    """Remove what was last used before `older_than`, then the least recently used down to `max_size` bytes.

    With neither limit, all goes that may. What a built image needs always stays, unless its tag is in
    `dropping`. This waits for whoever holds `cache_in_use`.
    """
    with nullcontext() if dry_run else cache_to_itself():
        if older_than is not None:
            cutoff = time.time() - older_than.total_seconds()
        else:
            cutoff = float("inf") if max_size is None else float("-inf")
        blobs = {digest: _blob(store, digest) for digest in store.digests()}
        own = {name: it for name, it in store.tags().items() if _is_own_tag(name)}
        own = {name: it for name, it in own.items() if it.digest in blobs or is_image_tag(name)}
        images = _read(store, {name: it for name, it in own.items() if name not in dropping})
        foreign = [entry for entry in store.index() if entry_name(entry) not in own]
        needed = _needed(store, _built(store, images)) | _reachable(store, foreign)
        files, scratch = list(_files()), [_scratch(folder) for folder in scratch_dirs()]
        total = _size([*blobs.values(), *files, *scratch])

        # Manifests and configs are tiny, and go only with their tag.
        documents = {blob.digest for image in images.values() for blob in (image.manifest, image.config)}
        spared = documents | needed
        doomed = [item for item in scratch if not is_locked(item.path)]
        excess = 0 if max_size is None else total - _size(doomed) - max_size
        free = [item for digest, item in blobs.items() if digest not in spared]
        doomed += _least_used([*free, *files], cutoff, excess)

        gone = {f"sha256:{item.path.name}" for item in doomed}
        kept = {
            name
            for name, image in images.items()
            if image.manifest.digest in needed
            or (store.last_used(image.manifest.digest) >= cutoff and gone.isdisjoint(_digests([image])))
        }
        documents -= needed | _digests(images[name] for name in kept)
        doomed += [item for digest, item in blobs.items() if digest in documents]
        freed, tags = _size(doomed), sorted(own.keys() - kept)
        secrets = [_scratch(folder) for folder in secret_dirs() if not is_locked(folder)]
        if not dry_run:
            _remove(store, tags, [*doomed, *secrets])
    paths = sorted(str(item.path) for item in (*doomed, *secrets))
    return Pruned(freed, total - freed, len(doomed), tuple(tags), tuple(paths))


def _is_own_tag(name: str) -> bool:
    return is_image_tag(name) or name.startswith(("base/", "parent/", "stage/"))


def _read(store: Store, manifests: dict[str, Descriptor]) -> dict[str, Image]:
    """Read images, which does not count as using them."""
    images = {}
    for name, manifest in manifests.items():
        with suppress(SurroundingsError):
            images[name] = store.read_image(manifest)
    return images


def _built(store: Store, tagged: dict[str, Image]) -> list[Image]:
    """List the images with a spec's tag, and those that lost it to another folder's spec of that name."""
    specs = {decode_path(note["path"]) for _, note in store.notes() if "path" in note}
    keys = [
        built_key(spec, platform)
        for spec in filter(_may_exist, specs)
        for platform in PLATFORMS
        if image_tag(spec.stem.lower(), platform) in tagged
    ]
    noted = {key: Descriptor.from_json(note) for key in keys if (note := store.read_note(key))}
    return [*(it for name, it in tagged.items() if is_image_tag(name)), *_read(store, noted).values()]


def _may_exist(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Such as another user's, in a shared cache.
        return True


def _needed(store: Store, built: list[Image]) -> set[str]:
    return _digests(built) | {it for image in built for it in read_record(store, image.id).get("kept", ())}


def _reachable(store: Store, entries: Iterable[Json]) -> set[str]:
    """List the blobs that another program's manifests and indexes name, which it may share with imgbuild."""
    found = set()
    for entry in entries:
        with suppress(OSError, SurroundingsError, *MALFORMED):
            found.add(entry["digest"])
            content = json.loads(store.path(entry["digest"]).read_bytes())
            found |= _reachable(store, content.get("manifests") or ())
            found |= {it["digest"] for it in (content["config"], *(content.get("layers") or ()))}
    return found


def _least_used(items: list[_Item], cutoff: float, excess: int) -> Iterator[_Item]:
    for item in sorted(items, key=lambda item: item.used):
        if item.used < cutoff or excess > 0:
            excess -= item.size
            yield item


def _size(items: Iterable[_Item]) -> int:
    return sum(item.size for item in items)


def _digests(images: Iterable[Image]) -> set[str]:
    return {blob.digest for image in images for blob in image.blobs}


def _remove(store: Store, tags: list[str], items: list[_Item]) -> None:
    # Space comes first: on a full disk the index cannot be written before that.
    for item in items:
        item.remove()
    for name in tags:
        store.untag(name)
    store.drop_stale_notes()


def _blob(store: Store, digest: str) -> _Item:
    path = store.path(digest)
    return _Item(path, _bytes_in(path), store.last_used(digest), partial(store.evict, digest))


def _scratch(folder: Path) -> _Item:
    return _Item(folder, _bytes_in(folder), 0, partial(remove_unless_locked, folder))


def _files() -> Iterator[_Item]:
    """List imgbuild's downloads, attachments and logs."""
    kinds: list[tuple[Folder, str, Callable[[Path], object]]] = [
        (Folder.DOWNLOADS, f"{_HASH}/*", lambda path: sha256_of(path) == path.parent.name),
        (Folder.ATTACHMENTS, f"{_HASH}/*", lambda path: path.name in _ATTACHMENTS),
        (Folder.LOGS, "*.imgbuild.log", lambda path: True),
    ]
    for folder, pattern, is_ours in kinds:
        for path in folder.path().glob(pattern):
            with suppress(FileNotFoundError, PermissionError):
                is_plain = path.is_file() and not path.is_symlink()
                if is_plain and (_UNFINISHED.fullmatch(path.name) or is_ours(path)):
                    status = path.stat()
                    yield _Item(path, status.st_size, status.st_mtime, partial(_delete, folder, path))


def _bytes_in(path: Path) -> int:
    size = 0
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for part in inside if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            size += part.lstat().st_size
    return size


def _delete(folder: Folder, path: Path) -> None:
    # A download in flight locks its folder.
    with lock_if_free(path.parent.resolve()) as taken:
        if taken:
            path.unlink(missing_ok=True)
            if path.parent != folder.path():
                with suppress(OSError):
                    path.parent.rmdir()
