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


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Package(_Value):
    """As advisories name it. For Debian that is the source package."""

    ecosystem: str
    name: str
    version: str
    purls: tuple[str, ...] = ()
    """Of what is installed from it."""


class Finding(_Value):
    id: str
    aliases: tuple[str, ...]
    summary: str
    package: Package
    severity: str
    """One of SEVERITIES, or `unknown`."""
    score: float | None
    fixed: str | None
    """The first version that has the fix, if one has."""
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

    def __str__(self) -> str:
        fix = f"fixed in {self.fixed}" if self.fixed else "no fix yet"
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
    """`online`, or the day of the oldest local file."""
    packages: int
    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    gate: str = "none"

    @property
    def status(self) -> str:
        if any(not finding.exception for finding in self.findings):
            return "vulnerable"
        return "incomplete" if self.skipped else "excepted" if self.findings else "clean"

    def to_json(self) -> Json:
        return {"status": self.status, **self.model_dump(mode="json"), "notice": NOT_COVERED}

    def __str__(self) -> str:
        fixable, excepted = (
            sum(bool(getattr(it, key)) for it in self.findings) for key in ("fixed", "exception")
        )
        counts = f"{len(self.findings)} known in {self.packages} packages; "
        counts += f"{fixable} with a fix, {excepted} excepted"
        return counts + (f"; {len(self.skipped)} not scanned" if self.skipped else "")
