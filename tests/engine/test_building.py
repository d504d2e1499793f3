import subprocess

import pytest

from imgbuild.engine.failures import build_error
from imgbuild.errors import SurroundingsError


@pytest.mark.engine
@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
def test_a_step_reaches_the_hosts_loopback_only_with_network(build, listener):
    step = f'RUN ["bash", "-c", "echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"]'
    with pytest.raises(SurroundingsError, match="This build had no network"):
        build(step, network=False)
    build(step)
    with listener.accept()[0] as connection:
        assert connection.recv(5) == b"hello"


@pytest.mark.engine
@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_a_full_disk_is_not_the_steps_fault(build):
    with pytest.raises(SurroundingsError, match="the disk is full"):
        build("RUN cat /bin/sh > /dev/full")


def test_the_cause_at_the_end_of_a_long_line_counts_and_is_shown():
    line = f"Error: committing container for step {{Env:[{'A=b ' * 400}]}}: write /x: no space left on device"
    error = build_error("app", line, network=True)
    assert (error.exit_code, error.message.endswith("no space left on device")) == (3, True)


@pytest.mark.engine
@pytest.mark.parametrize("running", ["docker_classic"], indirect=True)
def test_steps_are_cached_unless_asked_otherwise(engine, build):
    step = "RUN cat /proc/sys/kernel/random/uuid > /uuid"
    first, again, fresh = (engine.inspect(build(step, cache=cache)).diff_ids for cache in (True, True, False))
    assert first == again != fresh


@pytest.mark.engine
@pytest.mark.parametrize("running", ["docker_containerd"], indirect=True)
def test_dockers_own_builder_is_used_whichever_the_user_chose(engine, build, monkeypatch):
    monkeypatch.setenv("BUILDX_BUILDER", "one-that-sees-no-images")
    assert engine.inspect(build("LABEL a=b")).config["Labels"] == {"a": "b"}


@pytest.mark.engine
@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_the_embedded_podman_builds_with_no_options(engine, shell, new_tag, listener, tmp_path):
    step = f'RUN ["bash", "-c", "echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"]'
    (tmp_path / "Dockerfile").write_text(f"FROM {shell}\n{step}\n")
    subprocess.run(["podman", "build", "-q", "-t", tag := new_tag(), tmp_path], check=True)
    assert engine.inspect(tag)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("E: You don't have enough free space in /var/cache/apt/archives/.", "the disk is full"),
        ("  Temporary failure resolving 'mirror.example'", "the network failed"),
        ("exec /bin/sh: exec format error", "architecture"),
        ("SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed: self-signed", "not trusted"),
    ],
)
def test_faults_of_the_surroundings_exit_3(line, cause):
    error = build_error("app", f"STEP 2/2: RUN install\n{line}\nexit status 100\n", network=True)
    assert (error.exit_code, cause in error.reason, error.reason in error.message) == (3, True, True)


@pytest.mark.parametrize(
    "line",
    [
        "E: Unable to locate package ffmpegg",
        'runc run failed: unable to start container: exec: "nope": executable file not found in $PATH',
    ],
)
def test_faults_of_the_dockerfile_exit_1(line):
    assert build_error("app", line, network=True).exit_code == 1
