"""Sends blobs one at a time once an upload has been cut off.

GHCR ends an upload after ten minutes. On a slow line, blobs that share it may each miss a limit that they
would meet alone.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.net.retries import Transient
from imgbuild.oci.model import Descriptor
from imgbuild.progress import format_size, say

# A connection that ends sooner than this was refused or lost, and met no time limit.
_LONG_UPLOAD = 0.25
_CUTS_ALONE = 3


class Pacer:
    def __init__(self, registry: str) -> None:
        self._registry = registry
        self._changed = threading.Condition()
        self._running = 0
        self._one_at_a_time = False
        self._cuts_alone: dict[Descriptor, int] = {}

    @contextmanager
    def turn(self, blob: Descriptor) -> Iterator[None]:
        """Wait for a turn, and watch one attempt to send a blob."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._one_at_a_time and self._running))
            self._running += 1
            alone = self._one_at_a_time
        started = time.monotonic()
        try:
            yield
        except (httpx.TransportError, Transient):
            self._note_cut(blob, time.monotonic() - started, alone=alone)
            raise
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _note_cut(self, blob: Descriptor, seconds: float, *, alone: bool) -> None:
        with self._changed:
            if not self._one_at_a_time and self._running > 1:
                say(f"{self._registry} cut an upload off, so blobs now go up one at a time.")
            self._one_at_a_time = True
            self._cuts_alone[blob] = self._cuts_alone.get(blob, 0) + (alone and seconds >= _LONG_UPLOAD)
        if self._cuts_alone[blob] >= _CUTS_ALONE:
            raise SurroundingsError(
                f"{self._registry} keeps cutting off the upload of a {format_size(blob.size)} layer, "
                f"last after {seconds:.0f} s, though nothing else was being sent",
                "It, or a proxy, limits the time of an upload: GHCR allows 10 minutes. To go up in "
                f"{seconds:.0f} s, the layer needs {8e-6 * blob.size / seconds:.1f} Mbit/s. "
                "Run the command again on a faster line, or in CI; finished transfers are kept.",
            )
