"""Publishes in an order that is safe to interrupt: blobs, manifests, attachments, signatures, then tags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host.cache import cache_in_use
from imgbuild.host.files import Json
from imgbuild.host.progress import warn
from imgbuild.oci.model import Descriptor
from imgbuild.oci.reference import Reference, candidate_tag
from imgbuild.oci.referrers import Artifact, attach
from imgbuild.oci.repository import Repository, open_to_plan
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import missing_blobs, upload_blobs
from imgbuild.probe.gate import Proof
from imgbuild.publish.attachments import (
    PROVENANCE,
    Evidence,
    receipt_artifact,
    remote_evidence,
    unreadable_receipt,
)
from imgbuild.publish.candidates import Candidate, FindEngine, child_candidate, find_candidate
from imgbuild.publish.names import immutable_tag
from imgbuild.publish.signing import Signer
from imgbuild.publish.staleness import require_current, require_platforms
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import Spec


@dataclass(frozen=True)
class Options:
    allow_no_gpu: bool = False
    stage: bool = False
    dry_run: bool = False
    signer: Signer | None = None
    candidate: str | None = None
    """The digest of a staged image, which wins over any that was built here."""
    image: str | None = None
    """A child in the engine, which a Dockerfile built, to publish under the spec's name."""
    sent_ahead: tuple[Descriptor, ...] = ()
    """The blobs that went up during the build, to be counted among the uploads."""
    database: str | None = None
    """A folder of advisories, for a spec with a `vulnerability_gate`."""


@dataclass(frozen=True)
class Publication:
    name: str
    reference: Reference
    """By digest."""
    tags: tuple[str, ...]
    """In the order in which they are set."""
    image_ids: dict[str, str]
    passed_on: dict[str, str]
    gpu_waived: bool
    attachments: tuple[Artifact, ...]
    uploads: tuple[Descriptor, ...]
    """The blobs that were sent, or that a dry run found missing."""
    options: Options
    moved: bool = True
    """Whether any tag was set or moved."""

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "reference": str(self.reference),
            "digest": self.reference.digest,
            "tags": list(self.tags),
            "image_ids": self.image_ids,
            "passed_on": self.passed_on,
            "gpu_waived": self.gpu_waived,
            "attachments": [artifact.blob.to_json() for artifact in self.attachments],
            "uploads": [blob.to_json() for blob in self.uploads],
            "staged": self.options.stage,
            "signed": self.options.signer is not None,
            "moved": self.moved,
            "dry_run": self.options.dry_run,
        }


def publish_specs(
    specs: Sequence[Spec], to: Reference, options: Options, find_engine: FindEngine
) -> list[Publication]:
    """Publish the specs' images. Nothing is sent unless the gate admits every one of them."""
    from imgbuild.publish.provenance import with_statements  # slow to import

    specs = one_for_each_name(specs)
    if options.image and (options.candidate or len(specs) > 1):
        raise BadInput("--image publishes one image under one name", "Give one NAME, and no --candidate.")
    if options.candidate and len(specs) > 1:
        raise BadInput("--candidate names one image", "Name the one spec that it was built from.")
    store = Store()
    repository = open_to_plan(to) if options.dry_run else Repository(to, push=True, cached=True)
    with repository, cache_in_use():
        planned, refusals = [], []
        for spec in specs:
            if options.image:
                candidate = child_candidate(spec, repository, store, find_engine(), options.image)
            else:
                candidate = find_candidate(spec, repository, store, find_engine, options.candidate)
            try:
                require_current(spec, candidate, repository, stage=options.stage)
                require_platforms(spec, candidate, repository)
                candidate = with_statements(
                    spec, candidate, repository, store, options.database, signing=options.signer is not None
                )
                planned.append((spec, candidate, _plan(spec, candidate, repository, options)))
            except Refused as refusal:
                other = (
                    f"\nAnother build is staged: `--candidate {candidate.other_staged}` promotes that one."
                )
                refusals.append(
                    Refused(refusal.message, refusal.remedy + (other if candidate.other_staged else ""))
                )
        if refusals:
            remedies = dict.fromkeys(refusal.remedy for refusal in refusals)
            raise Refused("\n".join(refusal.message for refusal in refusals), "\n".join(remedies))
        if options.dry_run:
            return [
                replace(plan, uploads=tuple(missing_blobs(repository, candidate.blobs)))
                for _, candidate, plan in planned
            ]
        sent = [_send(spec, candidate, plan, repository, store) for spec, candidate, plan in planned]
        for spec, candidate, plan in planned:
            _check_again(spec, candidate, plan, repository)
        return [
            replace(plan, uploads=uploads, moved=_move_tags(candidate, plan, repository))
            for (_, candidate, plan), uploads in zip(planned, sent, strict=True)
        ]


