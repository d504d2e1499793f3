"""Runs one command in a Podman container."""

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from imgbuild.engine import process
from imgbuild.engine.failures import engine_error, start_failure
from imgbuild.engine.model import Outcome, Run
from imgbuild.files import atomic_file

_PODMAN_FAILED = 125


def run_container(
    podman: str, image: str, name: str, run: Run, options: Sequence[str], doing: str
) -> Outcome:
    create = [podman, "create", f"--name={name}", "--pull=never", "--no-healthcheck", *options]
    create += [f"--entrypoint={json.dumps(list(run.command))}"]
    create += ["--network=host"] if run.network else ["--network=none", "--http-proxy=false"]
    create += [f"--env={key}={value}" for key, value in run.env.items()]
    create += ["--read-only"] if run.read_only else []
    try:
        with process.uninterrupted():
            process.output(doing, [*create, image])
        if run.send:
            _send(podman, name, run.send, doing)
        outcome = _finish(podman, name, run)
        if outcome.status == _PODMAN_FAILED and "Error: unable to start container" in outcome.stderr:
            if failure := start_failure(outcome.stderr):
                return failure
            raise engine_error(doing, outcome.stderr)
        if run.receive and outcome.status == 0:
            with atomic_file(run.receive[1]) as tar:
                process.output(doing, [podman, "cp", f"{name}:{run.receive[0]}", "-"], stdout=tar)
        return outcome
    finally:
        _remove(podman, name)


def _send(podman: str, name: str, path: Path, doing: str) -> None:
    """Unpack a tar. Now and then Podman fails it, since its helper ends before the tar's padding."""
    for _ in range(3):
        with path.open("rb") as tar:
            result = process.attempt([podman, "cp", "--archive=false", "-", f"{name}:/"], stdin=tar)
        if "broken pipe" not in result.stderr:
            break
    if result.returncode:
        raise engine_error(doing, result.stderr or result.stdout)


def _finish(podman: str, name: str, run: Run) -> Outcome:
    start = [podman, "start", "--attach", "--sig-proxy=false", name]
    with process.child(start, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        started = time.monotonic()
        while not run.is_overdue(started):
            try:
                stdout, stderr = client.communicate(timeout=process.POLL)
                return Outcome(client.returncode, process.text(stdout), process.text(stderr))
            except subprocess.TimeoutExpired as running:
                if run.on_line and running.output:
                    run.on_line(process.text(running.output[-1000:]).rstrip().rpartition("\n")[2])
        # Removal, unlike a signal, also ends a container that has not started yet.
        _remove(podman, name)
        stdout, stderr = client.communicate()
    return Outcome(137, process.text(stdout), process.text(stderr), timed_out=True)


def _remove(podman: str, name: str) -> None:
    with process.uninterrupted():
        process.attempt([podman, "rm", "--force", "--time=0", "--volumes", name])
