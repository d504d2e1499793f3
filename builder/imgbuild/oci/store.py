"""The cache's OCI layout, which holds the images of record.

Every file appears by a rename, blobs before whatever names them, so processes can share the store and be
killed at any moment. Beside the layout lie notes: small files, each under a key, that say which input gave
which layer, or hold facts about a blob.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from imgbuild.cache.folders import Folder, not_ours
from imgbuild.cache.sealed import read_sealed, sealed
from imgbuild.errors import SurroundingsError
from imgbuild.files import MALFORMED, read_chunks
from imgbuild.oci import model
from imgbuild.oci.blobs import Blobs
from imgbuild.oci.codecs import compressed, is_gzip
from imgbuild.oci.index import read_index, set_name
from imgbuild.oci.layout_files import LAYOUT_MARKER
from imgbuild.oci.manifests import parse_image
from imgbuild.oci.model import Descriptor, Image, Json, Layer, canonical_json


class Store(Blobs):
    def __init__(self, root: Path | None = None) -> None:
        root = root or Folder.OCI.path()
        if (root / "index.json").exists() and not (root / "oci-layout").exists():
            raise not_ours(root)
        super().__init__(root)
        (self.root / "layers").mkdir(exist_ok=True)
        self._ensure(self.root / "oci-layout", LAYOUT_MARKER)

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
        """Store a layer's file, and compress it if it is a plain tar."""
        with path.open("rb") as stream:
            if is_gzip(stream):
                return Layer(self.put(model.LAYER_GZIP, read_chunks(stream)), diff_id)
            return self.put_tar(read_chunks(stream))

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
        with FileLock(self.root / "index.lock"):
            set_name(self.root, name, image.manifest)

    def untag(self, name: str) -> None:
        with FileLock(self.root / "index.lock"):
            set_name(self.root, name, None)

    def tags(self) -> dict[str, Descriptor]:
        return read_index(self.root)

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

    def _ensure(self, path: Path, data: bytes) -> None:
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:
                return
        self.write(path, data)

    def _note(self, key: str) -> Path:
        return self.root / "layers" / hashlib.sha256(key.encode()).hexdigest()
