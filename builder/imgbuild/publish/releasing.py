"""Publishes in an order that is safe to interrupt: blobs, manifests, attachments, signatures, then tags."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

from imgbuild.advisories.policy import Report, openvex, require_admissible, with_exceptions
from imgbuild.advisories.scanning import find_database, scan_sbom
from imgbuild.build.pipeline import Built, build_image
from imgbuild.build.pipeline import Options as BuildOptions
from imgbuild.context import Context
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host.cache import cache_in_use
from imgbuild.host.files import Json, canonical_json
from imgbuild.host.progress import say, step, warn
from imgbuild.oci.compression import Compression, compression_of, describe_forms
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.reference import MAX_TAG, TAG, Reference, candidate_tag
from imgbuild.oci.referrers import Artifact, attach
from imgbuild.oci.repository import Repository, empty_if_denied
from imgbuild.oci.transfer import early_uploads, missing_blobs, upload_blobs
from imgbuild.probe.gate import Proof
from imgbuild.publish.attachments import (
    LOCK,
    PROVENANCE,
    SBOM,
    SCAN,
    SUMMARY,
    VEX,
    Attachments,
    read_attachments,
    receipt_artifact,
    with_own_documents,
)
from imgbuild.publish.candidates import (
    Candidate,
    Wish,
    child_candidate,
    find_candidate,
    require_current,
    require_platforms,
)
from imgbuild.publish.history import IMMUTABLE, RESERVED, release_record
from imgbuild.publish.provenance import release_statement
from imgbuild.publish.signing import Signer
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
    tags: tuple[str, ...] = ()
    """The user's own, for the release."""
    move_tags: bool = False
    """Whether one of those may be taken from another release."""
    compression: Compression | None = None
    """None is gzip, or that of the staged candidate which is being promoted."""


@dataclass(frozen=True)
class Publication:
    name: str
    reference: Reference
    """By digest."""
    tags: tuple[str, ...]
    """In the order in which they are set."""
    images: tuple[Image, ...]
    """One for each manifest."""
    passed_on: dict[str, str]
    gpu_waived: bool
    attachments: tuple[Artifact, ...]
    uploads: tuple[Descriptor, ...]
    """The blobs that were sent, or that a dry run found missing."""
    options: Options
    moved: bool = True
    """Whether any tag was set or moved."""

    @property
    def image_ids(self) -> dict[str, str]:
        return {image.platform: image.id for image in self.images}

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "reference": str(self.reference),
            "digest": self.reference.digest,
            "tags": list(self.tags),
            "image_ids": self.image_ids,
            "compression": compression_of(self.images),
            "forms": describe_forms(self.images),
            "passed_on": self.passed_on,
            "gpu_waived": self.gpu_waived,
            "attachments": [artifact.blob.to_json() for artifact in self.attachments],
            "uploads": [blob.to_json() for blob in self.uploads],
            "staged": self.options.stage,
            "signed": self.options.signer is not None,
            "moved": self.moved,
            "dry_run": self.options.dry_run,
        }


@dataclass(frozen=True)
class _Plan:
    spec: Spec
    candidate: Candidate
    publication: Publication
    artifacts: list[list[Artifact]]
    """What each of the candidate's platforms gets attached."""


def publish_specs(
    specs: Sequence[Spec], to: Reference, options: Options, find_engine: Callable[[], Engine | None] | Context
) -> list[Publication]:
    """Publish the specs' images. Nothing is sent unless the gate admits every one of them."""
    context = find_engine if isinstance(find_engine, Context) else Context(find=find_engine)
    specs = one_for_each_name(specs)
    if options.image and (options.candidate or len(specs) > 1):
        raise BadInput("--image publishes one image under one name", "Give one NAME, and no --candidate.")
    if options.candidate and len(specs) > 1:
        raise BadInput("--candidate names one image", "Name the one spec that it was built from.")
    check_tags(specs, options)
    # A dry run asks for no right to push, since Quay creates a repository on granting that.
    repository = (
        empty_if_denied(context.repository(to)) if options.dry_run else context.repository(to, push=True)
    )
    with repository, cache_in_use():
        plans = _plan_all(specs, repository, context, options)
        if options.dry_run:
            return [
                replace(it.publication, uploads=tuple(missing_blobs(repository, it.candidate.blobs)))
                for it in plans
            ]
        sent = [_send(plan, repository, context, options) for plan in plans]
        for plan in plans:
            _check_again(plan, repository, options)
        return [
            replace(plan.publication, uploads=uploads, moved=_move_tags(plan, repository))
            for plan, uploads in zip(plans, sent, strict=True)
        ]


