"""The gpu tier. Its trials run one at a time, on each GPU that the survey found fit."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple, Sequence

from imgbuild.nvidia.gpus import gpu_number
from imgbuild.nvidia.releases import driver_suffices

from ..diagnosis import explain, shadowing
from ..fatbin import PTX
from ..host_faults import THE_IMAGES, host_remedy
from ..inventory import Inventory
from ..process import Answer, ProcessRunner
from ..results import FAILED, SKIPPED, WARNING, Check, Finding, conclude
from ..workers.api import RUNTIME_MESSAGES, UPGRADE_DRIVER
from .architectures import worst_verdict
from .loading import library_to_open, uses_gpu
from .survey import Gpu, Survey, describe, only_visible, why_not_free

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


class GpuResult(NamedTuple):
    checks: list[Check]
    gpus: Sequence[Gpu] = ()
    driver: str | None = None


class Work(NamedTuple):
    name: str
    what: str
    library: str | None = None
    package: tuple[str, str] | None = None
    """Its folder under `frameworks`, and the function there."""
    oldest: int = 0

    def call(self, ordinal: int) -> tuple[list[object], dict[str, str]]:
        """Return the worker with its arguments, and its variables."""
        if self.package:
            # Some frameworks open every GPU that they see.
            folder, function = self.package
            return ["workers.frameworks.compute", folder, 0, function], only_visible([ordinal])
        return ["workers.gpu.run", self.name, self.library, ordinal], {}


def planned_work(inventory: Inventory) -> Iterator[Work]:
    for name, (component, what, oldest) in _LIBRARY_WORK.items():
        if (library := library_to_open(inventory, component)) or name == "kernel":
            yield Work(name, what, library, oldest=oldest)
    for it in inventory.frameworks:
        if uses_gpu(inventory, it):
            yield Work(it.name, "its convolution", package=(it.name, "compute"))
            yield from (Work(f"{it.name}-{name}", what, package=(it.name, name)) for name, what in it.trials)
    for compiler, package in inventory.compilers.items():
        # Where the other tiers only warn of a broken compiler, this one must not fail for it.
        accepted = {name.partition(".")[2] for name in inventory.stack.accept} if inventory.stack else ()
        is_promised = not inventory.stack or inventory.is_locked(package) or package.requested
        if (oldest := compiler.launches_from) and is_promised and compiler.name not in accepted:
            yield Work(compiler.name, "its kernel", package=(compiler.name, "compute"), oldest=oldest)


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
    inventory: Inventory, runner: ProcessRunner, survey: Survey, plan: Sequence[Work], ordinal: int
) -> tuple[dict[str, _Outcome], Finding | None]:
    """Return what was tried on one GPU, and the fault of the host that ended that early."""
    gpu = survey.usable[ordinal]
    outcomes: dict[str, _Outcome] = {}
    for work in (it for it in plan if gpu_number(gpu["architecture"]) >= it.oldest):
        (function, *arguments), variables = work.call(ordinal)
        answer = runner.worker(str(function), *arguments, env={**runner.new_home(), **variables})
        who = f"{work.name} on {describe(ordinal, gpu)}"
        if interruption := _interruption(inventory, runner, survey, ordinal, who, answer):
            return outcomes, interruption
        if answer.value != []:
            outcomes[work.name] = _Outcome(_findings(inventory, who, answer), answer.value or ())
    return outcomes, None


def _summed_up(work: Work, outcomes: Sequence[_Outcome]) -> Check:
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
        answer = runner.worker("workers.gpu.all_reduce", library, chosen, env={"NCCL_DEBUG": "WARN"})
        # Its status is the same for any CUDA call that fails.
        reasons = "; ".join(dict.fromkeys(re.findall(r"NCCL WARN (.*)", answer.output)))
        return answer._replace(error=f"{answer.error}: {reasons}") if answer.error and reasons else answer

    def judged(ordinal: int, who: str, answer: Answer) -> list[Finding]:
        interruption = _interruption(inventory, runner, survey, ordinal, who, answer)
        return [interruption] if interruption else _findings(inventory, who, answer)

    who, answer = f"an all-reduce across {len(ordinals)} GPU(s)", attempt(ordinals)
    if len(ordinals) == 1 or not answer.error or THE_IMAGES.search(answer.error):
        findings = judged(ordinals[0], who, answer)
    else:
        remedy = "Check the host's Fabric Manager and shared memory. NCCL_DEBUG=INFO tells more."
        findings = [Finding(f"{who}: {answer.error}", remedy, status=SKIPPED, output=answer.output)]
        for it in {survey.usable[it]["architecture"]: it for it in ordinals[::-1]}.values():
            findings += judged(it, f"an all-reduce on {describe(it, survey.usable[it])} alone", attempt([it]))
    return conclude("gpu.nccl", findings, f"{who} gives the CPU's numbers")


def _interruption(
    inventory: Inventory, runner: ProcessRunner, survey: Survey, ordinal: int, who: str, answer: Answer
) -> Finding | None:
    """Tell whether it was the host that ended a trial.

    The log does not decide: a framework warns of memory that it could not get, and carries on.
    """
    if not answer.error:
        return None
    text = f"{answer.error}\n{answer.message}"
    if "SIGABRT" in answer.error:
        last_words = re.findall(r".*(?:what\(\):|Check failed).*|.+\Z", answer.output)
        text = "\n".join([text, *last_words])
    verdict, _ = worst_verdict(inventory, gpu_number(survey.usable[ordinal]["architecture"]))
    remedy, summary = host_remedy(text, only_ptx=verdict == PTX), f"{who}: {answer.error}"
    if not remedy and not THE_IMAGES.search(text):
        stack = inventory.stack
        mounted = [it for it in shadowing(inventory, who, answer.mapped) if it.status == WARNING]
        if stack and survey.version and not driver_suffices(survey.version, stack.driver):
            summary, remedy = f"{summary}; the image needs driver {stack.driver}", UPGRADE_DRIVER
        elif mounted:
            summary, remedy = f"{summary}; {mounted[0].summary}", "Probe where the host mounts no such copy."
        elif taken := why_not_free(runner, ordinal, survey.usable[ordinal]):
            # A full GPU, or one that an Xid has taken off the bus, gives all kinds of errors.
            summary, remedy = f"{summary}; {taken.summary}", taken.remedy
    return Finding(summary, remedy, status=SKIPPED, output=answer.output) if remedy else None


def _findings(inventory: Inventory, who: str, answer: Answer) -> list[Finding]:
    findings = shadowing(inventory, who, answer.mapped) if inventory.stack else []
    if answer.error:
        text = f"{answer.error}\n{answer.output}"
        known = (remedy for message, remedy in RUNTIME_MESSAGES.items() if message in text)
        fallback = "Try another GPU or driver, to tell a fault of this host from one of the stack."
        findings.append(explain(inventory, who, answer, next(known, fallback)))
    return findings
