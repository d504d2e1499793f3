"""A run of the checks: its options, its answer, and the receipt that binds that to an image."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from operator import not_
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from imgbuild.check.debian import SUITES, system_package
from imgbuild.check.host_faults import NEEDS_A_DRIVER, origin_of
from imgbuild.check.process import ending, last_lines
from imgbuild.check.results import GPU_REQUIRED, HOST, IMAGE, gpu_status, overall_status
from imgbuild.engine.failures import EngineError
from imgbuild.engine.gpus import ALL, Devices
from imgbuild.engine.model import Sandbox
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.process import Outcome
from imgbuild.migrations import migrate_receipt

_FORMAT = 1
_HOUR = 3600
LOADER_ERROR = re.compile(r"(\S+): error while loading shared libraries: ([^\s:]+)")
_KILLED = (137, -9, 143, -15, 130)
"""By SIGKILL or SIGTERM. The program answers the second with 130."""


class _Value(BaseModel):
    # Unknown keys are ignored, so that a key can be added without a new format.
    model_config = ConfigDict(frozen=True)


class Check(_Value):
    id: str
    status: Literal["passed", "warning", "failed", "skipped"]
    summary: str
    remedy: str = ""
    output: str = ""
    """The last lines that a failed check printed."""
    accepted: str = Field(default="", exclude_if=not_)
    """The spec's reason, if its `accept` made this failure a warning."""
    involved: tuple[str, ...] = Field(default=(), exclude_if=not_)
    """The packages in a failed import's traceback, outermost first, then the one that the error names."""
    origin: str = Field(default="", exclude_if=not_)
    """Of a failure, image or host. Of a check that was skipped, host if that kept it from running."""
    cause: str = Field(default="", exclude_if=not_)
    """What went wrong, without the packages' versions, so that it stays the same while the fault does."""
    apt: tuple[str, ...] = Field(default=(), exclude_if=not_)
    packages: tuple[str, ...] = Field(default=(), exclude_if=not_)
    """What the remedy would add to these keys of the spec."""

    @property
    def is_hosts_fault(self) -> bool:
        """Whether it was left out for something that the host can fix."""
        return self.status == "skipped" and self.origin == HOST


class Gpu(_Value):
    name: str
    architecture: str = Field(pattern=r"^sm_[0-9]{2,3}$")


class Facts(_Value):
    """Read from the image's files."""

    cuda: str | None = None
    cudnn: str | None = None
    python: str | None = None
    driver: str | None = None
    """The oldest host driver that runs the stack."""
    gpus: dict[str, Literal["native", "ptx", "unsupported"]] = {}
    packages: dict[str, str] = {}


