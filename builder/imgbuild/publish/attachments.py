"""What travels with an image: its receipts, its lock, a summary of its stack, and its SBOM."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar

from imgbuild.advisories.policy import Report
from imgbuild.build.built import built_image, warn_if_stale
from imgbuild.build.unchanged import borrowed
from imgbuild.check.nvidia import StackRecord
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused
from imgbuild.host.cache import Folder, cache_in_use
from imgbuild.host.files import MALFORMED, canonical_json, write_atomic
from imgbuild.host.platforms import own_platform
from imgbuild.image.inputs import INPUTS_LABEL
from imgbuild.image.parcel import PARCEL, parcel_of
from imgbuild.image.recipe import choose_platform
from imgbuild.image.remote_cache import origins_blob
from imgbuild.lock import Lock, Stack
from imgbuild.migrations import migrate_lock
from imgbuild.oci.model import Image, Layer, digest_of
from imgbuild.oci.reading import read_files
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.reference import Reference, image_tag
from imgbuild.oci.referrers import Artifact, list_referrers, read_artifact
from imgbuild.oci.repository import Repository
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import pull_layer
from imgbuild.probe.gate import Proof, receipts_for, weigh
from imgbuild.probe.model import Receipt, parse_receipt
from imgbuild.publish.references import find_image
from imgbuild.publish.signing import Trust
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import Spec

RECEIPT = "application/vnd.imgbuild.receipt.v1+json"
LOCK = "application/vnd.imgbuild.lock.v1+json"
SUMMARY = "application/vnd.imgbuild.stack.v1+json"
SBOM = "application/vnd.cyclonedx+json"
PROVENANCE = "application/vnd.in-toto+json"
SCAN = "application/vnd.imgbuild.scan.v1+json"
VEX = "application/vnd.openvex+json"
INVENTORY = "application/vnd.imgbuild.inventory.v1+json"
RELEASE = "application/vnd.imgbuild.release.v1+json"
STATEMENTS = (PROVENANCE, SCAN, VEX, RELEASE)

_FILENAMES = {SUMMARY: "stack.json", LOCK: "lock.json", SBOM: "sbom.cdx.json", INVENTORY: "inventory.json"}
_IMAGE_FOLDER = "/opt/imgbuild"
_PATHS = [f"{_IMAGE_FOLDER}/{name}.json" for name in ("stack", "lock", "inventory")]
_LARGE_LAYER = 32 << 20
_WAIVER = "gpu_waived"

M = TypeVar("M")


@dataclass(frozen=True)
class Attachments:
    image: Image
    documents: dict[str, Artifact]
    """By media type."""
    receipts: tuple[Receipt, ...]
    """Only those made for this image."""
    waived: bool = False
    """Whether a publisher waived the GPU tier."""
    kinds: frozenset[str] = frozenset()
    """The media types that the registry lists for the image."""
    untrusted: int = 0
    """Attachments that were left out for want of a signature."""
    statements: tuple[Artifact, ...] = ()
    """Of the STATEMENTS, an image may have several of a kind."""
    unreadable: tuple[str, ...] = ()
    """The manifests of receipts that this imgbuild cannot read. Any of them may report a failure."""
    found: dict[str, Artifact] = field(default_factory=dict)
    """If `documents` came from a registry: those and any rivals, by their manifests' digests."""
    signed: Collection[str] = ()
    """The digests whose signatures hold."""

    @cached_property
    def summary(self) -> StackRecord | None:
        return _parse(StackRecord.parse, self.documents.get(SUMMARY))

    @cached_property
    def lock(self) -> Lock | None:
        lock = _parse(Lock.model_validate_json, self.documents.get(LOCK))
        return migrate_lock(lock) if lock else None

    @property
    def stack(self) -> Stack | None:
        return self.lock.platforms.get(self.image.platform) if self.lock else None

    @property
    def size(self) -> int:
        return self.image.size

    @cached_property
    def scans(self) -> dict[Artifact, Report]:
        """Those that can be read, and are of this image."""
        parsed = {
            it: _parse(Report.model_validate_json, it) for it in self.statements if it.media_type == SCAN
        }
        return {it: report for it, report in parsed.items() if report and report.image_id == self.image.id}

    def proof(self, spec: Spec | None = None) -> Proof:
        """Both the spec as it is now and the one that the image was built from have a say in `tested_on`."""
        tested_on = {*map(gpu_architecture, spec.tested_on if spec else ())}
        return weigh(
            self.image.id, self.receipts, tested_on.union(self.summary.tested_on if self.summary else ())
        )

    def require_readable(self) -> None:
        if self.unreadable:
            raise Refused(
                f"this imgbuild cannot read the receipt {self.unreadable[0]}, which may report a failure",
                "Upgrade imgbuild. If that does not help, delete that manifest in the registry, "
                "and probe again.",
            )


