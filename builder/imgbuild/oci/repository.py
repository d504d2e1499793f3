"""Manifests and blobs of one repository. Whatever is read is checked against its digest."""

import hashlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from threading import Lock
from typing import Self, TypeVar

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.host.http import Transient
from imgbuild.host.progress import format_size, say, warn
from imgbuild.host.tasks import check_stopped, run_tasks
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, Image, digest_of, parse_descriptor, parse_image
from imgbuild.oci.reference import DIGEST, TAG, Reference
from imgbuild.oci.session import Missing, OutOfScope, Session
from imgbuild.oci.store import Store

T = TypeVar("T")
R = TypeVar("R")

INDEX_TYPES = (model.INDEX, "application/vnd.docker.distribution.manifest.list.v2+json")
IMAGE_TYPES = (model.MANIFEST, "application/vnd.docker.distribution.manifest.v2+json")
CHUNK = 1 << 20
MOVING_TAGS = (
    "Exempt the tags that imgbuild moves from the repository's rule for immutable tags: "
    "each image's NAME, _candidate-* and sha256-*. Then run the command again."
)
_ACCEPT = {"Accept": ", ".join(INDEX_TYPES + IMAGE_TYPES)}
_MAX_DOCUMENT = 32 << 20
_PARALLEL = 4


class Damaged(SurroundingsError):
    """The registry answered, with the wrong bytes."""


BROKEN = (Damaged, Missing, BadInput)
"""What reading an image raises if nobody could pull it. Any other error says nothing about the image."""


@dataclass(frozen=True)
class Manifest:
    """An image manifest or an index, with its exact bytes."""

    media_type: str
    data: bytes

    @staticmethod
    def of(media_type: str, **fields: object) -> "Manifest":
        return Manifest(media_type, canonical_json({"schemaVersion": 2, "mediaType": media_type, **fields}))

    @cached_property
    def content(self) -> Json:
        return dict(json.loads(self.data))

    @property
    def digest(self) -> str:
        return digest_of(self.data)

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor(self.media_type, self.digest, len(self.data))


