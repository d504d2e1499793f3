"""Decides what an image's receipts prove. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from imgbuild.probe.imgbuild_check.host_faults import WRONG_NUMBERS, host_remedy
from imgbuild.probe.imgbuild_check.results import is_hosts_fault
from imgbuild.probe.model import Check, Receipt

_NO_GPU = ""
_ANY_GPU = "any GPU"
_FIRST_PROBE = "0.1.0+85227ab1040a"
"""The one released probe that failed an image for its host's faults."""


@dataclass(frozen=True)
class Proof:
    standing: tuple[Receipt, ...]
    """The receipts that count: each failure or what lifted it, and the newest from each kind of host."""
    passed_on: dict[str, str]
    """Architecture to GPU model."""
    missing: tuple[str, ...]
    """The architectures that still owe a pass, or _ANY_GPU."""

    @property
    def failures(self) -> list[str]:
        return [_describe_failure(receipt) for receipt in self.standing if _has_failed(receipt)]

    @property
    def accepted(self) -> dict[str, str]:
        """The reason for each failure that the spec made a warning, by its check's id."""
        return {it.id: it.accepted for receipt in self.standing for it in receipt.checks if it.accepted}

    @property
    def shortfall(self) -> str:
        return "no GPU pass" + ("" if self.missing == (_ANY_GPU,) else f" on {', '.join(self.missing)}")

    def objection(self, *, waive_gpu: bool) -> str | None:
        """Say why the image may not be published, if it may not."""
        if self.failures:
            return "a probe failed: " + "; ".join(self.failures)
        if not any(receipt.status == "passed" for receipt in self.standing):
            return "it has no passing receipt"
        if self.missing and not waive_gpu:
            return f"it has {self.shortfall}"
        return None


def weigh(image_id: str, receipts: Iterable[Receipt], tested_on: Collection[str]) -> Proof:
    """Decide what an image's receipts prove.

    A failure stands until a newer run on the same architecture has repeated every check that failed.
    """
    own = [
        it for it in receipts if it.image_id == image_id and not it.lacked_gpu and not _blames_the_host(it)
    ]
    own.sort(key=lambda receipt: receipt.created)
    passes = [receipt for receipt in own if not _has_failed(receipt)]
    newest = {architecture: receipt for receipt in passes for architecture in _architectures(receipt)}
    standing = list(newest.values())
    for failure in filter(_has_failed, own):
        for architecture in _architectures(failure):
            later = [it for it in own if _repeats(it, failure, architecture)]
            standing += [it for it in later if not _has_failed(it)][-1:] if later else [failure]
            if not later:
                newest.pop(architecture, None)
    passed_on = {
        gpu.architecture: gpu.name
        for architecture, receipt in sorted(newest.items())
        if receipt.gpu == "passed"
        for gpu in receipt.gpus
        if gpu.architecture == architecture
    }
    missing = sorted(set(tested_on) - passed_on.keys()) if tested_on or passed_on else [_ANY_GPU]
    standing = [it for at, it in enumerate(own) if it in standing and it not in own[:at]]
    return Proof(tuple(standing), passed_on, tuple(missing))


def _repeats(run: Receipt, failure: Receipt, architecture: str) -> bool:
    # A host whose clock is ahead would otherwise lift failures that are yet to come.
    if not failure.created < run.created <= datetime.now(UTC):
        return False
    # A run on a GPU repeats every check of a run without one.
    if architecture != _NO_GPU and architecture not in _architectures(run):
        return False
    again = {check.id: check for check in run.checks}

    def is_repeated(check: Check) -> bool:
        outcome = again.get(check.id)
        if not check.id.startswith("gpu."):
            return not (outcome and is_hosts_fault(outcome.model_dump()))
        # One GPU alone has nothing to add up.
        is_alone = check.id == "gpu.nccl" and len(run.gpus) == 1 < len(failure.gpus)
        return bool(outcome and outcome.status != "skipped") and not (
            is_alone and WRONG_NUMBERS.search(check.summary)
        )

    return all(map(is_repeated, failure.failed_checks))


def _blames_the_host(receipt: Receipt) -> bool:
    """Recognise a receipt of the first probe that failed an image for its host, or on an unserved GPU."""
    failed = receipt.failed_checks
    if receipt.probe_version != _FIRST_PROBE or not all(it.id.startswith("gpu.") for it in failed):
        return False
    verdicts = {receipt.facts.gpus.get(architecture) for architecture in receipt.architectures}
    lines = [line for check in failed for line in check.summary.splitlines()]
    if not lines or any(map(WRONG_NUMBERS.search, lines)):
        return False
    return verdicts == {"unsupported"} or all(
        " is too old for CUDA " in it or host_remedy(it, only_ptx=verdicts == {"ptx"}) for it in lines
    )


def _architectures(receipt: Receipt) -> list[str]:
    """List the architectures that a receipt speaks for.

    A pass that skipped the GPU tier says nothing about the host's GPUs.
    """
    speaks = receipt.gpu != "not-run" or _has_failed(receipt)
    return list(receipt.architectures) if speaks and receipt.gpus else [_NO_GPU]


def _has_failed(receipt: Receipt) -> bool:
    return "failed" in (receipt.status, receipt.gpu)


def _describe_failure(receipt: Receipt) -> str:
    where = ", ".join(f"{gpu.name} ({gpu.architecture})" for gpu in receipt.gpus) or "a host with no GPU"
    checks = ", ".join(check.id for check in receipt.failed_checks)
    return f"{checks or 'the run'} on {where}"
