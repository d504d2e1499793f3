"""docs/development.md as it is printed, on a small parent, with the real Compose and dev container CLI."""

import json
import os
import shlex
import shutil
import subprocess

import httpx
import pytest

from imgbuild.fetch.conda import conda_environment
from support.cli import COMMAND, ROOT
from support.docs import blocks
from support.fronts import Reply, front
from support.images import Project

pytestmark = [pytest.mark.engine, pytest.mark.extended, pytest.mark.timeout(1200)]

PAGE = ROOT / "docs/development.md"
# The tests' daemon has no bridge, and its host no GPU.
OVERRIDE = "services: {lab: {network_mode: host, ports: !reset [], gpus: !reset null}}"
NOTEBOOK = {
    "nbformat": 4,
    "nbformat_minor": 4,
    "metadata": {},
    "cells": [
        {
            "cell_type": "code",
            "metadata": {},
            "outputs": [],
            "execution_count": None,
            "source": "import ctypes; ctypes.CDLL('libcudart.so.12'); print(6 * 7)",
        }
    ],
}
EXECUTE = ["jupyter", "execute", "--inplace", "trial.ipynb"]


@pytest.fixture
def workspace(docker_containerd, small_image, tmp_path):
    project = Project(tmp_path / "project", docker_containerd)
    project.spec("cu121-cudnn8-torch2.3")
    project.spec("dev", blocks(PAGE, "yaml")[0])
    (project.folder / "trial.ipynb").write_text(json.dumps(NOTEBOOK))
    return project


def test_compose_serves_jupyter_as_the_hosts_user(workspace):
    compose = conda_environment("compose", ["docker-compose"]) / "bin/docker-compose"
    (workspace.folder / "compose.yaml").write_text(blocks(PAGE, "yaml")[1])
    (workspace.folder / "compose.override.yaml").write_text(OVERRIDE)
    for path in (workspace.folder, workspace.folder / "trial.ipynb"):
        os.chown(path, 4321, 4321)
    checks = {
        it["id"]: it["status"] for it in json.loads(workspace("build", "dev", "--json").stdout)["checks"]
    }
    assert checks["service.starts"] == "passed"
    env = {**os.environ, **workspace.environment(), "OWNER": "4321:4321", "JUPYTER_TOKEN": "sesame"}

    def run(*words):
        subprocess.run([compose, *words], cwd=workspace.folder, env=env, check=True)

    try:
        run("up", "--wait")
        with httpx.Client(base_url="http://127.0.0.1:8888/api", trust_env=False) as client:
            assert client.get("/contents").status_code == 403
            made = client.post("/contents", json={"type": "notebook"}, params={"token": "sesame"}).json()
        assert (workspace.folder / made["name"]).stat().st_uid == 4321
        run("exec", "-T", "lab", *EXECUTE)
        assert "42" in (workspace.folder / "trial.ipynb").read_text()
    finally:
        run("down")


def test_the_dev_container_builds_the_image_and_runs_a_notebook(workspace, tmp_path):
    node = conda_environment("node", ["nodejs"]) / "bin"
    env = {**os.environ, **workspace.environment()}
    env["PATH"] = os.pathsep.join([str(node), env["PATH"]])
    subprocess.run(["npm", "install", "--prefix", tmp_path, "@devcontainers/cli"], env=env, check=True)
    node_bin, docker = tmp_path / "node_modules/.bin", shutil.which("docker", path=env["PATH"])
    # The CLI builds a layer that gives the user the host's ID, and there is no bridge for that either.
    no_bridge = f'[ "$1" != build ] || {{ shift; set -- build --network=none "$@"; }}; exec {docker} "$@"'
    for name, script in (("imgbuild", f'exec {shlex.join(COMMAND)} "$@"'), ("no-bridge", no_bridge)):
        (node_bin / name).write_text(f"#!/bin/sh\n{script}")
        (node_bin / name).chmod(0o755)
    settings = json.loads(blocks(PAGE, "json")[0])
    settings["runArgs"].append("--network=host")
    (workspace.folder / ".devcontainer").mkdir()
    (workspace.folder / ".devcontainer/devcontainer.json").write_text(json.dumps(settings))
    (workspace.folder / "trial.ipynb").chmod(0o666)
    workspace("fetch", "dev")

    with front(None, lambda request: Reply(403)) as proxy:
        env |= dict.fromkeys(("http_proxy", "https_proxy"), f"http://{proxy.host}")
        env["PATH"] = os.pathsep.join([str(node_bin), env["PATH"]])

        def run(command, *words):
            words = [
                "devcontainer",
                command,
                "--docker-path=no-bridge",
                "--workspace-folder",
                workspace.folder,
                *words,
            ]
            return subprocess.check_output(words, env=env, text=True)

        container = json.loads(run("up").splitlines()[-1])["containerId"]
        try:
            assert run("exec", "sh", "-c", "id -un; command -v python").split() == [
                "dev",
                "/opt/venv/bin/python",
            ]
            run("exec", *EXECUTE)
            assert "42" in (workspace.folder / "trial.ipynb").read_text()
        finally:
            subprocess.run([*workspace.running.engine.cli(), "rm", "--force", container], env=env, check=True)
