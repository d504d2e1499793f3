"""Checks a model's files, and has its library load it with no network."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from typing import Any, Iterator, Mapping

from imgbuild.check.host_faults import NEEDS_A_DRIVER, origin_of
from imgbuild.check.importing import strictest
from imgbuild.check.inventory import Inventory
from imgbuild.check.process import ProcessRunner, without_network
from imgbuild.check.results import FAILED, NO_DRIVER, PASSED, SKIPPED, WARNING, Check, Finding, conclude

MODELS_FILE = "/opt/imgbuild/models.json"


def image_models(inventory: Inventory) -> list[dict[str, Any]]:
    if not (inventory.stack and inventory.in_image and os.path.isfile(MODELS_FILE)):
        return []
    with open(MODELS_FILE, "rb") as stream:
        return list(json.load(stream))


def check_model(inventory: Inventory, runner: ProcessRunner, model: Mapping[str, Any]) -> Check:
    check_id, count = f"model.{model['name']}", len(model["files"])
    remedy = "Keep `copy`, `setup` and `run` from changing a model's files."
    if faults := [Finding(it, remedy) for it in _changed_files(model)]:
        return conclude(check_id, faults, "")
    whole = f"its {count} files are the locked ones" if count > 1 else "it is the locked file"
    answer = strictest(inventory, runner).worker("models:load", model["name"], env=without_network())
    if not answer.error:
        return Check(check_id, PASSED, f"{whole}, and {answer.value}")
    if "trust_remote_code" in answer.message and not model["trust_remote_code"]:
        allow = f"If you trust it, in the spec:\n  models: {{{model['name']}: {{trust_remote_code: true}}}}"
        return Check(
            check_id, WARNING, f"{whole}, but it was not loaded, since that runs its own code", allow
        )
    if NEEDS_A_DRIVER.search(answer.error) and not os.path.exists("/dev/nvidiactl"):
        return Check(
            check_id, SKIPPED, f"{whole}, but it needs a GPU to load: {answer.error}", cause=NO_DRIVER
        )
    remedy = (
        "If a file is lacking, add it to `include`; if another model, to `models`. "
        "Otherwise add the package that it asks for, or a newer release of its library."
    )
    summary = f"it does not load without a network: {answer.error}"
    return Check(
        check_id, FAILED, summary, remedy, answer.output, origin=origin_of(answer.error, answer.status)
    )


def _changed_files(model: Mapping[str, Any]) -> Iterator[str]:
    for name, (size, sha256) in model["files"].items():
        path = os.path.join(model["folder"], name)
        if not os.path.isfile(path):
            yield f"{path} is missing"
        elif os.path.getsize(path) != size or _sha256(path) != sha256:
            yield f"{path} is not the locked file"
        elif not os.stat(path).st_mode & stat.S_IROTH:
            yield f"not every user can read {path}"


def _sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        for chunk in iter(lambda: stream.read(1 << 20), b""):
            digest.update(chunk)
    return digest.hexdigest()
