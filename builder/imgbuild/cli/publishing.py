"""The commands publish, verify and pull."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli import places
from imgbuild.cli.options import (
    AllOption,
    Ca,
    CacheFrom,
    Database,
    EngineOption,
    Identity,
    Issuer,
    JsonOption,
    Key,
    Load,
    Locked,
    RefreshOs,
    SpecsArgument,
    TimeoutOption,
    cache_source,
    chosen_specs,
    probe_options,
)
from imgbuild.cli.output import print_json, print_table
from imgbuild.errors import BadInput, Refused
from imgbuild.host.progress import format_size, say

if TYPE_CHECKING:
    from imgbuild.build.pipeline import Options as BuildOptions
    from imgbuild.oci.reference import Reference
    from imgbuild.publish.releasing import Options, Publication
    from imgbuild.publish.verifying import Verdict
    from imgbuild.spec.model import Spec

commands = typer.Typer()

Ref = Annotated[
    str, typer.Argument(metavar="REF", help="REGISTRY/REPO:NAME, or a NAME in IMGBUILD_REPOSITORY.")
]
Gpu = Annotated[
    list[str] | None, typer.Option("--gpu", help="Judge for this GPU (a10g, sm_86), not this host's.")
]
Driver = Annotated[
    str | None, typer.Option("--driver", help="Judge for this driver (535.104), not this host's.")
]
Platform = Annotated[str | None, typer.Option(help="Such as linux/arm64. Default: this host's.")]
RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Refuse an image whose GPU tier was waived.")]


@commands.command()
def publish(
    names: SpecsArgument = None,
    to: Annotated[
        str | None, typer.Option(metavar="REGISTRY/REPO", help="IMGBUILD_REPOSITORY is the default.")
    ] = None,
    everything: AllOption = False,
    allow_no_gpu: Annotated[
        bool, typer.Option("--allow-no-gpu", help="Waive the GPU tier, and say so in the receipt.")
    ] = False,
    stage: Annotated[bool, typer.Option("--stage", help="Push a candidate for a GPU host to probe.")] = False,
    candidate: Annotated[
        str | None,
        typer.Option(metavar="DIGEST", help="Promote this staged digest, or the REF that holds it."),
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            "--image", metavar="IMAGE", help="Publish this child, which a Dockerfile built, as NAME."
        ),
    ] = None,
    sign: Annotated[
        bool, typer.Option("--sign", help="Sign the image and its receipts with cosign.")
    ] = False,
    key: Annotated[
        str | None,
        typer.Option(help="The private key for --sign: a file or a KMS address. Default: COSIGN_KEY."),
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(help="A certificate for --key, to sign as an identity.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be sent.")] = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
    on: places.On = None,
    parallel: Annotated[int, typer.Option(min=1, help="With --on: how many images to probe at once.")] = 4,
    context: places.Context = None,
    namespace: places.Namespace = None,
    patch: places.Patch = None,
    srun: places.Srun = None,
    wait: places.Wait = None,
    gpus: Annotated[str, typer.Option(metavar="none|all|LIST", help="The GPUs of an SSH host.")] = "all",
    timeout: TimeoutOption = None,
    build: Annotated[
        bool, typer.Option("--build", help="Build first, and upload meanwhile. The options below imply it.")
    ] = False,
    locked: Locked = False,
    refresh_os: RefreshOs = False,
    load: Load = None,
    cache_from: CacheFrom = None,
    cache_key: Annotated[
        str | None, typer.Option("--cache-key", help="Demand of --cache-from signatures by this public key.")
    ] = None,
    database: Database = None,
) -> None:
    """Push images whose receipts allow it, or promote staged ones."""
    from imgbuild.engine.discovery import existing_engine
    from imgbuild.probe.places import find_place
    from imgbuild.probe.remote import PlaceOptions
    from imgbuild.publish.names import find_digest, find_repository
    from imgbuild.publish.proving import release_on
    from imgbuild.publish.releasing import Options, publish_specs
    from imgbuild.publish.signing import find_signer
    from imgbuild.spec.loading import spec_or_name

    if (key or certificate) and not sign:
        raise BadInput("--key and --certificate are for --sign", "Pass --sign too.")
    repository, probing = find_repository(to), probe_options(gpus, timeout)
    place = find_place(on, PlaceOptions(probing, False, wait, context, namespace, patch, tuple(srun or ())))
    options = Options(
        allow_no_gpu=allow_no_gpu,
        stage=stage,
        dry_run=dry_run,
        signer=find_signer(key, certificate) if sign else None,
        candidate=find_digest(candidate, repository) if candidate is not None else None,
        image=image,
        database=database,
    )
    specs = [spec_or_name(name) for name in names] if image and names else chosen_specs(names, everything)
    source = cache_source(cache_from, cache_key)
    if build or locked or refresh_os or load is not None or source:
        from imgbuild.build.pipeline import Options as BuildOptions

        here = probe_options(None, timeout)
        building = BuildOptions(locked, refresh_os=refresh_os, probing=here, load=load, cache_from=source)
        options = _build_first(specs, repository, options, building, engine)
    if place:
        done = release_on(
            place, specs, repository, options, lambda: existing_engine(engine), probing, parallel
        )
    else:
        done = publish_specs(specs, repository, options, lambda: existing_engine(engine))
    if as_json:
        print_json(
            done[0].to_json() if len(done) == 1 and not everything else [item.to_json() for item in done]
        )
        return
    for publication in done:
        (_print_plan if dry_run else _print_publication)(publication)


@commands.command()
def verify(
    ref: Ref,
    key: Key = None,
    identity: Identity = None,
    issuer: Issuer = None,
    ca: Ca = None,
    gpu: Gpu = None,
    driver: Driver = None,
    platform: Platform = None,
    require_gpu: RequireGpu = False,
    as_json: JsonOption = False,
) -> None:
    """Check a published image's receipts, signatures and fit with this host. Downloads no layer."""
    from imgbuild.publish.fit import find_host
    from imgbuild.publish.names import find_reference
    from imgbuild.publish.signing import find_trust
    from imgbuild.publish.verifying import verify_reference

    trust, host = find_trust(key, identity, issuer, ca), find_host(gpu or (), driver, platform)
    _report(verify_reference(find_reference(ref), host, trust, require_gpu=require_gpu), as_json)