def _parse(parser: Callable[[bytes], M], document: Artifact | None) -> M | None:
    try:
        return parser(document.data) if document else None
    except ValueError:
        return None


def receipt_artifact(receipt: Receipt, *, waived: bool = False) -> Artifact:
    content = {**receipt.to_json(), _WAIVER: waived}
    return Artifact(RECEIPT, "receipt.json", canonical_json(content))


def local_attachments(store: Store, image: Image) -> Attachments:
    """Gather a built image's documents and receipts. The documents are read from it once, and then cached."""
    folder = Folder.ATTACHMENTS.path(image.id.partition(":")[2])
    paths = {kind: folder / name for kind, name in _FILENAMES.items()}
    contents = {kind: path.read_bytes() for kind, path in paths.items() if path.is_file()}
    digests = {kind: digest_of(it) for kind, it in contents.items()}
    if read_record(store, image.id).get("attachments") != digests or len(contents) < len(paths):
        contents = _read_documents(store, image)
        for kind, data in contents.items():
            write_atomic(paths[kind], data)
        update_record(store, image.config, attachments={kind: digest_of(it) for kind, it in contents.items()})
    documents = _documents(contents) | _parcel(store, image)
    if (record := origins_blob(image)) and store.has(record):
        documents[record.media_type] = Artifact(record.media_type, "layers.json", store.read(record))
    return Attachments(image, documents, tuple(receipts_for(image.id)))


def child_documents(store: Store, image: Image, name: str, inventory: bytes) -> dict[str, Artifact]:
    """Make a child's documents: its parent's stack and lock, under its own name, and an SBOM of its own."""
    return _documents(_read_documents(store, image, name, inventory)) | _parcel(store, image)


def _parcel(store: Store, image: Image) -> dict[str, Artifact]:
    blob = parcel_of(image.labels)
    return {PARCEL: Artifact(PARCEL, "probe.zip", store.read(blob))} if blob else {}


def fetch_parcel(repository: Repository, store: Store, image: Image) -> bytes:
    """Return what a published image's probe needs besides the image, and keep that in the cache."""
    blob = parcel_of(image.labels)
    if blob and not store.has(blob):
        if not repository.has_blob(blob):
            raise Refused(
                f"{repository.reference} lacks the service's checks and the `probe_files` of {image.id[:19]}",
                "Publish it again. Plain copies leave attachments behind; `oras cp -r` keeps them.",
            )
        repository.stream_blob(blob, partial(store.put, PARCEL))
    return store.read(blob) if blob else b""


def with_own_documents(repository: Repository, store: Store, item: Attachments) -> Attachments:
    """Refuse attached documents that differ from the files in the image, whose digest they do not affect."""
    own = _read_documents(store, _upper_layers(repository, store, item.image))
    for digest, document in item.found.items():
        kind = document.media_type
        if _substance(kind, document.data) != _substance(kind, own[kind]):
            raise Refused(
                f"the {_FILENAMES[kind]} that is attached to {item.image.manifest.digest[:19]} "
                f"is not that of the image: {repository.reference.with_digest(digest)}",
                "Find out who pushed that manifest. Delete it and stage again, or publish where the image "
                "was built.",
            )
    return replace(item, documents=_documents(own))


def _documents(contents: Mapping[str, bytes]) -> dict[str, Artifact]:
    return {kind: Artifact(kind, name, contents[kind]) for kind, name in _FILENAMES.items()}


def _upper_layers(repository: Repository, store: Store, image: Image) -> Image:
    """Download layers from the top until they hold the documents. Only a step's may be a large one."""
    has_steps = re.search("(^|,)(setup|run|template)=", image.labels.get(INPUTS_LABEL, ""))
    layers: list[Layer] = []
    found: set[str] = set()
    for layer in reversed(image.layers):
        if len(found) < len(_PATHS) and (layer.blob.size < _LARGE_LAYER or (has_steps and not found)):
            layers.insert(0, store.recall(layer.diff_id) or pull_layer(repository, layer, store))
            found.update(read_files(store, replace(image, layers=(layers[0],)), _PATHS))
    return replace(image, layers=tuple(layers))


def _substance(kind: str, data: bytes) -> object:
    """Reduce an SBOM to its packages, since another release of imgbuild may word the rest otherwise."""
    if kind == SBOM:
        with suppress(*MALFORMED):
            keys = ("name", "version", "purl", "hashes")
            return sorted(
                canonical_json([it.get(key) for key in keys]) for it in json.loads(data)["components"]
            )
    return data


