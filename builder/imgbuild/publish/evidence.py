"""What travels with an image: its receipts, its lock, a summary of its stack, and its SBOM."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from imgbuild import probe
from imgbuild.assembly.origins import origins_blob
from imgbuild.cache.folders import Folder
from imgbuild.errors import BadInput, Refused
from imgbuild.files import MALFORMED, write_atomic
from imgbuild.lock.model import Lock, Stack
from imgbuild.nvidia.record import StackRecord
from imgbuild.oci import read_files
from imgbuild.oci.model import Image, canonical_json, digest_of
from imgbuild.oci.store import Store
from imgbuild.probe import Receipt
from imgbuild.probe.gate import Proof, weigh
from imgbuild.progress import warn
from imgbuild.registry import Artifact, Repository, list_referrers, read_artifact

RECEIPT = "application/vnd.imgbuild.receipt.v1+json"
LOCK = "application/vnd.imgbuild.lock.v1+json"
SUMMARY = "application/vnd.imgbuild.stack.v1+json"
SBOM = "application/vnd.cyclonedx+json"
PROVENANCE = "application/vnd.in-toto+json"
SCAN = "application/vnd.imgbuild.scan.v1+json"
VEX = "application/vnd.openvex+json"
STATEMENTS = (PROVENANCE, SCAN, VEX)

_FILENAMES = {SUMMARY: "stack.json", LOCK: "lock.json", SBOM: "sbom.cdx.json"}
_IMAGE_FOLDER = "/opt/imgbuild"
_WAIVER = "gpu_waived"

M = TypeVar("M")
Trusted = Callable[[Sequence[str]], Collection[str]]
"""Picks the manifest digests whose signatures hold."""


@dataclass(frozen=True)
class Evidence:
    image: Image
    documents: dict[str, Artifact]
    """By media type."""
    receipts: tuple[Receipt, ...]
    """Only those made for this image."""
    waived: bool = False
    """Whether a publisher waived the GPU tier."""
    attached: frozenset[str] = frozenset()
    """The media types that the registry lists for the image."""
    untrusted: int = 0
    """Attachments that were left out for want of a signature."""
    statements: tuple[Artifact, ...] = ()
    """Of the STATEMENTS, an image may have several of a kind."""

    @cached_property
    def summary(self) -> StackRecord | None:
        return _parse(StackRecord.parse, self.documents.get(SUMMARY))

    @cached_property
    def lock(self) -> Lock | None:
        return _parse(Lock.model_validate_json, self.documents.get(LOCK))

    @property
    def stack(self) -> Stack | None:
        return self.lock.platforms.get(self.image.platform) if self.lock else None

    @property
    def size(self) -> int:
        """What a first pull downloads."""
        return sum(blob.size for blob in set(self.image.blobs))

    def proof(self, also_tested_on: Iterable[str] = ()) -> Proof:
        tested_on = {*also_tested_on, *(self.summary.tested_on if self.summary else ())}
        return weigh(self.image.id, self.receipts, tested_on)


def _parse(parser: Callable[[bytes], M], document: Artifact | None) -> M | None:
    try:
        return parser(document.data) if document else None
    except ValueError:
        return None


def receipt_artifact(receipt: Receipt, *, waived: bool = False) -> Artifact:
    content = {**receipt.to_json(), _WAIVER: waived}
    return Artifact(RECEIPT, "receipt.json", canonical_json(content))


def local_evidence(store: Store, image: Image) -> Evidence:
    """Gather a built image's documents and receipts. The documents are read from it once, and then cached."""
    folder = Folder.ATTACHMENTS.path(image.id.partition(":")[2])
    key = f"attachments of {image.id}"
    paths = {kind: folder / name for kind, name in _FILENAMES.items()}
    contents = {kind: path.read_bytes() for kind, path in paths.items() if path.is_file()}
    if (store.read_note(key) or {}).get("digests") != {kind: digest_of(it) for kind, it in contents.items()}:
        contents = _read_documents(store, image)
        for kind, data in contents.items():
            write_atomic(paths[kind], data)
        store.write_note(
            key, image.config, {"digests": {kind: digest_of(it) for kind, it in contents.items()}}
        )
    documents = {kind: Artifact(kind, name, contents[kind]) for kind, name in _FILENAMES.items()}
    if (record := origins_blob(image)) and store.has(record):
        documents[record.media_type] = Artifact(record.media_type, "layers.json", store.read(record))
    return Evidence(image, documents, stored_receipts(image))


