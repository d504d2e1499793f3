"""Probes imgbuild's own images, and audits other people's."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

from imgbuild import progress
from imgbuild.engine.model import ImageInfo, Outcome, Sandbox
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.nvidia.record import STACK_FILE
from imgbuild.probe.answers import LOADER_ERROR, read_answer, requiring_gpu
from imgbuild.probe.imgbuild_check.results import is_hosts_fault
from imgbuild.probe.model import Receipt, Report
from imgbuild.probe.options import ProbeOptions
from imgbuild.probe.receipts import receipts_for, store_receipt
from imgbuild.probe.sites import Container, Site
from imgbuild.probe_program import PYTHON, TOO_OLD, probe_version

# What runc and crun say of a program whose dynamic loader the image lacks.
_NO_LOADER = re.compile(r"^exec \S+: no such file or directory|missing dynamic library\?", re.MULTILINE)


def probe_image(
    engine: Sandbox,
    reference: str,
    *,
    require_gpu: bool = False,
    name: str = "",
    options: ProbeOptions | None = None,
) -> Receipt:
    """Check an image that imgbuild made against its own record of its stack, and store the receipt.

    `name` is what to call it, where `reference` is an ID or a temporary tag.
    """
    options = options or ProbeOptions()
    site = Container(engine, _inspect(engine, reference), PYTHON, options, require_gpu)
    return probe_at(site, name or reference, require_gpu=require_gpu, options=options)


def probe_at(
    site: Site, name: str, *, require_gpu: bool = False, options: ProbeOptions | None = None
) -> Receipt:
    """Check the image that a site runs, and store a receipt for the ID that the site saw."""
    with progress.step(f"Probing {name}"):
        receipt = receipt_from(site, name, options or ProbeOptions())
    result = requiring_gpu(receipt) if require_gpu else receipt
    if receipt.status == "passed" or not result.lacked_gpu:
        # Without the demand for a GPU, which judges this host and not the image.
        store_receipt(receipt)
    return result


def receipt_from(site: Site, name: str, options: ProbeOptions) -> Receipt:
    outcome, image_id, no_hand_over, emulated = site.run(
        ["--stack", STACK_FILE, "--json", *options.arguments]
    )
    if _found_no_python(outcome):
        raise Refused(
            f"{PYTHON} does not start in {name}: {outcome.stderr.strip()[-500:]}",
            "Use `imgbuild audit` for an image that imgbuild did not build.",
        )
    bound = {
        "image_id": image_id,
        "probe_version": probe_version(),
        "created": datetime.now(UTC),
        "emulated": emulated,
    }
    receipt = Receipt.model_validate(read_answer(outcome, no_hand_over) | bound)
    if receipt.starved and (
        options.passed_before or any(it.status == "passed" for it in receipts_for(receipt.image_id))
    ):
        reasons = [*receipt.failed_checks, *(it for it in receipt.checks if is_hosts_fault(it.model_dump()))]
        raise SurroundingsError(
            f"{', '.join(receipt.starved)} ran out of time or memory here, or lacked disk or a GPU, "
            f"so there is no receipt for {name}\n" + "\n".join(f"  {it.summary}" for it in reasons),
            "Raise the limit with --timeout SECONDS, or give the container what it lacked.",
        )
    return receipt


def audit_image(
    engine: Sandbox, reference: str, *, require_gpu: bool = False, options: ProbeOptions | None = None
) -> Report:
    """Check any image that the engine has, with no lock and no network."""
    image, options = _inspect(engine, reference), options or ProbeOptions()
    with progress.step(f"Auditing {reference}"):
        for python in ("python3", "python", None):
            if python is None:
                progress.say("No Python 3.8 or newer is on the image's PATH; bringing one along")
            site = Container(engine, image, python, options, require_gpu)
            outcome, _, no_hand_over, _ = site.run(["--audit", "--json", *options.arguments])
            if not _found_no_python(outcome):
                break
    if _found_no_python(outcome):
        raise Refused(
            f"{reference} lacks a glibc that Python can start on: {outcome.stderr.strip()[-500:]}",
            "NVIDIA's libraries need glibc 2.17 or newer, as does the probe. Use a base such as Debian.",
        )
    answer = read_answer(outcome, no_hand_over)
    lines = _as_root(answer.get("dockerfile", []), image.config.get("User") or "")
    report = Report.model_validate(answer | {"image_id": image.id, "dockerfile": lines})
    return requiring_gpu(report) if require_gpu else report


def _found_no_python(outcome: Outcome) -> bool:
    """Tell whether the run failed for want of a Python.

    One that is there but lacks a library is a fault of the image, and gets a failed check.
    """
    not_run = outcome.status in (126, 127, TOO_OLD) or _NO_LOADER.search(outcome.stderr) is not None
    return not_run and not LOADER_ERROR.search(outcome.stderr)


def _inspect(engine: Sandbox, reference: str) -> ImageInfo:
    image = engine.inspect(reference)
    if image is None:
        pull = " ".join([*engine.cli(), "pull", reference])
        raise BadInput(
            f"{engine.describe()} has no image {reference}", f"Build it, or fetch it with `{pull}`."
        )
    return image


def _as_root(lines: Sequence[str], user: str) -> list[str]:
    if (
        user in ("", "root", "0")
        or not user.isprintable()
        or not any(line.startswith("RUN") for line in lines)
    ):
        return list(lines)
    return ["USER root", *lines, f"USER {user}"]
