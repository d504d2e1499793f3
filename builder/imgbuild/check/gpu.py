"""The gpu tier.

A survey finds the GPUs on which the image can fairly be tried, and why the others cannot. The trials then run
one at a time on each.
"""

from __future__ import annotations

import os
import re
import signal
from contextlib import contextmanager
from typing import Dict, Iterator, NamedTuple, Sequence

from imgbuild.check.companions import worst_verdict
from imgbuild.check.diagnosis import explain, shadowing
from imgbuild.check.elf import PTX, UNSUPPORTED
from imgbuild.check.gpus import gpu_number
from imgbuild.check.host_faults import THE_IMAGES, host_remedy
from imgbuild.check.inventory import Inventory
from imgbuild.check.loader import is_mounted, resolve
from imgbuild.check.loading import library_to_open, uses_gpu
from imgbuild.check.nvidia import FAMILIES, driver_suffices
from imgbuild.check.process import Answer, ProcessRunner
from imgbuild.check.results import (
    FAILED,
    IMAGE,
    PASSED,
    SKIPPED,
    WARNING,
    WRONG_NUMBERS,
    Check,
    Finding,
    conclude,
)
from imgbuild.check.workers.api import BROKEN_DRIVER, DRIVER_ERRORS, RUNTIME_MESSAGES, UPGRADE_DRIVER

Gpu = Dict[str, str]
"""Its `name` and its `architecture`."""

# Of the driver's errors, only these can come from a libcuda of the image's own.
_THE_IMAGES = (DRIVER_ERRORS[34][0], DRIVER_ERRORS[804][0], BROKEN_DRIVER)
_ASK_THE_HOST = "Check that `nvidia-smi` works on the host."
_LIBRARY_WORK = {
    # The library, the work, and the oldest architecture that can do it.
    "kernel": ("nvrtc", "a kernel", 0),
    "cublas": ("cublas", "a GEMM", 0),
    "fp16": ("cublas", "a GEMM in FP16", 53),
    "bf16": ("cublas", "a GEMM in BF16", 80),
    "cudnn": ("cudnn", "a convolution", 0),
    "cufft": ("cufft", "a Fourier transform", 0),
    "curand": ("curand", "a random sequence", 0),
    "cusolver": ("cusolver", "a Cholesky factorisation", 0),
    "cusparse": ("cusparse", "a sparse product", 0),
}


class Survey(NamedTuple):
    driver: Check
    usable: dict[int, Gpu]
    """By ordinal."""
    left_out: Sequence[Finding] = ()
    version: str | None = None


def survey_gpus(inventory: Inventory, runner: ProcessRunner) -> Survey:
    answer = runner.worker("gpu:survey")
    is_hosts = inventory.in_image and is_mounted(resolve("libcuda.so.1") or "")
    if answer.cause in _THE_IMAGES:
        if is_hosts:
            return _not_run(f"the host's libcuda: {answer.error}", _ASK_THE_HOST)
        finding = explain(inventory, "the driver", answer, "")._replace(origin=IMAGE)
        return Survey(conclude("gpu.driver", [finding], ""), {})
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
        return Finding(f"{_describe(ordinal, gpu)} is not served by {owner}", remedy, status=SKIPPED)
    return _why_not_free(runner, ordinal, gpu)


def _why_not_free(runner: ProcessRunner, ordinal: int, gpu: Gpu) -> Finding | None:
    answer = runner.worker("gpu:reserve", ordinal)
    if answer.error:
        summary = f"{_describe(ordinal, gpu)} is not free: {answer.error}"
        return Finding(summary, answer.remedy or _ASK_THE_HOST, status=SKIPPED)
    return None


def _describe(ordinal: int, gpu: Gpu) -> str:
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


class GpuResult(NamedTuple):
    checks: list[Check]
    gpus: Sequence[Gpu] = ()
    driver: str | None = None


class _Work(NamedTuple):
    name: str
    what: str
    library: str | None = None
    package: tuple[str, str] | None = None
    """Its module under `frameworks`, and the function there."""
    oldest: int = 0

    def call(self, ordinal: int) -> tuple[list[object], dict[str, str]]:
        """Return the worker with its arguments, and its variables."""
        if self.package:
            # Some frameworks open every GPU that they see.
            module, function = self.package
            return ["python:compute", module, 0, function], only_visible([ordinal])
        return ["gpu:run", self.name, self.library, ordinal], {}


