"""Checks this host: a Python environment, NVIDIA's driver and the container toolkit."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from imgbuild.check import verbs
from imgbuild.check.results import conclude
from imgbuild.context import Context
from imgbuild.engine.gpus import find_cdi_spec
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import scratch_dir
from imgbuild.image.program import TOO_OLD, program
from imgbuild.probe.model import Check, Diagnosis, ProbeOptions, read_answer, requiring_gpu
from imgbuild.spec.gpus import gpu_architecture

UNKNOWN = "an unknown architecture"
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


class HostGpu(NamedTuple):
    name: str
    architecture: str
    driver: str


def check_environment(
    python: str | None, context: Context, options: ProbeOptions, *, require_gpu: bool = False
) -> Diagnosis:
    """Check that interpreter or environment folder (by default the active one), and the host's driver."""
    if sys.platform != "linux":
        raise SurroundingsError("doctor checks Linux environments only", "Use `imgbuild audit` on an image.")
    interpreter = _find_python(python)
    with progress.step(f"Checking {interpreter}"), scratch_dir() as scratch:
        (scratch / "imgbuild-check").write_bytes(program())
        outcome = process.run([interpreter, scratch / "imgbuild-check", "--json", *options.arguments])
    if outcome.status == TOO_OLD:
        raise BadInput(f"{interpreter} is older than Python 3.8", "Pass a newer one with --python.")
    answer = read_answer(outcome)
    checks = [Check.model_validate(check) for check in answer["checks"]]
    # Here it is the host that is being judged.
    gravity = "warning" if answer["gpu"] == "passed" else "failed"
    checks = [it.model_copy(update={"status": gravity}) if it.is_hosts_fault else it for it in checks]
    checks += host_checks(context)
    if any(check.status == "failed" for check in checks):
        answer["status"] = "failed"
    report = Diagnosis.model_validate(answer | {"checks": checks})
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


def host_gpus() -> list[HostGpu]:
    return _ask_driver()[0]


def host_checks(context: Context) -> list[Check]:
    driver = _check_driver()
    return [driver, _check_toolkit(context, has_gpu=driver.status != "skipped"), *_check_adapters()]


def _check_adapters() -> Iterator[Check]:
    if found := verbs.adapters():
        summary = f"a container can use this host's RDMA adapter {found[0]} only with {verbs.FLAGS}"
        yield Check.model_validate(conclude("host.verbs", verbs.adapter_faults(), summary).to_json())


def _ask_driver() -> tuple[list[HostGpu], str]:
    """Return the GPUs that nvidia-smi lists, or else what it complained of."""
    rows, complaint = _query("name,compute_cap,driver_version")
    if "compute_cap" in complaint:
        # An old driver has no such field, and only the card's name can tell.
        rows, complaint = _query("name,driver_version")
        return [HostGpu(name, _architecture_of(name), driver) for name, driver in rows], complaint
    return [
        HostGpu(name, "sm_" + number.replace(".", ""), driver) for name, number, driver in rows
    ], complaint


def _architecture_of(card: str) -> str:
    try:
        return gpu_architecture(card)
    except BadInput:
        return UNKNOWN


def _query(fields: str) -> tuple[list[list[str]], str]:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = process.run(query, timeout=30)
    except FileNotFoundError:
        return [], ""
    except OSError as error:
        return [], str(error)
    if done.timed_out:
        return [], "nvidia-smi does not answer"
    if done.status:
        return [], (done.stdout + done.stderr).strip() or f"exit status {done.status}"
    rows = [line.rsplit(", ", fields.count(",")) for line in done.stdout.splitlines()]
    return [row for row in rows if len(row) > fields.count(",")], ""


def _has_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA_VENDOR
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in PCI_DEVICES.glob("*")
    )


def _check_driver() -> Check:
    gpus, complaint = _ask_driver()
    if gpus:
        names = ", ".join(dict.fromkeys(f"{gpu.name} ({gpu.architecture})" for gpu in gpus))
        return Check(id="host.driver", status="passed", summary=f"driver {gpus[0].driver}: {names}")
    if "version mismatch" in complaint:
        return Check(
            id="host.driver",
            status="failed",
            summary="the driver's libraries and its kernel module are of different versions",
            remedy="Reboot: the driver was upgraded while the old module was loaded.",
            output=complaint,
        )
    if _has_card():
        return Check(
            id="host.driver",
            status="failed",
            summary="this host has an NVIDIA GPU, but no working driver",
            remedy="Install NVIDIA's driver and load its kernel module, until `nvidia-smi` lists the GPU.",
            output=complaint,
        )
    return Check(id="host.driver", status="skipped", summary="this host has no NVIDIA GPU")


def _check_toolkit(context: Context, *, has_gpu: bool) -> Check:
    if cdi := find_cdi_spec():
        return Check(id="host.toolkit", status="passed", summary=f"{cdi} offers the GPUs to containers")
    if not has_gpu:
        return Check(id="host.toolkit", status="skipped", summary="no GPU to offer to containers")
    generate = "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
    if not shutil.which("nvidia-container-runtime-hook"):
        # Docker Desktop keeps the toolkit in its own virtual machine.
        if (engine := context.engine_if_present()) and engine.has_gpu():
            return Check(id="host.toolkit", status="passed", summary=f"{engine.describe()} offers the GPUs")
        return Check(
            id="host.toolkit",
            status="warning",
            summary="the NVIDIA Container Toolkit is not installed, so containers get no GPU",
            remedy=f"Install nvidia-container-toolkit, then run {generate}.",
        )
    return Check(
        id="host.toolkit",
        status="warning",
        summary="Docker can use the toolkit's hook, but Podman needs a CDI specification and there is none",
        remedy=f"Run {generate}.",
    )
