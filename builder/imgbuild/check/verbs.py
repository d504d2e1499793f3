"""NCCL opens the verbs library when it runs. If that fails, it silently uses TCP, many times slower."""

from __future__ import annotations

import os
import re
import resource
from glob import glob
from typing import Iterator

from imgbuild.check.diagnosis import apt
from imgbuild.check.elf import read_elf
from imgbuild.check.inventory import Inventory
from imgbuild.check.loader import resolve
from imgbuild.check.process import ProcessRunner
from imgbuild.check.results import FAILED, WARNING, Check, Finding, conclude

VERBS = ("ibverbs-providers", "libibverbs1", "librdmacm1")
FLAGS = "--device /dev/infiniband --ulimit memlock=-1"
ADAPTERS, DEVICES = "/sys/class/infiniband_verbs", "/dev/infiniband"

_LEAST = "IBVERBS_1.1"
"""NCCL does without the functions of later versions, and loses one feature for each."""
_NEWEST_USUAL = 14
"""Debian 12 has up to IBVERBS_1.14. Later ones serve only the newest adapters, and are worth no warning."""
_LOCKED_BYTES = 1 << 30


def nccl_files(inventory: Inventory) -> list[str]:
    """List NCCL's library, or else the torch that has it linked in."""
    own = [library.path for library in inventory.main_libraries("nccl")]
    return own or [it for it in inventory.binaries if re.search(r"/torch/lib/libtorch_cuda(_cpp)?\.so$", it)]


def check_verbs(inventory: Inventory, runner: ProcessRunner) -> Check:
    # Where imgbuild has promised nothing, it matters only if there is an adapter or may be one.
    status = FAILED if inventory.stack and inventory.in_image else WARNING
    if not (inventory.in_image or inventory.stack or adapters()):
        return conclude("load.verbs", [], "this host has no InfiniBand or RoCE adapter")
    fixes = tuple(map(apt, VERBS))
    library = resolve("libibverbs.so.1")
    if library is None:
        summary = (
            "NCCL finds no libibverbs.so.1, so between nodes it will use TCP in place of InfiniBand or RoCE"
        )
        return conclude("load.verbs", [Finding(summary, "", fixes, status)], "")

    asked = {it for path in nccl_files(inventory) for it in read_elf(path).strings(r"IBVERBS_\d+\.\d+")}
    lacking = sorted(asked - read_elf(library).versions_defined())
    too_new = [it for it in lacking if int(it.partition(".")[2]) > _NEWEST_USUAL]
    findings = [
        Finding(
            f"NCCL asks for {version}, which {library} lacks",
            "Use a base with a newer rdma-core.",
            status=status if version == _LEAST else WARNING,
        )
        for version in lacking
        if version not in too_new
    ]
    providers = sorted(glob(f"{os.path.dirname(library)}/libibverbs/lib*-rdmav*.so"))
    if not (providers and glob("/etc/libibverbs.d/*.driver")):
        findings.append(Finding("libibverbs has no providers, so it can drive no adapter", "", fixes, status))
    elif error := runner.worker("libraries:open_all", [library, *providers], False).error:
        findings.append(
            Finding(f"the verbs libraries do not load: {error}", "Install them again.", fixes, status)
        )
    healthy = f"libibverbs has the symbol versions that NCCL needs, and {len(providers)} providers load"
    healthy += f"; NCCL does without {', '.join(too_new)}" if too_new else ""
    return conclude("load.verbs", [*findings, *adapter_faults()], healthy)


def adapters() -> list[str]:
    return sorted(os.path.basename(path) for path in glob(f"{ADAPTERS}/uverbs*"))


def adapter_faults() -> Iterator[Finding]:
    """Report the host's adapters, if this process can use none of them."""
    if not adapters():
        return
    remedy = f"For several nodes, start the container with {FLAGS}. A pod must ask for the RDMA device."
    if not any(map(_opens, adapters())):
        summary = f"the host has an RDMA adapter, but {DEVICES}/{adapters()[0]} cannot be opened here"
        yield Finding(f"{summary}, so NCCL will use TCP", remedy, status=WARNING)
    elif 0 <= (limit := resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]) < _LOCKED_BYTES:
        yield Finding(
            f"NCCL may lock only {limit >> 10} kB of memory for its RDMA adapter", remedy, status=WARNING
        )


def _opens(adapter: str) -> bool:
    """Really open it, since a container's device rules do not show in a file's mode."""
    try:
        os.close(os.open(f"{DEVICES}/{adapter}", os.O_RDWR))
    except OSError:
        return False
    return True
