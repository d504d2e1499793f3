"""Adds to a candidate what is said about it: its provenance and, if its spec has a gate, a scan."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from imgbuild.errors import Refused
from imgbuild.files import canonical_json
from imgbuild.oci.store import Store
from imgbuild.progress import say, step
from imgbuild.publish.candidates import Candidate
from imgbuild.publish.evidence import PROVENANCE, SBOM, SCAN, VEX, Evidence
from imgbuild.publish.provenance import make_provenance, read_provenance
from imgbuild.registry import Artifact, Reference
from imgbuild.spec.model import Spec


def with_statements(
    spec: Spec, candidate: Candidate, to: Reference, store: Store, database: str | Path | None
) -> Candidate:
    """Raise Refused if the spec's gate does not admit it."""

    def stated(item: Evidence) -> Evidence:
        scan = _scan(spec, item, to, database) if spec.vulnerability_gate != "none" else []
        return replace(item, statements=(*_provenance(spec, candidate, item, to, store), *scan))

    return replace(candidate, platforms=tuple(map(stated, candidate.platforms)))


def _provenance(
    spec: Spec, candidate: Candidate, item: Evidence, to: Reference, store: Store
) -> list[Artifact]:
    """Only the machine that has built an image can say where it came from. Any other passes that on."""
    from imgbuild.build.circumstances import circumstances, noted_circumstances  # slow to import

    attached = [
        it for it in item.statements if it.media_type == PROVENANCE and read_provenance(it, item.image)
    ]
    facts = noted_circumstances(store, item.image)
    if candidate.source not in ("built", "child") or (attached and not facts):
        return attached
    return [make_provenance(to.name, item, facts or circumstances(spec, {"recordedAtPublish": True}))]


def _scan(spec: Spec, item: Evidence, to: Reference, database: str | Path | None) -> list[Artifact]:
    from imgbuild.advisories import Report, find_database, policy, scan_sbom  # slow to import

    if SBOM not in item.documents:
        raise Refused(f"cannot scan {spec.name}: its SBOM is gone", "Publish it where it was built.")
    with step(f"Scanning {spec.name} ({item.image.platform})"):
        report = policy.with_exceptions(scan_sbom(item.documents[SBOM].data, find_database(database)), spec)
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
    vex = policy.openvex(report, spec, to.with_digest(item.image.manifest.digest))
    exceptions = [Artifact(VEX, "exceptions.openvex.json", canonical_json(vex))] if vex else []
    return [Artifact(SCAN, "scan.json", canonical_json(report.to_json())), *exceptions]
