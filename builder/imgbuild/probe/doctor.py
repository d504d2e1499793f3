"""Runs the checks on a Python environment of this host."""

import os
import shutil
import sys
from pathlib import Path

from imgbuild import progress
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.probe.answers import read_answer, requiring_gpu
from imgbuild.probe.host import host_checks
from imgbuild.probe.imgbuild_check.results import is_hosts_fault
from imgbuild.probe.model import Check, Report
from imgbuild.probe.options import ProbeOptions
from imgbuild.probe.sites import LocalPython
from imgbuild.probe_program import TOO_OLD


def check_environment(
    python: str | None = None, *, require_gpu: bool = False, options: ProbeOptions | None = None
) -> Report:
    """Check that interpreter or environment folder (by default the active one), and the host's driver."""
    if sys.platform != "linux":
        raise SurroundingsError("doctor checks Linux environments only", "Use `imgbuild audit` on an image.")
    interpreter = _find_python(python)
    with progress.step(f"Checking {interpreter}"):
        outcome = LocalPython(interpreter).run(["--json", *(options or ProbeOptions()).arguments]).outcome
    if outcome.status == TOO_OLD:
        raise BadInput(f"{interpreter} is older than Python 3.8", "Pass a newer one with --python.")
    answer = read_answer(outcome)
    checks = [Check.model_validate(check) for check in answer["checks"]]
    # Here it is the host that is being judged.
    faults = [check for check in checks if is_hosts_fault(check.model_dump())]
    gravity = "warning" if answer["gpu"] == "passed" else "failed"
    checks = [it.model_copy(update={"status": gravity}) if it in faults else it for it in checks]
    checks += host_checks()
    if any(check.status == "failed" for check in checks):
        answer["status"] = "failed"
    report = Report.model_validate(answer | {"checks": checks})
    return requiring_gpu(report) if require_gpu else report


def _find_python(python: str | None) -> str:
    # Not sys.executable: that is imgbuild's own environment, and seldom the one that the user works in.
    wanted = python or os.environ.get("VIRTUAL_ENV") or "python3"
    found = shutil.which(Path(wanted, "bin", "python")) or shutil.which(wanted)
    if found is None:
        raise BadInput(
            f"{wanted} is not a Python", "Pass --python an interpreter or an environment's folder."
        )
    return os.path.abspath(found)
