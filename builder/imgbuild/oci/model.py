"""The parts of an OCI image."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from imgbuild.files import Json as Json
from imgbuild.files import canonical_json as canonical_json
from imgbuild.files import sha256_of

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER_GZIP = "application/vnd.oci.image.layer.v1.tar+gzip"
REF_NAME = "org.opencontainers.image.ref.name"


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


@dataclass(frozen=True)
class Image:
    manifest: Descriptor
    config: Descriptor
    settings: Json
    """The parsed config blob."""
    layers: tuple[Layer, ...]

    @property
    def id(self) -> str:
        return self.config.digest

    @property
    def blobs(self) -> tuple[Descriptor, ...]:
        """Each blob once, with the manifest after all that it names."""
        return tuple(dict.fromkeys([*(layer.blob for layer in self.layers), self.config, self.manifest]))

    @property
    def platform(self) -> str:
        return f"{self.settings['os']}/{self.settings['architecture']}"

    @property
    def labels(self) -> dict[str, str]:
        return self.settings.get("config", {}).get("Labels") or {}
