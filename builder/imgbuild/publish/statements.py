"""Adds to a candidate what is said about it: its provenance and, if its spec has a gate, a scan."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imgbuild.build.circumstances import (
    checkout_of,
    circumstances,
    commit_objection,
    noted_circumstances,
    text_digests,
)
from imgbuild.errors import Refused
from imgbuild.files import Json, canonical_json
from imgbuild.lock import dump_lock
from imgbuild.oci.store import Store
from imgbuild.progress import say, step, warn
from imgbuild.publish.candidates import Candidate
from imgbuild.publish.evidence import LOCK, SBOM, SCAN, SUMMARY, VEX, Evidence, with_own_documents
from imgbuild.publish.provenance import make_provenance, own_statements, standing_statements, stated_facts
from imgbuild.recipe.inputs import changed_inputs
from imgbuild.registry import Artifact, Reference, Repository
from imgbuild.spec.model import Spec


def with_statements(
    spec: Spec,
    candidate: Candidate,
    repository: Repository,
    store: Store,
    database: str | Path | None,
    *,
    signing: bool,
) -> Candidate:
    """Raise Refused if what is attached disagrees with the image, or the spec's gate does not admit it."""
    to, is_gated = repository.reference, spec.vulnerability_gate != "none"
    is_promotion = candidate.source in ("staged", "named")

    def stated(item: Evidence) -> Evidence:
        # An image that `--cache-from` left in the registry may have lost its documents there.
        if (
            is_promotion
            or not item.documents.keys() >= {SUMMARY, LOCK, SBOM}
            or (item.found and (signing or is_gated))
        ):
            item = with_own_documents(repository, store, item)
        provenance = _promoted(spec, item, to, signing) if is_promotion else _built(spec, item, to, store)
        return replace(
            item,
            statements=(
                provenance,
                *(_scan(spec, item, to, candidate.top.digest, database) if is_gated else []),
            ),
        )

    return replace(candidate, platforms=tuple(map(stated, candidate.platforms)))


def _built(spec: Spec, item: Evidence, to: Reference, store: Store) -> Artifact:
    """State where the image came from. A machine that has not built it passes on what it can confirm."""
    facts = noted_circumstances(store, item.image)
    if not facts:
        with suppress(Refused):
            statement, stated = _attached(spec, item, check_commit=True)
            if not stated["source"] or checkout_of(spec):
                return statement
    return _superseding(item, to, facts or circumstances(spec, {"recordedAtPublish": True}))


def _promoted(spec: Spec, item: Evidence, to: Reference, signing: bool) -> Artifact:
    statement, facts = _attached(spec, item, check_commit=signing)
    if signing and facts["source"] and not checkout_of(spec):
        warn(f"{spec.path.name} is in no git checkout here, so the provenance is signed without its commit")
        return _superseding(item, to, facts | {"source": None})
    return statement


def _superseding(item: Evidence, to: Reference, facts: Json) -> Artifact:
    """Make the one statement that stands from now on, unless that is attached already."""
    attached, standing = own_statements(item), standing_statements(item)
    if len(standing) == 1 and standing[0] == make_provenance(to.name, item, facts, attached[standing[0]]):
        return standing[0]
    return make_provenance(to.name, item, facts, sorted(it.blob.digest for it in attached))


def _attached(spec: Spec, item: Evidence, *, check_commit: bool) -> tuple[Artifact, Json]:
    """Return the image's one statement and its facts, or refuse."""
    standing = standing_statements(item)
    if len(standing) != 1:
        fault = f"it has {len(standing) or 'no'} provenance statements, where it needs one"
    elif not (facts := stated_facts(standing[0], item)) or _names_another_lock(spec, item, facts):
        fault = "its provenance statement does not agree with the image and its lock"
    elif check_commit and (
        objection := commit_objection(spec, facts, is_current=not changed_inputs(spec, item.image.labels))
    ):
        fault = f"its provenance statement names {objection}"
    else:
        return standing[0], facts
    raise Refused(
        f"will not publish {spec.name} ({item.image.platform}, {item.image.id[:19]}): {fault}",
        f"Run `imgbuild publish {spec.name} --stage` where the image was built, which supersedes what is "
        "attached. If no build of yours explains this, find out who else can push.",
    )


def _names_another_lock(spec: Spec, item: Evidence, facts: Json) -> bool:
    assert item.lock
    if facts["options"]["recordedAtPublish"] and not any(it.endswith(".lock") for it, _ in facts["files"]):
        return False
    digests = text_digests(dump_lock(item.lock).encode())
    digests |= text_digests(spec.lock_path.read_bytes()) if spec.lock_path.is_file() else set()
    return digests.isdisjoint(sha256 for _, sha256 in facts["files"])


def _scan(spec: Spec, item: Evidence, to: Reference, top: str, database: str | Path | None) -> list[Artifact]:
    from imgbuild.advisories import Report, find_database, policy, scan_sbom  # slow to import

    with step(f"Scanning {spec.name} ({item.image.platform})"):
        report = scan_sbom(item.documents[SBOM].data, find_database(database), spec=spec)
    report = policy.with_exceptions(report, spec)
    policy.require_admissible(report, spec)
    say(f"Vulnerabilities: {report}")
    # The same result on the same day is not attached twice.
    for earlier in (it for it in item.statements if it.media_type == SCAN):
        with suppress(ValueError):
            again = report.model_copy(update={"created": Report.model_validate_json(earlier.data).created})
            if (
                again.created.date() == report.created.date()
                and canonical_json(again.to_json()) == earlier.data
            ):
                report = again
    vex = policy.openvex(report, spec, to.with_digest(item.image.manifest.digest), top)
    exceptions = [Artifact(VEX, "exceptions.openvex.json", canonical_json(vex))] if vex else []
    return [Artifact(SCAN, "scan.json", canonical_json(report.to_json())), *exceptions]
