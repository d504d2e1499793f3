"""The receipts in the cache: for each image, those that count."""

import re
from datetime import UTC, datetime
from pathlib import Path

from imgbuild import progress
from imgbuild.cache.folders import Folder
from imgbuild.engine.gpus import Devices
from imgbuild.engine.model import Sandbox
from imgbuild.errors import BadInput
from imgbuild.files import write_atomic
from imgbuild.probe.gate import weigh
from imgbuild.probe.host import host_gpus
from imgbuild.probe.model import Check, Gpu, Receipt, parse_receipt
from imgbuild.probe_program import probe_version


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
