"""Probes an image that is in a registry, here or elsewhere, attaches the receipts, and releases on them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from imgbuild.context import Context
from imgbuild.engine.gpus import ALL
from imgbuild.engine.jobs import require_emulator
from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.fetch.claims import newer_drivers
from imgbuild.host.platforms import own_platform
from imgbuild.host.progress import say, warn
from imgbuild.host.tasks import run_tasks
from imgbuild.image.parcel import parcel_of
from imgbuild.oci.model import Image
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import attach
from imgbuild.oci.repository import read_images
from imgbuild.oci.session import LoginNeeded
from imgbuild.probe.gate import weigh
from imgbuild.probe.images import Site, probe_image, receipt_from, recorded
from imgbuild.probe.kubernetes import Kubernetes
from imgbuild.probe.model import ProbeOptions, Receipt
from imgbuild.probe.remote import Backend, BackendOptions, ImageToProbe
from imgbuild.probe.slurm import Slurm
from imgbuild.probe.ssh import Ssh
from imgbuild.publish.attachments import Attachments, fetch_parcel, read_attachments, receipt_artifact
from imgbuild.publish.references import find_image, find_images
from imgbuild.publish.releasing import Options, Publication, publish_specs
from imgbuild.publish.verifying import form_for, pull_by_digest
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import DEFAULT_PLATFORM, Spec


def probe_reference(
    reference: Reference,
    context: Context,
    options: ProbeOptions,
    *,
    require_gpu: bool,
    platform: str | None,
    remove: bool,
) -> Receipt:
    """Probe a staged or released image and attach the receipt, be it a pass or a failure.

    With `remove`, the engine does not keep the image, unless it had it before.
    """
    with context.repository(reference) as repository:
        image = find_image(repository, reference, platform, own_platform())
        fetch_parcel(repository, context.store, image)
    engine, image = context.engine, form_for(context.engine, image)
    pinned = reference.with_digest(image.manifest.digest)
    require_emulator(engine, image.platform)
    options = replace(options, passed_before=True)
    with ExitStack() as stack:
        if remove and not (engine.inspect(image.id) or engine.inspect(image.manifest.digest)):
            stack.callback(engine.remove, str(pinned))
        handle = pull_by_digest(reference, image, context)
        receipt = probe_image(engine, handle, require_gpu=require_gpu, name=str(pinned), options=options)
    _attach_receipts(reference, context, image, [] if options.only else [receipt])
    return receipt


def _attach_receipts(
    reference: Reference, context: Context, image: Image, receipts: Sequence[Receipt]
) -> None:
    pinned = reference.with_digest(image.manifest.digest)
    # A runner that has lost its GPU says nothing about the image.
    telling = [receipt for receipt in receipts if not receipt.lacked_gpu]
    if len(telling) < len(receipts):
        warn(f"no GPU check ran, so no receipt was attached to {pinned}")
    if not telling:
        return
    try:
        with context.repository(reference, push=True) as repository:
            for form in image.forms:
                attach(repository, form.manifest, list(map(receipt_artifact, telling)))
    except LoginNeeded:
        warn(f"the receipt is kept here only: attaching it needs `docker login {reference.registry}`")
    except SurroundingsError as error:
        status = "passed" if all(it.status == "passed" for it in telling) else "failed"
        message = f"the probe {status}, but its receipt could not be attached: {error.message}"
        raise SurroundingsError(message, error.remedy) from None
    else:
        say(f"Attached {'the receipt' if len(telling) == 1 else f'{len(telling)} receipts'} to {pinned}")


def find_backend(on: str | None, options: BackendOptions) -> Backend | None:
    """Return the backend, or None for this machine's engine. Another backend's options are refused."""
    kind = "ssh" if on and on.startswith("ssh://") else on
    if on == "ssh" or kind not in (None, "kubernetes", "slurm", "ssh"):
        raise BadInput(f"--on is {on!r}", "Write kubernetes, slurm or ssh://HOST.")
    owners = {"context": "kubernetes", "namespace": "kubernetes", "patch": "kubernetes", "srun": "slurm"}
    for name, owner in owners.items():
        if getattr(options, name) and kind != owner:
            raise BadInput(f"--{name} is for --on {owner}", "Pass that too, or leave it out.")
    if kind in ("kubernetes", "slurm") and options.probing.devices not in (None, ALL):
        raise BadInput(f"with --on {kind} the scheduler chooses the GPU", "Leave out --gpus.")
    if on is None:
        return None
    return Ssh(on, options) if kind == "ssh" else Slurm(options) if kind == "slurm" else Kubernetes(options)


def probe_on(
    backend: Backend,
    reference: Reference,
    context: Context,
    options: ProbeOptions,
    *,
    require_gpu: bool,
    platform: str | None,
    architectures: Sequence[str],
) -> list[Receipt]:
    """Probe on each architecture, by default those of `tested_on`. A failure is always attached."""
    with context.repository(reference) as repository:
        image = find_image(repository, reference, platform, DEFAULT_PLATFORM)
        attachments = read_attachments(repository, image)
    tested_on = attachments.summary.tested_on if attachments.summary else ()
    wanted = list(dict.fromkeys(map(gpu_architecture, architectures or tested_on)))
    return _probe(backend, reference, context, attachments, wanted, options, require_gpu)


def _probe(
    backend: Backend,
    reference: Reference,
    context: Context,
    attachments: Attachments,
    architectures: Sequence[str],
    options: ProbeOptions,
    require_gpu: bool = False,
) -> list[Receipt]:
    image, stack, options = attachments.image, attachments.stack, replace(options, passed_before=True)
    pinned = reference.with_digest(image.manifest.digest)
    drivers = dict.fromkeys(stack.gpus, stack.driver) | newer_drivers(stack) if stack else {}
    with context.repository(reference) as repository:
        parcel = fetch_parcel(repository, context.store, image) if parcel_of(image.labels) else b""
    target = ImageToProbe(pinned, image, drivers, partial(_is_named_by, pinned, context, image), parcel)
    sites = backend.sites(target, architectures)

    def attempt(site: Site) -> Receipt | ImgbuildError:
        try:
            made = receipt_from(site, str(pinned), options)
        except ImgbuildError as error:
            return error
        made = made.model_copy(update={"site": backend.kind, "digest": image.manifest.digest})
        receipt = recorded(made, require_gpu, options)
        if (
            receipt.status == "failed" and not options.only
        ):  # At once, lest another run's error or Ctrl-C lose it.
            _attach_receipts(reference, context, image, [receipt])
        return receipt

    # Each run must get to remove its job.
    outcomes = run_tasks(attempt, sites, len(sites), patience=None)
    receipts = [it for it in outcomes if isinstance(it, Receipt)]
    if error := next((it for it in outcomes if isinstance(it, ImgbuildError)), None):
        error.message += "".join(f"\nA probe failed: {it}" for it in weigh(image.id, receipts, ()).failures)
        raise error
    if not options.only:
        _attach_receipts(reference, context, image, [it for it in receipts if it.status != "failed"])
    return receipts


def _is_named_by(reference: Reference, context: Context, image: Image, digest: str) -> bool:
    """A runtime may report the config, or any manifest or index by which it has ever pulled the image."""
    if digest in (image.id, image.manifest.digest):
        return True
    # For the digest of something else, a registry may answer with any error.
    with suppress(ImgbuildError), context.repository(reference) as repository:
        return image.id in (it.id for it in read_images(repository, repository.require_manifest(digest)))
    return False


def release_on(
    backend: Backend,
    specs: Sequence[Spec],
    to: Reference,
    options: Options,
    context: Context,
    probing: ProbeOptions,
    at_once: int,
) -> list[Publication]:
    """Stage, probe what lacks a proof, and promote. One image's failure lets the others' probes finish."""
    specs = one_for_each_name(specs)
    if options.candidate and not options.dry_run and len(specs) == 1:
        staged = {specs[0].name: options.candidate}
    else:
        done = publish_specs(specs, to, replace(options, stage=True, signer=None), context)
        if options.dry_run:
            say(f"A real run would then probe on {backend.kind}, and promote what passes.")
            return done
        staged = {it.name: str(it.reference.digest) for it in done}

    def prove(spec: Spec) -> ImgbuildError | None:
        try:
            _prove(backend, spec, to.with_digest(staged[spec.name]), context, probing)
        except ImgbuildError as error:
            return error
        return None

    outcomes = run_tasks(prove, specs, at_once, patience=None)
    errors = {spec.name: error for spec, error in zip(specs, outcomes, strict=True) if error}
    if errors:
        first = next(iter(errors.values()))
        first.message = "\n".join(f"{name}: {error.message}" for name, error in errors.items())
        first.remedy = "\n".join(
            [*dict.fromkeys(it.remedy for it in errors.values()), "Nothing was released."]
        )
        raise first
    return publish_specs(specs, to, options, context)


def _prove(
    backend: Backend, spec: Spec, candidate: Reference, context: Context, options: ProbeOptions
) -> None:
    with context.repository(candidate) as repository:
        platforms = [read_attachments(repository, image) for image in find_images(repository, candidate)[1]]
    for attachments in platforms:
        proof = attachments.proof(spec)
        if not proof.missing:
            say(f"{spec.name} already has its proof for {attachments.image.platform}.")
            continue
        missing = [it for it in proof.missing if it.startswith("sm_")]
        for receipt in _probe(backend, candidate, context, attachments, missing, options):
            say(f"{spec.name} on {backend.kind}: checks {receipt.status}, GPU tier {receipt.gpu}")
            for check in receipt.checks:
                is_the_reason = check.id == "gpu.driver" and check.status == "skipped"
                if check.status == "failed" or is_the_reason or check.is_hosts_fault:
                    say(f"  {check.id}: {check.summary}" + (f"\n    {check.remedy}" if check.remedy else ""))
