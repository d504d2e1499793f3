"""Judges a published image, and its fit with a host, before any layer of it is downloaded."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from imgbuild.advisories.policy import Report
from imgbuild.check.gpus import gpu_number, runs_on
from imgbuild.check.nvidia import driver_suffices
from imgbuild.context import Context
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.claims import obstacle
from imgbuild.host.files import Json
from imgbuild.host.platforms import own_platform
from imgbuild.host.progress import format_size, printable, say
from imgbuild.image.parcel import parcel_of
from imgbuild.migrations import migrate_gpu_code
from imgbuild.oci.compression import compression_of, describe_forms
from imgbuild.oci.model import Descriptor, Image
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.transfer import missing_blobs
from imgbuild.probe.gate import Proof
from imgbuild.probe.host import UNKNOWN, host_gpus
from imgbuild.probe.model import Check, Receipt
from imgbuild.publish.attachments import PROVENANCE, SCAN, Attachments, fetch_parcel, read_attachments
from imgbuild.publish.provenance import Provenance, read_provenance, standing_statements, superseded
from imgbuild.publish.references import choose_image, find_images
from imgbuild.publish.signing import Trust
from imgbuild.spec.gpus import gpu_architecture

_DRIVER = re.compile(r"[0-9]{3,}(?:\.[0-9]+){0,2}")
_KERNEL_MODULE = Path("/sys/module/nvidia/version")


@dataclass(frozen=True)
class Host:
    platform: str
    driver: str | None = None
    gpus: tuple[str, ...] = ()
    """Architectures, such as sm_86."""


def find_host(gpus: Sequence[str], driver: str | None, wanted_platform: str | None) -> Host:
    """Describe this host, except for what the user names."""
    if driver is not None and not _DRIVER.fullmatch(driver):
        raise BadInput(
            f"{driver!r} is not a driver version", "Write it as nvidia-smi does: 535 or 535.104.05."
        )
    named = tuple(dict.fromkeys(map(gpu_architecture, gpus)))
    own_driver, own_gpus = (None, ()) if named and driver else _ask_driver()
    return Host(wanted_platform or own_platform(), driver or own_driver, named or own_gpus)


def _ask_driver() -> tuple[str | None, tuple[str, ...]]:
    if gpus := [gpu for gpu in host_gpus() if _DRIVER.fullmatch(gpu.driver)]:
        return gpus[0].driver, tuple(
            dict.fromkeys(it.architecture for it in gpus if it.architecture != UNKNOWN)
        )
    # Where nvidia-smi is not installed.
    found = _DRIVER.search(_KERNEL_MODULE.read_text()) if _KERNEL_MODULE.exists() else None
    return found[0] if found else None, ()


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
            "compression": compression_of([attachments.image]),
            "forms": describe_forms([attachments.image]),
            **{key: record[key] for key in record if key not in ("format", "probes", "accept")},
            "gpus": _gpu_code(attachments),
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
        forms = attachments.image.forms
        rows += [("Download", ", or ".join(f"{format_size(it.size)} as {it.compression}" for it in forms))]
        if summary and attachments.stack:
            held = ", ".join(f"{name} {version}" for name, version in attachments.stack.frameworks.items())
            native = [gpu for gpu, code in _gpu_code(attachments).items() if code == "native"]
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
        origin = list(dict.fromkeys(row for it in self.provenance for row in it.rows()))
        rows += origin or [("Source", "no provenance")]
        if scan := self.scan:
            found = f"{scan}, on {scan.created.date()}; NVIDIA's libraries are not covered"
            rows += [("Vulnerabilities", found)]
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
        checks = release_checks(repository, attachments, top.digest, trust, require_gpu=require_gpu)
    if attachments.summary and attachments.stack:
        checks += _check_fit(attachments, host)
    pinned = Reference(reference.registry, reference.repository, reference.tag, top.digest)
    return Verdict(pinned, tuple(image.platform for image in images), attachments, tuple(checks))


def release_checks(
    repository: Repository,
    attachments: Attachments,
    top: str,
    trust: Trust | None,
    *,
    require_gpu: bool = False,
) -> list[Check]:
    """Make the checks that do not depend on a host."""
    checks, image = [_check_signatures(top in attachments.signed, attachments, trust)], attachments.image
    if checks[0].status != "failed":
        checks += _check_receipts(attachments, require_gpu)
    blobs = [layer.blob for layer in image.layers]
    blobs += (it.blob for twin in image.twins for it in twin.layers if it.blob not in blobs)
    return [*checks, _check_layers(len(blobs), missing_blobs(repository, blobs))]


def pull_release(verdict: Verdict, context: Context) -> None:
    reference, engine = verdict.reference, context.engine
    handle = pull_by_digest(reference, form_for(engine, verdict.attachments.image), context)
    if parcel_of(verdict.attachments.image.labels):
        with context.repository(reference) as repository:
            fetch_parcel(repository, context.store, verdict.attachments.image)
    if reference.tag:
        engine.tag(handle, str(reference.with_tag(reference.tag)))
    say(f"Pulled {reference} into {engine.describe()}")


def form_for(engine: Engine, image: Image) -> Image:
    """Choose zstd, which is quicker, if the engine reads it. Docker itself would take the first form."""
    forms = {it.compression: it for it in reversed(image.forms)}
    if engine.reads_zstd or "gzip" in forms:
        return forms.get("zstd" if engine.reads_zstd else "gzip", image)
    raise SurroundingsError(
        f"{engine.describe()} cannot read this image, whose layers are compressed with zstd",
        "Use Docker 23 or newer, or --engine podman. Or have it published with `--compression both`.",
    )


def pull_by_digest(reference: Reference, image: Image, context: Context) -> str:
    engine, pinned = context.engine, str(reference.with_digest(image.manifest.digest))
    engine.pull(pinned, context.settings.insecure_hosts, image)
    pulled = engine.inspect(pinned)
    if pulled is None or pulled.id != image.id:
        raise SurroundingsError(
            f"{engine.describe()} did not get the image {image.id} for {pinned}",
            "Check the engine's registry mirrors.",
        )
    return pulled.handle


def _check_signatures(signed: bool, attachments: Attachments, trust: Trust | None) -> Check:
    if trust is None:
        return _check("signature", "skipped", "not checked", "Pass --key, or --identity and --issuer.")
    if not signed:
        remedy = "Check the key with its publisher. `imgbuild publish --sign` signs an image."
        return _check("signature", "failed", f"the image is not signed by {trust}", remedy)
    summary = f"the image and the receipts that count are signed by {trust}"
    if attachments.untrusted:
        return _check(
            "signature", "warning", f"{summary}; {attachments.untrusted} unsigned attachments were ignored"
        )
    return _check("signature", "passed", summary)


def _check_layers(count: int, lost: Sequence[Descriptor]) -> Check:
    if not lost:
        return _check("layers", "passed", f"the registry has all {count} layers")
    summary = f"the registry has lost {len(lost)} of {count} layers, such as {lost[0].digest}"
    return _check("layers", "failed", summary, "Run `imgbuild publish` again where the image was built.")


def _check_receipts(attachments: Attachments, require_gpu: bool) -> Iterator[Check]:
    proof = attachments.proof()
    try:
        attachments.require_readable()
    except Refused as error:
        yield _check("receipt", "failed", error.message, error.remedy)
        return
    if objection := proof.objection(waive_gpu=True):
        yield _check("receipt", "failed", objection, "Use an image that `imgbuild publish` released.")
        return
    if not (attachments.summary and attachments.stack):
        remedy = "Publish it again. Plain copies leave attachments behind; `oras cp -r` keeps them."
        yield _check("receipt", "failed", "the image's lock or stack.json is missing or unreadable", remedy)
        return
    how = ", but only under emulation" if all(it.emulated for it in proof.standing) else ""
    yield _check("receipt", "passed", f"this very image passed its probes{how}")
    for check_id, reason in proof.accepted.items():
        summary = printable(f"{check_id} fails, and its publisher accepts that: {reason}")
        yield _check("accepted", "warning", summary)

    if not proof.missing:
        yield _check("tested", "passed", f"passed on {_models(proof)}")
    elif attachments.waived:
        remedy = "`imgbuild probe REF --require-gpu` tries it on this host."
        summary = f"{proof.shortfall}: its publisher waived the GPU tier"
        yield _check("tested", "failed" if require_gpu else "warning", summary, remedy)
    else:
        remedy = "It is only a candidate. Run `imgbuild probe REF --require-gpu` on such a GPU."
        yield _check("tested", "failed", proof.shortfall, remedy)


def _models(proof: Proof) -> str:
    return ", ".join(f"{model} ({architecture})" for architecture, model in proof.passed_on.items())


def _gpu_status(proof: Proof) -> str:
    if any(receipt.gpu == "failed" for receipt in proof.standing):
        return "failed"
    return "passed" if proof.passed_on else "not-run"


def _check(
    id: str, status: Literal["passed", "warning", "failed", "skipped"], summary: str, remedy: str = ""
) -> Check:
    return Check(id=id, status=status, summary=summary, remedy=remedy)


def _check_fit(attachments: Attachments, host: Host) -> Iterator[Check]:
    assert attachments.summary and attachments.stack
    if not attachments.image.is_for(host.platform):
        summary = f"the image is for {attachments.image.platform}, not {host.platform}"
        yield _check("platform", "failed", summary, "To judge for another host, pass --platform.")

    floor = attachments.summary.driver
    if host.driver is None:
        summary = f"needs driver {floor} or newer; this host has no NVIDIA driver"
        yield _check("driver", "skipped", summary, "To judge for another host, pass --driver.")
    elif driver_suffices(host.driver, floor):
        yield _check("driver", "passed", f"driver {host.driver} is new enough (it needs {floor})")
    else:
        remedy = "Upgrade the driver, or choose an image with an older CUDA."
        yield _check("driver", "failed", f"driver {host.driver} is too old: it needs {floor}", remedy)

    if not host.gpus:
        yield _check("gpu", "skipped", "this host shows no GPU", "To judge for another host, pass --gpu.")
    for gpu in host.gpus:
        yield _check_gpu(attachments, gpu, host.driver)


def _gpu_code(attachments: Attachments) -> dict[str, str]:
    """Return native, ptx or unsupported for each architecture, as the probe found in the image's binaries."""
    receipts = sorted(attachments.receipts, key=lambda receipt: receipt.created)
    found = next((receipt.facts.gpus for receipt in reversed(receipts) if receipt.facts.gpus), {})
    return migrate_gpu_code(found, attachments.stack) if attachments.stack else dict(found)


