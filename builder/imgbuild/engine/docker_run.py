"""Runs one command in a Docker container."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import requests
from docker.errors import APIError
from docker.types import DeviceRequest

from imgbuild.engine import process
from imgbuild.engine.archive import CHUNK
from imgbuild.engine.attaching import SHARED_MEMORY
from imgbuild.engine.failures import start_failure
from imgbuild.engine.gpus import ALL, Devices, cdi_names
from imgbuild.engine.model import Outcome, Run
from imgbuild.engine.temporary import temporary_container
from imgbuild.files import atomic_file

_TURNS_A_LINE = 50


def run_container(api: Any, image: str, platform: str, run: Run, *, cdi: bool = False) -> Outcome:
    with ExitStack() as stack:
        if run.send and run.read_only:
            # Docker refuses to copy into a read-only root, so the files become a layer first.
            carrier = stack.enter_context(_container(api, image, platform, Run(run.command, send=run.send)))
            with process.uninterrupted():
                image = api.commit(carrier)["Id"]
                stack.callback(_quietly, api.remove_image, image, noprune=True)
        container = stack.enter_context(_container(api, image, platform, run, cdi))
        outcome = _finish(api, container, run)
        if run.receive and outcome.status == 0:
            with atomic_file(run.receive[1]) as tar:
                tar.writelines(api.get_archive(container, run.receive[0], CHUNK)[0])
        return outcome


def gpu_request(devices: Devices, cdi: bool) -> DeviceRequest:
    if cdi:
        return DeviceRequest(driver="cdi", device_ids=cdi_names(devices))
    if devices == ALL:
        return DeviceRequest(count=-1, capabilities=[["gpu"]])
    return DeviceRequest(device_ids=list(devices), capabilities=[["gpu"]])


@contextmanager
def _container(api: Any, image: str, platform: str, run: Run, cdi: bool = False) -> Iterator[str]:
    host = api.create_host_config(
        network_mode="host" if run.network else "none",
        read_only=run.read_only,
        tmpfs={"/tmp": "exec,mode=1777"} if run.read_only else None,
        device_requests=[gpu_request(run.devices, cdi)] if run.gpu else None,
        shm_size=SHARED_MEMORY if run.gpu else None,
        # The daemon's default driver may keep nothing that can be read back.
        log_config={"type": "json-file"},
    )
    with temporary_container("docker") as name, ExitStack() as stack:
        stack.callback(_quietly, api.remove_container, name, force=True, v=True)
        with process.uninterrupted():
            api.create_container(
                image,
                name=name,
                platform=platform,
                entrypoint=list(run.command),
                environment=dict(run.env),
                user=run.user,
                healthcheck={"test": ["NONE"]},
                host_config=host,
                use_config_proxy=run.network,
            )
        if run.send and not run.read_only:
            with run.send.open("rb") as tar:
                api.put_archive(name, "/", tar)
        yield name


def _finish(api: Any, container: str, run: Run) -> Outcome:
    try:
        api.start(container)
    except APIError as error:
        if outcome := start_failure(str(error.explanation)):
            return outcome
        raise
    started, ended, expired = time.monotonic(), threading.Event(), threading.Event()

    def watch() -> None:
        turns = itertools.count(1)
        while not run.is_overdue(started):
            if ended.wait(process.POLL):
                return
            if run.on_line and next(turns) % _TURNS_A_LINE == 0:
                with suppress(requests.RequestException):
                    lines = process.text(api.logs(container, stdout=True, stderr=False)).splitlines()
                    run.on_line(lines[-1] if lines else "")
        expired.set()
        _quietly(api.kill, container)

    try:
        threading.Thread(target=watch).start()
        status = api.wait(container)["StatusCode"]
    finally:
        ended.set()
    stdout = process.text(api.logs(container, stdout=True, stderr=False))
    stderr = process.text(api.logs(container, stdout=False, stderr=True))
    return Outcome(status, stdout, stderr, expired.is_set() and status != 0)


def _quietly(call: Any, *args: object, **options: object) -> None:
    """Run a clean-up, which must finish and must not hide the error that led to it."""
    with process.uninterrupted(), suppress(requests.RequestException):
        call(*args, **options)