def check_tags(specs: Sequence[Spec], options: Options) -> None:
    if options.tags and len(specs) > 1:
        raise BadInput("a tag names one image, and --tag was given for several", "Publish each by itself.")
    for tag in options.tags:
        if not TAG.fullmatch(tag):
            fit = re.sub(r"[^A-Za-z0-9_.-]+", "-", tag).strip(".-")[:MAX_TAG] or "v1.0"
            raise BadInput(f"{tag!r} cannot be a tag", f"Use letters, digits, _ . and -, such as {fit}.")
        if RESERVED.fullmatch(tag) or IMMUTABLE.fullmatch(tag):
            raise BadInput(f"the tag {tag} has the form of those that imgbuild sets", "Choose another.")


def build_ahead(
    specs: Sequence[Spec],
    to: Reference | None,
    context: Context,
    options: BuildOptions,
    compression: Compression = "gzip",
) -> tuple[list[Built], list[Descriptor]]:
    """Build every platform of each spec, up to the first failed probe. Also return the blobs sent.

    Finished layers go to `to` meanwhile. No manifest names them before the gate.
    """
    built: list[Built] = []
    sent: list[Descriptor] = []
    with ExitStack() as stack:
        if to:
            repository = stack.enter_context(context.repository(to, push=True))
            # A wrong address or login should not cost a build.
            repository.get_digest(specs[0].name)
            offer = stack.enter_context(early_uploads(repository, context.store, sent, compression))
            options = replace(options, on_layer=offer)
        for spec in one_for_each_name(specs):
            for platform in spec.platforms:
                if not any(it.exit_code for it in built):
                    built.append(build_image(spec, context, replace(options, platform=platform)))
    return built, sent


def immutable_tag(name: str, versions: Mapping[str, str | None], digest: str) -> str:
    """Name a release by its versions and digest.

    Versions that a tag has no room for are left out. The digest keeps it unique.
    """
    ending = "-" + digest.partition(":")[2][:12]
    room = MAX_TAG - len(ending)
    tag = name[:room]
    for package, version in versions.items():
        # `ctranslate2` and `4.4.0` must not run together.
        joint = "_" if package[-1].isdigit() else ""
        part = re.sub(r"[^A-Za-z0-9_.-]", "_", f"-{package}{joint}{version}")
        if version and len(tag + part) <= room:
            tag += part
    return tag + ending


def _plan_all(
    specs: Sequence[Spec], repository: Repository, context: Context, options: Options
) -> list[_Plan]:
    """Plan each release, or raise every spec's refusal together."""
    plans, messages, remedies = [], [], []
    wish = Wish(options.candidate, options.compression, options.stage)
    for spec in specs:
        if options.image:
            candidate = child_candidate(spec, repository, context, options.image, wish)
        else:
            candidate = find_candidate(spec, repository, context, wish)
        try:
            require_current(spec, candidate, repository, stage=options.stage)
            require_platforms(spec, candidate, repository)
            scan = cache(partial(_scan, spec, context, options.database))
            stated = (
                _with_statements(spec, candidate, it, repository, context, options, scan)
                for it in candidate.platforms
            )
            plans.append(_plan(spec, replace(candidate, platforms=tuple(stated)), repository, options))
        except Refused as refusal:
            other = f"\nAnother build is staged: `--candidate {candidate.other_staged}` promotes that one."
            messages.append(refusal.message)
            remedies.append(refusal.remedy + (other if candidate.other_staged else ""))
    if messages:
        raise Refused("\n".join(messages), "\n".join(dict.fromkeys(remedies)))
    return plans


