"""Decides what an image's receipts prove, and keeps those that count in the cache."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from imgbuild.check.results import HOST, WRONG_NUMBERS
from imgbuild.engine.gpus import Devices
from imgbuild.engine.model import Sandbox
from imgbuild.errors import BadInput
from imgbuild.host import progress
from imgbuild.host.cache import Folder
from imgbuild.host.files import write_atomic
from imgbuild.image.program import probe_version
from imgbuild.probe.host import host_gpus
from imgbuild.probe.model import Check, Gpu, Receipt, parse_receipt

_NO_GPU = ""
_ANY_GPU = "any GPU"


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
    own = [it for it in receipts if it.image_id == image_id and not _judges_its_host(it)]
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
            return not (outcome and outcome.is_hosts_fault)
        # One GPU alone has nothing to add up.
        is_alone = check.id == "gpu.nccl" and len(run.gpus) == 1 < len(failure.gpus)
        return bool(outcome and outcome.status != "skipped") and not (
            is_alone and check.cause == WRONG_NUMBERS
        )

    return all(map(is_repeated, failure.failed_checks))


def _judges_its_host(receipt: Receipt) -> bool:
    """Tell whether all that failed is the host's GPU, or its lack of one."""
    of_the_gpu = [it.id.startswith("gpu.") and it.origin == HOST for it in receipt.failed_checks]
    return receipt.lacked_gpu or (bool(of_the_gpu) and all(of_the_gpu))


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


def store_receipt(receipt: Receipt) -> None:
    """Store a receipt, and drop those that no longer count. It never takes the file of one that does."""
    stored, name = _stored(receipt.image_id), "+".join(receipt.architectures) or "no-gpu"
    standing = weigh(receipt.image_id, [*stored.values(), receipt], ()).standing
    if receipt in standing and receipt not in stored.values():
        path = _folder(receipt.image_id) / f"{name}.json"
        if receipt.status == "failed" or stored.get(path) in standing:
            path = path.with_name(f"{name}.{receipt.status}.{receipt.created:%Y%m%dT%H%M%S%f}.json")
        write_atomic(path, receipt.model_dump_json(indent=2))
        stored[path] = receipt
    for path, old in stored.items():
        if old not in standing:
            path.unlink(missing_ok=True)


def receipts_for(image_id: str) -> list[Receipt]:
    """List an image's receipts, oldest first. One made for another image never counts, wherever it lies."""
    return sorted(_stored(image_id).values(), key=lambda receipt: receipt.created)


def _stored(image_id: str) -> dict[Path, Receipt]:
    receipts = {}
    for path in sorted(_folder(image_id).glob("*.json")):
        try:
            receipts[path] = parse_receipt(data := path.read_bytes())
        except FileNotFoundError:
            continue
        except BadInput as error:
            if ".failed." in path.name or re.search(rb'"status":\s*"failed"', data):
                receipts[path] = _unreadable_failure(path, image_id, error)
            else:
                progress.warn(f"ignoring {path}: {error.message}")
    return {path: receipt for path, receipt in receipts.items() if receipt.image_id == image_id}


def _unreadable_failure(path: Path, image_id: str, error: BadInput) -> Receipt:
    """Stand in for a failure that is damaged or of a newer format, until a new run lifts it."""
    return Receipt(
        image_id=image_id,
        probe_version="",
        created=datetime.fromtimestamp(path.stat().st_mtime, UTC),
        status="failed",
        gpu="not-run",
        gpus=tuple(Gpu(name="a GPU", architecture=it) for it in re.findall(r"sm_\d{2,3}", path.name)),
        checks=(Check(id="probe.receipt", status="failed", summary=error.message, remedy=error.remedy),),
    )


def reusable_receipt(image_id: str, engine: Sandbox | None, devices: Devices | None = None) -> Receipt | None:
    """Return a passing receipt that probing again on this engine would only repeat."""
    proof = weigh(image_id, receipts_for(image_id), ())
    current = [receipt for receipt in proof.standing if receipt.probe_version == probe_version()]
    if not current or proof.failures:
        return None
    on_gpu = [receipt for receipt in current if receipt.gpu == "passed"]
    has_gpu = engine.has_gpu() if engine else bool(host_gpus())
    if has_gpu if devices is None else devices:
        proven = {architecture for receipt in on_gpu for architecture in receipt.architectures}
        present = {gpu.architecture for gpu in host_gpus()}
        # Where this host's GPUs are not the engine's, only a run can tell which it has.
        if not present or not present <= proven:
            return None
        on_gpu = [receipt for receipt in on_gpu if present & set(receipt.architectures)]
    return (on_gpu or current)[-1]


def _folder(image_id: str) -> Path:
    return Folder.RECEIPTS.path() / image_id.replace(":", "-").replace("/", "-")
