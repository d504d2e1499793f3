"""Short jobs that any engine does for an image in the cache."""

import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.model import ImageHost, Run, Sandbox
from imgbuild.engine.temporary import temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.files import read_chunks
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import Store


class DamagedLayer(SurroundingsError):
    """The cache held a damaged blob and has dropped it, so the same build will now succeed."""

    def __init__(self) -> None:
        super().__init__("a layer in the cache was damaged, and has been dropped", "Build again.")


def require_whole(store: Store, layers: Iterable[Layer]) -> None:
    """Hash layers before others are made from them, which would carry their damage under a valid digest."""
    if [layer for layer in layers if not store.rehash(layer.blob.digest)]:
        raise DamagedLayer


def load_checked(engine: ImageHost, store: Store, image: Image, tag: str) -> None:
    """Load an image. Damage that left a blob's size and times alone shows only when an engine rejects it."""
    try:
        engine.load(store, image, tag)
    except SurroundingsError as error:
        if store.verify(image):
            raise
        raise DamagedLayer from error


@contextmanager
def loaded(engine: ImageHost, store: Store, image: Image) -> Iterator[str]:
    with temporary_tag(engine) as tag:
        load_checked(engine, store, image, tag)
        yield tag


def layer_from_container(
    engine: Sandbox, store: Store, reference: str, run: Run, tar: str, what: str
) -> Layer:
    """Run a command as root, and keep the file `tar` that it writes as a layer."""
    return layer_and_output(engine, store, reference, run, tar, what)[0]


def layer_and_output(
    engine: Sandbox, store: Store, reference: str, run: Run, tar: str, what: str
) -> tuple[Layer, str]:
    with scratch_dir() as work:
        outcome = engine.run(reference, replace(run, user="0:0", receive=(tar, work / "received.tar")))
        if outcome.status:
            tail = "\n".join(f"  {line}" for line in (outcome.stdout + outcome.stderr).splitlines()[-15:])
            raise SurroundingsError(
                f"{what} failed in the container with status {outcome.status}\n{tail}",
                "Check the engine's free disk. Another platform's image also needs qemu-user-static.",
            )
        with tarfile.open(work / "received.tar") as received:
            stream = received.extractfile(received.getmembers()[0])
            assert stream is not None
            return store.put_tar(read_chunks(stream)), outcome.stdout
