"""Probes imgbuild's own images, and audits other people's.

The program that runs is always the host's copy: an image's could say anything.
"""

import re
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple, Protocol, TypeVar

from imgbuild.check.nvidia import STACK_FILE
from imgbuild.engine.failures import NoNetwork
from imgbuild.engine.gpus import HIDDEN, Devices
from imgbuild.engine.jobs import no_emulator
from imgbuild.engine.model import ImageInfo, Run, Sandbox
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.platforms import own_platform
from imgbuild.host.process import Outcome
from imgbuild.image.parcel import parcel_of
from imgbuild.image.program import PYTHON, TOO_OLD, probe_version, program_for
from imgbuild.oci.store import Store
from imgbuild.oci.tars import TarEntry, file_entry, header, tree_entries, write_tar
from imgbuild.probe.gate import receipts_for, store_receipt
from imgbuild.probe.model import (
    LOADER_ERROR,
    Diagnosis,
    ProbeOptions,
    Receipt,
    read_answer,
    requiring_gpu,
)

_VERSION = "3.12"
_UNUSED = {"__pycache__", "ensurepip", "idlelib", "lib2to3", "pydoc_data", "site-packages", "test", "tkinter"}
"""The Python that `audit` brings along, and what it goes without."""
_T = TypeVar("_T")
_FOLDER = ".imgbuild-probe"
_PROGRAM = f"/{_FOLDER}/imgbuild-check"
_GUEST = f"{_FOLDER}/python"
# What runc and crun say of a program whose dynamic loader the image lacks.
_NO_LOADER = re.compile(r"^exec \S+: no such file or directory|missing dynamic library\?", re.MULTILINE)


class SiteRun(NamedTuple):
    outcome: Outcome
    image_id: str
    """The image that the site really ran."""
    no_hand_over: SurroundingsError | None = None
    """Why it ran without the GPUs that were asked for."""
    emulated: bool = False


class Site(Protocol):
    def run(self, arguments: Sequence[str]) -> SiteRun:
        """Run imgbuild-check with these arguments."""


@dataclass(frozen=True)
class _OnEngine:
    engine: Sandbox
    image: ImageInfo
    python: str | None
    """None brings one along."""
    options: ProbeOptions
    require_gpu: bool
    user: str | None = None
    parcel: bytes = b""

    def run(self, arguments: Sequence[str]) -> SiteRun:
        files = [_folder_entry(_FOLDER), file_entry(_PROGRAM, program_for(self.parcel, self.image.config))]
        if self.python:
            command = [self.python, _PROGRAM, *arguments]
        else:
            files += _guest_python(self.image.platform)
            command = [f"/{_GUEST}/bin/python{_VERSION}", "-E", "-s", _PROGRAM, *arguments, "--guest"]
        with scratch_dir() as scratch:
            write_tar(scratch / "probe.tar", files)

            def start(devices: Devices) -> Outcome:
                run = Run(
                    command, user=self.user, send=scratch / "probe.tar", timeout=self.options.time_limit
                )
                run = replace(run, gpu=True, devices=devices) if devices else replace(run, env=HIDDEN)
                return self.engine.run(self.image.handle, run)

            outcome, error = with_gpus_if_possible(
                start, self.options.devices_of(self.engine), self.require_gpu
            )
        emulated = self.image.platform != self.engine.native_platform()
        if (
            emulated
            and outcome.status
            and not outcome.stdout
            and "exec format error" in outcome.stderr.lower()
        ):
            raise no_emulator(self.image.platform, self.engine.describe())
        return SiteRun(outcome, self.image.id, error, emulated)


def with_gpus_if_possible(
    start: Callable[[Devices], _T], devices: Devices, require_gpu: bool
) -> tuple[_T, SurroundingsError | None]:
    """Start a container, and if that fails with GPUs, again without them."""
    try:
        return start(devices), None
    except SurroundingsError as error:
        if require_gpu or not devices or isinstance(error, NoNetwork):
            raise
        progress.warn(f"{error}\nGoing on without a GPU. `--gpus none` skips the attempt.")
        return start(()), error