@commands.command()
def pull(
    ref: Ref,
    key: Key = None,
    identity: Identity = None,
    issuer: Issuer = None,
    ca: Ca = None,
    gpu: Gpu = None,
    driver: Driver = None,
    platform: Platform = None,
    require_gpu: RequireGpu = False,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Verify a published image, then pull the very digest that was verified."""
    from imgbuild.engine.discovery import find_engine
    from imgbuild.publish.fit import find_host
    from imgbuild.publish.names import find_reference
    from imgbuild.publish.proving import pull_release
    from imgbuild.publish.signing import find_trust
    from imgbuild.publish.verifying import verify_reference

    trust, host = find_trust(key, identity, issuer, ca), find_host(gpu or (), driver, platform)
    verdict = verify_reference(find_reference(ref), host, trust, require_gpu=require_gpu)
    if verdict.passed:
        pull_release(verdict, find_engine(engine))
    _report(verdict, as_json)


def _build_first(
    specs: "list[Spec]", to: "Reference", options: "Options", building: "BuildOptions", engine: str | None
) -> "Options":
    from imgbuild.cli.probing import print_receipt
    from imgbuild.context import Context
    from imgbuild.publish.building import build_ahead

    if options.candidate or options.image:
        raise BadInput(
            "--candidate and --image name an image that exists", "Drop them, or the options that build."
        )
    built, sent = build_ahead(specs, None if options.dry_run else to, Context(engine), building)
    if built[-1].exit_code and built[-1].receipt:
        with redirect_stdout(sys.stderr):
            print_receipt(built[-1].receipt)
        raise Refused(
            f"will not publish {built[-1].recipe.spec.name}: a probe failed", "Mend its cause, above."
        )
    return replace(options, sent_ahead=tuple(sent))


def _print_publication(publication: "Publication") -> None:
    """Report a publication. The digest alone goes to stdout, for the next command to take."""
    if publication.options.stage:
        say(f"Staged. On each GPU host, run: imgbuild probe {publication.reference} --require-gpu")
    else:
        verb = "Published" if publication.moved else "Nothing to release: it is already"
        for tag in publication.tags:
            say(f"{verb} {publication.reference.name}:{tag}")
    if publication.gpu_waived:
        say("The GPU tier was waived, and the published receipt says so.")
    print(publication.reference)


def _print_plan(plan: "Publication") -> None:
    print(f"Would {'stage' if plan.options.stage else 'publish'} {plan.reference}")
    rows = [("upload", blob.digest, format_size(blob.size)) for blob in plan.uploads]
    rows += [("attach", artifact.filename, format_size(artifact.blob.size)) for artifact in plan.attachments]
    if plan.gpu_waived:
        rows.append(("waive", "the GPU tier", ""))
    if plan.options.signer:
        rows.append(("sign", "the image and its attachments", ""))
    rows += [("tag", tag, "") for tag in plan.tags]
    print_table(
        [*rows, ("total", "to upload or mount", format_size(sum(b.size for b in plan.uploads)))], "  "
    )


def _report(verdict: "Verdict", as_json: bool) -> None:
    if as_json:
        print_json(verdict.to_json())
    else:
        print(verdict.reference)
        print_table(verdict.contents(), "  ")
        print()
        rows = []
        for check in verdict.checks:
            rows += [(check.status, check.id, check.summary)] + [("", "", check.remedy)] * bool(check.remedy)
        print_table(rows, "  ")
    if not verdict.passed:
        raise typer.Exit(1)
