"""Uploads blobs while others are still being made."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from imgbuild.errors import ImgbuildError
from imgbuild.oci.model import Descriptor
from imgbuild.oci.store import Store
from imgbuild.registry.pacing import Pacer
from imgbuild.registry.repository import Repository
from imgbuild.registry.uploads import upload_blob
from imgbuild.tasks import IDLE_INTERVAL, Stopped, check_stopped, run_tasks

_WORKERS = 3


@contextmanager
def early_uploads(
    repository: Repository, store: Store, sent: list[Descriptor]
) -> Iterator[Callable[[Descriptor], None]]:
    """Lend a function that has a blob uploaded, and add to `sent`. A block that ends well waits for them all.

    A failure only ends these uploads. The caller's own, which must follow, meets it again and reports it.
    """
    waiting: queue.SimpleQueue[Descriptor | None] = queue.SimpleQueue()
    offered: dict[Descriptor, object] = {}
    cancel, pacer = threading.Event(), Pacer(repository.reference.registry)

    def offer(blob: Descriptor) -> None:
        if offered.setdefault(blob, mine := object()) is mine:
            waiting.put(blob)

    def drain(_: int) -> None:
        while True:
            check_stopped()
            with suppress(queue.Empty):
                if (blob := waiting.get(timeout=IDLE_INTERVAL)) is None:
                    return
                path = store.path(blob.digest)
                if not repository.has_blob(blob) and upload_blob(repository, blob, path, pacer=pacer):
                    sent.append(blob)

    def upload() -> None:
        with suppress(ImgbuildError, OSError, Stopped):
            run_tasks(drain, range(_WORKERS), _WORKERS, cancel=cancel)

    thread = threading.Thread(target=upload, daemon=True)
    thread.start()
    try:
        yield offer
        for _ in range(_WORKERS):
            waiting.put(None)
        thread.join()
    finally:
        cancel.set()
        thread.join()
