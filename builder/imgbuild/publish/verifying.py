"""Judges a published image by its manifest and its attachments. No layer is downloaded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.claims import compilers_reach
from imgbuild.host.files import Json
from imgbuild.host.progress import format_size
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.reference import Reference, candidate_tag
from imgbuild.oci.repository import Manifest, Repository, read_images
from imgbuild.oci.transfer import missing_blobs
from imgbuild.probe.gate import Proof
from imgbuild.probe.model import Check
from imgbuild.publish.attachments import PROVENANCE, SCAN, Evidence, remote_evidence, unreadable_receipt
from imgbuild.publish.fit import Host, check_fit, gpu_code
from imgbuild.publish.provenance import Provenance, read_provenance, standing_statements, superseded
from imgbuild.publish.signing import Trust

if TYPE_CHECKING:
    from imgbuild.advisories.policy import Report


@dataclass(frozen=True)
class Verdict:
    reference: Reference
    """With the digest that its tag named."""
    platforms: tuple[str, ...]
    evidence: Evidence
    """For the host's platform."""
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def provenance(self) -> list[Provenance]:
        """One, unless a second was attached that does not supersede the first."""
        statements = standing_statements(self.evidence)
        return list(filter(None, (read_provenance(it, self.evidence.image) for it in statements)))

    @cached_property
    def scan(self) -> "Report | None":
        """The latest that is attached."""
        reports = []
        for artifact in (it for it in self.evidence.statements if it.media_type == SCAN):
            from imgbuild.advisories.policy import Report  # slow to import

            with suppress(ValueError):
                reports.append(Report.model_validate_json(artifact.data))
        own = (it for it in reversed(reports) if it.image_id == self.evidence.image.id)
        return max(own, key=lambda report: report.created, default=None)

    def to_json(self) -> Json:
        evidence, proof = self.evidence, self.evidence.proof()
        record = json.loads(evidence.summary.dump()) if evidence.summary else {}
        return {
            "status": "passed" if self.passed else "failed",
            "gpu": _gpu_status(proof),
            "reference": str(self.reference),
            "digest": self.reference.digest,
            "image_id": evidence.image.id,
            "platform": evidence.image.platform,
            "platforms": list(self.platforms),
            "size": evidence.size,
            **{key: record[key] for key in record if key not in ("format", "probes", "accept")},
            "gpus": gpu_code(evidence),
            "passed_on": proof.passed_on,
            "accepted": proof.accepted,
            "gpu_waived": evidence.waived and bool(proof.missing),
            "attachments": sorted(evidence.attached),
            "provenance": [it.to_json() for it in self.provenance],
            "scan": self.scan.to_json() if self.scan else None,
            "receipts": [receipt.to_json() for receipt in proof.standing],
            "checks": [check.model_dump(exclude={"output"}) for check in self.checks],
        }

    def contents(self) -> list[tuple[str, str]]:
        """Describe what is inside, for people."""
        evidence, summary = self.evidence, self.evidence.summary
        rows = [("Image ID", evidence.image.id), ("Platforms", ", ".join(self.platforms))]
        rows += [("Download", format_size(evidence.size))]
        if summary and evidence.stack:
            held = ", ".join(f"{name} {version}" for name, version in evidence.stack.frameworks.items())
            native = [gpu for gpu, code in gpu_code(evidence).items() if code == "native"]
            served = [it for it in native or evidence.stack.gpus if compilers_reach(evidence.stack, it)]
            rows += [
                ("Built from", f"{summary.name} ({summary.flavor})"),
                ("Packages", f"{len(summary.packages)}; --json lists them"),
                ("CUDA", summary.cuda),
                ("cuDNN", summary.cudnn or "none"),
                ("Python", summary.python),
                ("Frameworks", held or "none"),
                ("Driver", f"{summary.driver} or newer"),
                ("Code for", " ".join(sorted(served, key=lambda gpu: (len(gpu), gpu)))),
            ]
        rows += [("Passed on", _models(evidence.proof()) or "no GPU")]
        rows += dict.fromkeys(row for it in self.provenance for row in it.rows()) or [
            ("Source", "no provenance")
        ]
        if scan := self.scan:
            rows += [
                ("Vulnerabilities", f"{scan}, on {scan.created.date()}; NVIDIA's libraries are not covered")
            ]
        return [(title, "".join(filter(str.isprintable, text))) for title, text in rows]


