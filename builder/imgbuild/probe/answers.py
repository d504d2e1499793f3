"""Reads what the program printed."""

import json
import re
from contextlib import suppress
from typing import Any, TypeVar

from imgbuild.engine.model import Outcome
from imgbuild.errors import SurroundingsError
from imgbuild.probe.imgbuild_check.process import ending, last_lines
from imgbuild.probe.imgbuild_check.results import GPU_REQUIRED
from imgbuild.probe.imgbuild_check.system_packages import system_package
from imgbuild.probe.model import Check, Findings

LOADER_ERROR = re.compile(r"(\S+): error while loading shared libraries: ([^\s:]+)")
_KILLED = (137, -9, 143, -15, 130)
"""By SIGKILL or SIGTERM. The program answers the second with 130."""
_Result = TypeVar("_Result", bound=Findings)


def read_answer(outcome: Outcome, no_hand_over: SurroundingsError | None = None) -> dict[str, Any]:
    """Return the program's JSON, or a failure if it did not get to the end. The host's faults are raised."""
    status, stdout, stderr = outcome.status, outcome.stdout, outcome.stderr
    if outcome.timed_out:
        raise SurroundingsError("the probe did not finish in time", "Raise the limit with --timeout SECONDS.")
    if status in _KILLED:
        raise SurroundingsError(
            "the probe was killed", "Probe again. If nobody stopped it, give it more memory."
        )
    # An image's sitecustomize or .pth files may print before the program does.
    start = ("\n" + stdout).rfind("\n{\n")
    if status in (0, 1) and start >= 0:
        with suppress(ValueError):
            answer: dict[str, Any] = json.JSONDecoder().raw_decode(stdout, start)[0]
            if (Findings.model_validate(answer).status == "passed") == (status == 0):
                return _with_reason(answer, no_hand_over) if no_hand_over else answer
    failure = Check(
        id="probe.run",
        status="failed",
        summary=f"the probe {ending(status)} and gave no result",
        remedy="See its output. Python must start with its standard library, and have enough memory.",
        output=last_lines(stdout + stderr),
    )
    if lacks := LOADER_ERROR.search(stderr):
        summary = f"{lacks[1]} needs {lacks[2]}, which is missing, so no other check could run"
        remedy = f"Install {system_package(lacks[2]) or 'the OS package that has it'}, or stop removing it."
        failure = failure.model_copy(update={"id": "files.needs", "summary": summary, "remedy": remedy})
    return {"status": "failed", "gpu": "not-run", "checks": [failure]}


def _with_reason(answer: dict[str, Any], error: SurroundingsError) -> dict[str, Any]:
    """Say why no GPU was visible. The engine's own words may hold the host's paths, and so stay out."""
    cause = re.search(r"failed because (.*):", error.message)
    reason = {
        "summary": cause[1] if cause else "the container did not start with a GPU",
        "remedy": error.remedy or "Run `imgbuild doctor` on that host.",
    }
    checks = (
        it | reason if (it["id"], it["status"]) == ("gpu.driver", "skipped") else it
        for it in answer["checks"]
    )
    return answer | {"checks": list(checks)}


def requiring_gpu(result: _Result) -> _Result:
    if result.gpu != "not-run":
        return result
    required = Check.model_validate(GPU_REQUIRED.to_json())
    return result.model_copy(update={"status": "failed", "checks": (*result.checks, required)})
