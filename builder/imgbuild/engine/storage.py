"""Moves unpacked layers into the embedded Podman's storage, in the form that its own pull would leave.

A pull inflates, hashes and writes each layer twice. The format is private to containers/storage, so this
serves only for the one series of Podman that imgbuild installs, and never for a user's own.
"""

import base64
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

from imgbuild.host.files import Json, write_atomic
from imgbuild.host.process import uninterrupted
from imgbuild.oci.model import Layer
from imgbuild.oci.unpacked import Tree

_GZIP, _ZSTD = 2, 4
_TOKEN_BYTES = 64
_one_thread = threading.Lock()
"""A process loses its lock on a file when any thread of it closes that file."""


class Storage:
    def __init__(self, root: Path) -> None:
        self._folders, self._records = root / "overlay", root / "overlay-layers"

    def is_on_the_disk_of(self, path: Path) -> bool:
        return self._folders.stat().st_dev == path.stat().st_dev

    def held(self, layers: Sequence[Layer]) -> int:
        """Count the leading layers that are there."""
        known = {record["id"] for record in self._read()}
        return next((number for number, it in enumerate(_ids(layers)) if it not in known), len(layers))

    def add(self, layers: Sequence[Layer], trees: Sequence[Tree]) -> None:
        """Move the trees of the last of these layers in, unless another process has got in the way."""
        ids, first = _ids(layers), len(layers) - len(trees)
        with self._locked(), uninterrupted():
            records = self._read()
            known = {record["id"] for record in records}
            if ids[first - 1] not in known or any("incomplete" in it.get("flags", ()) for it in records):
                return
            for number, tree in enumerate(trees, first):
                if ids[number] not in known:
                    records.append(self._move_in(ids[number], ids[number - 1], layers[number], tree))
            write_atomic(self._records / "layers.json", json.dumps(records))

    def _move_in(self, id: str, parent: str, layer: Layer, tree: Tree) -> Json:
        folder, below = self._folders / id, self._folders / parent
        shutil.rmtree(folder, ignore_errors=True)  # From a killed process.
        for made in (folder, folder / "work", folder / "merged"):
            made.mkdir(0o700)
        tree.root.rename(folder / "diff")
        shutil.copymode(below / "diff", folder / "diff")
        tree.split.rename(self._records / f"{id}.tar-split.gz")
        link = base64.b32encode(secrets.token_bytes(20))[:26].decode()
        (self._folders / "l" / link).symlink_to(f"../{id}/diff")
        (folder / "link").write_text(link)
        lower = [(below / "lower").read_text()] if (below / "lower").exists() else []
        (folder / "lower").write_text(":".join([f"l/{(below / 'link').read_text()}", *lower]))
        return {
            "id": id,
            "parent": parent,
            "created": datetime.now(UTC).isoformat(),
            # By these a later pull of the published image knows the layer, and does not download it.
            "compressed-diff-digest": layer.blob.digest,
            "compressed-size": layer.blob.size,
            "compression": _ZSTD if layer.is_zstd else _GZIP,
            "diff-digest": layer.diff_id,
            "diff-size": tree.size,
            "uidset": [0],
            "gidset": [0],
        }

    def _read(self) -> list[Json]:
        path = self._records / "layers.json"
        return (json.loads(path.read_bytes()) or []) if path.exists() else []

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with _one_thread, (self._records / "layers.lock").open("r+b") as guard:
            fcntl.lockf(guard, fcntl.LOCK_EX)
            # A new token tells a running Podman to read the records again.
            os.pwrite(guard.fileno(), secrets.token_bytes(_TOKEN_BYTES), 0)
            yield


def _ids(layers: Sequence[Layer]) -> list[str]:
    hashes = (layer.diff_id.removeprefix("sha256:") for layer in layers)
    return list(accumulate(hashes, lambda below, own: hashlib.sha256(f"{below}+{own}".encode()).hexdigest()))
