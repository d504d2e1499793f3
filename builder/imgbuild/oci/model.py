"""The parts of an OCI image, and the small files that make blobs into a layout that every engine loads.

What parses a document of the wrong shape raises one of MALFORMED.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from imgbuild.host.files import MALFORMED, Json, canonical_json, sha256_of
from imgbuild.oci.reference import DIGEST

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER_TAR = "application/vnd.oci.image.layer.v1.tar"
LAYER_GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"
LAYER_ZSTD = "application/vnd.oci.image.layer.v1.tar+zstd"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_CONFIG = "application/vnd.docker.container.image.v1+json"
REF_NAME = "org.opencontainers.image.ref.name"
ZSTD_MARK = "io.github.containers.compression.zstd"
"""Podman prefers the entry of an index that has this annotation. Other clients take the first that fits."""
LAYOUT_MARKER = b'{"imageLayoutVersion":"1.0.0"}'
_CONTAINERD_NAME = "io.containerd.image.name"


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    return "sha256:" + sha256_of(path)


@dataclass(frozen=True)
class Descriptor:
    media_type: str
    digest: str
    size: int

    def to_json(self) -> Json:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}

    @staticmethod
    def from_json(value: Json) -> "Descriptor":
        return Descriptor(value["mediaType"], value["digest"], value["size"])


@dataclass(frozen=True)
class Layer:
    blob: Descriptor
    diff_id: str
    """The digest of the uncompressed tar."""

    @property
    def is_zstd(self) -> bool:
        return self.blob.media_type == LAYER_ZSTD


@dataclass(frozen=True)
class Image:
    manifest: Descriptor
    config: Descriptor
    settings: Json
    """The parsed config blob."""
    layers: tuple[Layer, ...]
    twins: tuple["Image", ...] = ()
    """Other manifests of this ID, whose layers are compressed otherwise."""

    @property
    def forms(self) -> list["Image"]:
        """This image and its twins, each with the others as its own twins."""
        bare = [replace(self, twins=()), *self.twins]
        return [replace(it, twins=tuple(other for other in bare if other is not it)) for it in bare]

    @property
    def compression(self) -> str:
        """What a client must be able to read."""
        return "zstd" if any(layer.is_zstd for layer in self.layers) else "gzip"

    @property
    def id(self) -> str:
        return self.config.digest

    @property
    def blobs(self) -> tuple[Descriptor, ...]:
        """Each blob once, with the manifest after all that it names."""
        return tuple(dict.fromkeys([*(layer.blob for layer in self.layers), self.config, self.manifest]))

    @property
    def size(self) -> int:
        """What a first pull downloads."""
        return sum(blob.size for blob in self.blobs)

    @property
    def platform(self) -> str:
        return f"{self.settings['os']}/{self.settings['architecture']}"

    def is_for(self, platform: str) -> bool:
        """A variant, as in linux/arm64/v8, does not count."""
        return self.platform.split("/") == platform.split("/")[:2]

    @property
    def labels(self) -> dict[str, str]:
        return self.settings.get("config", {}).get("Labels") or {}


def parse_descriptor(entry: Json) -> Descriptor:
    """Read a descriptor, and check it, since its digest becomes a path or a URL."""
    blob = Descriptor.from_json(entry)
    if not (
        DIGEST.fullmatch(blob.digest) and isinstance(blob.size, int) and isinstance(blob.media_type, str)
    ):
        raise ValueError(f"not a sha256 descriptor: {blob.digest!r}")
    return blob


def parse_image(manifest: Descriptor, content: Json, read: Callable[[Descriptor], bytes]) -> Image:
    """Put an image together from its manifest's content, and the config that `read` gives."""
    config = parse_descriptor(content["config"])
    settings = json.loads(read(config))
    pairs = zip(content["layers"], settings["rootfs"]["diff_ids"], strict=True)
    layers = tuple(Layer(parse_descriptor(blob), diff_id) for blob, diff_id in pairs)
    if not all(DIGEST.fullmatch(layer.diff_id) for layer in layers):
        raise ValueError("not an image config")
    return Image(manifest, config, settings, layers)


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def index_json(entries: Sequence[Json]) -> bytes:
    return canonical_json({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries})


def index_entries(root: Path) -> list[Json]:
    """Read a layout's index, which may list other programs' images too."""
    with suppress(FileNotFoundError):
        return [dict(entry) for entry in json.loads((root / "index.json").read_bytes())["manifests"] or ()]
    return []


def entry_name(entry: Json) -> str:
    with suppress(*MALFORMED):
        return str(entry["annotations"][REF_NAME])
    return ""


def layout_files(
    image: Image, name: str, entries: Sequence[Json] = (), docker_entries: Sequence[Json] = ()
) -> dict[str, bytes]:
    """Return the files that list `image` as `name`, after those earlier entries that have other names.

    Docker's classic store reads manifest.json in place of the index.
    """
    own = {**image.manifest.to_json(), "annotations": {REF_NAME: name, _CONTAINERD_NAME: name}}
    others = [it for it in entries if entry_name(it) != name]
    layers = [blob_name(layer.blob.digest) for layer in image.layers]
    for_docker = [it for it in docker_entries if name not in (it.get("RepoTags") or [])]
    for_docker.append({"Config": blob_name(image.id), "RepoTags": [name], "Layers": layers})
    return {
        "oci-layout": LAYOUT_MARKER,
        "index.json": index_json([*others, own]),
        "manifest.json": canonical_json(for_docker),
    }
