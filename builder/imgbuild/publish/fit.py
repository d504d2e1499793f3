"""Whether a host's driver and GPUs can run an image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from imgbuild.check.gpus import runs_on
from imgbuild.check.nvidia import driver_suffices
from imgbuild.errors import BadInput
from imgbuild.fetch.claims import compilers_reach
from imgbuild.host.platforms import own_platform
from imgbuild.probe.host import UNKNOWN, host_gpus
from imgbuild.probe.model import Check
from imgbuild.publish.attachments import Evidence
from imgbuild.spec.gpus import gpu_architecture

_DRIVER = re.compile(r"[0-9]{3,}(?:\.[0-9]+){0,2}")
_KERNEL_MODULE = Path("/sys/module/nvidia/version")


@dataclass(frozen=True)
class Host:
    platform: str
    driver: str | None = None
    gpus: tuple[str, ...] = ()
    """Architectures, such as sm_86."""


def find_host(gpus: Sequence[str], driver: str | None, wanted_platform: str | None) -> Host:
    """Describe this host, except for what the user names."""
    if driver is not None and not _DRIVER.fullmatch(driver):
        raise BadInput(
            f"{driver!r} is not a driver version", "Write it as nvidia-smi does: 535 or 535.104.05."
        )
    named = tuple(dict.fromkeys(map(gpu_architecture, gpus)))
    own_driver, own_gpus = (None, ()) if named and driver else _ask_driver()
    return Host(wanted_platform or own_platform(), driver or own_driver, named or own_gpus)


def _ask_driver() -> tuple[str | None, tuple[str, ...]]:
    if gpus := [gpu for gpu in host_gpus() if _DRIVER.fullmatch(gpu.driver)]:
        return gpus[0].driver, tuple(
            dict.fromkeys(it.architecture for it in gpus if it.architecture != UNKNOWN)
        )
    # Where nvidia-smi is not installed.
    found = _DRIVER.search(_KERNEL_MODULE.read_text()) if _KERNEL_MODULE.exists() else None
    return found[0] if found else None, ()


def check_fit(evidence: Evidence, host: Host) -> Iterator[Check]:
    assert evidence.summary and evidence.stack
    if evidence.image.platform.split("/") != host.platform.split("/")[:2]:
        summary = f"the image is for {evidence.image.platform}, not {host.platform}"
        yield Check(
            id="platform",
            status="failed",
            summary=summary,
            remedy="To judge for another host, pass --platform.",
        )

    floor = evidence.summary.driver
    if host.driver is None:
        summary = f"needs driver {floor} or newer; this host has no NVIDIA driver"
        yield Check(
            id="driver", status="skipped", summary=summary, remedy="To judge for another host, pass --driver."
        )
    elif driver_suffices(host.driver, floor):
        yield Check(
            id="driver", status="passed", summary=f"driver {host.driver} is new enough (it needs {floor})"
        )
    else:
        remedy = "Upgrade the driver, or choose an image with an older CUDA."
        yield Check(
            id="driver",
            status="failed",
            summary=f"driver {host.driver} is too old: it needs {floor}",
            remedy=remedy,
        )

    if not host.gpus:
        yield Check(
            id="gpu",
            status="skipped",
            summary="this host shows no GPU",
            remedy="To judge for another host, pass --gpu.",
        )
    for gpu in host.gpus:
        yield _check_gpu(evidence, gpu, host.driver)


def gpu_code(evidence: Evidence) -> dict[str, str]:
    """Return native, ptx or unsupported for each architecture, as the probe found in the image's binaries."""
    receipts = sorted(evidence.receipts, key=lambda receipt: receipt.created)
    return next((dict(found) for receipt in reversed(receipts) if (found := receipt.facts.gpus)), {})


def _code_for(evidence: Evidence, gpu: str) -> str:
    """Say how the image serves a GPU.

    The lock lists the GPUs that are served, but not how. Only the probe's findings can say "native".
    """
    assert evidence.stack
    found = gpu_code(evidence)
    if gpu in found:
        return found[gpu]
    if not runs_on(evidence.stack.gpus, gpu):
        return "unsupported"
    # The nearest older GPU of the family runs the same machine code and the same PTX.
    kin = [other for other in found if runs_on([other], gpu)]
    return found[max(kin, key=lambda other: int(other[3:]))] if kin else "ptx"


def _check_gpu(evidence: Evidence, gpu: str, driver: str | None) -> Check:
    stack = evidence.stack
    assert stack
    code = _code_for(evidence, gpu)
    if code == "native" and not compilers_reach(stack, gpu):
        # An earlier release's lock and receipts still claim it.
        summary = f"the image has code for {gpu}, but its CUDA {stack.cuda} cannot compile kernels for it"
        return Check(id="gpu", status="failed", summary=summary, remedy="Choose an image with a newer CUDA.")
    if code == "native":
        return Check(id="gpu", status="passed", summary=f"the image has code for {gpu}")
    if code != "ptx":
        return Check(
            id="gpu",
            status="failed",
            summary=f"the image has no code for {gpu}",
            remedy="`imgbuild catalog` shows which have.",
        )
    summary = f"{gpu} runs only by compiling the image's PTX"
    if driver and stack.ptx_driver and not driver_suffices(driver, stack.ptx_driver):
        remedy = "Upgrade the driver, or choose an image with native code for it."
        return Check(
            id="gpu",
            status="failed",
            summary=f"{summary}, which needs driver {stack.ptx_driver}",
            remedy=remedy,
        )
    return Check(id="gpu", status="warning", summary=f"{summary}, so the first start is slow")
