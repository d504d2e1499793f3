"""A spec's rule about vulnerabilities, its exceptions, and those as OpenVEX."""

from packageurl import PackageURL

from imgbuild import __version__, progress
from imgbuild.advisories.model import Finding, Report
from imgbuild.errors import Refused
from imgbuild.files import Json, canonical_json
from imgbuild.oci.model import digest_of
from imgbuild.oci.reference import Reference
from imgbuild.spec.model import SEVERITIES, UNSCANNED, Exemption, Spec


def with_exceptions(report: Report, spec: Spec) -> Report:
    def marked(finding: Finding) -> Finding:
        entry = _exemption(finding, report, spec)
        return (
            finding.model_copy(update={"exception": f"{entry.reason} (until {entry.until})"})
            if entry
            else finding
        )

    known = {UNSCANNED.upper(), *(name for finding in report.findings for name in _names(finding))}
    for name, entry in spec.vulnerability_exceptions.items():
        if name.upper() not in known or not _holds(entry, report):
            fault = f"ended on {entry.until}" if name.upper() in known else "matches no finding"
            if listed := [it.id for it in report.findings if name.upper() in map(str.upper, it.listed_in)]:
                fault = f"covers nothing, as that is about several CVEs. Name each: {', '.join(listed)}"
            progress.warn(f"{spec.origin('vulnerability_exceptions')}: the exception for {name} {fault}")
    return report.model_copy(
        update={"findings": tuple(map(marked, report.findings)), "gate": spec.vulnerability_gate}
    )


def require_admissible(report: Report, spec: Spec) -> None:
    """Refuse what the spec's gate does not let through. `report` must have been through `with_exceptions`."""
    gate, where = spec.vulnerability_gate, spec.origin("vulnerability_gate")
    blocking = [
        it
        for it in report.findings
        if it.is_fixable and not it.exception and it.rank >= SEVERITIES.index(gate)
    ]
    waiver = spec.vulnerability_exceptions.get(UNSCANNED)
    if blocking:
        heading = (
            f"will not publish {spec.name}: {where} allows no fixable vulnerability that is {gate} or worse"
        )
        remedy = f"`imgbuild scan {spec.typed}` says how to take each fix. Or add an exception:"
        lines, name = list(map(str, blocking)), blocking[0].id
    elif report.skipped and not (waiver and _holds(waiver, report)):
        heading = f"will not publish {spec.name}: {where} asks for a scan, and some of it cannot be scanned"
        remedy = "If you follow these by other means, add an exception:"
        lines, name = [f"{it.name}: {it.reason}" for it in report.skipped], UNSCANNED
    else:
        return
    raise Refused(
        "\n  ".join([heading, *lines]),
        f"{remedy}\n  vulnerability_exceptions: {{{name}: {{reason: WHY, until: YYYY-MM-DD}}}}",
    )


def openvex(report: Report, spec: Spec, image: Reference, index: str | None = None) -> Json | None:
    """State the exceptions in use. Only one with a justification claims that the image is not affected.

    A scanner knows an image by the digest that it pulled, which may be that of the `index` above it.
    No purl has a qualifier: each would have to match, and Trivy and Grype write them differently.
    """
    digests = dict.fromkeys(filter(None, (image.digest, index)))
    products = [str(PackageURL("oci", None, image.repository.rpartition("/")[2], it)) for it in digests]
    statements = []
    for finding in report.findings:
        if entry := _exemption(finding, report, spec):
            stance = {"status": "affected", "action_statement": finding.exception}
            if entry.justification:
                stance = {
                    "status": "not_affected",
                    "justification": entry.justification,
                    "impact_statement": entry.reason,
                }
            parts = [
                {"@id": it} for it in sorted({it for purl in finding.package.purls for it in _bare(purl)})
            ]
            statements.append(
                {
                    "vulnerability": {"name": finding.id, "aliases": list(finding.aliases)},
                    "products": [{"@id": it, "subcomponents": parts} for it in products],
                    "status_notes": f"Excepted until {entry.until}.",
                    **stance,
                }
            )
    content = {
        "author": image.name,
        "timestamp": report.created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "version": 1,
        "tooling": f"imgbuild {__version__}",
        "statements": statements,
    }
    name = {
        "@context": "https://openvex.dev/ns/v0.2.0",
        "@id": f"urn:imgbuild:vex:{digest_of(canonical_json(content))}",
    }
    return name | content if statements else None


def _bare(text: str) -> set[str]:
    """Unlike Grype, Trivy takes a Debian epoch out of the version, and keeps the dot in zope.interface."""
    purl = PackageURL.from_string(text)
    versions = (purl.version, (purl.version or "").rpartition(":")[2])
    names = (purl.name, purl.name.replace("-", ".")) if purl.type == "pypi" else (purl.name,)
    return {str(PackageURL(purl.type, purl.namespace, name, it)) for name in names for it in versions}


def _names(finding: Finding) -> set[str]:
    return {name.upper() for name in (finding.id, *finding.aliases)}


def _holds(entry: Exemption, report: Report) -> bool:
    return report.created.date().isoformat() <= entry.until


def _exemption(finding: Finding, report: Report, spec: Spec) -> Exemption | None:
    entries = spec.vulnerability_exceptions.items()
    return next((it for name, it in entries if name.upper() in _names(finding) and _holds(it, report)), None)