def _guest_python(image_platform: str) -> Iterator[TarEntry]:
    """Describe a relocatable Python that any user can run, for an image that has none."""
    if sys.platform != "linux" or image_platform != own_platform():
        raise SurroundingsError(
            f"this host cannot supply a Python for a {image_platform} image that has none",
            f"Audit it on a {image_platform} host, or add python3 to a copy of the image.",
        )
    prefix = conda_environment("audit-python", [f"python {_VERSION}.*"])
    # Of its libraries only libffi goes along: its zlib or libstdc++ would hide that the image lacks them.
    libffi = [f"lib/{path.name}" for path in sorted(prefix.glob("lib/libffi.so.*"))]
    yield from map(_folder_entry, (_GUEST, f"{_GUEST}/bin", f"{_GUEST}/lib"))
    for name in (f"bin/python{_VERSION}", f"lib/python{_VERSION}", *libffi):
        for member, content in tree_entries(prefix / name, f"{_GUEST}/{name}", _UNUSED):
            member.mode = 0o755
            yield member, content


def _folder_entry(name: str) -> TarEntry:
    return header(name, kind=tarfile.DIRTYPE, mode=0o755), ()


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
    image = _inspect(engine, reference)
    site = _OnEngine(engine, image, PYTHON, options, require_gpu, parcel=_parcel(image, name or reference))
    with progress.step(f"Probing {name or reference}"):
        receipt = _for_any_user(receipt_from(site, name or reference, options), site)
        return recorded(receipt, require_gpu, options)


def _parcel(image: ImageInfo, name: str) -> bytes:
    blob = parcel_of(image.labels)
    if blob and not Store().has(blob):
        raise SurroundingsError(
            f"the service's checks and the `probe_files` of {name} are not in the cache",
            "Build its spec, or `imgbuild pull` it. For a child image, do that for its parent.",
        )
    return Store().read(blob) if blob else b""


def _for_any_user(receipt: Receipt, site: _OnEngine) -> Receipt:
    """Run the imports, compilers and models under an unknown ID too, which takes a start as root."""
    ids = tuple(
        it.id
        for it in receipt.checks
        if it.id.startswith(("import.", "compile.", "model.")) and it.status == "passed"
    )
    if (
        not ids
        or receipt.status == "failed"
        or (site.image.config.get("User") or "0").split(":")[0] in ("0", "root")
    ):
        return receipt
    options = replace(site.options, devices=(), only=ids)
    again = receipt_from(
        replace(site, options=options, require_gpu=False, user="0:0"), site.image.id, options
    )
    worse = {it.id: it for it in again.checks if it.status in ("failed", "warning")}
    checks = (*(worse.pop(it.id, it) for it in receipt.checks), *worse.values())
    return receipt.model_copy(update={"status": again.status, "checks": checks})


def recorded(receipt: Receipt, require_gpu: bool, options: ProbeOptions) -> Receipt:
    """Store a receipt, and return the result to show."""
    result = requiring_gpu(receipt) if require_gpu else receipt
    if not options.only and (receipt.status == "passed" or not result.lacked_gpu):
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
        reasons = [*receipt.failed_checks, *(it for it in receipt.checks if it.is_hosts_fault)]
        raise SurroundingsError(
            f"{', '.join(receipt.starved)} ran out of time or memory here, or lacked disk or a GPU, "
            f"so there is no receipt for {name}\n" + "\n".join(f"  {it.summary}" for it in reasons),
            "Raise the limit with --timeout SECONDS, or give the container what it lacked.",
        )
    return receipt


def audit_image(
    engine: Sandbox, reference: str, *, require_gpu: bool = False, options: ProbeOptions | None = None
) -> Diagnosis:
    """Check any image that the engine has, with no lock and no network."""
    image, options = _inspect(engine, reference), options or ProbeOptions()
    with progress.step(f"Auditing {reference}"):
        for python in ("python3", "python", None):
            if python is None:
                progress.say("No Python 3.8 or newer is on the image's PATH; bringing one along")
            site = _OnEngine(engine, image, python, options, require_gpu)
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
    report = Diagnosis.model_validate(answer | {"image_id": image.id, "dockerfile": lines})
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