class Repository:
    def __init__(self, reference: Reference, *, push: bool = False, cached: bool = False) -> None:
        """With `cached`, manifests are kept in the store. Docker Hub counts each GET of one as a pull."""
        self.reference = Reference(reference.registry, reference.repository)
        self.session = Session(self.reference, "pull,push" if push else "pull")
        self.path = f"/v2/{reference.repository}"
        self.sends_referrers_away = False
        """Whether a request for referrers was redirected to another host, which is then not asked again."""
        self._store: Store | None = None
        self._expected: dict[str, bytes] = {}
        self._reading: dict[str, Lock] = {}
        with suppress(SurroundingsError, OSError):  # A reader needs no cache that it can write to.
            self._store = Store() if cached else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.session.close()

    def get_manifest(self, target: str) -> Manifest | None:
        """Return the manifest under a tag or a digest, if the registry has one now."""
        if not self._store:
            return self._download(target)
        if (head := self._head(target)) is None:
            return None
        digest = head.get("Docker-Content-Digest", "")
        if not DIGEST.fullmatch(digest) or (":" in target and digest != target):
            return self._download(target)
        with self._reading.setdefault(digest, Lock()):
            size = head.get("Content-Length", "")
            data = self._expected.get(digest)
            if data is None and size.isdecimal() and int(size) <= _MAX_DOCUMENT:
                with suppress(SurroundingsError, OSError):
                    data = self._store.read(Descriptor("", digest, int(size)))
            if data and size in ("", str(len(data))):
                return self._parse(target, head, data)
            return self._download(target)

    def expect(self, manifest: Manifest) -> None:
        """Spare the download of a manifest whose bytes are known."""
        self._expected[manifest.digest] = manifest.data

    def require_manifest(self, target: str) -> Manifest:
        if manifest := self.get_manifest(target):
            return manifest
        raise Missing(
            f"{self.reference}{'@' if ':' in target else ':'}{target} does not exist (404)",
            "Check the repository and the tag.",
        )

    def get_digest(self, target: str) -> str | None:
        """Find what a tag names, if anything. A HEAD request does not count as a pull."""
        if (head := self._head(target)) is None:
            return None
        if DIGEST.fullmatch(digest := head.get("Docker-Content-Digest", "")):
            return str(digest)
        manifest = self._download(target)
        return manifest.digest if manifest else None

    def find_digest(self, target: str) -> str:
        return self.get_digest(target) or self.require_manifest(target).digest

    def _head(self, target: str) -> httpx.Headers | None:
        """Return None for a 404, and no headers for another failure, since only a GET says why."""

        def attempt() -> httpx.Headers | None:
            url = f"{self.path}/manifests/{target}"
            with closing(self.session.send("HEAD", url, headers=_ACCEPT)) as response:
                if response.status_code in (401, 403):
                    raise self.session.failure(response, f"answer for {url}")
                response.read()
                if response.status_code == 404:
                    return None
                return response.headers if response.is_success else httpx.Headers()

        return self.session.retry(attempt)

    def _download(self, target: str) -> Manifest | None:
        found = self.get(f"{self.path}/manifests/{target}", _ACCEPT)
        if found is None:
            return None
        response, data = found
        expected = target if ":" in target else response.headers.get("Docker-Content-Digest", "")
        if DIGEST.fullmatch(expected) and digest_of(data) != expected:
            raise self.damaged(f"the manifest {target} does not match its digest")
        return self._keep(self._parse(target, response.headers, data))

    def _parse(self, target: str, headers: httpx.Headers, data: bytes) -> Manifest:
        try:
            media_type = json.loads(data).get("mediaType") or headers["Content-Type"]
            return Manifest(media_type.partition(";")[0], data)
        except (ValueError, AttributeError, KeyError):
            raise self.damaged(f"the answer for {target} is not a manifest") from None

    def _keep(self, manifest: Manifest) -> Manifest:
        if self._store:
            self.expect(manifest)
            with suppress(SurroundingsError, OSError):
                self._store.put(manifest.media_type, [manifest.data])
        return manifest

    def list_tags(self) -> list[str]:
        tags: dict[str, None] = {}
        url: str | httpx.URL = f"{self.path}/tags/list"
        while found := self.get(url, {}, absent=(404, 405), stay=True):
            response, data = found
            try:
                page = [tag for tag in json.loads(data)["tags"] or () if TAG.fullmatch(tag)]
            except MALFORMED:
                raise self.damaged("its list of tags is malformed") from None
            is_new = not tags.keys() >= set(page)
            tags |= dict.fromkeys(page)
            if not is_new or "next" not in response.links:
                break
            url = response.url.join(response.links["next"]["url"])
        return list(tags)

    def put_manifest(self, manifest: Manifest, tag: str | None = None) -> httpx.Headers:
        target = tag or manifest.digest
        self._keep(manifest)

        def attempt() -> httpx.Headers:
            url, headers = f"{self.path}/manifests/{target}", {"Content-Type": manifest.media_type}
            with closing(self.session.send("PUT", url, headers=headers, body=manifest.data)) as response:
                if response.is_success:
                    response.read()
                    return response.headers
                error = self.session.failure(response, f"take the manifest {target}")
            if tag and self._is_fixed(tag, response.status_code, error.message):
                raise SurroundingsError(
                    f"{self.reference} seems to forbid moving the tag {tag}: {error.message}", MOVING_TAGS
                )
            raise error

        return self.session.retry(attempt)

    def _is_fixed(self, tag: str, status: int, message: str) -> bool:
        """Tell whether a tag is immutable. With no common code for that, a refusal to replace it counts."""
        if "immutab" in message.lower():
            return True
        other_cause = re.search("BLOB_UNKNOWN|MANIFEST_(UNKNOWN|INVALID)", message)
        return status in (400, 405, 409, 412) and not other_cause and self.get_digest(tag) is not None

    def has_blob(self, blob: Descriptor) -> bool:
        def attempt() -> bool:
            with closing(self.session.send("HEAD", f"{self.path}/blobs/{blob.digest}")) as response:
                if response.status_code not in (200, 404):
                    raise self.session.failure(response, f"look for the blob {blob.digest}")
                response.read()
                size = response.headers.get("Content-Length", str(blob.size))
                return response.status_code == 200 and size == str(blob.size)

        return self.session.retry(attempt)

    def read_blob(self, blob: Descriptor) -> bytes:
        """Read a config or an attachment into memory."""
        if blob.size > _MAX_DOCUMENT:
            raise self.damaged(f"{blob.digest} is too large for a {blob.media_type}")
        return self.stream_blob(blob, b"".join)

    def stream_blob(self, blob: Descriptor, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Give `consume` the blob's chunks, anew if the connection drops. Wrong bytes raise at the end."""

        def checked(response: httpx.Response) -> Iterator[bytes]:
            sha, size = hashlib.sha256(), 0
            for chunk in response.iter_bytes(CHUNK):
                check_stopped()
                sha.update(chunk)
                size += len(chunk)
                if size > blob.size:
                    break
                yield chunk
            if (f"sha256:{sha.hexdigest()}", size) != (blob.digest, blob.size):
                raise self.damaged(f"the blob {blob.digest} does not match its digest and size")

        def attempt() -> T:
            with closing(self.session.send("GET", f"{self.path}/blobs/{blob.digest}")) as response:
                if response.status_code != 200:
                    raise self.session.failure(response, f"send the blob {blob.digest}")
                return consume(checked(response))

        return self.session.retry(attempt)

    def get(
        self,
        url: str | httpx.URL,
        headers: Mapping[str, str],
        absent: tuple[int, ...] = (404,),
        *,
        stay: bool = False,
    ) -> tuple[httpx.Response, bytes] | None:
        """Return a small document, or None if the status is one of `absent`.

        With `stay`, see `Session.send`.
        """

        def attempt() -> tuple[httpx.Response, bytes] | None:
            with closing(self.session.send("GET", url, headers=headers, stay=stay)) as response:
                if response.status_code not in (200, *absent):
                    raise self.session.failure(response, f"answer for {httpx.URL(url).path}")
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > _MAX_DOCUMENT:
                        raise self.damaged(f"{httpx.URL(url).path} is too large")
                return (response, bytes(data)) if response.status_code == 200 else None

        return self.session.retry(attempt)

    def in_parallel(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return the results in order. The first failure, or Ctrl-C, stops the other transfers."""
        return run_tasks(work, items, _PARALLEL)

    def damaged(self, fault: str) -> "Damaged":
        return Damaged(
            f"{self.reference}: {fault}",
            "The registry, or a proxy before it, holds damaged data. Push the image again.",
        )


# Reads an image's description, without its layers.


_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")


@dataclass(frozen=True)
class RemoteImage:
    image: Image
    config_data: bytes


def read_images(repository: Repository, top: Manifest, platform: str | None = None) -> list[RemoteImage]:
    """Return the images under a manifest or an index: all of them, or the best one for `platform`."""
    try:
        if top.media_type not in INDEX_TYPES:
            found = _read_image(repository, top)
            offered = [found.image.platform]
            if platform is None or found.image.platform.split("/") == platform.split("/")[:2]:
                return [found]
        else:
            # BuildKit files its attestations under the platform unknown/unknown.
            entries = [entry for entry in top.content["manifests"] if "unknown" not in _platform(entry)]
            offered = [_platform(entry) for entry in entries]
            if platform is not None:
                fitting = [entry for entry in entries if f"{_platform(entry)}/".startswith(f"{platform}/")]
                entries = sorted(fitting, key=_platform)[:1]  # the oldest variant runs everywhere
            if entries:
                digests = [parse_descriptor(entry).digest for entry in entries]
                return [_read_image(repository, repository.require_manifest(digest)) for digest in digests]
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed image") from None
    raise BadInput(
        f"{repository.reference} has no {platform or 'runnable'} image under {top.digest[:19]}",
        f"It offers: {', '.join(offered) or 'nothing'}.",
    )


def list_platforms(repository: Repository, top: Manifest) -> list[str]:
    """List a manifest's platforms, without their variants. Of an index, no image is read."""
    if top.media_type not in INDEX_TYPES:
        return [remote.image.platform for remote in read_images(repository, top)]
    try:
        return ["/".join(_platform(entry).split("/")[:2]) for entry in top.content["manifests"] or ()]
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed index") from None


def _platform(entry: Json) -> str:
    platform = entry.get("platform") or {"os": "unknown"}
    return "/".join(filter(None, (platform.get(key) for key in ("os", "architecture", "variant"))))


def _read_image(repository: Repository, manifest: Manifest) -> RemoteImage:
    kind = manifest.content["config"]["mediaType"] if manifest.media_type in IMAGE_TYPES else None
    if kind not in _CONFIG_TYPES:
        raise BadInput(
            f"{repository.reference}@{manifest.digest} is a {kind or manifest.media_type}",
            "Name an OCI image, or a Docker image of schema 2.",
        )
    read = cache(repository.read_blob)
    image = parse_image(manifest.descriptor, manifest.content, read)
    if {"os", "architecture"} - set(image.settings):
        raise ValueError("not an image config")
    return RemoteImage(image, read(image.config))


# A repository for a dry run, which asks for no right to push: Quay creates one on granting that.


class _EmptyRepository(Repository):
    def get(self, *_: object, **__: object) -> None:
        return None

    def _head(self, target: str) -> None:
        return None

    def has_blob(self, blob: Descriptor) -> bool:
        return False


def open_to_plan(reference: Reference) -> Repository:
    """Open a repository for a dry run.

    Hosted registries deny reading a repository that does not exist yet, so such a one counts as empty.
    """
    repository = Repository(reference, cached=True)
    try:
        repository.get(f"{repository.path}/tags/list?n=1", {}, absent=(404, 405))
    except OutOfScope as error:
        repository.session.close()
        warn(f"{error.message}. This plan takes it for a new repository.")
        return _EmptyRepository(reference)
    return repository


# Sends blobs one at a time once an upload has been cut off.
#
# GHCR ends an upload after ten minutes. On a slow line, blobs that share it may each miss a limit that they
# would meet alone.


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
