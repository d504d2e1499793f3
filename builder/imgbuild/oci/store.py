"""The cache's OCI layout, which holds the images of record."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from imgbuild.files import write_atomic
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, Image, Json, Layer, canonical_json
from imgbuild.paths import cache_dir


class Store:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or cache_dir("oci")
        for folder in ("blobs/sha256", "incoming", "layers"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        if not (self.root / "oci-layout").exists():
            write_atomic(self.root / "oci-layout", '{"imageLayoutVersion":"1.0.0"}')

    def path(self, digest: str) -> Path:
        return self.root / "blobs" / "sha256" / digest.removeprefix("sha256:")

    def has(self, blob: Descriptor) -> bool:
        path = self.path(blob.digest)
        return path.exists() and path.stat().st_size == blob.size

    def put(self, media_type: str, chunks: Iterable[bytes]) -> Descriptor:
        """Store a blob. If `chunks` raises, nothing is kept."""
        partial = self.root / "incoming" / secrets.token_hex(8)
        sha = hashlib.sha256()
        try:
            with partial.open("xb") as stream:
                for chunk in chunks:
                    sha.update(chunk)
                    stream.write(chunk)
            blob = Descriptor(media_type, f"sha256:{sha.hexdigest()}", partial.stat().st_size)
            partial.replace(self.path(blob.digest))
        finally:
            partial.unlink(missing_ok=True)
        return blob

    def put_tar(self, chunks: Iterable[bytes]) -> Layer:
        """Compress an uncompressed tar stream into a layer."""
        from isal import isal_zlib

        sha = hashlib.sha256()

        def compressed() -> Iterable[bytes]:
            deflater = isal_zlib.compressobj(3, isal_zlib.DEFLATED, 31)
            for chunk in chunks:
                sha.update(chunk)
                yield deflater.compress(chunk)
            yield deflater.flush()

        layer = Layer(self.put(model.LAYER_GZIP, compressed()), f"sha256:{sha.hexdigest()}")
        self.remember(layer.diff_id, layer)
        return layer

    def remember(self, key: str, layer: Layer) -> None:
        """Note that `key` (a diff ID, or any text that names a recipe) gives `layer`."""
        write_atomic(self._note(key), canonical_json({**layer.blob.to_json(), "diffID": layer.diff_id}))

    def recall(self, key: str) -> Layer | None:
        """The layer remembered under `key`, if its blob is still here and whole."""
        if not self._note(key).exists():
            return None
        note = json.loads(self._note(key).read_bytes())
        layer = Layer(Descriptor.from_json(note), note["diffID"])
        return layer if self.has(layer.blob) else None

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
        content = json.loads(self.path(manifest.digest).read_bytes())
        config = Descriptor.from_json(content["config"])
        settings = json.loads(self.path(config.digest).read_bytes())
        pairs = zip(content["layers"], settings["rootfs"]["diff_ids"], strict=True)
        layers = tuple(Layer(Descriptor.from_json(blob), diff_id) for blob, diff_id in pairs)
        return Image(manifest, config, settings, layers)

    def tag(self, name: str, image: Image) -> None:
        with FileLock(self.root / "index.lock"):
            entries = {**self._entries(), name: image.manifest}
            manifests = [
                {**blob.to_json(), "annotations": {model.REF_NAME: key}} for key, blob in entries.items()
            ]
            write_atomic(
                self.root / "index.json", canonical_json({"schemaVersion": 2, "manifests": manifests})
            )

    def get(self, name: str) -> Image | None:
        """The image tagged `name`, if all of it is here and whole."""
        manifest = self._entries().get(name)
        if manifest is None or not self.has(manifest):
            return None
        image = self.read_image(manifest)
        return image if all(self.has(layer.blob) for layer in image.layers) else None

    def _entries(self) -> dict[str, Descriptor]:
        index = self.root / "index.json"
        manifests = json.loads(index.read_bytes())["manifests"] if index.exists() else []
        return {entry["annotations"][model.REF_NAME]: Descriptor.from_json(entry) for entry in manifests}

    def _note(self, key: str) -> Path:
        return self.root / "layers" / hashlib.sha256(key.encode()).hexdigest()
