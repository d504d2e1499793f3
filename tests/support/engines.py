"""Real container engines: the embedded Podman, and Docker with each of its two image stores.

Each is a context manager that keeps its data in a new folder and removes it afterwards, and a fixture.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from imgbuild.engine.discovery import find_engine
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.model import Engine
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.host import process
from support.debian import debian_packages

ENGINES = ["podman", "docker_classic", "docker_containerd"]
on_podman_first = pytest.mark.parametrize(
    "any_engine",
    ["podman", *(pytest.param(it, marks=pytest.mark.extended) for it in ENGINES[1:])],
    indirect=True,
)
"""For behaviour that rests on the engines' contract. Only the extended tests repeat it on Docker."""

# With mounts and processes in namespaces of its own, a daemon leaves neither behind, and several can run
# at once. The fresh /run takes the sockets that it puts in fixed places. Everything in the namespace
# ends when the daemon does, or when standard input closes, as it does even if the tests are killed.
_ISOLATED = [
    *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"),
    """
    resolver=$(readlink -m /etc/resolv.conf) servers=$(cat /etc/resolv.conf)
    mount -t tmpfs run /run
    [ -e "$resolver" ] || { mkdir -p "${resolver%/*}"; echo "$servers" > "$resolver"; }
    trap exit USR1
    { "$@" || true; kill -USR1 $$; } &
    read -r never
    """,
    "sh",
]


@dataclass(frozen=True)
class Running:
    engine: Engine
    env: dict[str, str]
    """Makes imgbuild, and the engine's own command line, use this engine."""


@contextmanager
def running_podman(folder: Path):
    """The embedded Podman with its storage in `folder`. Other processes find it on PATH, as `podman`."""
    engine = embedded_podman(folder)
    (program,) = engine.cli()
    try:
        yield Running(engine, {"IMGBUILD_ENGINE": "podman", "PATH": _path(Path(program).parent)})
    finally:
        subprocess.run([program, "rm", "--all", "--force", "--time=0"], capture_output=True)
        if os.geteuid() != 0:
            # Files may belong to subordinate IDs, and a process holds the user namespace open.
            subprocess.run(
                [program, "unshare", "rm", "-rf", folder / "rootless" / "storage"], capture_output=True
            )
            subprocess.run([program, "system", "migrate"], capture_output=True)
        remove_storage(folder)


def running_docker_classic(folder: Path):
    """Docker 20.10, with the classic image store."""
    root = debian_packages(["docker.io", "containerd", "libdevmapper1.02.1", "pigz"], "bookworm")
    return _running_docker(folder, root, {"deprecated-key-path": str(folder / "key.json")})


def running_docker_containerd(folder: Path):
    """Docker 26.1, with the containerd image store."""
    root = debian_packages(["docker.io", "containerd", "pigz"], "trixie")
    return _running_docker(folder, root, {"features": {"containerd-snapshotter": True}})


@contextmanager
def _running_docker(folder, root, settings):
    tools = conda_environment("docker", ["docker-cli", "docker-buildx", "runc"])
    plugins = folder / "client" / "cli-plugins"
    plugins.mkdir(parents=True)
    (plugins / "docker-buildx").symlink_to(tools / "bin" / "docker-buildx")
    (folder / "bin").mkdir()
    (folder / "bin" / "docker").symlink_to(tools / "bin" / "docker")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="dockerd-", dir="/tmp") as sockets:
        env = {
            "IMGBUILD_ENGINE": "docker",
            "DOCKER_HOST": f"unix://{sockets}/docker.sock",
            "DOCKER_CONFIG": str(folder / "client"),
            "PATH": _path(folder / "bin"),
        }
        settings = {
            **settings,
            "hosts": [env["DOCKER_HOST"]],
            "data-root": str(folder / "data"),
            "iptables": False,
            "ip-forward": False,
            "bridge": "none",
            "userland-proxy": False,
        }
        (folder / "daemon.json").write_text(json.dumps(settings))
        libraries = os.pathsep.join(map(str, root.glob("**/lib/*-linux-gnu")))
        with (folder / "daemon.log").open("wb") as log:
            daemon = subprocess.Popen(
                [*_ISOLATED, root / "usr/sbin/dockerd", "--config-file", folder / "daemon.json"],
                env={"PATH": _path(root / "usr/bin", tools / "bin"), "LD_LIBRARY_PATH": libraries},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            yield Running(_connect(daemon, env, folder / "daemon.log"), env)
        finally:
            daemon.communicate()
            remove_storage(folder)


def _connect(daemon, env, log):
    deadline = time.monotonic() + 120
    while daemon.poll() is None and time.monotonic() < deadline:
        try:
            with mock.patch.dict(os.environ, env):
                return find_engine("docker")
        except SurroundingsError:
            time.sleep(0.1)
    raise RuntimeError(f"dockerd did not start:\n{log.read_text()[-3000:]}")


def _path(*folders):
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def remove_storage(folder):
    """Unmount what an engine left mounted in `folder`, and delete it."""
    mounts = [
        line.split()[4].replace("\\040", " ")
        for line in Path("/proc/self/mountinfo").read_text().splitlines()
    ]
    for mount in sorted(mounts, reverse=True):
        if Path(mount).is_relative_to(folder.resolve()):
            subprocess.run(["umount", "--lazy", mount], check=True)
    shutil.rmtree(folder, ignore_errors=True)


def run_read_only(engine, reference, command, user):
    """Run a command on a read-only root, as a cluster would, with only /tmp to write to."""
    options = ["--rm", "--pull=never", "--network=none", "--read-only", "--tmpfs=/tmp", f"--user={user}"]
    return process.run([*engine.cli(), "run", *options, "--entrypoint=", reference, *command])


def require_root():
    if os.geteuid() != 0:
        pytest.skip("starting a Docker daemon or changing user needs root")


@pytest.fixture(scope="session")
def podman(shared_cache, tmp_path_factory):
    with running_podman(tmp_path_factory.mktemp("podman")) as running:
        yield running


@pytest.fixture(scope="session")
def docker_classic(shared_cache, tmp_path_factory):
    require_root()
    with running_docker_classic(tmp_path_factory.mktemp("docker")) as running:
        yield running


@pytest.fixture(scope="session")
def docker_containerd(shared_cache, tmp_path_factory):
    require_root()
    with running_docker_containerd(tmp_path_factory.mktemp("docker")) as running:
        yield running


@pytest.fixture(scope="session", params=ENGINES)
def any_engine(request):
    return request.getfixturevalue(request.param)
