"""Manifests and blobs of one repository. Whatever is read is checked against its digest."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Self, TypeVar

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.files import MALFORMED
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, Json, canonical_json, digest_of
from imgbuild.oci.reference import DIGEST, TAG, Reference
from imgbuild.oci.store import Store
from imgbuild.registry.session import Missing, Session
from imgbuild.tasks import check_stopped, run_tasks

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