def _code_for(attachments: Attachments, gpu: str) -> str:
    """Say how the image serves a GPU.

    The lock lists the GPUs that are served, but not how. Only the probe's findings can say "native".
    """
    assert attachments.stack
    found = _gpu_code(attachments)
    if gpu in found:
        return found[gpu]
    if not runs_on(attachments.stack.gpus, gpu) or obstacle(attachments.stack, gpu):
        return "unsupported"
    # The nearest older GPU of the family runs the same machine code and the same PTX.
    kin = [other for other in found if runs_on([other], gpu)]
    return found[max(kin, key=gpu_number)] if kin else "ptx"


def _check_gpu(attachments: Attachments, gpu: str, driver: str | None) -> Check:
    stack = attachments.stack
    assert stack
    code = _code_for(attachments, gpu)
    if code == "native":
        return _check("gpu", "passed", f"the image has code for {gpu}")
    if code != "ptx" and (reason := obstacle(stack, gpu)):
        remedy = "Choose an image with a newer CUDA, or with other packages."
        return _check("gpu", "failed", f"the image's {reason}", remedy)
    if code != "ptx":
        return _check(
            "gpu", "failed", f"the image has no code for {gpu}", "`imgbuild catalog` shows which have."
        )
    summary = f"{gpu} runs only by compiling the image's PTX"
    if driver and stack.ptx_driver and not driver_suffices(driver, stack.ptx_driver):
        remedy = "Upgrade the driver, or choose an image with native code for it."
        return _check("gpu", "failed", f"{summary}, which needs driver {stack.ptx_driver}", remedy)
    return _check("gpu", "warning", f"{summary}, so the first start is slow")