def planned_work(inventory: Inventory) -> Iterator[_Work]:
    for name, (component, what, oldest) in _LIBRARY_WORK.items():
        if (library := library_to_open(inventory, component)) or name == "kernel":
            yield _Work(name, what, library, oldest=oldest)
    for it in inventory.frameworks:
        if uses_gpu(inventory, it):
            yield _Work(it.name, "its convolution", package=(it.name, "compute"))
            yield from (_Work(f"{it.name}-{name}", what, package=(it.name, name)) for name, what in it.trials)
    for compiler, package in inventory.compilers.items():
        # Where the other tiers only warn of a broken compiler, this one must not fail for it.
        accepted = {name.partition(".")[2] for name in inventory.stack.accept} if inventory.stack else ()
        is_promised = not inventory.stack or inventory.is_locked(package) or package.requested
        if (oldest := compiler.launches_from) and is_promised and compiler.name not in accepted:
            yield _Work(compiler.name, "its kernel", package=(compiler.name, "compute"), oldest=oldest)


def gpu_tier(inventory: Inventory, runner: ProcessRunner, survey: Survey) -> GpuResult:
    """Only a GPU that finished its trials, or failed one, is named in the result."""
    plan, left_out = list(planned_work(inventory)), list(survey.left_out)
    tried: dict[int, dict[str, _Outcome]] = {}
    has_any_failed = False
    for ordinal in survey.usable:
        outcomes, interruption = _try_all(inventory, runner, survey, plan, ordinal)
        has_failed = any(it.status == FAILED for outcome in outcomes.values() for it in outcome.findings)
        if has_failed or not interruption:
            tried[ordinal] = outcomes
        left_out += [interruption] if interruption else []
        has_any_failed |= has_failed
        if has_any_failed and interruption:
            break  # More waiting on this host could use up the run's time, and the failure would be lost.
    checks = [survey.driver, *([conclude("gpu.host", left_out, "")] if left_out else [])]
    if tried:
        checks += [
            _summed_up(work, [it[work.name] for it in tried.values() if work.name in it]) for work in plan
        ]
        if nccl := library_to_open(inventory, "nccl"):
            checks.append(_all_reduce(inventory, runner, survey, nccl, list(tried)))
    return GpuResult(checks, [survey.usable[ordinal] for ordinal in tried], survey.version)


class _Outcome(NamedTuple):
    findings: list[Finding]
    back_ends: Sequence[str]


def _try_all(
    inventory: Inventory, runner: ProcessRunner, survey: Survey, plan: Sequence[_Work], ordinal: int
) -> tuple[dict[str, _Outcome], Finding | None]:
    """Return what was tried on one GPU, and the fault of the host that ended that early."""
    gpu = survey.usable[ordinal]
    outcomes: dict[str, _Outcome] = {}
    for work in (it for it in plan if gpu_number(gpu["architecture"]) >= it.oldest):
        (function, *arguments), variables = work.call(ordinal)
        answer = runner.worker(str(function), *arguments, env={**runner.new_home(), **variables})
        who = f"{work.name} on {_describe(ordinal, gpu)}"
        if interruption := _interruption(inventory, runner, survey, ordinal, who, answer):
            return outcomes, interruption
        if answer.value != []:
            outcomes[work.name] = _Outcome(_findings(inventory, who, answer), answer.value or ())
    return outcomes, None


def _summed_up(work: _Work, outcomes: Sequence[_Outcome]) -> Check:
    if not outcomes:
        return Check(f"gpu.{work.name}", SKIPPED, f"{work.what} is not to be had on these GPUs")
    back_ends = ", ".join(dict.fromkeys(name for outcome in outcomes for name in outcome.back_ends))
    what = f"{work.what} ({back_ends})" if back_ends else work.what
    findings = (finding for outcome in outcomes for finding in outcome.findings)
    return conclude(f"gpu.{work.name}", findings, f"{what} gives the CPU's numbers on {len(outcomes)} GPU(s)")


