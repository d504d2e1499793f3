"""The commands that write to or read from a registry: publish, verify, pull, sbom, scan and catalog."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from imgbuild.advisories.fixes import with_remedies
from imgbuild.advisories.policy import Report, with_exceptions
from imgbuild.advisories.scanning import find_database, scan_sbom
from imgbuild.cli.building import build_options, print_checks
from imgbuild.cli.locking import print_finding
from imgbuild.cli.options import (
    AsJson,
    Building,
    Database,
    EngineChoice,
    Hardware,
    ImagePlatform,
    Remote,
    Signatures,
    SpecOrRef,
    Specs,
    Timeout,
    build_option,
    check_option,
    is_published,
    parents,
    print_json,
    print_table,
    remote_option,
    signature_option,
)
from imgbuild.cli.probing import backend_options
from imgbuild.context import Context
from imgbuild.engine.gpus import chosen_gpus
from imgbuild.errors import BadInput, Refused
from imgbuild.host.progress import format_size, say
from imgbuild.oci.compression import Compression, compression_of
from imgbuild.probe.model import ProbeOptions
from imgbuild.project.catalog import catalog_entries, update_table, write_catalog
from imgbuild.publish.attachments import built_sbom, published_sbom
from imgbuild.publish.probing import find_backend, release_on
from imgbuild.publish.references import find_digest, find_reference, find_repository
from imgbuild.publish.releasing import Options, Publication, build_ahead, check_tags, publish_specs
from imgbuild.publish.signing import find_signer, find_trust
from imgbuild.publish.verifying import Verdict, find_host, pull_release, verify_reference
from imgbuild.spec.loading import load_spec, project_specs, spec_or_name
from imgbuild.spec.model import Spec

Ref = Annotated[str, Argument(metavar="REF", help="REGISTRY/REPO:NAME, or a NAME in IMGBUILD_REPOSITORY.")]
RequireGpu = Annotated[bool, Option("--require-gpu", help="Refuse an image whose GPU tier was waived.")]


def publish(
    *,
    chosen: Specs,
    to: Annotated[
        str | None, Option(metavar="REGISTRY/REPO", help="IMGBUILD_REPOSITORY is the default.")
    ] = None,
    stage: Annotated[bool, Option("--stage", help="Push a candidate for a GPU host to probe.")] = False,
    candidate: Annotated[
        str | None,
        Option(metavar="TAG|DIGEST", help="Promote this staged image, or go back to this release."),
    ] = None,
    tags: Annotated[
        list[str] | None,
        Option("--tag", metavar="TAG", help="One more tag for the release. May be repeated."),
    ] = None,
    move_tags: Annotated[
        bool, Option("--move-tags", help="Take a --tag from the release that has it.")
    ] = False,
    image: Annotated[
        str | None,
        Option("--image", metavar="IMAGE", help="Publish this child, which a Dockerfile built, as NAME."),
    ] = None,
    compression: Annotated[
        Compression | None,
        Option(help="zstd starts sooner, and needs Docker 23 or containerd 1.5. Default: gzip."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be sent.")] = False,
    engine: EngineChoice = None,
    database: Database = None,
    allow_no_gpu: Annotated[
        bool, check_option("--allow-no-gpu", help="Waive the GPU tier, and say so in the receipt.")
    ] = False,
    timeout: Timeout = None,
    sign: Annotated[
        bool, signature_option("--sign", help="Sign the image and its receipts with cosign.")
    ] = False,
    key: Annotated[
        str | None,
        signature_option(help="The private key for --sign: a file or a KMS address. Default: COSIGN_KEY."),
    ] = None,
    certificate: Annotated[
        Path | None, signature_option(help="A certificate for --key, to sign as an identity.")
    ] = None,
    remote: Remote,
    parallel: Annotated[int, remote_option(min=1, help="How many images to probe at once.")] = 4,
    gpus: Annotated[str, remote_option(metavar="none|all|LIST", help="The GPUs of an SSH host.")] = "all",
    build: Annotated[
        bool, build_option("--build", help="Build first, and upload meanwhile. The options below imply it.")
    ] = False,
    building: Building,
    cache_key: Annotated[
        str | None, build_option(help="Demand of --cache-from signatures by this public key.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    if (key or certificate) and not sign:
        raise BadInput("--key and --certificate are for --sign", "Pass --sign too.")
    if tags and stage:
        raise BadInput(
            "--tag names a release, and --stage makes none", "Pass it when you promote the candidate."
        )
    context, repository = Context(engine), find_repository(to)
    probing = ProbeOptions(chosen_gpus(gpus, context.settings), timeout)
    backend = find_backend(remote.on, backend_options(remote, context, probing))
    options = Options(
        allow_no_gpu=allow_no_gpu,
        stage=stage,
        dry_run=dry_run,
        signer=find_signer(key, certificate) if sign else None,
        candidate=find_digest(candidate, repository, context) if candidate is not None else None,
        image=image,
        database=database,
        tags=tuple(tags or ()),
        move_tags=move_tags,
        compression=compression,
    )
    finder = parents(context)
    specs = (
        [spec_or_name(it, finder) for it in chosen.names] if image and chosen.names else chosen.load(finder)
    )
    check_tags(specs, options)
    if build or building != Building() or cache_key is not None:
        probing_here = ProbeOptions(chosen_gpus(None, context.settings), timeout)
        here = build_options(building, Signatures(cache_key), probing_here)
        if candidate or image:
            raise BadInput(
                "--candidate and --image name an image that exists", "Drop them, or the options that build."
            )
        built, sent = build_ahead(
            specs, None if dry_run else repository, context, here, compression or "gzip"
        )
        if (last := built[-1]).exit_code and last.receipt:
            with redirect_stdout(sys.stderr):
                print_checks(last.receipt, brief=True)
            raise Refused(
                f"will not publish {last.recipe.spec.name}: a probe failed", "Fix its cause, above."
            )
        options = replace(options, sent_ahead=tuple(sent))
    if backend:
        done = release_on(backend, specs, repository, options, context, probing, parallel)
    else:
        done = publish_specs(specs, repository, options, context)
    if as_json:
        documents = [publication.to_json() for publication in done]
        print_json(documents[0] if len(done) == 1 and not chosen.everything else documents)
    else:
        for publication in done:
            (_print_plan if dry_run else _print_publication)(publication)


def verify(
    ref: Ref,
    *,
    signatures: Signatures,
    hardware: Hardware,
    require_gpu: RequireGpu = False,
    as_json: AsJson = False,
) -> None:
    _report(_verdict(ref, Context(), signatures, hardware, require_gpu), as_json)


def pull(
    ref: Ref,
    *,
    signatures: Signatures,
    hardware: Hardware,
    require_gpu: RequireGpu = False,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    context = Context(engine)
    verdict = _verdict(ref, context, signatures, hardware, require_gpu)
    if verdict.passed:
        pull_release(verdict, context)
    _report(verdict, as_json)


def sbom(
    target: SpecOrRef,
    *,
    platform: ImagePlatform = None,
    signatures: Signatures,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    print_json(json.loads(_find_sbom(target, platform, signatures, Context(engine))[0]))


def scan(
    target: SpecOrRef,
    *,
    database: Database = None,
    offline: Annotated[
        bool, Option("--offline", help="Use a local database, by default osv-scanner's own.")
    ] = False,
    platform: ImagePlatform = None,
    signatures: Signatures,
    engine: EngineChoice = None,
    as_json: AsJson = False,
) -> None:
    context, advisories = Context(engine, offline=offline), find_database(database, offline=offline)
    document, spec = _find_sbom(target, platform, signatures, context)
    report = scan_sbom(document, advisories, spec=spec, context=context)
    report = with_exceptions(report, spec) if spec else report
    report = with_remedies(report, spec, context)
    print_json(report.to_json()) if as_json else _print_report(report)
    raise Exit(report.status not in ("clean", "excepted"))


def catalog(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Gets catalog.md and index.html.")
    ] = Path("catalog"),
    repository: Annotated[
        str | None,
        Option(metavar="REGISTRY/REPO", help="Read sizes and receipts there. Default: IMGBUILD_REPOSITORY."),
    ] = None,
    local: Annotated[bool, Option("--local", help="Also read images that were built here.")] = False,
    into: Annotated[
        Path | None, Option(metavar="FILE", help="Only put the table in this Markdown file, at its markers.")
    ] = None,
    check: Annotated[bool, Option("--check", help="With --into: exit 1 if the table is stale.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the entries, and write no page.")] = False,
) -> None:
    if check and not into:
        raise BadInput("--check needs --into", "Name the Markdown file that holds the table.")
    context = Context()
    named = repository or context.settings.repository
    entries = catalog_entries(
        project_specs(parents(context)), context, find_repository(named) if named else None, local=local
    )
    if into:
        update_table(entries, into, check=check)
        say(f"The table in {into} is up to date.")
    if as_json:
        print_json([asdict(entry) for entry in entries])
    elif not into:
        print(*write_catalog(entries, output), sep="\n")


def _verdict(
    ref: str, context: Context, signatures: Signatures, hardware: Hardware, require_gpu: bool
) -> Verdict:
    trust, host = find_trust(*signatures), find_host(hardware.gpu or (), hardware.driver, hardware.platform)
    return verify_reference(find_reference(ref), context, host, trust, require_gpu=require_gpu)


def _find_sbom(
    target: str, platform: str | None, signatures: Signatures, context: Context
) -> tuple[bytes, Spec | None]:
    trust = find_trust(*signatures)
    if is_published(target):
        return published_sbom(find_reference(target), context, platform, trust), None
    if trust:
        raise BadInput("only a published image has signatures", "Give REGISTRY/REPO:NAME, or drop the key.")
    spec = load_spec(target, parents(context))
    return built_sbom(spec, context, platform), spec


def _print_publication(publication: Publication) -> None:
    """Report a publication. The digest alone goes to stdout, for the next command to take."""
    if publication.options.stage:
        say(f"Staged. On each GPU host, run: imgbuild probe {publication.reference} --require-gpu")
    else:
        verb = "Published" if publication.moved else "Nothing to release: it is already"
        for tag in publication.tags:
            say(f"{verb} {publication.reference.name}:{tag}")
    if compression_of(publication.images) == "both":
        for image in (it for it in publication.images if it.compression == "zstd"):
            pinned = publication.reference.with_digest(image.manifest.digest)
            say(f"Docker and containerd get the zstd layers for {image.platform} by this digest: {pinned}")
    if publication.gpu_waived:
        say("The GPU tier was waived, and the published receipt says so.")
    print(publication.reference)


def _print_plan(plan: Publication) -> None:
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


def _report(verdict: Verdict, as_json: bool) -> None:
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
        raise Exit(1)


def _print_report(report: Report) -> None:
    for finding in report.findings:
        print_finding(finding)
    for skipped in report.skipped:
        print(f"Not scanned: {skipped.name} ({skipped.reason})")
    source = "osv.dev" if report.database == "online" else f"local advisories of {report.database}"
    print(f"{report.name} is {report.status}: {report} ({report.scanner}, {source}).\n{report.notice}")
