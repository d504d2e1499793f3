"""Judges a published image by its manifest and its attachments, before any layer of it is downloaded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from imgbuild.advisories.policy import Report
from imgbuild.context import Context
from imgbuild.errors import Refused, SurroundingsError
from imgbuild.host.files import Json
from imgbuild.host.progress import format_size, printable, say
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.transfer import missing_blobs
from imgbuild.probe.gate import Proof
from imgbuild.probe.model import Check, Receipt
from imgbuild.publish.attachments import PROVENANCE, SCAN, Attachments, read_attachments
from imgbuild.publish.fit import Host, check_fit, gpu_code, make_check
from imgbuild.publish.provenance import Provenance, read_provenance, standing_statements, superseded
from imgbuild.publish.references import choose_image, find_images
from imgbuild.publish.signing import Trust


@dataclass(frozen=True)
class Verdict:
    reference: Reference
    """With the digest that its tag named."""
    platforms: tuple[str, ...]
    attachments: Attachments
    """For the host's platform."""
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def provenance(self) -> list[Provenance]:
        """One, unless a second was attached that does not supersede the first."""
        statements = standing_statements(self.attachments)
        return list(filter(None, (read_provenance(it, self.attachments.image) for it in statements)))

    @property
    def scan(self) -> Report | None:
        """The latest that is attached."""
        return max(reversed(self.attachments.scans.values()), key=lambda report: report.created, default=None)

    def to_json(self) -> Json:
        attachments, proof = self.attachments, self.attachments.proof()
        record = json.loads(attachments.summary.dump()) if attachments.summary else {}
        return {
            "status": "passed" if self.passed else "failed",
            "gpu": _gpu_status(proof),
            "reference": str(self.reference),
            "digest": self.reference.digest,
            "image_id": attachments.image.id,
            "platform": attachments.image.platform,
            "platforms": list(self.platforms),
            "size": attachments.size,
            **{key: record[key] for key in record if key not in ("format", "probes", "accept")},
            "gpus": gpu_code(attachments),
            "passed_on": proof.passed_on,
            "accepted": proof.accepted,
            "gpu_waived": attachments.waived and bool(proof.missing),
            "attachments": sorted(attachments.kinds),
            "provenance": [it.to_json() for it in self.provenance],
            "scan": self.scan.to_json() if self.scan else None,
            "receipts": [receipt.to_json() for receipt in proof.standing],
            "checks": [check.model_dump(exclude={"output"}) for check in self.checks],
        }

    def contents(self) -> list[tuple[str, str]]:
        """Describe what is inside, for people."""
        attachments, summary = self.attachments, self.attachments.summary
        rows = [("Image ID", attachments.image.id), ("Platforms", ", ".join(self.platforms))]
        rows += [("Download", format_size(attachments.size))]
        if summary and attachments.stack:
            held = ", ".join(f"{name} {version}" for name, version in attachments.stack.frameworks.items())
            native = [gpu for gpu, code in gpu_code(attachments).items() if code == "native"]
            served = native or attachments.stack.gpus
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
        rows += [("Passed on", _models(attachments.proof()) or "no GPU")]
        rows += dict.fromkeys(row for it in self.provenance for row in it.rows()) or [
            ("Source", "no provenance")
        ]
        if scan := self.scan:
            rows += [
                ("Vulnerabilities", f"{scan}, on {scan.created.date()}; NVIDIA's libraries are not covered")
            ]
        return [(title, printable(text)) for title, text in rows]


@dataclass(frozen=True)
class RegistryCache:
    """For `build.Options.cache_from`. Without `trust`, whoever can push to the repository is trusted."""

    reference: Reference
    trust: Trust | None = None

    def objection(self, repository: Repository, digest: str) -> str | None:
        try:
            is_trusted = not self.trust or self.trust.signed(repository, [digest])
        except SurroundingsError as error:
            return error.message
        return None if is_trusted else f"it is not signed by {self.trust}"

    def receipts(self, repository: Repository, image: Image) -> Sequence[Receipt]:
        attachments = read_attachments(repository, image, self.trust)
        return () if attachments.unreadable else attachments.receipts


