"""Bytes as the registry saw them, from its access log and its disk."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

LOGGED = {"REGISTRY_LOG_ACCESSLOG_DISABLED": "false"}
"""The variables of a registry whose traffic can be watched."""

_UPLOAD = re.compile(r'"(?:PUT|POST) \S+/blobs/uploads/\S*[?&]digest=(sha256:\w+)\S* HTTP\S+" 201')
_DOWNLOAD = re.compile(r'"GET /v2/\S+ HTTP\S+" 20\d (\d+)')
# The registry logs a request after it has answered.
_LOG_DELAY = 0.3

Registry = Any
"""tests/support/registries.py has no annotations."""


@dataclass
class Traffic:
    uploads: list[tuple[str, int]] = field(default_factory=list)
    """The digest and size of each blob that was sent, even if the registry had it already."""
    arrivals: list[float] = field(default_factory=list)
    """When each of those was complete."""
    downloaded: int = 0

    @property
    def uploaded(self) -> int:
        return sum(size for _, size in self.uploads)


@contextmanager
def watching(registry: Registry) -> Iterator[Traffic]:
    """The traffic is filled in when the block ends."""
    time.sleep(_LOG_DELAY)
    traffic, start = Traffic(), registry.log.stat().st_size
    yield traffic
    time.sleep(_LOG_DELAY)
    log = unquote(registry.log.read_bytes()[start:].decode(errors="replace"))
    for digest in _UPLOAD.findall(log):
        stat = registry.blob_file(digest).stat()
        traffic.uploads.append((digest, stat.st_size))
        traffic.arrivals.append(stat.st_ctime)
    traffic.downloaded = sum(map(int, _DOWNLOAD.findall(log)))


def layer_sizes(registry: Registry, digest: str) -> dict[str, int]:
    """The layers of the image with this manifest, or of all that this index lists."""
    manifest = json.loads(registry.blob_file(digest).read_bytes())
    sizes = {layer["digest"]: layer["size"] for layer in manifest.get("layers", ())}
    for entry in manifest.get("manifests", ()):
        sizes |= layer_sizes(registry, entry["digest"])
    return sizes


def stored_bytes(registry: Registry) -> int:
    return sum(blob.stat().st_size for blob in registry.folder.glob("data/**/blobs/sha256/*/*/data"))