def _with_statements(
    spec: Spec,
    candidate: Candidate,
    item: Attachments,
    repository: Repository,
    context: Context,
    options: Options,
    scan: Callable[[str, bytes], Report],
) -> Attachments:
    """Add the provenance and, if the spec has a gate, a scan. Refuse documents that are not the image's."""
    to, signing, is_gated = repository.reference, bool(options.signer), spec.vulnerability_gate != "none"
    promoting = candidate.source in ("staged", "named")
    # An image that `--cache-from` left in the registry may have lost its documents there.
    if (
        promoting
        or not item.documents.keys() >= {SUMMARY, LOCK, SBOM}
        or (item.found and (signing or is_gated))
    ):
        item = with_own_documents(repository, context.store, item)
    provenance = release_statement(spec, item, to, context.store, promoting=promoting, signing=signing)
    if not is_gated:
        return replace(item, statements=(provenance,))
    report = scan(item.image.platform, item.documents[SBOM].data)
    return replace(
        item, statements=(provenance, *_scan_statements(spec, item, to, candidate.top.digest, report))
    )


def _scan(spec: Spec, context: Context, database: str | None, platform: str, sbom: bytes) -> Report:
    with step(f"Scanning {spec.name} ({platform})"):
        report = scan_sbom(sbom, find_database(database), spec=spec, context=context)
    report = with_exceptions(report, spec)
    require_admissible(report, spec)
    say(f"Vulnerabilities: {report}")
    return report


def _scan_statements(
    spec: Spec, item: Attachments, to: Reference, top: str, report: Report
) -> list[Artifact]:
    # The same result on the same day is not attached twice.
    for artifact, earlier in item.scans.items():
        again = report.model_copy(update={"created": earlier.created})
        if (
            earlier.created.date() == report.created.date()
            and canonical_json(again.to_json()) == artifact.data
        ):
            report = again
    vex = openvex(report, spec, to.with_digest(item.image.manifest.digest), top)
    exceptions = [Artifact(VEX, "exceptions.openvex.json", canonical_json(vex))] if vex else []
    return [Artifact(SCAN, "scan.json", canonical_json(report.to_json())), *exceptions]


def _plan(spec: Spec, candidate: Candidate, repository: Repository, options: Options) -> _Plan:
    proofs = [_admit(spec, item, options) for item in candidate.platforms]
    waived = [bool(proof.missing) and not options.stage for proof in proofs]
    artifacts = [
        [
            *(receipt_artifact(it, waived=waiver) for it in proof.standing),
            *item.documents.values(),
            *item.statements,
        ]
        for item, proof, waiver in zip(candidate.platforms, proofs, waived, strict=True)
    ]
    first, digest = candidate.platforms[0], candidate.top.digest
    assert first.summary and first.stack
    if first.summary.flavor == "devel":
        warn(
            f"{spec.name} is a devel image, and NVIDIA's terms do not list nvcc as redistributable. "
            "Read Licensing in docs/publishing.md before you make it public."
        )

    versions = {"cuda": first.summary.cuda, "cudnn": first.summary.cudnn, "py": first.summary.python}
    immutable = immutable_tag(spec.name, versions | first.stack.frameworks, digest)
    own = dict.fromkeys(it for it in options.tags if it != spec.name)
    tags = (candidate_tag(spec.name),) if options.stage else (immutable, *own, spec.name)
    _require_free(repository, spec, digest, options)
    if not options.stage:
        _require_unclaimed(repository, immutable, digest)
        has_spec = candidate.source != "child"
        record = release_record(spec, repository, digest, candidate.platforms, proofs, has_spec=has_spec)
        artifacts = [[*each, record] for each in artifacts]
    publication = Publication(
        name=spec.name,
        reference=repository.reference.with_digest(digest),
        tags=tags,
        images=tuple(candidate.images),
        passed_on={architecture: gpu for proof in proofs for architecture, gpu in proof.passed_on.items()},
        gpu_waived=any(waived),
        attachments=tuple(dict.fromkeys(artifact for each in artifacts for artifact in each)),
        uploads=(),
        options=options,
    )
    return _Plan(spec, candidate, publication, artifacts)