def stored_receipts(image: Image) -> tuple[Receipt, ...]:
    return tuple(probe.receipts_for(image.id))


def child_documents(store: Store, image: Image, name: str, inventory: bytes) -> dict[str, Artifact]:
    """Make a child's documents: its parent's stack and lock, under its own name, and an SBOM of its own."""
    contents = _read_documents(store, image, name, inventory)
    return {kind: Artifact(kind, filename, contents[kind]) for kind, filename in _FILENAMES.items()}


def _read_documents(store: Store, image: Image, child: str = "", listed: bytes = b"") -> dict[str, bytes]:
    from imgbuild.publish.sbom import InstalledPackages, make_sbom  # slow to import, and seldom needed

    paths = [f"{_IMAGE_FOLDER}/{name}.json" for name in ("stack", "lock", "inventory")]
    found = read_files(store, image, paths)
    try:
        summary, lock, inventory = (found[path] for path in paths)
        record = StackRecord.parse(summary)
        name, inventory = child or record.name, listed or inventory
        summary = record._replace(name=child).dump() if child else summary
        stack = Lock.model_validate_json(lock).platforms[image.platform]
        sbom = make_sbom(name, image, stack, InstalledPackages.model_validate_json(inventory))
    except (KeyError, ValueError):
        raise Refused(
            f"the image {image.id[:19]} lacks a readable stack, lock or inventory in {_IMAGE_FOLDER}",
            "Build it with `imgbuild build`, or from the Dockerfile that `imgbuild render` writes.",
        ) from None
    return {SUMMARY: summary, LOCK: lock, SBOM: sbom}


def remote_evidence(
    repository: Repository, image: Image, trusted: Trusted | None = None, *, also: Collection[str] = ()
) -> Evidence:
    """Read the receipts, the lock and the stack. The SBOM and the STATEMENTS must be named in `also`."""
    listed = [
        (kind, referrer)
        for kind, referrer in list_referrers(repository, image.manifest)
        if kind in (RECEIPT, *_FILENAMES, *STATEMENTS)
    ]
    count = len(listed)
    if trusted is not None:
        signed = trusted([referrer.digest for _, referrer in listed])
        listed = [(kind, referrer) for kind, referrer in listed if referrer.digest in signed]
    artifacts = repository.in_parallel(
        lambda referrer: read_artifact(repository, image.manifest, referrer),
        [referrer for kind, referrer in listed if kind in also or kind not in (SBOM, *STATEMENTS)],
    )
    documents, receipts, statements, waived = {}, [], [], False
    for artifact in filter(None, artifacts):
        if artifact.media_type in STATEMENTS:
            statements.append(artifact)
        elif artifact.media_type == SBOM and not _describes(artifact.data, image):
            continue
        elif artifact.media_type != RECEIPT:
            documents[artifact.media_type] = artifact
        elif (read := _read_receipt(artifact)) is None:
            warn(f"{repository.reference} holds a receipt that this imgbuild cannot read; it does not count")
        elif read[0].image_id == image.id:
            receipts.append(read[0])
            waived |= read[1]
    attached = frozenset(kind for kind, _ in listed)
    return Evidence(
        image, documents, tuple(receipts), waived, attached, count - len(listed), tuple(statements)
    )


def _describes(sbom: bytes, image: Image) -> bool:
    """Tell imgbuild's SBOM of this image from one that another tool has attached."""
    try:
        return bool(json.loads(sbom)["metadata"]["component"]["version"] == image.id)
    except MALFORMED:
        return False


def _read_receipt(artifact: Artifact) -> tuple[Receipt, bool] | None:
    try:
        return probe.parse_receipt(artifact.data), json.loads(artifact.data).get(_WAIVER) is True
    except BadInput:
        return None
