import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from imgbuild.engine import gpus
from imgbuild.engine.discovery import existing_engine, find_engine
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.model import Build
from imgbuild.errors import BadInput, SurroundingsError


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A PATH with no engine on it, and no variable that names one."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("flock", "mkdir", "rm"):
        (folder / name).symlink_to(shutil.which(name))
    for name in [name for name in os.environ if name.startswith(("DOCKER_", "CONTAINER_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "client"))
    return folder


@pytest.fixture
def use_context(docker_containerd, programs):
    """Puts Docker's client on PATH, without buildx, and points its current context at a host."""
    (programs / "docker").symlink_to(shutil.which("docker", path=docker_containerd.env["PATH"]))

    def use_context(host):
        subprocess.run(["docker", "context", "create", "chosen", "--docker", f"host={host}"], check=True)
        subprocess.run(["docker", "context", "use", "chosen"], check=True)

    return use_context


@pytest.mark.engine
def test_docker_is_found_and_builds_through_the_current_context(
    docker_containerd, use_context, maker, tmp_path
):
    use_context(docker_containerd.env["DOCKER_HOST"])
    engine = find_engine()
    (tmp_path / "client/cli-plugins").symlink_to(f"{docker_containerd.env['DOCKER_CONFIG']}/cli-plugins")
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
    engine.build(Build(tmp_path, "localhost/imgbuild-tests/context", maker.image().platform))
    assert docker_containerd.engine.inspect("localhost/imgbuild-tests/context")
    engine.remove("localhost/imgbuild-tests/context")


@pytest.mark.engine
def test_a_client_without_buildx_says_what_to_install(docker_containerd, use_context, tmp_path):
    use_context(docker_containerd.env["DOCKER_HOST"])
    # The client takes the first plug-in of a name, so this hides one that the host may have.
    (tmp_path / "client/cli-plugins").mkdir()
    (tmp_path / "client/cli-plugins/docker-buildx").touch()
    with pytest.raises(SurroundingsError, match="docker-buildx-plugin"):
        find_engine().build(Build(tmp_path, "localhost/imgbuild-tests/never", "linux/amd64"))


@pytest.mark.engine
def test_a_client_without_a_daemon_is_passed_over_unless_asked_for(use_context, tmp_path):
    use_context("unix:///nonexistent/docker.sock")
    assert find_engine().describe().endswith("(embedded)")
    with pytest.raises(
        SurroundingsError, match=r"no Docker daemon answers at unix:///nonexistent.*\nStart it"
    ):
        find_engine("docker")


@pytest.mark.engine
def test_no_engine_stands_in_for_the_daemon_in_docker_host(use_context, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nonexistent/docker.sock")
    with pytest.raises(SurroundingsError, match="no Docker daemon answers"):
        find_engine()


@pytest.mark.engine
def test_podman_behind_dockers_socket_is_not_taken_for_docker(podman_remote, use_context):
    use_context(podman_remote.env["CONTAINER_HOST"])
    with pytest.raises(SurroundingsError, match="Podman answers"):
        find_engine("docker")


def test_asking_for_a_docker_that_is_not_installed(programs):
    with pytest.raises(SurroundingsError, match="Install Docker"):
        find_engine("docker")


def test_an_unknown_engine_is_bad_usage(monkeypatch):
    monkeypatch.setenv("IMGBUILD_ENGINE", "lxc")
    with pytest.raises(BadInput, match="docker or podman"):
        find_engine()


def test_macos_is_told_what_to_install(programs, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SurroundingsError, match="Docker Desktop"):
        find_engine()


def test_nothing_is_installed_when_only_looking_or_offline(programs, empty_cache):
    assert existing_engine("") is None
    with pytest.raises(SurroundingsError, match="--offline"):
        find_engine(offline=True)


def test_a_path_that_overlay_cannot_take_is_refused(tmp_path):
    with pytest.raises(SurroundingsError, match="IMGBUILD_CACHE"):
        embedded_podman(tmp_path / "a:b")


@pytest.mark.engine
def test_the_embedded_podman_survives_a_reboot(podman):
    home = Path(podman.engine.cli()[0]).parents[1]
    (alive,) = home.glob("*/run/libpod/alive")
    alive.write_text("an earlier boot")
    shutil.rmtree(alive.parents[2] / "boot")
    subprocess.run([*podman.engine.cli(), "images"], check=True, capture_output=True)
    assert alive.read_text() != "an earlier boot"


CDI = {"etc/cdi/any.yaml": "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\n"}
DEVICE = {"dev/nvidia0": ""}
RUNTIME = {"Runtimes": {"runc": {}, "nvidia": {}}}


@pytest.fixture
def host(tmp_path, programs, monkeypatch):
    def host(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    gpus._warn_once.cache_clear()
    return host


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (DEVICE | CDI, True),
        (DEVICE | {"var/run/cdi/n.json": '{"kind":"nvidia.com/gpu"}'}, True),
        (DEVICE | {"etc/cdi/other.yaml": "kind: amd.com/gpu"}, False),
        (CDI, False),
    ],
)
def test_podman_needs_a_gpu_and_a_cdi_spec(host, files, expected):
    host(files)
    assert gpus.local_podman_has_gpu() is expected


@pytest.mark.parametrize(
    ("files", "info", "local", "expected"),
    [
        (DEVICE, RUNTIME, True, True),
        (DEVICE, {"DiscoveredDevices": [{"Source": "cdi", "ID": "nvidia.com/gpu=all"}]}, True, True),
        ({}, RUNTIME, True, False),
        ({}, RUNTIME, False, True),
        (DEVICE, {}, False, False),
    ],
)
def test_docker_needs_a_gpu_and_the_toolkit_on_the_daemons_host(host, files, info, local, expected):
    host(files)
    assert gpus.docker_has_gpu(info, local=local) is expected


def test_a_gpu_with_no_toolkit_gets_a_warning(host, capsys):
    host(DEVICE)
    assert not gpus.docker_has_gpu({}, local=True)
    assert "NVIDIA Container Toolkit" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["storage.conf", "bin/podman"])
def test_a_users_own_folder_called_podman_is_not_written_to(tmp_path, name):
    (tmp_path / "podman" / name).parent.mkdir(parents=True)
    (tmp_path / "podman" / name).write_text("mine")
    with pytest.raises(SurroundingsError, match="files that imgbuild did not write"):
        embedded_podman(tmp_path / "podman")
    assert [path.read_text() for path in tmp_path.glob("podman/**/*") if path.is_file()] == ["mine"]
