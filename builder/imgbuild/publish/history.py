"""The record that each release carries, and an image's history from those.

A record lists the releases before it too, so a history costs as many downloads for one as for a hundred.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import AwareDatetime, BaseModel, ValidationError

from imgbuild.context import Context
from imgbuild.errors import Refused
from imgbuild.host.files import Json, canonical_json
from imgbuild.image.copies import Copied, copied_sizes
from imgbuild.image.inputs import changed_inputs
from imgbuild.lock import Lock, with_nested
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import Artifact
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.probe.gate import Proof
from imgbuild.publish.attachments import RELEASE, Attachments, read_attachments
from imgbuild.publish.references import readable_images
from imgbuild.spec.model import Spec
from imgbuild.spec.published import Rules, rules_of

IMMUTABLE = re.compile(r"(.+)-cuda\d.*-([0-9a-f]{12})")
RESERVED = re.compile(r"sha256-[0-9a-f]{64}.*|_candidate-.*")
_MOST_LISTED = 200


class Outcome(BaseModel):
    """A receipt in brief."""

    platform: str
    status: str
    gpus: list[str] = []
    """Those that it passed on."""


class Release(BaseModel):
    digest: str
    created: AwareDatetime
    gpu_waived: bool = False
    receipts: list[Outcome] = []


class Record(BaseModel):
    serial: int
    """Of an image's records, the highest is the last. Publishers' clocks may differ."""
    rules: Rules | None = None
    copied: list[Copied] = []
    """These two are stated only by a publisher whose spec is the image's."""
    releases: list[Release] = []
    """The oldest first."""


def records_of(attachments: Attachments) -> list[Record]:
    """List an image's records, the last first."""
    records = []
    for artifact in (it for it in attachments.statements if it.media_type == RELEASE):
        with suppress(ValidationError):
            records.append(Record.model_validate_json(artifact.data))
    return sorted(records, key=lambda it: (it.serial, _artifact(it).data), reverse=True)


def spec_rules(spec: Spec, lock: Lock) -> Rules:
    sources = (it for stack in lock.platforms.values() for it in with_nested(stack.sources))
    return rules_of(spec, {it.address: it.name for it in sources})


def release_record(
    spec: Spec,
    repository: Repository,
    digest: str,
    platforms: Sequence[Attachments],
    proofs: Sequence[Proof],
    *,
    has_spec: bool,
) -> Artifact:
    """Make the record of a release. It is the one that is attached already, if that says the same."""
    first = platforms[0]
    assert first.lock
    own = records_of(read_attachments(repository, first.image, also=(RELEASE,)))
    records = sorted([*own, *_last_records(repository, spec.name)], key=lambda it: it.serial)
    releases = {release.digest: release for record in records for release in record.releases}
    created = releases[digest].created if digest in releases else datetime.now(UTC)
    releases[digest] = _release(digest, created, platforms, proofs)
    record = Record(
        serial=records[-1].serial + 1 if records else 1,
        releases=sorted(releases.values(), key=lambda it: it.created)[-_MOST_LISTED:],
    )
    if has_spec and changed_inputs(spec, first.image.labels) == []:
        record.rules, record.copied = spec_rules(spec, first.lock), copied_sizes(spec)
    is_same = own and own[0] == record.model_copy(update={"serial": own[0].serial})
    return _artifact(own[0] if is_same else record)


def _artifact(record: Record) -> Artifact:
    return Artifact(
        RELEASE, "release.json", canonical_json(record.model_dump(mode="json", exclude_defaults=True))
    )


def _release(
    digest: str, created: datetime, platforms: Sequence[Attachments], proofs: Sequence[Proof]
) -> Release:
    receipts = [
        Outcome(
            platform=item.image.platform,
            status=receipt.status,
            gpus=sorted({gpu.name for gpu in receipt.gpus if receipt.gpu == "passed"}),
        )
        for item, proof in {it[0].image.id: it for it in zip(platforms, proofs, strict=True)}.values()
        for receipt in proof.standing
    ]
    return Release(
        digest=digest, created=created, gpu_waived=any(it.missing for it in proofs), receipts=receipts
    )


def _last_records(repository: Repository, name: str) -> list[Record]:
    top = repository.get_manifest(name)
    images = readable_images(repository, top) if top else []
    return records_of(read_attachments(repository, images[0], also=(RELEASE,))) if images else []


def _read_release(repository: Repository, top: Manifest | None, name: str) -> Release | None:
    """Read a release that no record lists. Without one of its own, its last receipt dates it."""
    images = readable_images(repository, top) if top else []
    platforms = [read_attachments(repository, it, also=(RELEASE,)) for it in images]
    if not (top and platforms and platforms[0].summary and platforms[0].summary.name == name):
        return None
    stated = (it for record in records_of(platforms[0]) for it in record.releases if it.digest == top.digest)
    times = [it.created for item in platforms for it in item.receipts] or [datetime.fromtimestamp(0, UTC)]
    return next(stated, None) or _release(top.digest, max(times), platforms, [it.proof() for it in platforms])


def read_history(reference: Reference, context: Context) -> list[Json]:
    """List the releases of the image that a reference names, the newest first.

    Tags are asked for with HEAD, which Docker Hub does not count, since any client may have moved one.
    """
    with context.repository(reference) as repository:
        images = readable_images(repository, repository.require_manifest(reference.target))
        named = read_attachments(repository, images[0], also=(RELEASE,)) if images else None
        if not (named and named.summary):
            raise Refused(f"imgbuild did not publish {reference}", "Only its releases have a history.")
        name, tags = named.summary.name, [it for it in repository.list_tags() if not RESERVED.fullmatch(it)]
        records = records_of(named) if reference.target == name else _last_records(repository, name)
        listed = {it.digest[7:19]: it for record in reversed(records) for it in record.releases}

        fixed = {
            tag: tag[-12:] for tag in tags if IMMUTABLE.fullmatch(tag) and tag.startswith(f"{name}-cuda")
        }
        unlisted = [tag for tag, short in fixed.items() if short not in listed]
        read = repository.in_parallel(
            lambda it: _read_release(repository, repository.get_manifest(it), name), unlisted
        )
        listed |= {it.digest[7:19]: it for it in read if it}

        moving = [tag for tag in tags if not IMMUTABLE.fullmatch(tag)]
        digests = repository.in_parallel(repository.get_digest, moving)
    shorts = {tag: (digest or "")[7:19] for tag, digest in zip(moving, digests, strict=True)} | fixed
    return [
        {**release.model_dump(mode="json"), "tags": own, "current": name in own}
        for short, release in sorted(listed.items(), key=lambda pair: pair[1].created, reverse=True)
        if (own := [tag for tag in shorts if shorts[tag] == short])
    ]
