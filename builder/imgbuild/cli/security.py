"""The commands sbom and scan."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from imgbuild.cli.options import (
    Ca,
    Database,
    EngineOption,
    Identity,
    ImagePlatformOption,
    Issuer,
    JsonOption,
    Key,
    TargetArgument,
)
from imgbuild.cli.output import print_json
from imgbuild.errors import BadInput

if TYPE_CHECKING:
    from imgbuild.advisories.policy import Finding, Report
    from imgbuild.publish.signing import Trust
    from imgbuild.spec.model import Spec

commands = typer.Typer()


@commands.command()
def sbom(
    target: TargetArgument,
    platform: ImagePlatformOption = None,
    key: Key = None,
    identity: Identity = None,
    issuer: Issuer = None,
    ca: Ca = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print an image's CycloneDX SBOM, which is always JSON. Downloads no layer."""
    from imgbuild.publish.signing import find_trust

    print_json(json.loads(_find_sbom(target, platform, find_trust(key, identity, issuer, ca), engine)[0]))


@commands.command()
def scan(
    target: TargetArgument,
    database: Database = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use a local database, by default osv-scanner's own.")
    ] = False,
    platform: ImagePlatformOption = None,
    key: Key = None,
    identity: Identity = None,
    issuer: Issuer = None,
    ca: Ca = None,
    engine: EngineOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report an image's known vulnerabilities, and what to do about each. Downloads no layer."""
    from imgbuild.advisories.fixes import with_remedies
    from imgbuild.advisories.policy import with_exceptions
    from imgbuild.advisories.scanning import find_database, scan_sbom
    from imgbuild.context import Context
    from imgbuild.publish.signing import find_trust

    advisories = find_database(database, offline=offline)
    document, spec = _find_sbom(target, platform, find_trust(key, identity, issuer, ca), engine, offline)
    report = scan_sbom(document, advisories, offline=offline, spec=spec)
    report = with_exceptions(report, spec) if spec else report
    report = with_remedies(report, spec, offline=offline, context=Context(engine, offline=offline))
    print_json(report.to_json()) if as_json else _print_report(report)
    raise typer.Exit(report.status not in ("clean", "excepted"))


def _find_sbom(
    target: str, platform: str | None, trust: "Trust | None", engine: str | None, offline: bool = False
) -> "tuple[bytes, Spec | None]":
    from imgbuild.engine.discovery import existing_engine
    from imgbuild.publish.names import find_reference
    from imgbuild.publish.proving import built_sbom, published_sbom
    from imgbuild.spec.loading import load_spec

    if target.startswith("localhost/") and not target.endswith((".yaml", ".yml")):
        raise BadInput(f"{target} is an engine's name for an image", "Give the spec that it was built from.")
    if "/" in target and not target.endswith((".yaml", ".yml")):
        return published_sbom(find_reference(target), platform, trust), None
    if trust:
        raise BadInput("only a published image has signatures", "Give REGISTRY/REPO:NAME, or drop the key.")
    spec = load_spec(target)
    return built_sbom(spec, lambda: existing_engine(engine, offline=offline), platform), spec


def _print_report(report: "Report") -> None:
    for finding in report.findings:
        print_finding(finding)
    for skipped in report.skipped:
        print(f"Not scanned: {skipped.name} ({skipped.reason})")
    source = "osv.dev" if report.database == "online" else f"local advisories of {report.database}"
    print(f"{report.name} is {report.status}: {report} ({report.scanner}, {source}).\n{report.notice}")


def print_finding(finding: "Finding", indent: str = "") -> None:
    from packageurl import PackageURL

    installed = [PackageURL.from_string(purl).name for purl in finding.package.purls]
    verdict = {True: "this spec can take the fix", False: "this spec cannot take the fix", None: "to do"}
    details = {
        "about": finding.summary,
        "also called": ", ".join(finding.aliases),
        "listed in": ", ".join(finding.listed_in),
        "installed as": ", ".join(installed) if installed != [finding.package.name] else "",
        "excepted": finding.exception,
        "held back by": "; ".join(finding.held_by),
        verdict[finding.fits]: finding.remedy,
    }
    print(
        f"\n{indent}  ".join(
            [f"{indent}{finding}", *(f"{title}: {text}" for title, text in details.items() if text)]
        )
    )