class Results(_Value):
    status: Literal["passed", "failed"]
    gpu: Literal["passed", "failed", "not-run"]
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    """Of the host that ran the gpu tier."""
    facts: Facts = Facts()
    checks: tuple[Check, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _verdicts_follow_from_the_checks(self) -> Self:
        statuses = [(check.id, check.status) for check in self.checks]
        if self.status == "passed" and overall_status(statuses) != "passed":
            raise ValueError("it says passed, but a check failed")
        if self.gpu == "passed" and not (self.gpus and gpu_status(statuses) == "passed"):
            raise ValueError("it claims a GPU pass without a GPU on which gpu.driver and gpu.kernel passed")
        return self

    @property
    def architectures(self) -> tuple[str, ...]:
        """Those of the GPUs that the checks ran on."""
        return tuple(sorted({gpu.architecture for gpu in self.gpus}))

    @property
    def failed_checks(self) -> list[Check]:
        """Those that speak against the image."""
        return [it for it in self.checks if it.status == "failed" and it.id != GPU_REQUIRED.id]

    @property
    def lacked_gpu(self) -> bool:
        """Whether all that failed is the demand for a GPU, and the spec's probes, which may need one."""
        is_all = all(it.id.startswith("spec.") for it in self.failed_checks)
        return is_all and any(check.id == GPU_REQUIRED.id for check in self.checks)

    @property
    def starved(self) -> list[str]:
        """The failed checks, if each only lacked time, memory, disk or a GPU, as on a small or busy host."""
        has_lost_gpu = any(it.id.startswith("gpu.") and it.is_hosts_fault for it in self.checks)

        def is_starved(check: Check) -> bool:
            if check.id.startswith("spec.") and not self.gpus:
                said = check.output.rpartition("\n")[2]
                return check.origin == HOST or has_lost_gpu or bool(NEEDS_A_DRIVER.search(said))
            return check.origin == HOST

        return [it.id for it in self.failed_checks] if all(map(is_starved, self.failed_checks)) else []

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Diagnosis(Results):
    """The result of `audit` or `doctor`."""

    image_id: str | None = None
    wasted_bytes: int = 0
    """Taken by second copies of CUDA libraries."""
    dockerfile: tuple[str, ...] = ()
    """Lines that fix what can be fixed, to follow the image's own."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=None if self.image_id else {"image_id", "dockerfile"})


class Receipt(Results):
    format: Literal[1] = 1
    image_id: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    probe_version: str
    created: AwareDatetime
    site: str = Field(default="", exclude_if=not_)
    """kubernetes, slurm or ssh. Empty for the caller's own engine."""
    digest: str = Field(default="", exclude_if=not_)
    """The manifest that the site was given."""
    emulated: bool = Field(default=False, exclude_if=not_)
    """Whether the checks ran on another architecture than the image's."""

    @field_validator("created")
    @classmethod
    def _in_utc(cls, created: AwareDatetime) -> AwareDatetime:
        return created.astimezone(UTC)


def parse_receipt(data: bytes) -> Receipt:
    again = "Run `imgbuild probe` again to make a new one."
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        raise BadInput("the receipt is not JSON", again) from None
    version = value.get("format") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise BadInput("the receipt has no format version", again)
    if version > _FORMAT:
        raise BadInput(
            f"the receipt has format {version}, and this imgbuild reads {_FORMAT}", "Upgrade imgbuild."
        )
    try:
        receipt = Receipt.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadInput(
            f"the receipt is not valid: {where}{': ' if where else ''}{first['msg']}", again
        ) from None
    return Receipt.model_validate(migrate_receipt(receipt.to_json()))


@dataclass(frozen=True)
class ProbeOptions:
    devices: Devices | None = None
    """The GPUs to use. None means all that the engine has."""
    timeout: float | None = None
    """For each process, in seconds. None is the program's own."""
    passed_before: bool = False
    """The image is in a registry, and so has passed without a GPU. A check that now starves is the host's."""
    only: tuple[str, ...] = ()
    """The checks or tiers to run. Such a run proves nothing, so its result is not kept."""

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout <= 24 * _HOUR:
            raise BadInput(f"--timeout is {self.timeout:g}", "Give seconds, up to a day's, such as 1800.")

    @property
    def arguments(self) -> list[str]:
        return [
            *([f"--timeout={self.timeout}"] if self.timeout else []),
            *(f"--only={it}" for it in self.only),
        ]

    @property
    def time_limit(self) -> float:
        """For the whole run."""
        return max(_HOUR, 12 * (self.timeout or 0))

    def devices_of(self, engine: Sandbox) -> Devices:
        if self.devices is None:
            return ALL if engine.has_gpu() else ()
        return self.devices


def read_answer(outcome: Outcome, no_hand_over: SurroundingsError | None = None) -> dict[str, Any]:
    """Return the program's JSON, or a failure if it did not get to the end. The host's faults are raised."""
    status, stdout, stderr = outcome.status, outcome.stdout, outcome.stderr
    if outcome.timed_out:
        raise SurroundingsError("the probe did not finish in time", "Raise the limit with --timeout SECONDS.")
    if status in _KILLED:
        raise SurroundingsError(
            "the probe was killed", "Probe again. If nobody stopped it, give it more memory."
        )
    if status == 2 and (unknown := re.search(r"no check here is called .*", stderr)):
        raise BadInput(unknown[0], "`imgbuild probe` with no --only lists this image's checks.")
    # An image's sitecustomize or .pth files may print before the program does.
    start = ("\n" + stdout).rfind("\n{\n")
    if status in (0, 1) and start >= 0:
        with suppress(ValueError):
            answer: dict[str, Any] = json.JSONDecoder().raw_decode(stdout, start)[0]
            if (Results.model_validate(answer).status == "passed") == (status == 0):
                return _with_reason(answer, no_hand_over) if no_hand_over else answer
    output = last_lines(stdout + stderr)
    failure = Check(
        id="probe.run",
        status="failed",
        summary=f"the probe {ending(status)} and gave no result",
        remedy="See its output. Python must start with its standard library, and have enough memory.",
        output=output,
        origin=origin_of(output.rpartition("\n")[2]),
    )
    if lacks := LOADER_ERROR.search(stderr):
        summary = f"{lacks[1]} needs {lacks[2]}, which is missing, so no other check could run"
        package = system_package(lacks[2], SUITES[0]) or "the OS package that has it"
        remedy = f"Install {package}, or stop removing it."
        failure = Check(
            id="files.needs", status="failed", summary=summary, remedy=remedy, output=output, origin=IMAGE
        )
    return {"status": "failed", "gpu": "not-run", "checks": [failure]}


def _with_reason(answer: dict[str, Any], error: SurroundingsError) -> dict[str, Any]:
    """Say why no GPU was visible. The engine's own words may hold the host's paths, and so stay out."""
    reason = error.reason if isinstance(error, EngineError) else ""
    why = {
        "summary": reason or "the container did not start with a GPU",
        "remedy": error.remedy or "Run `imgbuild doctor` on that host.",
        "origin": HOST,
    }
    checks = (
        it | why if (it["id"], it["status"]) == ("gpu.driver", "skipped") else it for it in answer["checks"]
    )
    return answer | {"checks": list(checks)}


_Results = TypeVar("_Results", bound=Results)


def requiring_gpu(result: _Results) -> _Results:
    if result.gpu != "not-run":
        return result
    required = Check.model_validate(GPU_REQUIRED.to_json())
    return result.model_copy(update={"status": "failed", "checks": (*result.checks, required)})
