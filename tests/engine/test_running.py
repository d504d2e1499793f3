import json
import os
import pty
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from imgbuild.context import Context
from imgbuild.engine.discovery import find_engine
from imgbuild.engine.jobs import remove_abandoned_tags
from imgbuild.engine.model import Run
from imgbuild.errors import SurroundingsError
from support.namespaces import eventually

pytestmark = pytest.mark.engine

PROGRAM = """
import signal, sys
from pathlib import Path
from imgbuild.engine import find_engine
from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.model import Build, Run
signal.signal(signal.SIGTERM, signal.default_int_handler)
engine = find_engine()
sys.exit({})
"""


def python(call):
    return [sys.executable, "-uc", PROGRAM.format(call)]


@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
def test_a_timeout_or_an_event_ends_the_container_and_keeps_its_output(engine, shell, containers):
    command, stop = ["sh", "-c", "echo begun; sleep 600"], threading.Event()
    outcome = engine.run(shell, Run(command, timeout=0))
    assert outcome.timed_out and outcome.status != 0
    assert containers() == []
    outcome = engine.run(shell, Run(command, stop=stop, on_line=lambda _: stop.set()))
    assert (outcome.timed_out, outcome.stdout) == (True, "begun\n")
    assert containers() == []


@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
def test_the_gpu_is_asked_for_in_the_engines_own_way(engine, shell, containers):
    if engine.has_gpu():
        assert engine.run(shell, Run(["sh", "-c", "test -e /dev/nvidiactl"], gpu=True)).status == 0
        return
    with pytest.raises(SurroundingsError, match="cannot give a container a GPU") as caught:
        engine.run(shell, Run(["sh", "-c", "true"], gpu=True))
    assert {"docker": "[[gpu]]", "podman": "nvidia.com/gpu=all"}[engine.name] in caught.value.message
    assert containers() == []


@pytest.mark.parametrize("running", ["podman", "docker_classic"], indirect=True)
def test_attach_forwards_input_and_status_through_the_entrypoint(shell):
    call = f"engine.attach({shell!r}, ['test ! -t 0 && cat; exit 5'], gpu=False, options=RunOptions())"
    result = subprocess.run(python(call), input="typed\n", capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (5, "typed\n"), result.stderr


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_attach_gives_a_terminal_if_there_is_one(shell):
    ours, theirs = pty.openpty()
    try:
        call = (
            f"engine.attach({shell!r}, ['test -t 0 && test -t 1 && exit 6'], gpu=False, options=RunOptions())"
        )
        assert subprocess.run(python(call), stdin=theirs, stdout=theirs).returncode == 6
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    ("running", "ending"),
    [
        *((name, signal.SIGINT) for name in ("podman", "docker_classic")),
        *((name, signal.SIGKILL) for name in ("podman", "docker_containerd")),
    ],
    indirect=["running"],
)
def test_an_interrupted_run_leaves_nothing(shell, containers, ending):
    seconds = str(secrets.randbelow(10**9) + 10**9)
    call = f"engine.run({shell!r}, Run(['sh', '-c', 'echo ready; sleep {seconds}; true'], on_line=print))"
    with subprocess.Popen(python(call), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"ready\n"
        eventually(lambda: is_sleeping(seconds))
        client.send_signal(ending)
        said = client.communicate()[1]
    if ending == signal.SIGKILL:
        eventually(lambda: containers() == [])
        remove_abandoned_tags(Context().engine_if_present)
    else:
        assert b"KeyboardInterrupt" in said
    assert containers() == [] and not is_sleeping(seconds)


def is_sleeping(seconds):
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_text(errors="replace") == f"sleep\0{seconds}\0":
                return True
    return False


@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
def test_an_interrupted_build_leaves_nothing(shell, maker, containers, listener, tmp_path):
    """The step's connection shows when it has started, and when its last process has gone."""
    script = f"exec 3<> /dev/tcp/127.0.0.1/{listener.getsockname()[1]}; sleep 600; true"
    (tmp_path / "Dockerfile").write_text(f'FROM {shell}\nRUN ["bash", "-c", "{script}"]\n')
    call = f"engine.build(Build(Path.cwd(), 'localhost/imgbuild-tests/never', {maker.image().platform!r}))"
    with subprocess.Popen(
        python(call), cwd=tmp_path, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as client:
        connection, _ = listener.accept()
        client.terminate()
        assert b"KeyboardInterrupt" in client.communicate()[1]
    with connection:
        connection.settimeout(20)
        assert connection.recv(1) == b""
    assert containers() == []


@pytest.mark.parametrize("running", ["docker_classic"], indirect=True)
def test_the_proxies_of_dockers_client_stay_out_of_a_container(shell, tmp_path, monkeypatch):
    proxies = {"default": {"httpsProxy": "http://someone:hunter2@127.0.0.1:9"}}
    (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert find_engine().run(shell, Run(["sh", "-c", "echo $https_proxy$HTTPS_PROXY"])).stdout == "\n"


@pytest.mark.parametrize(
    ("running", "trap", "signals", "status"),
    [
        ("podman", "exit 0", [signal.SIGINT], 0),
        ("docker_classic", "exit 7", [signal.SIGTERM], 7),
        ("podman", "echo no", [signal.SIGTERM, signal.SIGINT], 137),
        *((name, "exit 0", [signal.SIGKILL], -signal.SIGKILL) for name in ("podman", "docker_containerd")),
    ],
    indirect=["running"],
)
def test_a_stopped_container_gives_its_own_status_and_leaves_nothing(
    shell, containers, trap, signals, status
):
    script = f"trap '{trap}' INT TERM; echo ready; while :; do sleep 0.1; done"
    call = f"engine.attach({shell!r}, [{script!r}], gpu=False, options=RunOptions())"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(python(call), **streams, start_new_session=True) as client:
        for number in signals:
            assert client.stdout.readline() in (b"ready\n", b"no\n")
            os.killpg(client.pid, number)
        assert b"Traceback" not in client.communicate()[1]
    assert client.returncode == status
    eventually(lambda: containers() == [])
    remove_abandoned_tags(Context().engine_if_present)
