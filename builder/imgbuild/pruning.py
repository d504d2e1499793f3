"""Freeing the cache's disk."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from imgbuild.cache.folders import Folder
from imgbuild.cache.scratch import LOCKED_PREFIX, is_locked, remove_abandoned_secrets, remove_unless_locked
from imgbuild.cache.usage import cache_to_itself
from imgbuild.errors import SurroundingsError
from imgbuild.oci import Descriptor, Image, Store
from imgbuild.oci.tags import is_image_tag

# For the scratch folders of earlier releases, which are not locked while they are in use.
_SCRATCH_GRACE = 3600


@dataclass(frozen=True)
class Pruned:
    freed: int
    """Bytes."""
    kept: int
    """The bytes of downloads, scratch and store that remain. Built images can hold it above `max_size`."""
    removed: int
    """How many blobs, downloads and scratch folders went."""
    tags: tuple[str, ...]
    """The store's tags that went. None is that of a built image."""


@dataclass(frozen=True)
class _Item:
    name: str
    size: int
    used: float
    remove: Callable[[], None]


def keep_with(store: Store, image: Image, blobs: Iterable[Descriptor]) -> None:
    """Have `prune` spare these too for as long as `image` is a built one, so that it stays up to date."""
    store.write_note(_kept_key(image), image.config, {"kept": sorted({blob.digest for blob in blobs})})


def prune(older_than: timedelta | None = None, max_size: int | None = None, dry_run: bool = False) -> Pruned:
    """Remove what was last used before `older_than`, then the least recently used down to `max_size` bytes.

    With neither limit, all goes that may. What a built image needs always stays, and this waits for
    whoever holds `cache_in_use`.
    """
    with nullcontext() if dry_run else cache_to_itself():
        store, now = Store(), time.time()
        if older_than is not None:
            cutoff = now - older_than.total_seconds()
        else:
            cutoff = float("inf") if max_size is None else float("-inf")
        images = _tagged(store)
        needed = _needed(store, [image for name, image in images.items() if is_image_tag(name)])
        folders = (it for it in Folder if it.pruned and it not in (Folder.OCI, Folder.TMP))
        others = [item for folder in folders for item in _children(folder)]
        stored, scratch = [*_blobs(store), *others], list(_children(Folder.TMP))
        total = _size([*stored, *scratch])

        # Manifests and configs are tiny, and go only with their tag.
        documents = {blob.digest for image in images.values() for blob in (image.manifest, image.config)}
        spared = documents | needed
        doomed = [item for item in scratch if _is_abandoned(item, now)]
        excess = 0 if max_size is None else total - _size(doomed) - max_size
        doomed += _least_used([item for item in stored if item.name not in spared], cutoff, excess)

        gone = {item.name for item in doomed}
        kept = {
            name
            for name, image in images.items()
            if image.manifest.digest in needed
            or (store.last_used(image.manifest.digest) >= cutoff and gone.isdisjoint(_digests([image])))
        }
        documents -= needed | _digests(images[name] for name in kept)
        doomed += [item for item in stored if item.name in documents]
        tags = sorted(store.tags().keys() - kept)
        if not dry_run:
            _remove(store, tags, doomed)
    return Pruned(_size(doomed), total - _size(doomed), len(doomed), tuple(tags))


def _kept_key(image: Image) -> str:
    return f"kept with {image.id}"


def _needed(store: Store, built: list[Image]) -> set[str]:
    notes = filter(None, (store.read_note(_kept_key(image)) for image in built))
    return _digests(built) | {digest for note in notes for digest in note["kept"]}


def _is_abandoned(scratch: _Item, now: float) -> bool:
    path = Path(scratch.name)
    return not is_locked(path) if path.name.startswith(LOCKED_PREFIX) else scratch.used < now - _SCRATCH_GRACE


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
    remove_abandoned_secrets()


def _tagged(store: Store) -> dict[str, Image]:
    """Read the tagged images, which does not count as using them."""
    images = {}
    for name, manifest in store.tags().items():
        with suppress(SurroundingsError):
            images[name] = store.read_image(manifest)
    return images


def _blobs(store: Store) -> Iterator[_Item]:
    for digest in store.digests():
        yield _Item(
            digest, _measure(store.path(digest))[0], store.last_used(digest), partial(store.evict, digest)
        )


def _children(folder: Folder) -> Iterator[_Item]:
    for path in folder.path().iterdir():
        yield _Item(str(path), *_measure(path), partial(_delete, path))


def _measure(path: Path) -> tuple[int, float]:
    """Return the bytes in a file or a tree, and when any of it was last written."""
    size, used = 0, 0.0
    inside = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for part in (path, *(() if path.is_symlink() else inside)):
        with suppress(FileNotFoundError):
            status = part.lstat()
            size += 0 if part.is_dir() else status.st_size
            used = max(used, status.st_mtime)
    return size, used


def _delete(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        # A download in flight locks its folder too.
        remove_unless_locked(path)
