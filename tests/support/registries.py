"""Real registries on loopback."""

import base64
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import trustme

from imgbuild.host.settings import read_settings
from imgbuild.oci import transfer
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Manifest, Repository
from support.debian import debian_program

USER, PASSWORD = "tester", "s3cret:pw"
_PASSWORD_HASH = "$2b$04$4lkFFt4QHIULTP0iblL05eMx4mLgqLEdPrgd91Z75iGbg.klUYdR."


@cache
def _program():
    return debian_program("docker-registry", "docker-registry")


@cache
def _stranger():
    return trustme.CA().cert_pem.bytes()


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Registry:
    """Debian's docker-registry. It predates the referrers API."""

    def __init__(self, folder, tls, password, env):
        self.folder, self.env = folder, env
        self.port = free_port()
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.ca = folder / "ca.crt" if tls else None
        self.log = folder / "log"
        self.process = None
        config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
            "http": {"addr": self.host, "secret": "tests"},
        }
        if tls:
            authority, pem = trustme.CA(), str(folder / "server.pem")
            authority.cert_pem.write_to_path(self.ca)
            certificate = authority.issue_cert("127.0.0.1", "localhost", "registry.test")
            certificate.private_key_and_cert_chain_pem.write_to_path(pem)
            config["http"]["tls"] = {"certificate": pem, "key": pem}
        if password:
            (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        (folder / "config.yml").write_text(json.dumps(config))

    def start(self):
        """Also starts a stopped registry again, with its port and its data."""
        with self.log.open("ab") as log:
            command = [_program(), "serve", self.folder / "config.yml"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env)
        while self.process.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        raise RuntimeError(self.log.read_text())

    def stop(self):
        """Kills it, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def tags(self, repository):
        """Each tag's digest, read from the disk, so that this works while the registry is down."""
        folder = self.folder / "data/docker/registry/v2/repositories" / repository / "_manifests/tags"
        return {link.parents[1].name: link.read_text() for link in folder.glob("*/current/link")}

    def blob_file(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def client_env(self, folder, password=PASSWORD):
        """Variables for a Docker configuration in `folder` that trusts this registry and is logged in."""
        (folder / "certs.d" / self.host).mkdir(parents=True, exist_ok=True)
        if self.ca:
            shutil.copy(self.ca, folder / "certs.d" / self.host)
        auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
        (folder / "config.json").write_text(json.dumps({"auths": {self.host: {"auth": auth}}}))
        return {"DOCKER_CONFIG": str(folder)}


@contextmanager
def running_registry(*, tls=False, password=False, parent=None, env=None):
    """An empty registry. With `tls`, `.ca` is its CA's file; with `password`, it wants USER and PASSWORD."""
    with tempfile.TemporaryDirectory(prefix="imgbuild-registry-", dir=parent) as folder:
        server = Registry(Path(folder), tls, password, env or {})
        try:
            server.start()
            yield server
        finally:
            server.stop()


def open_repository(name, *, push=False):
    """With no cache, so that every answer is the registry's."""
    return Repository(Reference.parse(str(name)), push=push, insecure=read_settings().insecure_hosts)


def push_image(store, image, name):
    """Push with no gate and no attachments, and return the manifest's digest."""
    reference = Reference.parse(str(name))
    with open_repository(name, push=True) as repository:
        transfer.upload_blobs(repository, store, [image.config, *(layer.blob for layer in image.layers)])
        manifest = Manifest(image.manifest.media_type, store.read(image.manifest))
        repository.put_manifest(manifest, reference.target)
    return manifest.digest


def pull_image(name, platform, store):
    with open_repository(name) as repository:
        return transfer.pull_image(repository, Reference.parse(name), platform, store)


def resolve_digest(name):
    with open_repository(name) as repository:
        return repository.find_digest(Reference.parse(name).target)


@pytest.fixture
def registry():
    with running_registry() as server:
        yield server


@pytest.fixture
def secure_registry():
    with running_registry(tls=True, password=True) as server:
        yield server


@pytest.fixture(scope="session")
def shared_registry():
    """For tests that leave it running. Take a repository of your own from `repository`."""
    # The registry syncs each file that it writes, which on a disk takes most of a test's time.
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 1 << 30
    # Its requests are small, and Go spends much of their time on idle threads and on collecting garbage.
    thrifty = {"GOMAXPROCS": "1", "GOGC": "800"}
    with running_registry(parent="/dev/shm" if roomy else None, env=thrifty) as server:
        yield server


@pytest.fixture
def repository():
    return f"tests/r{secrets.token_hex(4)}"


@pytest.fixture
def no_logins(tmp_path, monkeypatch):
    """Hides the user's own registry logins, and their CA bundle, which each new client would parse."""
    (tmp_path / "stranger.pem").write_bytes(_stranger())
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "stranger.pem"))
    for name in ("DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    for name in (
        "DOCKER_AUTH_CONFIG",
        "REGISTRY_AUTH_FILE",
        "REQUESTS_CA_BUNDLE",
        "CURL_CA_BUNDLE",
        "PIP_CERT",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("imgbuild.oci.session.PAUSES", (0.01,) * 6)
