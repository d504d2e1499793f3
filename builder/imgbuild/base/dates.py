"""The two dates of a base or a stage.

Its config has that of its newest package, so that the same packages give the same image ID. When the archive
was last asked for newer ones is a note in the cache.
"""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from imgbuild.oci import Image, Layer, Store, member_path, read_layer
from imgbuild.oci.model import Json

# dpkg leaves this file the time that it has in its package.
_CHECKSUMS = re.compile(r"/var/lib/dpkg/info/[^/]+\.md5sums")


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def created_at(settings: Json) -> int:
    return int(datetime.fromisoformat(settings.get("created") or timestamp(0)).timestamp())


def newest_package(store: Store, layers: Iterable[Layer]) -> int:
    """Return the date of the newest Debian package that these layers install, or 0."""
    times = [0]
    for layer in layers:
        with read_layer(store, layer) as archive:
            times += (int(it.mtime) for it in archive if _CHECKSUMS.fullmatch(member_path(it.name)))
    return max(times)


def note_checked(store: Store, image: Image) -> None:
    store.write_note(f"checked {image.id}", image.config, {"time": time.time()})


def checked_at(store: Store, image: Image) -> float:
    """Return the last time at which the image is known to have had the current packages."""
    note = store.read_note(f"checked {image.id}")
    return float(note["time"]) if note else created_at(image.settings)
