"""Gets blobs into a repository: skipped if they are there, mounted if a neighbour has them, else sent."""

from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import httpx

from imgbuild.cache.folders import Folder
from imgbuild.errors import SurroundingsError
from imgbuild.files import read_chunks, write_atomic
from imgbuild.net.retries import Transient
from imgbuild.oci.model import Descriptor, digest_of_file
from imgbuild.oci.reference import Reference
from imgbuild.oci.store import Store
from imgbuild.progress import Advance, step
from imgbuild.registry.pacing import Pacer
from imgbuild.registry.repository import Repository
from imgbuild.registry.session import describe
from imgbuild.tasks import check_stopped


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
    pacer = Pacer(repository.reference.registry)
    with step(f"Uploading to {repository.reference}", sum(blob.size for blob in missing)) as advance:
        sent = repository.in_parallel(
            lambda blob: upload_blob(repository, blob, store.path(blob.digest), advance, pacer), missing
        )
    return [blob for blob, was_sent in zip(missing, sent, strict=True) if was_sent]


def upload_blob(
    repository: Repository,
    blob: Descriptor,
    source: Path | bytes,
    advance: Advance = lambda count: None,
    pacer: Pacer | None = None,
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
        with closing(session.send("PUT", url, headers=headers, body=body)) as response:
            if response.status_code in (404, 416):  # a restarted registry has forgotten the upload
                raise Transient(describe(response))
            if response.status_code == 400 and isinstance(source, Path):
                _discard_if_damaged(source, blob)
            if not response.is_success:
                raise session.failure(response, f"take the blob {blob.digest}")
            response.read()
        return True

    def paced() -> bool:
        with pacer.turn(blob) if pacer else nullcontext():
            return attempt()

    sent = session.retry(paced)
    if isinstance(source, Path):
        remember_repository(repository.reference, blob)
    return sent


def remember_repository(reference: Reference, blob: Descriptor) -> None:
    """Remember which repository has a blob. A mount has to name a repository that holds the blob."""
    write_atomic(_repository_file(reference, blob), reference.repository)


def note_damaged(reference: Reference, blob: Descriptor) -> None:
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
        try:
            response = session.send("POST", mount, scopes=(f"repository:{source}:pull",))
            response.read()
        except SurroundingsError:
            pass  # This login may not read the neighbour. Any wider fault shows again below.
    if response is None or not response.is_success:
        response = session.send("POST", url)
        response.read()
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
