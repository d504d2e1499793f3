"""Manifests and blobs of one repository. Whatever is read is checked against its digest."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from threading import Lock
from typing import Self, TypeVar

import httpx

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.host.http import Transient
from imgbuild.host.progress import warn
from imgbuild.host.tasks import check_stopped, run_tasks
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, Image, digest_of, parse_descriptor, parse_image
from imgbuild.oci.reference import DIGEST, TAG, Reference
from imgbuild.oci.session import Missing, OutOfScope, Session, describe
from imgbuild.oci.store import Store

T = TypeVar("T")
R = TypeVar("R")

_INDEX_TYPES = (model.INDEX, "application/vnd.docker.distribution.manifest.list.v2+json")
_IMAGE_TYPES = (model.MANIFEST, model.DOCKER_MANIFEST)
_CHUNK = 1 << 20
MOVING_TAGS = (
    "Exempt the tags that imgbuild moves from the repository's rule for immutable tags: "
    "each image's NAME, _candidate-* and sha256-*. Then run the command again."
)
_ACCEPT = {"Accept": ", ".join(_INDEX_TYPES + _IMAGE_TYPES)}
_MAX_DOCUMENT = 32 << 20
_PARALLEL = 4


class DamagedAnswer(SurroundingsError):
    """The registry answered, with the wrong bytes."""


BROKEN = (DamagedAnswer, Missing, BadInput)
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
    def __init__(
        self,
        reference: Reference,
        *,
        push: bool = False,
        store: Store | None = None,
        insecure: Collection[str] = (),
    ) -> None:
        """Manifests are kept in `store`, since Docker Hub counts each GET of one as a pull."""
        self.reference = Reference(reference.registry, reference.repository)
        self.session = Session(self.reference, "pull,push" if push else "pull", insecure)
        self.path = f"/v2/{reference.repository}"
        self.sends_referrers_away = False
        """Whether a request for referrers was redirected to another host, which is then not asked again."""
        self.read_config = cache(self.read_blob)
        self._store = store
        self._expected: dict[str, bytes] = {}
        self._reading: dict[str, Lock] = {}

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
        url = f"{self.path}/manifests/{target}"
        response = self.session.request("HEAD", url, _ACCEPT)
        if response.status_code in (401, 403):
            raise self.session.failure(response, f"answer for {url}")
        if response.status_code == 404:
            return None
        return response.headers if response.is_success else httpx.Headers()

    def _download(self, target: str) -> Manifest | None:
        found = self._get(f"{self.path}/manifests/{target}", _ACCEPT, absent=(404,))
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
        for data in self.pages(f"{self.path}/tags/list", {}, absent=(404, 405)):
            try:
                page = [tag for tag in json.loads(data)["tags"] or () if TAG.fullmatch(tag)]
            except MALFORMED:
                raise self.damaged("its list of tags is malformed") from None
            if tags.keys() >= set(page):
                break
            tags |= dict.fromkeys(page)
        return list(tags)

    def pages(
        self, url: str | httpx.URL, headers: Mapping[str, str], absent: tuple[int, ...]
    ) -> Iterator[bytes]:
        """Yield each page of a listing. Links may go in a circle, so stop at one with nothing new."""
        while found := self._get(url, headers, absent, stay=True):
            response, data = found
            yield data
            if "next" not in response.links:
                break
            url = response.url.join(response.links["next"]["url"])

    def put_manifest(self, manifest: Manifest, tag: str | None = None) -> None:
        target, headers = tag or manifest.digest, {"Content-Type": manifest.media_type}
        self._keep(manifest)

        def attempt() -> httpx.Response:
            path = f"{self.path}/manifests/{target}"
            response = self.session.send("PUT", path, headers=headers, body=manifest.data)
            # Distribution says so while another client is storing one of the same blobs.
            if "DIGEST_INVALID" in response.text:
                raise Transient(describe(response), response)
            return response

        if (response := self.session.retry(attempt)).is_success:
            return
        error = self.session.failure(response, f"take the manifest {target}")
        if tag and self._is_immutable(tag, response):
            raise SurroundingsError(
                f"{self.reference} seems to forbid moving the tag {tag}: {error.message}", MOVING_TAGS
            )
        raise error

    def _is_immutable(self, tag: str, refusal: httpx.Response) -> bool:
        """With no common code for that, any refusal to replace a tag counts, unless it has another cause."""
        if "immutab" in refusal.text.lower():
            return True
        other_cause = re.search("BLOB_UNKNOWN|MANIFEST_(UNKNOWN|INVALID)", refusal.text)
        return refusal.status_code in (400, 405, 409, 412) and not other_cause and bool(self.get_digest(tag))

    def has_blob(self, blob: Descriptor) -> bool:
        response = self.session.request("HEAD", f"{self.path}/blobs/{blob.digest}")
        if response.status_code not in (200, 404):
            raise self.session.failure(response, f"look for the blob {blob.digest}")
        size = response.headers.get("Content-Length", str(blob.size))
        return response.status_code == 200 and size == str(blob.size)

    def read_blob(self, blob: Descriptor) -> bytes:
        """Read a config or an attachment into memory."""
        if blob.size > _MAX_DOCUMENT:
            raise self.damaged(f"{blob.digest} is too large for a {blob.media_type}")
        return self.stream_blob(blob, b"".join)

    def stream_blob(self, blob: Descriptor, consume: Callable[[Iterator[bytes]], T]) -> T:
        """Give `consume` the blob's chunks, anew if the connection drops. Wrong bytes raise at the end."""

        def checked(response: httpx.Response) -> Iterator[bytes]:
            sha, size = hashlib.sha256(), 0
            for chunk in response.iter_bytes(_CHUNK):
                check_stopped()
                sha.update(chunk)
                size += len(chunk)
                if size > blob.size:
                    break
                yield chunk
            if (f"sha256:{sha.hexdigest()}", size) != (blob.digest, blob.size):
                raise self.damaged(f"the blob {blob.digest} does not match its digest and size")

        def attempt() -> T:
            response = self.session.send("GET", f"{self.path}/blobs/{blob.digest}", stream=True)
            with closing(response):
                if response.status_code != 200:
                    raise self.session.failure(response, f"send the blob {blob.digest}")
                return consume(checked(response))

        return self.session.retry(attempt)

    def _get(
        self, url: str | httpx.URL, headers: Mapping[str, str], absent: tuple[int, ...], *, stay: bool = False
    ) -> tuple[httpx.Response, bytes] | None:
        """Return a small document, or None for a status in `absent`. See `Session.send` for `stay`."""

        def attempt() -> tuple[httpx.Response, bytes] | None:
            with closing(self.session.send("GET", url, headers=headers, stay=stay, stream=True)) as response:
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

    def damaged(self, fault: str) -> "DamagedAnswer":
        return DamagedAnswer(
            f"{self.reference}: {fault}",
            "The registry, or a proxy before it, holds damaged data. Push the image again.",
        )


