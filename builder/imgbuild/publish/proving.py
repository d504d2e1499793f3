"""Has a published image probed elsewhere, and releases it on that proof."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from imgbuild.errors import ImgbuildError
from imgbuild.nvidia.gpus import gpu_architecture
from imgbuild.oci.model import Image
from imgbuild.probe import ProbeOptions, Receipt
from imgbuild.probe.answers import requiring_gpu
from imgbuild.probe.gate import weigh
from imgbuild.probe.images import receipt_from
from imgbuild.probe.imgbuild_check.results import is_hosts_fault
from imgbuild.probe.receipts import store_receipt
from imgbuild.probe.sites import Site
from imgbuild.progress import say
from imgbuild.publish.candidates import FindEngine
from imgbuild.publish.evidence import Evidence, remote_evidence
from imgbuild.publish.fetching import attach_receipts, find_image
from imgbuild.publish.releasing import Options, Publication, publish_specs
from imgbuild.publish.verifying import find_images
from imgbuild.recipe.claims import claimed_gpus, newer_drivers
from imgbuild.registry import Reference, Repository, read_images
from imgbuild.remote import Place, Target
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import DEFAULT_PLATFORM, Spec
from imgbuild.tasks import run_tasks


def probe_on(
    place: Place,
    reference: Reference,
    options: ProbeOptions,
    *,
    require_gpu: bool = False,
    platform: str | None = None,
    architectures: Sequence[str] = (),
) -> list[Receipt]:
    """Probe on each architecture, by default those of `tested_on`. A failure is always attached."""
    with Repository(reference, cached=True) as repository:
        evidence = remote_evidence(repository, find_image(repository, reference, platform, DEFAULT_PLATFORM))
    tested_on = evidence.summary.tested_on if evidence.summary else ()
    wanted = list(dict.fromkeys(map(gpu_architecture, architectures or tested_on)))
    return _probe(place, reference, evidence, wanted, options, require_gpu)


def _probe(
    place: Place,
    reference: Reference,
    evidence: Evidence,
    architectures: Sequence[str],
    options: ProbeOptions,
    require_gpu: bool = False,
) -> list[Receipt]:
    image, stack, options = evidence.image, evidence.stack, replace(options, passed_before=True)
    pinned = reference.with_digest(image.manifest.digest)
    drivers = dict.fromkeys(claimed_gpus(stack), stack.driver) | newer_drivers(stack) if stack else {}
    sites = place.sites(Target(pinned, image, drivers, partial(_is_named_by, pinned, image)), architectures)

    def attempt(site: Site) -> Receipt | ImgbuildError:
        try:
            made = receipt_from(site, str(pinned), options)
        except ImgbuildError as error:
            return error
        made = made.model_copy(update={"site": place.kind, "digest": image.manifest.digest})
        receipt = requiring_gpu(made) if require_gpu else made
        if made.status == "passed" or not receipt.lacked_gpu:
            store_receipt(made)
        if receipt.status == "failed":  # At once, lest another run's error or Ctrl-C lose it.
            attach_receipts(reference, image, [receipt])
        return receipt

    # Each run must get to remove its job.
    outcomes = run_tasks(attempt, sites, len(sites), patience=None)
    receipts = [it for it in outcomes if isinstance(it, Receipt)]
    if error := next((it for it in outcomes if isinstance(it, ImgbuildError)), None):
        error.message += "".join(f"\nA probe failed: {it}" for it in weigh(image.id, receipts, ()).failures)
        raise error
    attach_receipts(reference, image, [it for it in receipts if it.status != "failed"])
    return receipts


def _is_named_by(reference: Reference, image: Image, digest: str) -> bool:
    """A runtime may report the config, or any manifest or index by which it has ever pulled the image."""
    if digest in (image.id, image.manifest.digest):
        return True
    # For the digest of something else, a registry may answer with any error.
    with suppress(ImgbuildError), Repository(reference, cached=True) as repository:
        return image.id in (
            it.image.id for it in read_images(repository, repository.require_manifest(digest))
        )
    return False


def release_on(
    place: Place,
    specs: Sequence[Spec],
    to: Reference,
    options: Options,
    find_engine: FindEngine,
    probing: ProbeOptions,
    at_once: int,
) -> list[Publication]:
    """Stage, probe what lacks a proof, and promote. One image's failure lets the others' probes finish."""
    specs = one_for_each_name(specs)
    if options.candidate and not options.dry_run and len(specs) == 1:
        staged = {specs[0].name: options.candidate}
    else:
        done = publish_specs(specs, to, replace(options, stage=True, signer=None), find_engine)
        if options.dry_run:
            say(f"A real run would then probe on {place.kind}, and promote what passes.")
            return done
        staged = {it.name: str(it.reference.digest) for it in done}

    def prove(spec: Spec) -> ImgbuildError | None:
        try:
            _prove(place, spec, to.with_digest(staged[spec.name]), probing)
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
    return publish_specs(specs, to, options, find_engine)


def _prove(place: Place, spec: Spec, candidate: Reference, options: ProbeOptions) -> None:
    with Repository(candidate, cached=True) as repository:
        platforms = [remote_evidence(repository, image) for image in find_images(repository, candidate)[1]]
    for evidence in platforms:
        proof = evidence.proof(map(gpu_architecture, spec.tested_on))
        if not proof.missing:
            say(f"{spec.name} already has its proof for {evidence.image.platform}.")
            continue
        missing = [it for it in proof.missing if it.startswith("sm_")]
        for receipt in _probe(place, candidate, evidence, missing, options):
            say(f"{spec.name} on {place.kind}: checks {receipt.status}, GPU tier {receipt.gpu}")
            for check in receipt.checks:
                is_the_reason = check.id == "gpu.driver" and check.status == "skipped"
                if check.status == "failed" or is_the_reason or is_hosts_fault(check.model_dump()):
                    say(f"  {check.id}: {check.summary}" + (f"\n    {check.remedy}" if check.remedy else ""))
