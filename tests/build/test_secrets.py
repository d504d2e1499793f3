"""A password for an index reaches a step, and nothing that outlasts the build."""

import base64
import gzip
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from imgbuild.oci.store import Store
from support.cli import COMMAND
from support.indexes import USER, Handler, serve_index
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

PASSWORD = "index-pass-4f9c1"
SPELLINGS = (PASSWORD.encode(), base64.b64encode(f"{USER}:{PASSWORD}".encode()))


@pytest.fixture
def private(project, tmp_path, monkeypatch):
    """An index whose answers ask pip to cache them, under the login."""
    answer = Handler.answer
    cached = {"Vary": "Authorization", "Cache-Control": "max-age=600"}

    def cacheable(handler, status, body=b"", headers=None):
        return answer(
            handler, status, body, {**(headers or {}), **cached, "Date": handler.date_time_string()}
        )

    monkeypatch.setattr(Handler, "answer", cacheable)
    with serve_index(tmp_path / "index", password=PASSWORD) as index:
        make_wheel(index.folder, "acme-private")
        project.env = {"PIP_EXTRA_INDEX_URL": index.login_url, "PIP_TRUSTED_HOST": "127.0.0.1"}
        yield index


def holders(*folders):
    """The files with the password in clear. Those of the engine's images are in the store too."""
    skipped = [f"--exclude-dir={name}" for name in ("blobs", "overlay", "tools", "downloads", "conda")]
    found = subprocess.run(["grep", "-rlFs", *skipped, PASSWORD, *folders], capture_output=True, text=True)
    return found.stdout.split()


def test_pip_keeps_no_cache_in_a_step(project, private):
    project.spec("installs", "run: [pip install acme-private]")
    image = project.build("installs")
    tars = [gzip.decompress(Store().path(layer.blob.digest).read_bytes()) for layer in image.layers[-4:]]
    assert any(b"acme_private-1.0.dist-info" in tar for tar in tars)
    assert not any(secret in tar for tar in tars for secret in (*SPELLINGS, b"root/.cache/pip"))


def test_an_image_that_holds_the_password_gets_no_tag(project, private):
    project.spec("leaks", "run: ['base64 $PIP_CONFIG_FILE > /opt/saved', rm /opt/saved]")
    said = project("build", "leaks", status=1).stderr
    assert "is in /opt/saved; the image was dropped" in said
    assert PASSWORD not in said
    tag = "localhost/imgbuild/leaks:latest"
    assert (Store().get(tag), project.running.engine.inspect(tag)) == (None, None)


def test_a_copied_file_that_holds_the_password_gets_no_tag_either(project, private):
    project.spec("copies", "copy: {pip.conf: /srv/}").with_name("pip.conf").write_text(private.login_url)
    assert "is in /srv/pip.conf; the image was dropped" in project("build", "copies", status=1).stderr


def test_prune_removes_all_that_a_killed_build_left_and_no_password_rests(project, private, shared_cache):
    (podman,) = project.running.engine.cli()
    storage = Path(podman).parents[1]

    def state():
        listings = (["ps", "--all", "--external", "--quiet"], ["images", "--all", "--quiet"])
        mounts = [line for line in Path("/proc/mounts").read_text().splitlines() if "/merged" in line]
        return (
            *(set(subprocess.check_output([podman, *listing]).split()) for listing in listings),
            [line for line in mounts if str(storage) in line],
            sorted(path for folder in ("tmp", "stages") for path in shared_cache.glob(f"{folder}/*")),
        )

    project.spec("killed", "run: [touch /first, 'pip download acme-private -d /tmp && sleep 600']")
    project("prune", "--older-than", "52w")
    before = state()
    env = {**os.environ, **project.environment()}
    project("lock", "killed")
    private.intercept = lambda handler: reached.set()
    reached = threading.Event()
    with subprocess.Popen([*COMMAND, "build", "killed"], cwd=project.folder, env=env) as build:
        while not reached.wait(0.1):
            assert build.poll() is None
        assert holders(shared_cache, storage) == []
        build.send_signal(signal.SIGKILL)
    project("prune", "--older-than", "52w")
    assert state() == before
    assert (
        holders(
            *Path("/dev/shm").glob("imgbuild-scratch-*"),
            *Path("/var/tmp").glob("imgbuild-scratch-*"),
            shared_cache,
        )
        == []
    )