def verify_reference(
    reference: Reference,
    context: Context,
    host: Host,
    trust: Trust | None = None,
    *,
    require_gpu: bool = False,
) -> Verdict:
    with context.repository(reference) as repository:
        top, images = find_images(repository, reference)
        image = choose_image(images, host.platform)
        # A tag may move meanwhile, so all that follows goes by digest.
        attachments = read_attachments(repository, image, trust, also=(PROVENANCE, SCAN), top=[top.digest])
        if attachments.untrusted and (gone := superseded(attachments)):
            # A statement that a signed one supersedes needs no signature.
            with suppress(SurroundingsError):
                attached = read_attachments(repository, image, also=(PROVENANCE,)).statements
                excused = [
                    it for it in attached if it.blob.digest in gone and it not in attachments.statements
                ]
                attachments = replace(attachments, untrusted=attachments.untrusted - len(excused))
        lost = missing_blobs(repository, (layer.blob for layer in image.layers))
    checks = [_check_signatures(top.digest in attachments.signed, attachments, trust)]
    if checks[0].status != "failed":
        checks += _check_receipts(attachments, require_gpu)
    checks.append(_check_layers(image, lost))
    if attachments.summary and attachments.stack:
        checks += check_fit(attachments, host)
    pinned = Reference(reference.registry, reference.repository, reference.tag, top.digest)
    return Verdict(pinned, tuple(image.platform for image in images), attachments, tuple(checks))


def pull_release(verdict: Verdict, context: Context) -> None:
    reference, engine = verdict.reference, context.engine
    handle = pull_by_digest(reference, verdict.attachments.image, context)
    if reference.tag:
        engine.tag(handle, str(reference.with_tag(reference.tag)))
    say(f"Pulled {reference} into {engine.describe()}")


def pull_by_digest(reference: Reference, image: Image, context: Context) -> str:
    engine, pinned = context.engine, str(reference.with_digest(image.manifest.digest))
    engine.pull(pinned, context.settings.insecure_hosts)
    pulled = engine.inspect(pinned)
    if pulled is None or pulled.id != image.id:
        raise SurroundingsError(
            f"{engine.describe()} did not get the image {image.id} for {pinned}",
            "Check the engine's registry mirrors.",
        )
    return pulled.handle


def _check_signatures(signed: bool, attachments: Attachments, trust: Trust | None) -> Check:
    if trust is None:
        return make_check("signature", "skipped", "not checked", "Pass --key, or --identity and --issuer.")
    if not signed:
        remedy = "Check the key with its publisher. `imgbuild publish --sign` signs an image."
        return make_check("signature", "failed", f"the image is not signed by {trust}", remedy)
    summary = f"the image and the receipts that count are signed by {trust}"
    if attachments.untrusted:
        return make_check(
            "signature", "warning", f"{summary}; {attachments.untrusted} unsigned attachments were ignored"
        )
    return make_check("signature", "passed", summary)


def _check_layers(image: Image, lost: Sequence[Descriptor]) -> Check:
    if not lost:
        return make_check("layers", "passed", f"the registry has all {len(image.layers)} layers")
    summary = f"the registry has lost {len(lost)} of {len(image.layers)} layers, such as {lost[0].digest}"
    return make_check("layers", "failed", summary, "Run `imgbuild publish` again where the image was built.")


def _check_receipts(attachments: Attachments, require_gpu: bool) -> Iterator[Check]:
    proof = attachments.proof()
    try:
        attachments.require_readable()
    except Refused as error:
        yield make_check("receipt", "failed", error.message, error.remedy)
        return
    if objection := proof.objection(waive_gpu=True):
        yield make_check("receipt", "failed", objection, "Use an image that `imgbuild publish` released.")
        return
    if not (attachments.summary and attachments.stack):
        remedy = "Publish it again. Plain copies leave attachments behind; `oras cp -r` keeps them."
        yield make_check(
            "receipt", "failed", "the image's lock or stack.json is missing or unreadable", remedy
        )
        return
    how = ", but only under emulation" if all(it.emulated for it in proof.standing) else ""
    yield make_check("receipt", "passed", f"this very image passed its probes{how}")
    for check_id, reason in proof.accepted.items():
        summary = printable(f"{check_id} fails, and its publisher accepts that: {reason}")
        yield make_check("accepted", "warning", summary)

    if not proof.missing:
        yield make_check("tested", "passed", f"passed on {_models(proof)}")
    elif attachments.waived:
        remedy = "`imgbuild probe REF --require-gpu` tries it on this host."
        summary = f"{proof.shortfall}: its publisher waived the GPU tier"
        yield make_check("tested", "failed" if require_gpu else "warning", summary, remedy)
    else:
        remedy = "It is only a candidate. Run `imgbuild probe REF --require-gpu` on such a GPU."
        yield make_check("tested", "failed", proof.shortfall, remedy)


def _models(proof: Proof) -> str:
    return ", ".join(f"{model} ({architecture})" for architecture, model in proof.passed_on.items())


def _gpu_status(proof: Proof) -> str:
    if any(receipt.gpu == "failed" for receipt in proof.standing):
        return "failed"
    return "passed" if proof.passed_on else "not-run"
