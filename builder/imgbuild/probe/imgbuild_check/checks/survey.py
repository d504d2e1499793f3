"""Finds the GPUs on which the image can fairly be tried, and why the others cannot."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager
from typing import Dict, Iterator, NamedTuple, Sequence

from imgbuild.nvidia.gpus import gpu_number
from imgbuild.nvidia.releases import FAMILIES

from ..diagnosis import explain
from ..fatbin import UNSUPPORTED
from ..inventory import Inventory
from ..loader import is_mounted, resolve
from ..process import ProcessRunner
from ..results import FAILED, PASSED, SKIPPED, Check, Finding, conclude
from ..workers.api import UPGRADE_DRIVER
from .architectures import worst_verdict

Gpu = Dict[str, str]
"""Its `name` and its `architecture`."""

# Of the driver's errors, only these can come from a libcuda of the image's own.
_THE_IMAGES = re.compile("STUB_LIBRARY|COMPAT_NOT_SUPPORTED|Remove this libcuda")
_ASK_THE_HOST = "Check that `nvidia-smi` works on the host."


class Survey(NamedTuple):
    driver: Check
    usable: dict[int, Gpu]
    """By ordinal."""
    left_out: Sequence[Finding] = ()
    version: str | None = None


def survey_gpus(inventory: Inventory, runner: ProcessRunner) -> Survey:
    answer = runner.worker("workers.gpu.survey")
    is_hosts = inventory.in_image and is_mounted(resolve("libcuda.so.1") or "")
    if _THE_IMAGES.search(answer.error + answer.remedy):
        if is_hosts:
            return _not_run(f"the host's libcuda: {answer.error}", _ASK_THE_HOST)
        return Survey(conclude("gpu.driver", [explain(inventory, "the driver", answer, "")], ""), {})
    if answer.error:
        return _not_run(f"the driver: {answer.error}", answer.remedy or _ASK_THE_HOST)
    found = answer.value
    if "absent" in found:
        return Survey(Check("gpu.driver", SKIPPED, found["absent"]), {})

    supported = f"CUDA {found['cuda'] // 1000}.{found['cuda'] % 1000 // 10}"
    driver, major = f"driver {found['version'] or 'of unknown version'} ({supported})", inventory.cuda_major()
    if major and found["cuda"] // 1000 < major:
        floor = f", which needs {FAMILIES[major].driver} or newer" if major in FAMILIES else ""
        return _not_run(f"{driver} is too old for CUDA {major}{floor}", UPGRADE_DRIVER)

    gpus = dict(enumerate(found["gpus"]))
    reasons = {ordinal: _unfit(inventory, runner, ordinal, gpu) for ordinal, gpu in gpus.items()}
    usable = {ordinal: gpu for ordinal, gpu in gpus.items() if not reasons[ordinal]}
    left_out = list(filter(None, reasons.values()))
    if not usable:
        return Survey(conclude("gpu.driver", left_out, ""), {})
    if not found["has_hardware"]:
        # An imitation of the driver names no GPU in any receipt.
        summary = f"{found['path']} lists a GPU, but opened no NVIDIA device of this kernel"
        remedy = "Remove that library. Only NVIDIA's own driver, on a local GPU, can pass the GPU checks."
        check = Check("gpu.driver", SKIPPED if is_hosts else FAILED, summary, remedy)
        return Survey(check, {}, version=found["version"])
    passed = Check("gpu.driver", PASSED, f"{driver} with {len(gpus)} GPU(s)")
    return Survey(passed, usable, left_out, found["version"])


def _not_run(reason: str, remedy: str) -> Survey:
    return Survey(Check("gpu.driver", SKIPPED, reason, remedy), {})


def _unfit(inventory: Inventory, runner: ProcessRunner, ordinal: int, gpu: Gpu) -> Finding | None:
    verdict, owner = worst_verdict(inventory, gpu_number(gpu["architecture"]))
    if verdict == UNSUPPORTED:
        remedy = "Use a GPU that files.architectures lists, or a stack that serves this one."
        return Finding(f"{describe(ordinal, gpu)} is not served by {owner}", remedy, status=SKIPPED)
    return why_not_free(runner, ordinal, gpu)


def why_not_free(runner: ProcessRunner, ordinal: int, gpu: Gpu) -> Finding | None:
    answer = runner.worker("workers.gpu.reserve", ordinal)
    if answer.error:
        summary = f"{describe(ordinal, gpu)} is not free: {answer.error}"
        return Finding(summary, answer.remedy or _ASK_THE_HOST, status=SKIPPED)
    return None


def describe(ordinal: int, gpu: Gpu) -> str:
    return f"GPU {ordinal} ({gpu['name']}, {gpu['architecture']})"


def only_visible(ordinals: Sequence[int]) -> dict[str, str]:
    """Return the variable that hides every other GPU from a process."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    names = (listed[it].strip() if listed != [""] else str(it) for it in ordinals)
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


@contextmanager
def hiding_unfit(survey: Survey | None) -> Iterator[None]:
    """Keep the other tiers from those GPUs, lest an import or a spec's probe fail for the host's fault."""
    before = dict(os.environ)
    if survey and (survey.left_out or (survey.driver.status == SKIPPED and survey.driver.remedy)):
        os.environ.update(only_visible(list(survey.usable)))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