def verify_reference(
    reference: Reference, host: Host, trust: Trust | None = None, *, require_gpu: bool = False
) -> Verdict:
    with Repository(reference, cached=True) as repository:
        top, images = find_images(repository, reference)
        image = choose_image(images, host.platform)
        # A tag may move meanwhile, so all that follows goes by digest.
        signed: set[str] = set()

        def trusted(attachments: Sequence[str]) -> set[str]:
            """Pick the digests that are signed. One run of cosign serves the image and its attachments."""
            assert trust
            signed.update(trust.signed(repository, [top.digest, *attachments]))
            return signed

        evidence = remote_evidence(repository, image, trusted if trust else None, also=(PROVENANCE, SCAN))
        if evidence.untrusted and (gone := superseded(evidence)):
            # A statement that a signed one supersedes needs no signature.
            with suppress(SurroundingsError):
                attached = remote_evidence(repository, image, also=(PROVENANCE,)).statements
                excused = [it for it in attached if it.blob.digest in gone and it not in evidence.statements]
                evidence = replace(evidence, untrusted=evidence.untrusted - len(excused))
        lost = missing_blobs(repository, (layer.blob for layer in image.layers))
    checks = [_check_signatures(top.digest in signed, evidence, trust)]
    if checks[0].status != "failed":
        checks += _check_receipts(evidence, require_gpu)
    checks.append(_check_layers(image, lost))
    if evidence.summary and evidence.stack:
        checks += check_fit(evidence, host)
    pinned = Reference(reference.registry, reference.repository, reference.tag, top.digest)
    return Verdict(pinned, tuple(image.platform for image in images), evidence, tuple(checks))


def find_images(repository: Repository, reference: Reference) -> tuple[Manifest, list[Image]]:
    top = repository.get_manifest(reference.target)
    if top is None:
        staged = candidate_tag(reference.tag or "")
        if reference.tag and repository.get_digest(staged):
            raise SurroundingsError(
                f"{reference} is staged, but not released", f"The candidate is {reference.with_tag(staged)}."
            )
        top = repository.require_manifest(reference.target)
    return top, [remote.image for remote in read_images(repository, top)]


def choose_image(images: Sequence[Image], platform: str) -> Image:
    return next(
        (image for image in images if image.platform.split("/") == platform.split("/")[:2]), images[0]
    )


def _check_signatures(signed: bool, evidence: Evidence, trust: Trust | None) -> Check:
    if trust is None:
        return Check(
            id="signature",
            status="skipped",
            summary="not checked",
            remedy="Pass --key, or --identity and --issuer.",
        )
    if not signed:
        remedy = "Check the key with its publisher. `imgbuild publish --sign` signs an image."
        return Check(
            id="signature", status="failed", summary=f"the image is not signed by {trust}", remedy=remedy
        )
    summary = f"the image and the receipts that count are signed by {trust}"
    if evidence.untrusted:
        return Check(
            id="signature",
            status="warning",
            summary=f"{summary}; {evidence.untrusted} unsigned attachments were ignored",
        )
    return Check(id="signature", status="passed", summary=summary)


def _check_layers(image: Image, lost: Sequence[Descriptor]) -> Check:
    if not lost:
        return Check(id="layers", status="passed", summary=f"the registry has all {len(image.layers)} layers")
    summary = f"the registry has lost {len(lost)} of {len(image.layers)} layers, such as {lost[0].digest}"
    return Check(
        id="layers",
        status="failed",
        summary=summary,
        remedy="Run `imgbuild publish` again where the image was built.",
    )


def _check_receipts(evidence: Evidence, require_gpu: bool) -> Iterator[Check]:
    proof = evidence.proof()
    if evidence.unreadable:
        error = unreadable_receipt(evidence)
        yield Check(id="receipt", status="failed", summary=error.message, remedy=error.remedy)
        return
    if objection := proof.objection(waive_gpu=True):
        yield Check(
            id="receipt",
            status="failed",
            summary=objection,
            remedy="Use an image that `imgbuild publish` released.",
        )
        return
    if not (evidence.summary and evidence.stack):
        remedy = "Publish it again. Plain copies leave attachments behind; `oras cp -r` keeps them."
        yield Check(
            id="receipt",
            status="failed",
            summary="the image's lock or stack.json is missing or unreadable",
            remedy=remedy,
        )
        return
    how = ", but only under emulation" if all(it.emulated for it in proof.standing) else ""
    yield Check(id="receipt", status="passed", summary=f"this very image passed its probes{how}")
    for check_id, reason in proof.accepted.items():
        summary = "".join(
            filter(str.isprintable, f"{check_id} fails, and its publisher accepts that: {reason}")
        )
        yield Check(id="accepted", status="warning", summary=summary)

    if not proof.missing:
        yield Check(id="tested", status="passed", summary=f"passed on {_models(proof)}")
    elif evidence.waived:
        remedy = "`imgbuild probe REF --require-gpu` tries it on this host."
        summary = f"{proof.shortfall}: its publisher waived the GPU tier"
        yield Check(
            id="tested", status="failed" if require_gpu else "warning", summary=summary, remedy=remedy
        )
    else:
        remedy = "It is only a candidate. Run `imgbuild probe REF --require-gpu` on such a GPU."
        yield Check(id="tested", status="failed", summary=proof.shortfall, remedy=remedy)


def _models(proof: Proof) -> str:
    return ", ".join(f"{model} ({architecture})" for architecture, model in proof.passed_on.items())


def _gpu_status(proof: Proof) -> str:
    if any(receipt.gpu == "failed" for receipt in proof.standing):
        return "failed"
    return "passed" if proof.passed_on else "not-run"
