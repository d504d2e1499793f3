import io
import os
import re
import secrets
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path
from socket import create_server
from unittest import mock

import pytest

from imgbuild.engine.discovery import find_engine
from imgbuild.engine.embedded import PACKAGES
from imgbuild.engine.model import Build
from imgbuild.fetch.conda import conda_environment
from imgbuild.oci.store import Store
from support.engines import ENGINES, Running

PROGRAMS = ("sh", "bash", "cat", "chown", "id", "sleep", "stat")


class Maker:
    """Makes images in a store of its own, from a few of the host's programs."""

    def __init__(self, folder):
        self.store = Store(folder)
        programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS]
        libraries = set(re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True)))
        files = {f"bin/{Path(path).name}": Path(path).read_bytes() for path in programs}
        files |= {"etc/passwd": b"root:x:0:0::/:/bin/sh\n", "etc/group": b"root:x:0:\n"}
        self.shell = self.layer(files | {path[1:]: Path(path).read_bytes() for path in sorted(libraries)})

    @staticmethod
    def tar(files, owner=0):
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w") as tar:
            for name in sorted({str(parent) for path in files for parent in Path(path).parents[:-1]}):
                folder = tarfile.TarInfo(name)
                folder.type, folder.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(folder)
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size, member.mode, member.uid, member.gid = len(content), 0o755, owner, owner
                tar.addfile(member, io.BytesIO(content))
        return data.getvalue()

    def layer(self, files=None, owner=0):
        return self.store.put_tar([self.tar(files or {"unique": secrets.token_hex().encode()}, owner)])

    def image(self, *layers, **config):
        machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
        settings = {
            "os": "linux",
            "architecture": machine,
            "config": {"Env": ["PATH=/bin"], **config},
            "history": [{"created_by": "tests"}] * (1 + len(layers)),
        }
        return self.store.put_image(settings, [self.shell, *layers])


@pytest.fixture(scope="session")
def maker(tmp_path_factory):
    return Maker(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def podman_remote(podman):
    """Podman's remote client, as on macOS, with the embedded Podman as its server."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = Path(folder, "podman.sock")
        Path(folder, "podman").symlink_to(conda_environment("podman", PACKAGES) / "bin/podman-remote")
        env = {
            "IMGBUILD_ENGINE": "podman",
            "CONTAINER_HOST": f"unix://{socket}",
            "PATH": f"{folder}:{os.environ['PATH']}",
        }
        serve = [*podman.engine.cli(), "system", "service", "--time=0", env["CONTAINER_HOST"]]
        with subprocess.Popen(serve) as server:
            try:
                while server.poll() is None and not socket.exists():
                    time.sleep(0.02)
                with mock.patch.dict(os.environ, env):
                    engine = find_engine()
                yield Running(engine, env)
            finally:
                server.terminate()


@pytest.fixture(params=ENGINES)
def running(request, monkeypatch):
    running = request.getfixturevalue(request.param)
    for name, value in running.env.items():
        monkeypatch.setenv(name, value)
    return running


@pytest.fixture
def engine(running):
    return running.engine


@pytest.fixture
def new_tag(engine):
    tags = []

    def new_tag(repository="localhost/imgbuild-tests"):
        tags.append(f"{repository}/{secrets.token_hex(4)}:latest")
        return tags[-1]

    yield new_tag
    if tags:
        subprocess.run([*engine.cli(), "rmi", *tags], capture_output=True)


@pytest.fixture(scope="session")
def loaded_shells():
    return set()


@pytest.fixture
def shell(engine, maker, loaded_shells):
    """The tag of an image with a shell, an entrypoint, and a user who is not root."""
    tag = "localhost/imgbuild-tests/shell:latest"
    if engine not in loaded_shells:
        engine.load(maker.store, maker.image(User="1234:99", Entrypoint=["sh", "-c"], Cmd=["exit 9"]), tag)
        loaded_shells.add(engine)
    return tag


@pytest.fixture
def build(engine, shell, maker, new_tag, tmp_path):
    def build(steps, **options):
        context, tag = tmp_path / "a context", new_tag()
        context.mkdir(exist_ok=True)
        (context / "Dockerfile").write_text(f"FROM {shell}\nUSER 0\n{steps}\n")
        engine.build(Build(context, tag, maker.image().platform, **options))
        return tag

    return build


@pytest.fixture
def containers(engine):
    """Lists the engine's containers, those of Podman's builds included."""
    external = ["--external"] if engine.name == "podman" else []
    return lambda: subprocess.check_output([*engine.cli(), "ps", "-aq", *external], text=True).split()


@pytest.fixture
def listener():
    with create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server
