"""The receipts in the cache: for each image, the latest from each set of GPU architectures."""

from pathlib import Path

from imgbuild import progress
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput
from imgbuild.files import write_atomic
from imgbuild.paths import cache_dir
from imgbuild.probe.host import host_gpus
from imgbuild.probe.model import Receipt, parse_receipt
from imgbuild.probe_program import probe_version


def store_receipt(receipt: Receipt) -> None:
    name = "+".join(receipt.architectures) or "no-gpu"
    folder = _folder(receipt.image_id)
    write_atomic(folder / f"{name}.json", receipt.model_dump_json(indent=2))
    # A run on a GPU repeats every check of a run without one, so it replaces that run's failure.
    if receipt.gpus and any(not r.gpus and r.status == "failed" for r in receipts_for(receipt.image_id)):
        (folder / "no-gpu.json").unlink(missing_ok=True)


def receipts_for(image_id: str) -> list[Receipt]:
    """Oldest first. One that was made for another image never counts, wherever its file lies."""
    receipts = []
    for path in sorted(_folder(image_id).glob("*.json")):
        try:
            receipts.append(parse_receipt(path.read_bytes()))
        except FileNotFoundError:
            continue
        except BadInput as error:
            progress.warn(f"ignoring {path}: {error.message}")
    return sorted((r for r in receipts if r.image_id == image_id), key=lambda receipt: receipt.created)


def reusable_receipt(image_id: str, engine: Engine) -> Receipt | None:
    """A passing receipt that probing again on this engine would only repeat."""
    current = [receipt for receipt in receipts_for(image_id) if receipt.probe_version == probe_version()]
    if not current or any(receipt.status != "passed" for receipt in current):
        return None
    on_gpu = [receipt for receipt in current if receipt.gpu == "passed"]
    if engine.has_gpu():
        proven = {architecture for receipt in on_gpu for architecture in receipt.architectures}
        present = {gpu.architecture for gpu in host_gpus()}
        # Where this host's GPUs are not the engine's, only a run can tell which it has.
        if not present or not present <= proven:
            return None
        on_gpu = [receipt for receipt in on_gpu if present & set(receipt.architectures)]
    return (on_gpu or current)[-1]


def _folder(image_id: str) -> Path:
    return cache_dir("receipts") / image_id.replace(":", "-").replace("/", "-")