def _plan(spec: Spec, candidate: Candidate, repository: Repository, options: Options) -> Publication:
    proofs = [_admit(spec, item, options) for item in candidate.platforms]
    first, digest = candidate.platforms[0], candidate.top.digest
    assert first.summary and first.stack
    if first.summary.flavor == "devel":
        warn(
            f"{spec.name} is a devel image, and NVIDIA's terms do not list nvcc as redistributable. "
            "Read Licensing in docs/publishing.md before you make it public."
        )

    versions = {"cuda": first.summary.cuda, "cudnn": first.summary.cudnn, "py": first.summary.python}
    immutable = immutable_tag(spec.name, versions | first.stack.frameworks, digest)
    tags = (candidate_tag(spec.name),) if options.stage else (immutable, spec.name)
    if not options.stage:
        _require_unclaimed(repository, immutable, digest)
    return Publication(
        name=spec.name,
        reference=repository.reference.with_digest(digest),
        tags=tags,
        image_ids={item.image.platform: item.image.id for item in candidate.platforms},
        passed_on={architecture: gpu for proof in proofs for architecture, gpu in proof.passed_on.items()},
        gpu_waived=any(_is_waived(proof, options) for proof in proofs),
        attachments=tuple(a for item in candidate.platforms for a in _attachments(spec, item, options)),
        uploads=(),
        options=options,
    )


def _admit(spec: Spec, item: Evidence, options: Options) -> Proof:
    """Refuse an image whose receipts do not suffice.

    Both the spec as it is now and the one that the image was built from have a say in `tested_on`.
    """
    if item.unreadable:
        raise unreadable_receipt(item)
    proof = item.proof(map(gpu_architecture, spec.tested_on))
    objection = proof.objection(waive_gpu=options.allow_no_gpu or options.stage)
    if objection is None:
        return proof
    if proof.failures:
        remedy = "Nothing waives a failed check. Mend its cause, then probe again on the same kind of host."
    elif proof.objection(waive_gpu=True):
        option = f" --platform {item.image.platform}" if len(spec.all_platforms) > 1 else ""
        remedy = f"Run `imgbuild probe {spec.name}{option}`. Each new build needs receipts of its own."
    else:
        remedy = (
            "Probe it on such a GPU: with `publish --on kubernetes`, `slurm` or `ssh://HOST`, "
            "or `publish --stage` it and run `imgbuild probe REF` there.\n"
            "--allow-no-gpu publishes without that proof, and records the waiver."
        )
    raise Refused(
        f"will not publish {spec.name} ({item.image.platform}, {item.image.id[:19]}): {objection}", remedy
    )


def _is_waived(proof: Proof, options: Options) -> bool:
    return bool(proof.missing) and not options.stage


def _attachments(spec: Spec, item: Evidence, options: Options) -> list[Artifact]:
    proof = _admit(spec, item, options)
    receipts = [receipt_artifact(receipt, waived=_is_waived(proof, options)) for receipt in proof.standing]
    return [*receipts, *item.documents.values(), *item.statements]


def _send(
    spec: Spec, candidate: Candidate, plan: Publication, repository: Repository, store: Store
) -> tuple[Descriptor, ...]:
    """Send all but the tags, and return the blobs that went up."""
    options = plan.options
    sent = upload_blobs(repository, store, candidate.blobs) if candidate.unsent else []
    for manifest in candidate.unsent:
        repository.put_manifest(manifest)
    to_sign = {candidate.top.digest}
    for item in candidate.platforms:
        subject, artifacts = item.image.manifest, _attachments(spec, item, options)
        to_sign |= {subject.digest, *attach(repository, subject, artifacts)}
    if options.signer:
        options.signer.sign(repository, sorted(to_sign))
        for item in candidate.platforms:
            for statement in (it for it in item.statements if it.media_type == PROVENANCE):
                options.signer.attest(
                    repository, {candidate.top.digest, item.image.manifest.digest}, statement.data
                )
    return (*(it for it in options.sent_ahead if it in candidate.blobs), *sent)


def _check_again(spec: Spec, candidate: Candidate, plan: Publication, repository: Repository) -> None:
    """Judge what the registry holds now. A GPU host or another publisher may have written meanwhile."""
    options = plan.options
    for item in candidate.platforms:
        published = remote_evidence(repository, item.image)
        if not (published.summary and published.receipts):
            raise SurroundingsError(
                f"{repository.reference} does not list the attachments that it has just taken",
                "No tag has moved. Run the command again.",
            )
        _admit(spec, published, options)
    require_platforms(spec, candidate, repository)
    if not options.stage:
        _require_unclaimed(repository, plan.tags[0], candidate.top.digest)


def _move_tags(candidate: Candidate, plan: Publication, repository: Repository) -> bool:
    moved = False
    for tag in plan.tags:
        if repository.get_digest(tag) != candidate.top.digest:
            repository.put_manifest(candidate.top, tag)
            moved = True
    return moved


def _require_unclaimed(repository: Repository, tag: str, digest: str) -> None:
    current = repository.get_digest(tag)
    if current and current != digest:
        raise Refused(
            f"{repository.reference}:{tag} already names {current}, and is never overwritten",
            "Someone else pushed that tag. Find out who, and remove it in the registry if it is wrong.",
        )
