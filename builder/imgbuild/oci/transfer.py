"""Pulls images into the cache, and uploads blobs.

A blob is skipped if the repository has it, mounted if a neighbour has it, and otherwise sent.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import httpx

from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.host.cache import Folder
from imgbuild.host.files import read_chunks, write_atomic
from imgbuild.host.http import Transient
from imgbuild.host.progress import Advance, format_size, say, step
from imgbuild.host.tasks import IDLE_INTERVAL, Stopped, check_stopped, run_tasks
from imgbuild.oci.compression import Compression, note_twins, zstd_layer
from imgbuild.oci.model import LAYER_GZIP, LAYER_TAR, LAYER_ZSTD, Descriptor, Image, Layer, digest_of_file
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import DamagedAnswer, Repository, list_platforms, read_images
from imgbuild.oci.session import describe
from imgbuild.oci.store import Store
from imgbuild.oci.tars import BAD_LAYER, LAYER_TYPES, diff_id_of, is_zstd

_EARLY_WORKERS = 3
# A connection that ends sooner than this was refused or lost, and met no time limit.
_LONG_UPLOAD = 0.25
_CUTS_ALONE = 3


class _Pacer:
    """Sends blobs one at a time once an upload has been cut off.

    GHCR ends an upload after ten minutes. On a slow line, blobs that share it may each miss a limit that they
    would meet alone.
    """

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


def missing_blobs(repository: Repository, blobs: Iterable[Descriptor]) -> list[Descriptor]:
    """List the blobs that the repository lacks, largest first, lest the longest upload start last."""
    unique = sorted({blob.digest: blob for blob in blobs}.values(), key=lambda blob: -blob.size)
    present = repository.in_parallel(repository.has_blob, unique)
    return [blob for blob, found in zip(unique, present, strict=True) if not found]


def upload_blobs(repository: Repository, store: Store, blobs: Iterable[Descriptor]) -> list[Descriptor]:
    """Upload the missing blobs, and return those whose bytes had to be sent."""
    missing = missing_blobs(repository, blobs)
    if not missing:
        return []
    pacer = _Pacer(repository.reference.registry)
    with step(f"Uploading to {repository.reference}", sum(blob.size for blob in missing)) as advance:
        sent = repository.in_parallel(
            lambda blob: upload_blob(repository, blob, store.path(blob.digest), advance, pacer), missing
        )
    return [blob for blob, was_sent in zip(missing, sent, strict=True) if was_sent]


@contextmanager
def early_uploads(
    repository: Repository, store: Store, sent: list[Descriptor], compression: Compression = "gzip"
) -> Iterator[Callable[[Layer], None]]:
    """Lend a function that has a layer uploaded while others are still being made, and add to `sent`.

    A block that ends well waits for them all. A failure only ends these uploads: the caller's own, which must
    follow, meets it again and reports it.
    """
    waiting: queue.SimpleQueue[Layer | None] = queue.SimpleQueue()
    offered: dict[Layer, object] = {}
    cancel, pacer = threading.Event(), _Pacer(repository.reference.registry)

    def offer(layer: Layer) -> None:
        if offered.setdefault(layer, mine := object()) is mine:
            waiting.put(layer)

    def send(blob: Descriptor) -> None:
        if not repository.has_blob(blob) and upload_blob(
            repository, blob, store.path(blob.digest), pacer=pacer
        ):
            sent.append(blob)

    def drain(_: int) -> None:
        while True:
            check_stopped()
            with suppress(queue.Empty):
                if (layer := waiting.get(timeout=IDLE_INTERVAL)) is None:
                    return
                if compression != "zstd" and not layer.is_zstd:
                    send(layer.blob)
                if compression != "gzip":
                    send(zstd_layer(store, layer, repository.has_blob).blob)

    def upload() -> None:
        with suppress(ImgbuildError, OSError, Stopped):
            run_tasks(drain, range(_EARLY_WORKERS), _EARLY_WORKERS, cancel=cancel)

    thread = threading.Thread(target=upload, daemon=True)
    thread.start()
    try:
        yield offer
        for _ in range(_EARLY_WORKERS):
            waiting.put(None)
        thread.join()
    finally:
        cancel.set()
        thread.join()


def upload_blob(
    repository: Repository,
    blob: Descriptor,
    source: Path | bytes,
    advance: Advance = lambda count: None,
    pacer: _Pacer | None = None,
) -> bool:
    """Mount or send a blob, and return whether its bytes were sent."""
    session = repository.session
    counted = 0

    def chunks() -> Iterator[bytes]:
        nonlocal counted
        assert isinstance(source, Path)
        with source.open("rb") as stream:
            for chunk in read_chunks(stream):
                check_stopped()
                yield chunk
                advance(max(stream.tell() - counted, 0))
                counted = max(stream.tell(), counted)

    def attempt() -> bool:
        location = session.retry(lambda: _begin(repository, blob))
        if location is None:
            return False
        # The location's own query is the registry's signed state, which must not be encoded anew.
        url = f"{location}{'&' if location.query else '?'}digest={blob.digest}"
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        body = source if isinstance(source, bytes) else chunks
        response = session.send("PUT", url, headers=headers, body=body)
        if response.status_code in (404, 416):  # a restarted registry has forgotten the upload
            raise Transient(describe(response))
        if response.status_code == 400 and isinstance(source, Path):
            _discard_if_damaged(source, blob)
        if not response.is_success:
            raise session.failure(response, f"take the blob {blob.digest}")
        return True

    def paced() -> bool:
        with pacer.turn(blob) if pacer else nullcontext():
            return attempt()

    sent = session.retry(paced)
    if isinstance(source, Path):
        _remember_repository(repository.reference, blob)
    return sent


def _remember_repository(reference: Reference, blob: Descriptor) -> None:
    """Remember which repository has a blob. A mount has to name a repository that holds the blob."""
    write_atomic(_repository_file(reference, blob), reference.repository)


def _note_damaged(reference: Reference, blob: Descriptor) -> None:
    """Remember that a registry sent wrong bytes for a blob. It will go on saying that it has that blob."""
    _repository_file(reference, blob).with_suffix(".damaged").touch()


def is_damaged(reference: Reference, blob: Descriptor) -> bool:
    return _repository_file(reference, blob).with_suffix(".damaged").exists()


def _repository_file(reference: Reference, blob: Descriptor) -> Path:
    return Folder.BLOB_HOMES.path(reference.registry.replace(":", "_")) / blob.digest.partition(":")[2]


def _begin(repository: Repository, blob: Descriptor) -> httpx.URL | None:
    """Start an upload, and return where to send the blob, or None if it could be mounted."""
    session, url = repository.session, f"{repository.path}/blobs/uploads/"
    known = _repository_file(repository.reference, blob)
    # A damaged note only makes the mount fail.
    source = known.read_text(errors="replace") if known.exists() else None
    response = None
    if source and source != repository.reference.repository:
        mount = httpx.URL(url, params={"mount": blob.digest, "from": source})
        # This login may not read the neighbour. Any wider fault shows again below.
        with suppress(SurroundingsError):
            response = session.send("POST", mount, scopes=(f"repository:{source}:pull",))
    if response is None or not response.is_success:
        response = session.send("POST", url)
    elif response.status_code == 201:
        return None
    if response.status_code != 202 or "Location" not in response.headers:
        raise session.failure(response, "start an upload")
    return response.url.join(response.headers["Location"])


def _discard_if_damaged(path: Path, blob: Descriptor) -> None:
    if digest_of_file(path) == blob.digest:
        return
    path.unlink()
    raise SurroundingsError(
        f"the cache's copy of {blob.digest} was damaged, and has been removed",
        "Run `imgbuild build` to make it again, then publish.",
    )


def offered_platforms(repository: Repository, digest: str, store: Store) -> list[str]:
    """Return the platforms under a digest. They never change, so the registry is asked once."""
    key = f"platforms of {digest}"
    if known := store.read_note(key):
        return list(known["platforms"])
    top = repository.require_manifest(digest)
    platforms = list_platforms(repository, top)
    store.write_note(key, store.put(top.media_type, [top.data]), {"platforms": platforms})
    return platforms


def pull_image(
    repository: Repository, reference: Reference, platform: str, store: Store, *, exactly: bool = False
) -> Image:
    """Copy one platform's image into `store`, with its ID intact.

    Unless `exactly` is set, a layer that the store has compressed otherwise will do.
    """
    (image,) = read_images(repository, repository.require_manifest(reference.target), platform)
    wanted = {layer.diff_id: layer for layer in image.layers}
    held = {diff_id: layer for diff_id in wanted if (layer := store.recall(diff_id))}
    if exactly:
        held = {diff_id: layer for diff_id, layer in wanted.items() if store.has(layer.blob)}
        for layer in held.values():
            _remember_repository(repository.reference, layer.blob)
    missing = [layer for diff_id, layer in wanted.items() if diff_id not in held]
    for layer in missing:
        if layer.blob.media_type not in LAYER_TYPES:
            raise BadInput(
                f"{reference} has a layer of type {layer.blob.media_type}, which imgbuild cannot read",
                "Use a gzip copy of it: `skopeo copy --dest-compress-format gzip` makes one.",
            )
    if missing:
        with step(f"Pulling {reference}", sum(layer.blob.size for layer in missing)) as advance:
            pulled = repository.in_parallel(lambda it: pull_layer(repository, it, store, advance), missing)
        held |= {layer.diff_id: layer for layer in pulled}
    note_twins(store, image, held.values())
    return store.put_config(
        repository.read_config(image.config), [held[layer.diff_id] for layer in image.layers]
    )


def pull_layer(
    repository: Repository, layer: Layer, store: Store, advance: Advance = lambda _: None
) -> Layer:
    """Copy a layer into `store`, checked against both its digest and its diff ID."""

    def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            advance(len(chunk))

    was_here, is_plain = store.has(layer.blob), layer.blob.digest == layer.diff_id
    media_type = LAYER_TAR if is_plain else LAYER_GZIP
    try:
        blob = repository.stream_blob(layer.blob, lambda chunks: store.put(media_type, counted(chunks)))
    except DamagedAnswer:
        _note_damaged(repository.reference, layer.blob)
        raise
    path = store.path(blob.digest)
    try:
        fault = "" if is_plain or diff_id_of(path) == layer.diff_id else "does not match its diff ID"
    except BAD_LAYER:
        fault = "is not valid gzip or zstd"
    if fault:
        if not was_here:
            store.evict(blob.digest)
        raise repository.damaged(f"the layer {layer.blob.digest} {fault}")
    with path.open("rb") as stream:
        kept = Layer(replace(blob, media_type=LAYER_ZSTD) if is_zstd(stream) else blob, layer.diff_id)
    store.remember(kept.diff_id, kept)
    _remember_repository(repository.reference, layer.blob)
    return kept
