"""A real SSH server, with a real engine behind it that has no GPU."""

import json
import os
import signal
import subprocess

import pytest

from support.cli import COMMAND, imgbuild
from support.namespaces import eventually
from support.registries import running_registry
from support.ssh import running_sshd

pytestmark = pytest.mark.engine

ON = "--on=ssh://gpu-host"


@pytest.fixture(
    scope="module", params=["podman", pytest.param("docker_containerd", marks=pytest.mark.extended)]
)
def running(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def caller(running, tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("ssh"), running.env) as env:
        yield env


@pytest.fixture(scope="module")
def server():
    with running_registry() as server:
        yield server


@pytest.fixture(scope="module")
def staged(built, server):
    return built("publish", "proven", "--stage", f"--to={server.host}/gpu").stdout.strip()


def containers(running):
    listing = [*running.engine.cli(), "ps", "--all", "--quiet", "--filter=name=imgbuild-probe"]
    return subprocess.check_output(listing, env=os.environ | running.env)


def test_a_failed_hand_over_is_not_run_with_its_reason(caller, staged, running, server):
    before = server.tags("gpu")
    done = imgbuild("probe", staged, ON, "--json", env=caller)
    receipt = json.loads(done.stdout)
    assert (receipt["status"], receipt["gpu"], receipt["site"]) == ("passed", "not-run", "ssh")
    assert receipt["checks"][-1]["summary"] == "the engine cannot give a container a GPU"
    assert ("Going on without a GPU" in done.stderr, "gpu-host" in done.stdout) == (True, False)
    assert (server.tags("gpu") != before, containers(running)) == (True, b"")


@pytest.mark.extended
def test_a_service_is_probed_there(caller, built, serving, server):
    staged = built("publish", "serving", "--stage", f"--to={server.host}/gpu").stdout.strip()
    serving(imgbuild("probe", staged, ON, "--json", env=caller).stdout)


def test_what_fails_attaches_nothing(caller, staged, running, server):
    before = server.tags("gpu")
    assert (
        "cannot give a container a GPU"
        in imgbuild("probe", staged, ON, "--require-gpu", env=caller, status=3).stderr
    )
    said = imgbuild("probe", staged, "--on=ssh://gpu-host:1", env=caller, status=3).stderr
    assert "the connection to gpu-host failed" in said
    assert (server.tags("gpu"), containers(running)) == (before, b"")


@pytest.mark.extended
def test_ctrl_c_leaves_no_container(caller, built, running, server):
    built.spec("busy", "probes: {busy: 'test -e /.imgbuild-probe || sleep 600'}")
    built("build", "busy")
    staged = built("publish", "busy", "--stage", f"--to={server.host}/busy").stdout.strip()
    before, command = server.tags("busy"), [*COMMAND, "probe", staged, ON, "--gpus=none", "--rm"]
    with subprocess.Popen(command, env=os.environ | caller) as process:
        eventually(lambda: containers(running) or process.poll() is not None)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, server.tags("busy"), containers(running)) == (130, before, b"")