def read_images(repository: Repository, top: Manifest, platform: str | None = None) -> list[Image]:
    """Describe the images under a manifest or an index: all of them, or the best one for `platform`.

    An image that is listed again with zstd layers comes once, with that as its twin.
    """
    try:
        if top.media_type not in _INDEX_TYPES:
            found = _read_image(repository, top)
            offered = [found.platform]
            if platform is None or found.is_for(platform):
                return [found]
        else:
            # BuildKit files its attestations under the platform unknown/unknown.
            entries = [entry for entry in top.content["manifests"] if "unknown" not in _platform(entry)]
            offered = [_platform(entry) for entry in entries]
            if platform is not None:
                fitting = [entry for entry in entries if f"{_platform(entry)}/".startswith(f"{platform}/")]
                # The oldest variant runs everywhere.
                fitting.sort(key=lambda entry: (_platform(entry), _is_marked_zstd(entry)))
                entries = [*fitting[:1], *filter(_is_marked_zstd, fitting[1:])]
            by_id: dict[str, list[Image]] = {}
            for entry in entries:
                image = _read_image(repository, repository.require_manifest(parse_descriptor(entry).digest))
                by_id.setdefault(image.id, []).append(image)
            if images := [replace(first, twins=tuple(rest)) for first, *rest in by_id.values()]:
                return images[:1] if platform else images
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed image") from None
    raise BadInput(
        f"{repository.reference} has no {platform or 'runnable'} image under {top.digest[:19]}",
        f"It offers: {', '.join(offered) or 'nothing'}.",
    )


def list_platforms(repository: Repository, top: Manifest) -> list[str]:
    """List a manifest's platforms, without their variants. Of an index, no image is read."""
    if top.media_type not in _INDEX_TYPES:
        return [image.platform for image in read_images(repository, top)]
    try:
        entries = top.content["manifests"] or ()
        return list(dict.fromkeys("/".join(_platform(entry).split("/")[:2]) for entry in entries))
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed index") from None


def _platform(entry: Json) -> str:
    platform = entry.get("platform") or {"os": "unknown"}
    return "/".join(filter(None, (platform.get(key) for key in ("os", "architecture", "variant"))))


def _is_marked_zstd(entry: Json) -> bool:
    return (entry.get("annotations") or {}).get(model.ZSTD_MARK) == "true"


def _read_image(repository: Repository, manifest: Manifest) -> Image:
    kind = manifest.content["config"]["mediaType"] if manifest.media_type in _IMAGE_TYPES else None
    if kind not in (model.CONFIG, model.DOCKER_CONFIG):
        raise BadInput(
            f"{repository.reference}@{manifest.digest} is a {kind or manifest.media_type}",
            "Name an OCI image, or a Docker image of schema 2.",
        )
    image = parse_image(manifest.descriptor, manifest.content, repository.read_config)
    if {"os", "architecture"} - set(image.settings):
        raise ValueError("not an image config")
    return image


class _EmptyRepository(Repository):
    def _get(self, *_: object, **__: object) -> None:
        return None

    def _head(self, target: str) -> None:
        return None

    def has_blob(self, blob: Descriptor) -> bool:
        return False


def empty_if_denied(repository: Repository) -> Repository:
    """For a dry run. Hosted registries deny reading a repository that does not exist yet."""
    try:
        repository._get(f"{repository.path}/tags/list?n=1", {}, absent=(404, 405))
    except OutOfScope as error:
        repository.session.close()
        warn(f"{error.message}. This plan takes it for a new repository.")
        return _EmptyRepository(repository.reference)
    return repository
