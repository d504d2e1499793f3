"""The cache's OCI layout, which holds the images of record.

Every file appears by a rename, blobs before whatever names them, so processes can share the store and be
killed at any moment. Beside the layout lie notes: small files, each under a key, that say which input gave
which layer, or hold facts about a blob.

Hashing gigabytes on every build is too slow, so a blob that has been hashed gets a stamp of its size,
inode and times. A write, a copy or a restore changes those, and the blob is hashed again. The stamp also
tells imgbuild's blobs from those that another program put into the same layout.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import Folder, disk_full, not_ours, read_sealed, sealed
from imgbuild.host.files import MALFORMED, Json, canonical_json, is_disk_full, read_chunks, write_atomic
from imgbuild.oci import model
from imgbuild.oci.model import (
    LAYOUT_MARKER,
    Descriptor,
    Image,
    Layer,
    digest_of,
    digest_of_file,
    entry_name,
    index_json,
    parse_descriptor,
    parse_image,
)
from imgbuild.oci.reference import DIGEST
from imgbuild.oci.tars import compressed, inflated, is_gzip

# Clocks tick coarsely. With a time far in the past, even a write in the same tick changes the stamp.
_BLOB_TIME = 315619200
# A writer locks its file just after creating it, so a young unlocked file may still be alive.
_ABANDONED_AFTER = 10


class DamagedLayer(SurroundingsError):
    """The cache held a damaged blob and has dropped it, so the same build will now succeed."""

    def __init__(self) -> None:
        super().__init__("a layer in the cache was damaged, and has been dropped", "Build again.")


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root = root or Folder.OCI.path()
        if (root / "index.json").exists() and not (root / "oci-layout").exists():
            raise not_ours(root)
        for folder in ("blobs/sha256", "incoming", "stamps", "layers"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        self._sweep_incoming()
        self._ensure(root / "oci-layout", LAYOUT_MARKER)

    def path(self, digest: str) -> Path:
        if not DIGEST.fullmatch(digest):
            raise SurroundingsError(f"{digest!r} is not a sha256 digest", "imgbuild reads no other kind.")
        return self.root / "blobs" / "sha256" / digest.removeprefix("sha256:")

    def has(self, blob: Descriptor) -> bool:
        """Tell whether the blob is here and whole, which counts as a use. A damaged one is evicted."""
        try:
            status = self.path(blob.digest).stat()
        except FileNotFoundError:
            return False
        stamp = self._stamp(blob.digest)
        with suppress(FileNotFoundError):
            if stamp.read_bytes() == _identity(status):
                with suppress(PermissionError):
                    os.utime(stamp)
                return status.st_size == blob.size
        return self.rehash(blob.digest) and status.st_size == blob.size

    def rehash(self, digest: str) -> bool:
        """Hash a blob whatever its stamp says, and evict it if it is damaged."""
        try:
            identity = _identity(self.path(digest).stat())
            whole = digest_of_file(self.path(digest)) == digest
        except FileNotFoundError:
            return False
        if whole:
            self.write(self._stamp(digest), identity)
        else:
            progress.warn(f"the cached blob {digest[:19]} was damaged and has been removed")
            self.evict(digest)
        return whole

    def read(self, blob: Descriptor) -> bytes:
        """Return the checked bytes of a small blob."""
        with suppress(FileNotFoundError):
            data = self.path(blob.digest).read_bytes()
            if digest_of(data) == blob.digest:
                return data
            self.evict(blob.digest)
        raise damaged(blob)

    def put(self, media_type: str, chunks: Iterable[bytes]) -> Descriptor:
        """Store a blob. If `chunks` raises, nothing is kept."""
        sha = hashlib.sha256()
        with self._incoming() as (partial, stream):
            for chunk in chunks:
                sha.update(chunk)
                stream.write(chunk)
            stream.flush()
            blob = Descriptor(media_type, f"sha256:{sha.hexdigest()}", stream.tell())
            if not self.has(blob):
                os.utime(partial, (_BLOB_TIME, _BLOB_TIME))
                self._stamp(blob.digest).touch()
                partial.replace(self.path(blob.digest))
                self.write(self._stamp(blob.digest), _identity(os.fstat(stream.fileno())))
        return blob

    def write(self, path: Path, data: bytes) -> None:
        """Replace a small file at once. It is not synced, so its reader must tolerate damage."""
        with self._incoming() as (partial, stream):
            stream.write(data)
            stream.flush()
            partial.replace(path)

    def evict(self, digest: str) -> None:
        self.path(digest).unlink(missing_ok=True)
        self._stamp(digest).unlink(missing_ok=True)

    def digests(self) -> list[str]:
        """List the blobs that imgbuild has written or used."""
        names = (f"sha256:{name}" for name in os.listdir(self.root / "blobs" / "sha256"))
        return [name for name in names if DIGEST.fullmatch(name) and self._stamp(name).exists()]

    def last_used(self, digest: str) -> float:
        with suppress(FileNotFoundError):
            return self._stamp(digest).stat().st_mtime
        return 0.0

    def put_tar(self, chunks: Iterable[bytes]) -> Layer:
        """Compress an uncompressed tar stream into a layer."""
        sha = hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for chunk in chunks:
                sha.update(chunk)
                yield chunk

        layer = Layer(self.put(model.LAYER_GZIP, compressed(hashed())), f"sha256:{sha.hexdigest()}")
        self.remember(layer.diff_id, layer)
        return self.recall(layer.diff_id) or layer

    def put_layer_file(self, path: Path, diff_id: str) -> Layer:
        """Store a layer's file, and compress it with gzip unless it is so."""
        with path.open("rb") as stream:
            if is_gzip(stream):
                return Layer(self.put(model.LAYER_GZIP, read_chunks(stream)), diff_id)
            return self.put_tar(read_chunks(inflated(stream)))

    def remember(self, key: str, layer: Layer, *, preferred: bool = False) -> None:
        """Note that `key` (a diff ID, or any text that names a recipe) gives `layer`.

        One tar can be compressed in many ways. Its diff ID keeps the blob that it has, which a registry
        may already hold, unless the new one is `preferred`.
        """
        if preferred or key != layer.diff_id or self.recall(key) is None:
            self.write_note(key, layer.blob, {"diffID": layer.diff_id})

    def recall(self, key: str) -> Layer | None:
        """Return the layer remembered under `key`, if its blob is still here and whole."""
        note = self.read_note(key)
        if note is None or "diffID" not in note:
            return None
        layer = Layer(Descriptor.from_json(note), note["diffID"])
        return layer if self.has(layer.blob) else None

    def write_note(self, key: str, blob: Descriptor, facts: Json) -> None:
        """Keep facts about a blob for as long as the blob is kept."""
        self._ensure(self._note(key), sealed({**facts, **blob.to_json()}))

    def read_note(self, key: str) -> Json | None:
        return read_sealed(self._note(key))

    def notes(self) -> Iterator[tuple[Path, Json]]:
        """List the notes that are whole. A damaged one stays until its key is written again."""
        for path in (self.root / "layers").glob("[0-9a-f]" * 64):
            if path.is_file() and (note := read_sealed(path)):
                yield path, note

    def drop_stale_notes(self) -> None:
        for path, note in self.notes():
            if not self.path(note["digest"]).exists():
                path.unlink(missing_ok=True)

    def put_image(self, settings: Json, layers: Sequence[Layer]) -> Image:
        """Write a config (`settings` with the layers' diff IDs) and a manifest."""
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
        return self.put_config(canonical_json({**settings, "rootfs": rootfs}), layers)

    def put_config(self, config: bytes, layers: Sequence[Layer]) -> Image:
        """Write a manifest for a config that must keep its bytes, and so its image ID."""
        manifest = {
            "schemaVersion": 2,
            "mediaType": model.MANIFEST,
            "config": self.put(model.CONFIG, [config]).to_json(),
            "layers": [layer.blob.to_json() for layer in layers],
        }
        for layer in layers:
            self.remember(layer.diff_id, layer)
        return self.read_image(self.put(model.MANIFEST, [canonical_json(manifest)]))

    def read_image(self, manifest: Descriptor) -> Image:
        try:
            return parse_image(manifest, json.loads(self.read(manifest)), self.read)
        except MALFORMED as error:
            raise SurroundingsError(f"{manifest.digest[:19]} is not a valid image: {error!r}") from error

    def tag(self, name: str, image: Image) -> None:
        self._set_name(name, image.manifest)

    def untag(self, name: str) -> None:
        self._set_name(name, None)

    def index(self) -> list[Json]:
        """A damaged index lists nothing. Its images are then put together again from the layers."""
        with suppress(*MALFORMED):
            return model.index_entries(self.root)
        return []

    def tags(self) -> dict[str, Descriptor]:
        names = {}
        for entry in filter(entry_name, self.index()):
            with suppress(*MALFORMED):
                names[entry_name(entry)] = parse_descriptor(entry)
        return names

    def get(self, name: str) -> Image | None:
        """Return the image tagged `name`, if all of it is here and whole."""
        manifest = self.tags().get(name)
        return self.whole_image(manifest) if manifest else None

    def whole_image(self, manifest: Descriptor) -> Image | None:
        with suppress(SurroundingsError):
            image = self.read_image(manifest)
            if all(self.has(blob) for blob in image.blobs):
                return image
        return None

    def verify(self, image: Image) -> bool:
        """Hash all of an image, evicting what is damaged. False means: build it again.

        Stamps miss damage beneath the file system, so call this when an engine or a registry rejects a blob.
        """
        failed = [blob for blob in image.blobs if not self.rehash(blob.digest)]
        return not failed

    def _set_name(self, name: str, manifest: Descriptor | None) -> None:
        """Move or remove one name, and leave the other entries as they are."""
        with FileLock(self.root / "index.lock"):
            if self.tags().get(name) != manifest:
                own = [{**manifest.to_json(), "annotations": {model.REF_NAME: name}}] if manifest else []
                others = [entry for entry in self.index() if entry_name(entry) != name]
                write_atomic(self.root / "index.json", index_json([*others, *own]))

    def _ensure(self, path: Path, data: bytes) -> None:
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:
                return
        self.write(path, data)

    def _note(self, key: str) -> Path:
        return self.root / "layers" / hashlib.sha256(key.encode()).hexdigest()

    def _stamp(self, digest: str) -> Path:
        return self.root / "stamps" / self.path(digest).name

    @contextmanager
    def _incoming(self) -> Iterator[tuple[Path, BinaryIO]]:
        partial = self.root / "incoming" / secrets.token_hex(8)
        try:
            with partial.open("xb", buffering=1 << 16) as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)
                yield partial, stream
        except OSError as error:
            if is_disk_full(error):
                raise disk_full(self.root) from error
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _sweep_incoming(self) -> None:
        """Remove what killed writers left. The kernel has dropped their locks."""
        for partial in (self.root / "incoming").iterdir():
            with suppress(OSError):
                is_ours = re.fullmatch(r"[0-9a-f]{16}", partial.name)
                if is_ours and partial.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    with partial.open("r+b") as stream:
                        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        partial.unlink()


def damaged(blob: Descriptor) -> SurroundingsError:
    return SurroundingsError(
        f"the cached blob {blob.digest[:19]} is missing or damaged",
        "Build the image again: imgbuild makes such a blob anew.",
    )


def _identity(status: os.stat_result) -> bytes:
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def require_whole(store: Store, layers: Iterable[Layer]) -> None:
    """Hash layers before others are made from them, which would carry their damage under a valid digest."""
    if [layer for layer in layers if not store.rehash(layer.blob.digest)]:
        raise DamagedLayer