def _admit(spec: Spec, item: Attachments, options: Options) -> Proof:
    """Refuse an image whose receipts do not suffice."""
    item.require_readable()
    proof = item.proof(spec)
    objection = proof.objection(waive_gpu=options.allow_no_gpu or options.stage)
    if objection is None:
        return proof
    if proof.failures:
        remedy = "Nothing waives a failed check. Fix its cause, then probe again on the same kind of host."
    elif proof.objection(waive_gpu=True):
        option = f" --platform {item.image.platform}" if len(spec.all_platforms) > 1 else ""
        remedy = f"Run `imgbuild probe {spec.typed}{option}`. Each new build needs receipts of its own."
    else:
        remedy = (
            "Probe it on such a GPU: with `publish --on kubernetes`, `slurm` or `ssh://HOST`, "
            "or `publish --stage` it and run `imgbuild probe REF` there.\n"
            "--allow-no-gpu publishes without that proof, and records the waiver."
        )
    raise Refused(
        f"will not publish {spec.name} ({item.image.platform}, {item.image.id[:19]}): {objection}", remedy
    )


def _send(plan: _Plan, repository: Repository, context: Context, options: Options) -> tuple[Descriptor, ...]:
    """Send all but the tags, and return the blobs that went up."""
    candidate = plan.candidate
    sent = upload_blobs(repository, context.store, candidate.blobs) if candidate.unsent else []
    for manifest in candidate.unsent:
        repository.put_manifest(manifest)
    to_sign = {candidate.top.digest}
    for image, artifacts in zip(candidate.images, plan.artifacts, strict=True):
        to_sign |= {image.manifest.digest, *attach(repository, image.manifest, artifacts)}
    if options.signer:
        options.signer.sign(repository, sorted(to_sign))
        for item in candidate.platforms:
            for statement in (it for it in item.statements if it.media_type == PROVENANCE):
                options.signer.attest(
                    repository, {candidate.top.digest, item.image.manifest.digest}, statement.data
                )
    return (*(it for it in options.sent_ahead if it in candidate.blobs), *sent)


def _check_again(plan: _Plan, repository: Repository, options: Options) -> None:
    """Judge what the registry holds now. A GPU host or another publisher may have written meanwhile."""
    spec, candidate = plan.spec, plan.candidate
    for image in candidate.images:
        published = read_attachments(repository, image)
        if not (published.summary and published.receipts):
            raise SurroundingsError(
                f"{repository.reference} does not list the attachments that it has just taken",
                "No tag has moved. Run the command again.",
            )
        _admit(spec, published, options)
    require_platforms(spec, candidate, repository)
    _require_free(repository, spec, candidate.top.digest, options)
    if not options.stage:
        _require_unclaimed(repository, plan.publication.tags[0], candidate.top.digest)


def _move_tags(plan: _Plan, repository: Repository) -> bool:
    top, moved = plan.candidate.top, False
    for tag in plan.publication.tags:
        if repository.get_digest(tag) != top.digest:
            repository.put_manifest(top, tag)
            moved = True
    return moved


def _require_free(repository: Repository, spec: Spec, digest: str, options: Options) -> None:
    for tag in () if options.move_tags else options.tags:
        if tag != spec.name and (current := repository.get_digest(tag)) not in (None, digest):
            raise Refused(
                f"will not publish {spec.name}: {repository.reference}:{tag} already names {current}",
                "Choose another tag, or pass --move-tags.",
            )


def _require_unclaimed(repository: Repository, tag: str, digest: str) -> None:
    current = repository.get_digest(tag)
    if current and current != digest:
        raise Refused(
            f"{repository.reference}:{tag} already names {current}, and is never overwritten",
            "Someone else pushed that tag. Find out who, and remove it in the registry if it is wrong.",
        )
