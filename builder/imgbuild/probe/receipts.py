"""The receipts in the cache: for each image, the latest from each set of GPU architectures."""

from pathlib import Path

from imgbuild import progress
from imgbuild.cache.folders import Folder
from imgbuild.engine.gpus import Devices
from imgbuild.engine.model import Sandbox
from imgbuild.errors import BadInput
from imgbuild.files import write_atomic
from imgbuild.probe.gate import weigh
from imgbuild.probe.host import host_gpus
from imgbuild.probe.model import Receipt, parse_receipt
from imgbuild.probe_program import probe_version


def store_receipt(receipt: Receipt) -> None:
    """Store a receipt, and drop a failure without a GPU that it lifts."""
    name = "+".join(receipt.architectures) or "no-gpu"
    folder = _folder(receipt.image_id)
    write_atomic(folder / f"{name}.json", receipt.model_dump_json(indent=2))
    stored = receipts_for(receipt.image_id)
    counted = weigh(receipt.image_id, stored, ()).standing
    if receipt.gpus and any(not it.gpus and it.status == "failed" and it not in counted for it in stored):
        (folder / "no-gpu.json").unlink(missing_ok=True)


def receipts_for(image_id: str) -> list[Receipt]:
    """List an image's receipts, oldest first. One made for another image never counts, wherever it lies."""
    receipts = []
    for path in sorted(_folder(image_id).glob("*.json")):
        try:
            receipts.append(parse_receipt(path.read_bytes()))
        except FileNotFoundError:
            continue
        except BadInput as error:
            progress.warn(f"ignoring {path}: {error.message}")
    return sorted((r for r in receipts if r.image_id == image_id), key=lambda receipt: receipt.created)


def reusable_receipt(image_id: str, engine: Sandbox | None, devices: Devices | None = None) -> Receipt | None:
    """Return a passing receipt that probing again on this engine would only repeat."""
    same_probe = [receipt for receipt in receipts_for(image_id) if receipt.probe_version == probe_version()]
    current = sorted(weigh(image_id, same_probe, ()).standing, key=lambda receipt: receipt.created)
    if not current or any(receipt.status != "passed" for receipt in current):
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
