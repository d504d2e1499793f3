"""Starts the image's own command, waits until it is healthy, tries it, and stops it.

What to try comes with the program, in a parcel: see image/parcel.py.
"""

from __future__ import annotations

import io
import json
import os
import pkgutil
import re
import signal
import subprocess
import tempfile
import time
import zipfile
from contextlib import suppress
from typing import IO, Any, Callable, Mapping, NamedTuple

from imgbuild.check.compilers import check_spec_probe
from imgbuild.check.host_faults import AS_ITS_USER, NEEDS_A_DRIVER, NOT_PERMITTED, origin_of
from imgbuild.check.inventory import Inventory
from imgbuild.check.process import ProcessRunner, ending, last_lines, without_network
from imgbuild.check.results import FAILED, NO_DRIVER, PASSED, SKIPPED, WARNING, Check

_DOCKERS_DEFAULT = 30_000
"""Of a health check's interval and timeout, in milliseconds."""
_LEAST_WAIT = 30
_GRACE = 30
"""The seconds that Kubernetes allows between SIGTERM and SIGKILL."""
_STARTS, _STOPS = "service.starts", "service.stops"
_FOR_THE_START = (
    "Check `cmd` and `healthcheck`. It runs as the image's user, offline, so weights belong in `models`. "
    "If it only needs longer, raise the health check's `start_period`."
)


class Parcel(NamedTuple):
    folder: str | None = None
    """Where the spec's probes run, if they have files of their own."""
    service: Mapping[str, Any] | None = None


