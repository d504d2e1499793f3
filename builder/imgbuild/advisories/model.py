"""What a scan found."""

from collections.abc import Callable
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from imgbuild.files import Json
from imgbuild.spec.model import SEVERITIES

PYPI = "PyPI"
NOT_COVERED = (
    "Advisories do not cover NVIDIA's libraries (CUDA, cuDNN, NCCL, nvcc), so this says nothing about them. "
    "NVIDIA's own security bulletins do."
)


def release_of(ecosystem: str) -> str:
    """Ubuntu:22.04:LTS and Ubuntu:Pro:22.04:LTS are one release, which osv.dev also knows as Ubuntu:22.04."""
    return ecosystem.replace(":Pro", "").replace(":LTS", "")


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Package(_Value):
    """As advisories name it. For Debian that is the source package."""

    ecosystem: str
    name: str
    version: str
    purls: tuple[str, ...] = ()
    """Of what is installed from it."""

    @property
    def family(self) -> str:
        """The ecosystem without its release."""
        return self.ecosystem.partition(":")[0]


class Finding(_Value):
    """One CVE, or one fault that has none, in one package."""

    id: str
    aliases: tuple[str, ...]
    """The other names that stand for this fault alone."""
    listed_in: tuple[str, ...] = ()
    """The advisories that are about other CVEs too."""
    summary: str
    package: Package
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
    findings: tuple[Finding, ...]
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
        kernel = (
            f"\nThe kernel's CVEs are left out ({', '.join(self.kernel)}): a container runs on the host's."
        )
        return NOT_COVERED + kernel * bool(self.kernel)

    def to_json(self) -> Json:
        return {"status": self.status, **self.model_dump(mode="json"), "notice": self.notice}

    def __str__(self) -> str:
        fixable, excepted = (
            sum(bool(getattr(it, key)) for it in self.findings) for key in ("is_fixable", "exception")
        )
        counts = f"{len(self.findings)} known in {self.packages} packages; "
        counts += f"{fixable} with a fix, {excepted} excepted"
        counts += f"; {len(self.skipped)} not scanned" if self.skipped else ""
        return counts + ("; the kernel's left out" if self.kernel else "")