def _read_documents(store: Store, image: Image, child: str = "", listed: bytes = b"") -> dict[str, bytes]:
    # Every build and `verify` imports this file, and neither needs CycloneDX's library.
    from imgbuild.publish.sbom import InstalledPackages, make_sbom

    found = read_files(store, image, _PATHS)
    try:
        summary, lock, inventory = (found[path] for path in _PATHS)
        record = StackRecord.parse(summary)
        name, inventory = child or record.name, listed or inventory
        summary = record._replace(name=child).dump() if child else summary
        locked, installed = Lock.model_validate_json(lock), InstalledPackages.model_validate_json(inventory)
        sbom = make_sbom(
            name, image, locked.platforms[image.platform], installed, locked.models, locked.built_on
        )
    except (KeyError, ValueError):
        raise Refused(
            f"the image {image.id[:19]} lacks a readable stack, lock or inventory in {_IMAGE_FOLDER}",
            "Build it with `imgbuild build`, or from the Dockerfile that `imgbuild render` writes.",
        ) from None
    return {SUMMARY: summary, LOCK: lock, SBOM: sbom, INVENTORY: inventory}


def read_attachments(
    repository: Repository,
    image: Image,
    trust: Trust | None = None,
    *,
    also: Collection[str] = (),
    top: Sequence[str] = (),
) -> Attachments:
    """Read the receipts, the lock and the stack. The other kinds must be named in `also`.

    Receipts are bound to an image's ID, so those of its twins count too.
    One run of cosign checks the signatures of the attachments, and of the manifests in `top`.
    """
    listed = [
        (kind, referrer, form.manifest)
        for form in (image, *image.twins)
        for kind, referrer in list_referrers(repository, form.manifest)
        if kind == RECEIPT or (form is image and kind in (*_FILENAMES, *STATEMENTS))
    ]
    count, signed = len(listed), set()
    if trust:
        signed = trust.signed(repository, [*top, *(referrer.digest for _, referrer, _ in listed)])
        listed = [it for it in listed if it[1].digest in signed]
    wanted = [it for it in listed if it[0] in (*also, RECEIPT, LOCK, SUMMARY)]
    artifacts = repository.in_parallel(lambda it: read_artifact(repository, it[2], it[1]), wanted)
    found, receipts, statements, unreadable, waived = {}, [], [], [], False
    for (kind, referrer, _), artifact in zip(wanted, artifacts, strict=True):
        if not artifact or artifact.media_type != kind:
            continue
        if kind in STATEMENTS:
            statements.append(artifact)
        elif kind == SBOM and not _describes(artifact.data, image):
            continue
        elif kind != RECEIPT:
            found[referrer.digest] = artifact
        elif (read := _read_receipt(artifact)) is None:
            unreadable.append(referrer.digest)
        elif read[0].image_id == image.id:
            receipts += [] if read[0] in receipts else [read[0]]
            waived |= read[1]
    return Attachments(
        image,
        documents={it.media_type: it for it in found.values()},
        receipts=tuple(receipts),
        waived=waived,
        kinds=frozenset(kind for kind, _, _ in listed),
        untrusted=count - len(listed),
        statements=tuple(dict.fromkeys(statements)),
        unreadable=tuple(unreadable),
        found=found,
        signed=signed,
    )


def built_sbom(spec: Spec, context: Context, platform: str | None) -> bytes:
    platform = choose_platform(spec, platform)
    with cache_in_use():
        if found := borrowed(context.store, image_tag(spec.name, platform)):
            warn_if_stale(spec, found[0])
            return published_sbom(found[1], context, platform)
        image = built_image(spec, context, platform)
        warn_if_stale(spec, image)
        return local_attachments(context.store, image).documents[SBOM].data


def published_sbom(
    reference: Reference, context: Context, platform: str | None, trust: Trust | None = None
) -> bytes:
    with context.repository(reference) as repository:
        image = find_image(repository, reference, platform, own_platform())
        attachments = read_attachments(repository, image, trust, also=(SBOM,))
    if SBOM not in attachments.documents:
        raise Refused(
            f"{reference} has no SBOM" + (f" that is signed by {trust}" if trust else " of imgbuild's"),
            "`imgbuild publish` attaches one. A plain copy leaves it behind, and `oras cp -r` does not.",
        )
    return attachments.documents[SBOM].data


def _describes(sbom: bytes, image: Image) -> bool:
    """Tell imgbuild's SBOM of this image from one that another tool has attached."""
    try:
        return bool(json.loads(sbom)["metadata"]["component"]["version"] == image.id)
    except MALFORMED:
        return False


def _read_receipt(artifact: Artifact) -> tuple[Receipt, bool] | None:
    try:
        return parse_receipt(artifact.data), json.loads(artifact.data).get(_WAIVER) is True
    except BadInput:
        return None