def open_parcel(scratch: str | None) -> Parcel | None:
    """Unpack the probes' files into a folder that also shows all that the working folder holds."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(pkgutil.get_data("imgbuild", "parcel.zip") or b""))
    except OSError:
        return None
    service = json.loads(archive.read("service.json"))
    service = service and {**service, **json.loads(archive.read("start.json"))}
    members = [it for it in archive.infolist() if it.filename.startswith("files/")]
    if not members:
        return Parcel(None, service)
    top = tempfile.mkdtemp(dir=scratch)
    for member in members:
        os.chmod(archive.extract(member, top), member.external_attr >> 16 & 0o755)
    _show(os.getcwd(), f"{top}/files")
    return Parcel(f"{top}/files", service)


def _show(source: str, folder: str) -> None:
    for name in os.listdir(source) if os.path.isdir(source) and os.access(source, os.R_OK) else ():
        if os.path.isdir(f"{folder}/{name}"):
            _show(os.path.join(source, name), f"{folder}/{name}")
        elif not os.path.lexists(f"{folder}/{name}"):
            os.symlink(os.path.join(source, name), f"{folder}/{name}")


def check_service(
    inventory: Inventory, runner: ProcessRunner, parcel: Parcel, wanted: Callable[[str], bool]
) -> list[Check]:
    service = parcel.service or {}
    probes = {name: it for name, it in service.get("probes", ()) if wanted(f"service.{name}")}
    if not (service and (probes or wanted(_STARTS) or wanted(_STOPS))):
        return []
    with tempfile.TemporaryFile("a+b", dir=runner.scratch) as log:
        try:
            server = _Server(inventory, runner, service, log)
        except OSError as error:
            return [Check(_STARTS, FAILED, f"the image's command does not start: {error}", _FOR_THE_START)]
        try:
            checks = [server.starts()]
            if checks[0].status != PASSED:
                return checks
            for name, command in probes.items():
                check = check_spec_probe(inventory, runner, f"service.{name}", command, parcel.folder)
                checks.append(server.with_log(check) if check.status == FAILED else check)
            return [*checks, server.stops()] if wanted(_STOPS) else checks
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()


class _Server:
    def __init__(
        self, inventory: Inventory, runner: ProcessRunner, service: Mapping[str, Any], log: IO[bytes]
    ) -> None:
        self._inventory, self._runner, self._service, self._log = inventory, runner, service, log
        self._started = time.monotonic()
        self.process = subprocess.Popen(
            service["command"] or ["true"],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **without_network()},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def starts(self) -> Check:
        """Wait for as long as an engine would before it calls the container unhealthy."""
        service, (kind, *words) = self._service, self._service["check"]
        wait = service.get("start_period", 0) + (service["retries"] or 3) * service.get(
            "interval", _DOCKERS_DEFAULT
        )
        deadline = self._started + max(_LEAST_WAIT, wait / 1000, self._runner.patience)
        asking = self._runner.within(service.get("timeout", _DOCKERS_DEFAULT) / 1000)
        while True:
            time.sleep(0.2)
            health = asking.command(["/bin/sh", "-c", *words] if kind == "CMD-SHELL" else words)
            seconds, status = time.monotonic() - self._started, self.process.poll()
            if status is not None:
                summary = f"the image's command {ending(status)} before it was healthy"
                return self.with_log(Check(_STARTS, FAILED, summary, _FOR_THE_START))
            if health.status == 0:
                return Check(_STARTS, PASSED, f"the image's command is healthy after {seconds:.1f} s")
            if health.status in (126, 127) or time.monotonic() > deadline:
                summary = f"it is not healthy after {seconds:.0f} s: the check {ending(health.status)}"
                return self.with_log(
                    Check(_STARTS, FAILED, summary, _FOR_THE_START, last_lines(health.output))
                )

    def stops(self) -> Check:
        if (status := self.process.poll()) is not None:
            summary = f"the image's command {ending(status)} before it was asked to stop"
            return self.with_log(
                Check(_STOPS, FAILED, summary, "It must stay in the foreground, and serve on.")
            )
        name = str(self._service["signal"] or "TERM").upper()
        sent = signal.Signals(int(name)) if name.isdigit() else signal.Signals[re.sub("^(SIG)?", "SIG", name)]
        with open(f"/proc/{self.process.pid}/status", "rb") as stream:
            is_caught = int(stream.read().partition(b"SigCgt:")[2].split()[0], 16) >> (sent - 1) & 1
        program, asked = os.path.basename(os.path.realpath(f"/proc/{self.process.pid}/exe")), time.monotonic()
        self.process.send_signal(sent)
        try:
            status = self.process.wait(limit := min(_GRACE, self._runner.timeout))
        except subprocess.TimeoutExpired:
            summary = f"it still runs {limit:.0f} s after {sent.name}, when a cluster would kill it"
            return self.with_log(
                Check(_STOPS, FAILED, summary, f"Have it finish its work and exit on {sent.name}.")
            )
        if status == -sent and not is_caught:
            # Only because it is not process 1 here, which gets no signal that it has no handler for.
            if program in ("sh", "dash", "bash"):
                summary = f"a shell is the container's first process, and does not pass {sent.name} on"
                remedy = "Start the server with `exec`, or give `cmd` as its own words."
                return self.with_log(Check(_STOPS, FAILED, summary, remedy))
            summary = f"it has no handler for {sent.name}, so a container's stop waits, and then kills it"
            return Check(_STOPS, WARNING, summary, "Add one, or use a server such as uvicorn or gunicorn.")
        if status not in (0, -sent, 128 + sent):
            return self.with_log(
                Check(_STOPS, WARNING, f"on {sent.name} it {ending(status)}", "See its log.")
            )
        return Check(_STOPS, PASSED, f"it ends {time.monotonic() - asked:.1f} s after {sent.name}")

    def with_log(self, check: Check) -> Check:
        """Add the server's log, and see by its last error whether the fault is the host's."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 20_000))
        log = last_lines(self._log.read().decode(errors="replace"))
        error = next(
            (it for it in reversed(log.split("\n")) if re.match(r"[\w.]*(Error|Exception): ", it)), ""
        )
        if NEEDS_A_DRIVER.search(error) and not os.path.exists("/dev/nvidiactl"):
            return Check(check.id, SKIPPED, f"the server needs a GPU: {error}", cause=NO_DRIVER)
        if self._inventory.as_stranger and NOT_PERMITTED.search(error):
            return Check(check.id, SKIPPED, error, AS_ITS_USER)
        own = "\n".join(check.output.split("\n")[-6:])
        output = f"{own}\nThe server's log:\n{log or '(empty)'}".strip()
        return check._replace(output=output, origin=origin_of(error, self.process.poll() or 0))
