"""Decides what an image's receipts prove. No I/O."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from imgbuild.probe.imgbuild_check.host_faults import host_remedy
from imgbuild.probe.model import Receipt

_NO_GPU = ""
_ANY_GPU = "any GPU"


@dataclass(frozen=True)
class Proof:
    standing: tuple[Receipt, ...]
    """The receipts that count: the newest receipt from each GPU architecture, and from a host with none."""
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

    Only a newer run on the same architecture lifts a GPU's failure: no other GPU or CPU vouches for it.
    """
    newest: dict[str, Receipt] = {}
    own = (
        it for it in receipts if it.image_id == image_id and not it.lacked_gpu and not _blames_the_host(it)
    )
    for receipt in sorted(own, key=lambda receipt: (receipt.created, _has_failed(receipt))):
        if receipt.gpus and _NO_GPU in newest and _has_failed(newest[_NO_GPU]):
            del newest[_NO_GPU]  # a run on a GPU repeats every check of a run without one
        for architecture in _architectures(receipt):
            newest[architecture] = receipt
    passed_on = {
        gpu.architecture: gpu.name
        for architecture, receipt in sorted(newest.items())
        if receipt.status == receipt.gpu == "passed"
        for gpu in receipt.gpus
        if gpu.architecture == architecture
    }
    missing = sorted(set(tested_on) - passed_on.keys()) if tested_on or passed_on else [_ANY_GPU]
    standing = {id(receipt): receipt for receipt in newest.values()}
    return Proof(tuple(standing.values()), passed_on, tuple(missing))


def _blames_the_host(receipt: Receipt) -> bool:
    """Recognise an earlier release's receipt that failed an image for its host, or on an unserved GPU."""
    failed = [check for check in receipt.checks if check.status == "failed"]
    if not failed or not all(check.id.startswith("gpu.") for check in failed):
        return False
    served = receipt.facts.gpus
    verdicts = {served.get(architecture, "unsupported") for architecture in receipt.architectures if served}
    lines = [line for check in failed for line in check.summary.splitlines()]
    return verdicts == {"unsupported"} or bool(
        lines
        and all(
            " is too old for CUDA " in it or host_remedy(it, only_ptx=verdicts == {"ptx"}) for it in lines
        )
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
    checks = ", ".join(check.id for check in receipt.checks if check.status == "failed")
    return f"{checks or 'the run'} on {where}"
