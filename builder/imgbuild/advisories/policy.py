"""What a scan found, whether a spec's gate and exceptions let that pass, and the exceptions as OpenVEX."""

from collections.abc import Callable
from typing import Literal

from packageurl import PackageURL
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from imgbuild import __version__
from imgbuild.errors import Refused
from imgbuild.host import progress
from imgbuild.host.files import Json, canonical_json
from imgbuild.oci.model import digest_of
from imgbuild.oci.reference import Reference
from imgbuild.spec.model import SEVERITIES, UNSCANNED, Exemption, Spec

PYPI = "PyPI"
_NOT_COVERED = (
    "Advisories do not cover NVIDIA's libraries (CUDA, cuDNN, NCCL, nvcc), so this says nothing about them. "
    "NVIDIA's own security bulletins do."
)


def release_of(ecosystem: str) -> str:
    """Ubuntu:22.04:LTS and Ubuntu:Pro:22.04:LTS are one release, which osv.dev also knows as Ubuntu:22.04."""
    return ecosystem.replace(":Pro", "").replace(":LTS", "")


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class OsvPackage(_Value):
    """As advisories name it. For Debian that is the source package."""

    ecosystem: str
    name: str
    version: str
    purls: tuple[str, ...] = ()
    """Of what is installed from it."""

    @property
    def installed_as(self) -> list[str]:
        return [PackageURL.from_string(purl).name for purl in self.purls]

    @property
    def family(self) -> str:
        """The ecosystem without its release."""
        return self.ecosystem.partition(":")[0]


class Vulnerability(_Value):
    """One CVE, or one fault that has none, in one package."""

    id: str
    aliases: tuple[str, ...]
    """The other names that stand for this fault alone."""
    listed_in: tuple[str, ...] = ()
    """The advisories that are about other CVEs too."""
    summary: str
    package: OsvPackage
    severity: str
    """One of SEVERITIES, or `unknown`."""
    score: float | None
    fixed: str | None
    """The first version that has the fix, if one has."""
    last_affected: str | None = None
    """Where the records name no fix, any release after this one counts as having it."""
    fits: bool | None = None
    """Whether the spec can take that fix. None if there is no fix, or no spec."""
    held_by: tuple[str, ...] = ()
    remedy: str = ""
    exception: str = ""
    """The spec's reason and its last day, while that holds."""
    affects: Callable[[str], bool] = Field(default=lambda _: True, exclude=True)
    """For a Python package: whether another version has it too."""

    @property
    def rank(self) -> int:
        """An unrated finding may be of any severity, and so ranks as the worst."""
        return SEVERITIES.index(self.severity) if self.severity in SEVERITIES else len(SEVERITIES) - 1

    @property
    def is_malware(self) -> bool:
        return any(name.startswith("MAL-") for name in (self.id, *self.aliases))

    @property
    def is_fixable(self) -> bool:
        """The fix for malware is to remove it."""
        return bool(self.fixed or self.last_affected or self.is_malware)

    def __str__(self) -> str:
        fix = "malware" if self.is_malware else "no fix yet"
        if self.fixed or self.last_affected:
            fix = f"fixed in {self.fixed}" if self.fixed else f"last affected is {self.last_affected}"
        return f"{self.id} ({self.severity}) in {self.package.name} {self.package.version}: {fix}"


class Skipped(_Value):
    name: str
    reason: str


class Report(_Value):
    format: Literal[1] = 1
    name: str
    image_id: str
    created: AwareDatetime
    scanner: str
    database: str
    """`online`, or the day of the newest record in the oldest ecosystem."""
    packages: int
    findings: tuple[Vulnerability, ...]
    skipped: tuple[Skipped, ...]
    kernel: tuple[str, ...] = ()
    """The packages that were left out because their CVEs are the kernel's."""
    gate: str = "none"

    @property
    def status(self) -> str:
        if any(not finding.exception for finding in self.findings):
            return "vulnerable"
        return "incomplete" if self.skipped else "excepted" if self.findings else "clean"

    @property
    def notice(self) -> str:
        if not self.kernel:
            return _NOT_COVERED
        names = ", ".join(self.kernel)
        return f"{_NOT_COVERED}\nThe kernel's CVEs are left out ({names}): a container runs on the host's."

    def to_json(self) -> Json:
        return {"status": self.status, **self.model_dump(mode="json"), "notice": self.notice}

    def __str__(self) -> str:
        fixable = sum(it.is_fixable for it in self.findings)
        excepted = sum(bool(it.exception) for it in self.findings)
        counts = f"{len(self.findings)} known in {self.packages} packages; "
        counts += f"{fixable} with a fix, {excepted} excepted"
        counts += f"; {len(self.skipped)} not scanned" if self.skipped else ""
        return counts + ("; the kernel's left out" if self.kernel else "")


def with_exceptions(report: Report, spec: Spec) -> Report:
    def marked(finding: Vulnerability) -> Vulnerability:
        if entry := _exemption(finding, report, spec):
            return finding.model_copy(update={"exception": f"{entry.reason} (until {entry.until})"})
        return finding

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


def _names(finding: Vulnerability) -> set[str]:
    return {name.upper() for name in (finding.id, *finding.aliases)}


def _holds(entry: Exemption, report: Report) -> bool:
    return report.created.date().isoformat() <= entry.until


def _exemption(finding: Vulnerability, report: Report, spec: Spec) -> Exemption | None:
    entries = spec.vulnerability_exceptions.items()
    return next((it for name, it in entries if name.upper() in _names(finding) and _holds(it, report)), None)
