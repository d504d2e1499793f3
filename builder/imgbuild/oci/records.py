"""What the cache knows of an image besides its bytes: one record for each image ID.

A record is a note on the image's config, and so goes when that does.
"""

import os
from pathlib import Path
from typing import TypedDict, Unpack, cast

from filelock import FileLock

from imgbuild.host.files import Json
from imgbuild.oci.model import Descriptor
from imgbuild.oci.store import Store


class ImageRecord(TypedDict, total=False):
    path: str
    """The spec file that last gave the image, from `encode_path`."""
    kept: list[str]
    """The blobs that `prune` spares for as long as the image is a built one, so that it stays up to date."""
    searched: bool
    """Whether its copied files are known to hold no password."""
    checked: float
    """For a base or a stage, when the archive was last asked for newer packages."""
    provenance: Json
    """Where the build's inputs came from, and who ran it."""
    borrowed: str
    """The published image, by its digest, in whose registry the layers were left."""
    attachments: dict[str, str]
    """The digest of each document that has been read from it, by media type."""


def read_record(store: Store, image_id: str) -> ImageRecord:
    return cast(ImageRecord, store.read_note(_key(image_id)) or {})


def update_record(store: Store, config: Descriptor, **fields: Unpack[ImageRecord]) -> None:
    """Set some fields. Processes take turns, so that none drops what another has set."""
    with FileLock(store.root / "index.lock"):
        store.write_note(_key(config.digest), config, {**read_record(store, config.digest), **fields})


def built_key(spec: Path, platform: str) -> str:
    """Name the note that points to the image that a spec file last gave. Its namesakes share the tag."""
    return f"image of {encode_path(spec)} {platform}"


def encode_path(path: Path) -> str:
    """Spell a path for JSON, which cannot hold every file name."""
    return os.fsencode(path).hex()


def decode_path(text: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(text)))


def _key(image_id: str) -> str:
    return f"record of {image_id}"
