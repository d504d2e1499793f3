"""Runs the checks in a container. The program is always the host's copy: an image's could say anything."""

import io
import re
import tarfile
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from imgbuild import progress
from imgbuild.engine.model import Engine, ImageInfo, Outcome, Run
from imgbuild.errors import BadInput, Refused
from imgbuild.nvidia.record import STACK_FILE
from imgbuild.probe.answers import LOADER_ERROR, read_answer, requiring_gpu
from imgbuild.probe.interpreter import add_interpreter
from imgbuild.probe.model import Receipt, Report
from imgbuild.probe.receipts import store_receipt
from imgbuild.probe_program import PYTHON, TOO_OLD, probe_version, program
from imgbuild.scratch import scratch_dir

_FOLDER = ".imgbuild-probe"
_PROGRAM = f"/{_FOLDER}/imgbuild-check"
# What runc and crun say of a program whose dynamic loader the image lacks.
_NO_LOADER = re.compile(r"^exec \S+: no such file or directory|missing dynamic library\?", re.MULTILINE)
_TIME_LIMIT = 3600
"""For the whole run; each check has a much shorter limit of its own."""


def probe_image(engine: Engine, reference: str, *, require_gpu: bool = False, name: str = "") -> Receipt:
    """Check an image that imgbuild made against its own record of its stack, and store the receipt.

    `name` is what to call it, where `reference` is an ID or a temporary tag.
    """
    image, name = _inspect(engine, reference), name or reference
    with progress.step(f"Probing {name}"):
        outcome = _run(engine, image, [PYTHON, _PROGRAM, "--stack", STACK_FILE])
    if _found_no_python(outcome):
        raise Refused(
            f"{PYTHON} does not start in {name}: {outcome.stderr.strip()[-500:]}",
            "Use `imgbuild audit` for an image that imgbuild did not build.",
        )
    bound = {"image_id": image.id, "probe_version": probe_version(), "created": datetime.now(UTC)}
    receipt = Receipt.model_validate(_answer(outcome) | bound)
    # Stored before the demand for a GPU is applied, which judges this host and not the image.
    store_receipt(receipt)
    return requiring_gpu(receipt) if require_gpu else receipt


def audit_image(engine: Engine, reference: str, *, require_gpu: bool = False) -> Report:
    """Check any image that the engine has, with no lock and no network."""
    image = _inspect(engine, reference)
    with progress.step(f"Auditing {reference}"):
        for python in ("python3", "python"):
            outcome = _run(engine, image, [python, _PROGRAM, "--audit"])
            if not _found_no_python(outcome):
                break
        else:
            progress.say("No Python 3.8 or newer is on the image's PATH; bringing one along")
            outcome = _run(engine, image, ["-E", "-s", _PROGRAM, "--audit", "--guest"], bring_python=True)
    if _found_no_python(outcome):
        raise Refused(
            f"{reference} lacks a glibc that Python can start on: {outcome.stderr.strip()[-500:]}",
            "NVIDIA's libraries need glibc 2.17 or newer, as does the probe. Use a base such as Debian.",
        )
    answer = _answer(outcome)
    lines = _as_root(answer.get("dockerfile", []), image.config.get("User") or "")
    report = Report.model_validate(answer | {"image_id": image.id, "dockerfile": lines})
    return requiring_gpu(report) if require_gpu else report


def _found_no_python(outcome: Outcome) -> bool:
    """One that is there but lacks a library is a fault of the image, and gets a failed check."""
    not_run = outcome.status in (126, 127, TOO_OLD) or _NO_LOADER.search(outcome.stderr) is not None
    return not_run and not LOADER_ERROR.search(outcome.stderr)


def _inspect(engine: Engine, reference: str) -> ImageInfo:
    image = engine.inspect(reference)
    if image is None:
        pull = " ".join([*engine.cli(), "pull", reference])
        raise BadInput(
            f"{engine.describe()} has no image {reference}", f"Build it, or fetch it with `{pull}`."
        )
    return image


def _run(engine: Engine, image: ImageInfo, command: list[str], *, bring_python: bool = False) -> Outcome:
    with scratch_dir() as scratch:
        bundle = scratch / "probe.tar"
        with tarfile.open(bundle, "w") as tar:
            _add_program(tar)
            if bring_python:
                command = [add_interpreter(tar, f"{_FOLDER}/python", image.platform), *command]
        run = Run([*command, "--json"], send=bundle, gpu=engine.has_gpu(), timeout=_TIME_LIMIT)
        return engine.run(image.handle, run)


def _add_program(tar: tarfile.TarFile) -> None:
    folder, file = tarfile.TarInfo(_FOLDER), tarfile.TarInfo(_PROGRAM.lstrip("/"))
    folder.type, folder.mode = tarfile.DIRTYPE, 0o755
    file.size, file.mode = len(program()), 0o644
    tar.addfile(folder)
    tar.addfile(file, io.BytesIO(program()))


def _answer(outcome: Outcome) -> dict[str, Any]:
    return read_answer(None if outcome.timed_out else outcome.status, outcome.stdout, outcome.stderr)


def _as_root(lines: Sequence[str], user: str) -> list[str]:
    if (
        user in ("", "root", "0")
        or not user.isprintable()
        or not any(line.startswith("RUN") for line in lines)
    ):
        return list(lines)
    return ["USER root", *lines, f"USER {user}"]
