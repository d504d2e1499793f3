"""Files that travel with an image, as OCI referrers of its manifest."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from filelock import FileLock

from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import Folder
from imgbuild.host.files import MALFORMED, Json, canonical_json
from imgbuild.oci import model
from imgbuild.oci.model import Descriptor, digest_of, parse_descriptor
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.oci.session import SentAway
from imgbuild.oci.transfer import upload_blob

_EMPTY = Descriptor("application/vnd.oci.empty.v1+json", digest_of(b"{}"), 2)
_FILE = "imgbuild.file"
"""An annotation that repeats the manifest's one layer. Lists of referrers show it, which spares a GET."""
_NO_API = (400, 404, 405, 406, 501)
_MAX_WRITES = 8
_WAIT_FACTOR = 2
"""How many times its own read and write a writer waits for a rival's."""


@dataclass(frozen=True)
class Artifact:
    """One file. Its manifest holds no time, so attaching it again changes nothing."""

    media_type: str
    filename: str
    data: bytes

    @property
    def blob(self) -> Descriptor:
        return Descriptor(self.media_type, digest_of(self.data), len(self.data))

    def manifest(self, subject: Descriptor) -> Manifest:
        layer = {**self.blob.to_json(), "annotations": {"org.opencontainers.image.title": self.filename}}
        return _manifest(subject, layer)


def _manifest(subject: Descriptor, layer: Json, *, annotated: bool = True) -> Manifest:
    return Manifest.of(
        model.MANIFEST,
        artifactType=layer["mediaType"],
        config=_EMPTY.to_json(),
        layers=[layer],
        subject=subject.to_json(),
        **({"annotations": {_FILE: canonical_json(layer).decode()}} if annotated else {}),
    )


def list_referrers(repository: Repository, subject: Descriptor) -> list[tuple[str, Descriptor]]:
    """List each referrer's artifact type and manifest.

    A registry that gained the API may still have the tag.
    """
    entries = _listed_by_api(repository, subject) + _listed_by_tag(repository, subject)
    for entry in entries:
        # A wrong annotation gives a manifest of another digest, which nobody asks for.
        with suppress(*MALFORMED):
            repository.expect(_manifest(subject, json.loads(entry["annotations"][_FILE])))
    return list(dict.fromkeys((str(entry.get("artifactType")), parse_descriptor(entry)) for entry in entries))


def read_artifact(repository: Repository, subject: Descriptor, referrer: Descriptor) -> Artifact | None:
    """Read an attachment, unless it was deleted, has another shape, or was made for another subject."""
    manifest = repository.get_manifest(referrer.digest)
    try:
        if manifest is None or manifest.content["subject"]["digest"] != subject.digest:
            return None
        (layer,) = manifest.content["layers"]
        blob = parse_descriptor(layer)
        filename = layer.get("annotations", {}).get("org.opencontainers.image.title", "")
    except MALFORMED:
        return None
    return Artifact(blob.media_type, filename, repository.read_blob(blob))


def attach(repository: Repository, subject: Descriptor, artifacts: Sequence[Artifact]) -> set[str]:
    """Make each artifact a referrer of `subject`, unless it is one. Return their manifests' digests."""
    listed = {referrer.digest for _, referrer in list_referrers(repository, subject)}
    digests = set()

    def push(artifact: Artifact) -> Json | None:
        """Return the artifact's entry in a list of referrers, unless it was there."""
        manifest = artifact.manifest(subject)
        for form in (manifest, _manifest(subject, manifest.content["layers"][0], annotated=False)):
            repository.expect(form)
            if form.digest in listed and repository.get_manifest(form.digest):
                digests.add(form.digest)
                return None
        for blob, data in ((_EMPTY, b"{}"), (artifact.blob, artifact.data)):
            if not repository.has_blob(blob):
                upload_blob(repository, blob, data)
        repository.put_manifest(manifest)
        digests.add(manifest.digest)
        shown = {key: manifest.content[key] for key in ("artifactType", "annotations")}
        return manifest.descriptor.to_json() | shown

    if pushed := [entry for artifact in dict.fromkeys(artifacts) if (entry := push(artifact))]:
        # Some registries answer with OCI-Subject and have no API, so only the listing tells.
        listed = {entry["digest"] for entry in _listed_by_api(repository, subject)}
        if lacking := [entry for entry in pushed if entry["digest"] not in listed]:
            _extend_tag(repository, subject, lacking)
    return digests


def _extend_tag(repository: Repository, subject: Descriptor, entries: list[Json]) -> None:
    """Add entries to the fallback tag.

    It has no compare-and-swap, so wait out other writers, and look again.
    """
    key = hashlib.sha256(f"{repository.reference}@{subject.digest}".encode()).hexdigest()
    wanted = {entry["digest"]: entry for entry in entries}
    with FileLock(Folder.LOCKS.path() / f"referrers-{key}"):
        for _ in range(_MAX_WRITES):
            started = time.monotonic()
            current = {entry["digest"]: entry for entry in _listed_by_tag(repository, subject)}
            if wanted.keys() <= current.keys():
                return
            wanted = {**current, **wanted}
            kept = [
                entry for digest, entry in wanted.items() if entry in entries or repository.get_digest(digest)
            ]
            wanted = {entry["digest"]: entry for entry in kept}
            repository.put_manifest(Manifest.of(model.INDEX, manifests=kept), _fallback_tag(subject))
            time.sleep(_WAIT_FACTOR * max(time.monotonic() - started, 0.05))
    if repository.find_digest(_fallback_tag(subject)) == subject.digest:
        raise SurroundingsError(
            f"{repository.reference} can list no attachments: it has no referrers API, and takes the tag "
            f"{_fallback_tag(subject)} for the image itself",
            "Publish to another registry.",
        )
    raise SurroundingsError(
        f"other clients keep overwriting the attachments of {repository.reference}@{subject.digest}",
        "Run the command again when they have finished.",
    )


def _fallback_tag(subject: Descriptor) -> str:
    return subject.digest.replace(":", "-")


def _listed_by_tag(repository: Repository, subject: Descriptor) -> list[Json]:
    index = repository.get_manifest(_fallback_tag(subject))
    return _entries(repository, index.data) if index else []


def _listed_by_api(repository: Repository, subject: Descriptor) -> list[Json]:
    """GHCR, which has no API, has redirected this request to a rate-limited page on github.com."""
    entries: list[Json] = []
    if repository.sends_referrers_away:
        return entries
    try:
        url = f"{repository.path}/referrers/{subject.digest}"
        for data in repository.pages(url, {"Accept": model.INDEX}, absent=_NO_API):
            if not (page := [entry for entry in _entries(repository, data) if entry not in entries]):
                break
            entries += page
    except SentAway:
        repository.sends_referrers_away = True
    return entries


def _entries(repository: Repository, index: bytes) -> list[Json]:
    try:
        return [entry for entry in json.loads(index).get("manifests") or () if parse_descriptor(entry)]
    except MALFORMED:
        raise repository.damaged("a list of referrers is malformed") from None
