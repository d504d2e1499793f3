"""A user's own project: the edit loop, `run`'s options, and children that a Dockerfile builds."""

import json
import os
import socket
import subprocess
import time
import urllib.request

import pytest

from imgbuild.build.pipeline import Options, build_image
from imgbuild.engine.docker import Docker
from imgbuild.engine.jobs import temporary_tag
from imgbuild.engine.model import Build
from imgbuild.oci.reference import Reference
from imgbuild.oci.referrers import list_referrers, read_artifact
from imgbuild.oci.repository import Repository, read_images
from imgbuild.publish.attachments import SBOM
from imgbuild.spec.loading import load_spec
from support.cli import COMMAND
from support.images import Project
from support.sources import write_tree
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

APP = "user: app\nworkdir: /srv/app\ncopy: {..: .}\n"


def test_an_edit_starts_no_container_and_gets_no_old_receipt(project):
    write_tree(project.folder, {"pkg/main.py": "print(1)", ".env": "SECRET", ".dockerignore": ".env\nimages"})
    write_tree(
        project.folder, {".git/HEAD": "", ".netrc": "machine example.com login me password x7Gq92mzPl"}
    )
    project.spec("app", APP)
    first = json.loads(project("build", "app", "--json").stdout)
    (project.folder / "pkg/main.py").write_text("print(2)")
    result = project("build", "app", "--no-probe", "--json")
    assert [it for it in ("Wiring", "Preparing", "Running") if it in result.stderr] == []
    assert result.stderr.count("version history: .git, .netrc. ") == 1
    assert (json.loads(result.stdout)["checks"], first["status"]) == ([], "passed")
    assert (
        project.shell("app", "python pkg/main.py; touch pkg/new new; ls -A") == "2\n.dockerignore\nnew\npkg\n"
    )


def test_run_takes_dockers_options(small_image, tmp_path):
    (tmp_path / "vars").write_text("# comment\nA=from file\nB=lost\n")
    script = 'echo "$A,$B,$C,$(id -u),$PWD" > /out/facts; df --output=size -BM /dev/shm | tail -1'
    options = [
        "-v",
        f"{tmp_path}/out:/out",
        "--env-file",
        tmp_path / "vars",
        "-e",
        "B=b c",
        "-e",
        "C",
        "-w",
        "/tmp",
    ]
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(0o777)
    result = small_image.project(
        "run", "small", *options, "--user", "4321", "--", "sh", "-c", script, env={"C": "own"}
    )
    assert ((tmp_path / "out/facts").read_text(), result.stdout.strip()) == (
        "from file,b c,own,4321,/tmp\n",
        "16384M",
    )
    assert (
        "--shm-size is 'lots'" in small_image.project("run", "small", "--shm-size", "lots", status=2).stderr
    )


def test_run_publishes_a_port(small_image):
    with socket.create_server(("", 0)) as one, socket.create_server(("", 0)) as other:
        outer, inner = one.getsockname()[1], other.getsockname()[1]
    serve = (
        f"import http.server as h; h.HTTPServer(('', {inner}), h.SimpleHTTPRequestHandler).handle_request()"
    )
    command = [*COMMAND, "run", "small", "-p", f"127.0.0.1:{outer}:{inner}", "--", "python", "-c", serve]
    env = {**os.environ, **small_image.project.environment()}
    opener, page = urllib.request.build_opener(urllib.request.ProxyHandler({})), b""
    with subprocess.Popen(
        command, cwd=small_image.project.folder, env=env, stdin=subprocess.DEVNULL
    ) as process:
        while not page and process.poll() is None:
            try:
                page = opener.open(f"http://127.0.0.1:{outer}/opt/imgbuild/stack.json").read()
            except OSError:
                time.sleep(0.1)
    assert json.loads(page)["name"] == "small"


def test_a_child_goes_through_the_gate_with_an_sbom_of_its_own(project, small_image, registry, tmp_path):
    wheel, to = make_wheel(tmp_path / "child", "added"), ["--to", f"{registry.host}/gpu"]
    steps = (
        f"COPY {wheel.name} /\nRUN pip install --no-index /{wheel.name} && cp /bin/true /usr/local/bin/server"
    )
    engine = project.running.engine
    project.folder.mkdir()
    with temporary_tag(engine) as good, temporary_tag(engine) as bad:
        for tag, lines in (
            (good, steps),
            (bad, "RUN rm /opt/venv/lib/python/site-packages/nvidia/*/lib/*.so.12"),
        ):
            (tmp_path / "child/Dockerfile").write_text(f"FROM {small_image.tag}\n{lines}\n")
            engine.build(Build(tmp_path / "child", tag, "linux/amd64", network=False))
        assert (
            "a probe failed"
            in project("publish", "svc", "--image", bad, *to, "--allow-no-gpu", status=1).stderr
        )
        assert "no GPU pass" in project("publish", "svc", "--image", good, *to, status=1).stderr
        project("publish", "svc", "--image", good, *to, "--allow-no-gpu")
    project("verify", f"{registry.host}/gpu:svc")

    with Repository(Reference.parse(f"{registry.host}/gpu")) as repository:
        [published] = read_images(repository, repository.require_manifest("svc"))
        subject = published.manifest
        referrer = dict(list_referrers(repository, subject))[SBOM]
        sbom = json.loads(read_artifact(repository, subject, referrer).data)
    assert sbom["metadata"]["component"]["name"] == "svc"
    assert "added" in [it["name"] for it in sbom["components"]]
    assert [it["name"] for it in sbom["components"] if it["type"] == "file"] == ["/usr/local/bin/server"]


@pytest.mark.extended
def test_a_run_step_does_not_save_the_whole_image(docker_containerd, small_image, tmp_path, monkeypatch):
    monkeypatch.setattr(Docker, "_saved", lambda *_: pytest.fail("the whole image was asked for"))
    project = Project(tmp_path, docker_containerd)
    spec = load_spec(project.spec("stepped", "user: made\ncopy: {.: /srv/own}\nrun: [useradd made]"))
    build_image(spec, docker_containerd.engine, Options(probe=False))
    assert project.shell("stepped", "stat -c %U /srv/own /srv/own/stepped.yaml") == "made\nmade\n"