def _all_reduce(
    inventory: Inventory, runner: ProcessRunner, survey: Survey, library: str, ordinals: Sequence[int]
) -> Check:
    """A host that keeps its GPUs from talking leaves this check out, and the others stand."""

    def attempt(chosen: Sequence[int]) -> Answer:
        answer = runner.worker("gpu:all_reduce", library, chosen, env={"NCCL_DEBUG": "WARN"})
        # Its status is the same for any CUDA call that fails.
        reasons = "; ".join(dict.fromkeys(re.findall(r"NCCL WARN (.*)", answer.output)))
        return answer._replace(error=f"{answer.error}: {reasons}") if answer.error and reasons else answer

    def judged(ordinal: int, who: str, answer: Answer) -> list[Finding]:
        interruption = _interruption(inventory, runner, survey, ordinal, who, answer)
        return [interruption] if interruption else _findings(inventory, who, answer)

    who, answer = f"an all-reduce across {len(ordinals)} GPU(s)", attempt(ordinals)
    if (
        len(ordinals) == 1
        or not answer.error
        or answer.cause == WRONG_NUMBERS
        or THE_IMAGES.search(answer.error)
    ):
        findings = judged(ordinals[0], who, answer)
    else:
        remedy = "Check the host's Fabric Manager and shared memory. NCCL_DEBUG=INFO tells more."
        findings = [Finding(f"{who}: {answer.error}", remedy, status=SKIPPED, output=answer.output)]
        for it in {survey.usable[it]["architecture"]: it for it in ordinals[::-1]}.values():
            findings += judged(
                it, f"an all-reduce on {_describe(it, survey.usable[it])} alone", attempt([it])
            )
    return conclude("gpu.nccl", findings, f"{who} gives the CPU's numbers")


def _interruption(
    inventory: Inventory, runner: ProcessRunner, survey: Survey, ordinal: int, who: str, answer: Answer
) -> Finding | None:
    """Tell whether it was the host that ended a trial.

    The log does not decide: a framework warns of memory that it could not get, and carries on.
    """
    if not answer.error or answer.cause == WRONG_NUMBERS:
        return None
    text = f"{answer.error}\n{answer.message}"
    if answer.status == -signal.SIGABRT:
        last_words = re.findall(r".*(?:what\(\):|Check failed).*|.+\Z", answer.output)
        text = "\n".join([text, *last_words])
    verdict, _ = worst_verdict(inventory, gpu_number(survey.usable[ordinal]["architecture"]))
    remedy, summary = host_remedy(text, answer.status, only_ptx=verdict == PTX), f"{who}: {answer.error}"
    if not remedy and not THE_IMAGES.search(text):
        stack = inventory.stack
        mounted = [it for it in shadowing(inventory, who, answer.mapped) if it.status == WARNING]
        if stack and survey.version and not driver_suffices(survey.version, stack.driver):
            summary, remedy = f"{summary}; the image needs driver {stack.driver}", UPGRADE_DRIVER
        elif mounted:
            summary, remedy = f"{summary}; {mounted[0].summary}", "Probe where the host mounts no such copy."
        elif taken := _why_not_free(runner, ordinal, survey.usable[ordinal]):
            # A full GPU, or one that an Xid has taken off the bus, gives all kinds of errors.
            summary, remedy = f"{summary}; {taken.summary}", taken.remedy
    return Finding(summary, remedy, status=SKIPPED, output=answer.output) if remedy else None


def _findings(inventory: Inventory, who: str, answer: Answer) -> list[Finding]:
    findings = shadowing(inventory, who, answer.mapped) if inventory.stack else []
    if answer.error:
        text = f"{answer.error}\n{answer.output}"
        known = (remedy for message, remedy in RUNTIME_MESSAGES.items() if message in text)
        fallback = "Try another GPU or driver, to tell a fault of this host from one of the stack."
        finding = explain(inventory, who, answer, next(known, fallback))
        # A fault of the host has been ruled out by now.
        findings.append(finding._replace(origin=IMAGE, cause=answer.cause))
    return findings
