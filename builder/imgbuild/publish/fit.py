"""Whether a host's driver and GPUs can run an image."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from imgbuild.check.gpus import runs_on
from imgbuild.check.nvidia import driver_suffices
from imgbuild.errors import BadInput
from imgbuild.fetch.claims import obstacle
from imgbuild.host.platforms import own_platform
from imgbuild.migrations import migrate_gpu_code
from imgbuild.probe.host import UNKNOWN, host_gpus
from imgbuild.probe.model import Check
from imgbuild.publish.attachments import Attachments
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


def make_check(
    id: str, status: Literal["passed", "warning", "failed", "skipped"], summary: str, remedy: str = ""
) -> Check:
    return Check(id=id, status=status, summary=summary, remedy=remedy)


def check_fit(attachments: Attachments, host: Host) -> Iterator[Check]:
    assert attachments.summary and attachments.stack
    if attachments.image.platform.split("/") != host.platform.split("/")[:2]:
        summary = f"the image is for {attachments.image.platform}, not {host.platform}"
        yield make_check("platform", "failed", summary, "To judge for another host, pass --platform.")

    floor = attachments.summary.driver
    if host.driver is None:
        summary = f"needs driver {floor} or newer; this host has no NVIDIA driver"
        yield make_check("driver", "skipped", summary, "To judge for another host, pass --driver.")
    elif driver_suffices(host.driver, floor):
        yield make_check("driver", "passed", f"driver {host.driver} is new enough (it needs {floor})")
    else:
        remedy = "Upgrade the driver, or choose an image with an older CUDA."
        yield make_check("driver", "failed", f"driver {host.driver} is too old: it needs {floor}", remedy)

    if not host.gpus:
        yield make_check("gpu", "skipped", "this host shows no GPU", "To judge for another host, pass --gpu.")
    for gpu in host.gpus:
        yield _check_gpu(attachments, gpu, host.driver)


def gpu_code(attachments: Attachments) -> dict[str, str]:
    """Return native, ptx or unsupported for each architecture, as the probe found in the image's binaries."""
    receipts = sorted(attachments.receipts, key=lambda receipt: receipt.created)
    found = next((receipt.facts.gpus for receipt in reversed(receipts) if receipt.facts.gpus), {})
    return migrate_gpu_code(found, attachments.stack) if attachments.stack else dict(found)


def _code_for(attachments: Attachments, gpu: str) -> str:
    """Say how the image serves a GPU.

    The lock lists the GPUs that are served, but not how. Only the probe's findings can say "native".
    """
    assert attachments.stack
    found = gpu_code(attachments)
    if gpu in found:
        return found[gpu]
    if not runs_on(attachments.stack.gpus, gpu) or obstacle(attachments.stack, gpu):
        return "unsupported"
    # The nearest older GPU of the family runs the same machine code and the same PTX.
    kin = [other for other in found if runs_on([other], gpu)]
    return found[max(kin, key=lambda other: int(other[3:]))] if kin else "ptx"


def _check_gpu(attachments: Attachments, gpu: str, driver: str | None) -> Check:
    stack = attachments.stack
    assert stack
    code = _code_for(attachments, gpu)
    if code == "native":
        return make_check("gpu", "passed", f"the image has code for {gpu}")
    if code != "ptx" and (reason := obstacle(stack, gpu)):
        remedy = "Choose an image with a newer CUDA, or with other packages."
        return make_check("gpu", "failed", f"the image's {reason}", remedy)
    if code != "ptx":
        return make_check(
            "gpu", "failed", f"the image has no code for {gpu}", "`imgbuild catalog` shows which have."
        )
    summary = f"{gpu} runs only by compiling the image's PTX"
    if driver and stack.ptx_driver and not driver_suffices(driver, stack.ptx_driver):
        remedy = "Upgrade the driver, or choose an image with native code for it."
        return make_check("gpu", "failed", f"{summary}, which needs driver {stack.ptx_driver}", remedy)
    return make_check("gpu", "warning", f"{summary}, so the first start is slow")
