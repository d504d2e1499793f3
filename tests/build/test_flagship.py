"""cu121-cudnn8-runtime for real: built once, in an empty folder."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from imgbuild.engine.failures import StepFailed
from imgbuild.engine.jobs import temporary_tag
from imgbuild.engine.model import Build, Run
from imgbuild.probe.images import probe_image
from support.cli import ROOT
from support.engines import run_read_only
from support.images import Project

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

NAME = "cu121-cudnn8-runtime"
TAG = f"localhost/imgbuild/{NAME}:latest"
SITE = "/opt/venv/lib/python/site-packages"

LOAD_BY_NAME = """
import ctypes
parts = [f"libcudnn_{part}_{use}.so.8" for part in ("ops", "cnn", "adv") for use in ("infer", "train")]
for name in [*parts, "libcublas.so.12", "libnvrtc.so"]:
    ctypes.CDLL(name)
print(ctypes.CDLL("libcudnn.so.8").cudnnGetVersion())
"""

# Reports the peak memory of imgbuild's own process. getrusage would count that of pytest, which forked it.
MEASURED = r"""
import atexit, re, sys
peak = lambda: re.findall(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[0]
atexit.register(lambda: print(peak(), file=sys.stderr))
from imgbuild.cli import main
main()
"""


@dataclass
class Flagship:
    engine: object
    stdout: str
    stderr: str

    def shell(self, script, **options):
        outcome = self.engine.run(TAG, Run(["sh", "-ec", script], **options))
        assert outcome.status == 0, outcome.stderr
        return outcome.stdout


@pytest.fixture(scope="module")
def flagship(podman, small_image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    env = {**os.environ, **podman.env}
    command = [sys.executable, "-c", MEASURED, "build", NAME]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(folder.iterdir())
    yield Flagship(podman.engine, result.stdout, result.stderr)
    podman.engine.remove(TAG)


def test_the_build_ends_with_what_a_user_needs(flagship):
    for words in (
        TAG,
        "GB compressed",
        "CUDA 12.1.1",
        "cuDNN 8.9.2.26",
        "did not run",
        f"imgbuild run {NAME}",
    ):
        assert words in flagship.stdout


def test_memory_does_not_grow_with_the_image(flagship):
    assert int(flagship.stderr.split()[-1]) * 1024 < 300e6


@pytest.mark.parametrize("user", ["0", "54321:54321"])
def test_every_library_loads_by_name_with_no_environment(flagship, user):
    command = ["env", "-i", "/opt/venv/bin/python", "-c", LOAD_BY_NAME]
    outcome = run_read_only(flagship.engine, TAG, command, user)
    assert (outcome.stdout, outcome.stderr) == ("8902\n", "")


def test_the_environment_tells_build_scripts_the_versions(flagship):
    env = dict(line.split("=", 1) for line in flagship.shell("env").splitlines())
    assert env["CUDA_VERSION"] == "12.1.1"
    assert env["NV_CUDNN_VERSION"] == "8.9.2.26"
    assert env["NV_CUDA_CUDART_VERSION"] == "12.1.105"
    assert env["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
    flagship.shell('cd "$CUDA_HOME"; test -f lib64/libcudnn.so; test -f include/cudnn.h')


def test_the_labels_are_read_from_the_binaries(flagship):
    labels = flagship.engine.inspect(TAG).config["Labels"]
    assert (labels["imgbuild.cudnn"], labels["imgbuild.base.source"]) == ("8.9.2.26", "bootstrap")
    assert {"sm_70", "sm_86", "sm_90"} <= set(labels["imgbuild.gpus"].split(","))


def test_the_image_holds_little_but_its_wheels(flagship):
    total, wheels = (int(flagship.shell(f"du -sxb {path}").split()[0]) for path in ("/", f"{SITE}/nvidia"))
    assert wheels > 2.9e9
    assert total - wheels < 250e6
    leftovers = "-name '*.whl' -o -name '*.deb' -o -name '*_Packages*' -o -name .cache -o -name pkgcache.bin"
    assert flagship.shell(f"find / -xdev {leftovers}") == ""
    assert "setuptools" not in flagship.shell("pip list")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (f"rm {SITE}/nvidia/cudnn/lib/libcudnn_cnn_infer.so.8", "libcudnn_cnn_infer.so.8"),
        ("rm /etc/ld.so.conf.d/imgbuild.conf && ldconfig", "ld.so.conf.d"),
    ],
)
def test_a_planted_fault_fails_the_probe(flagship, tmp_path, fault, cause):
    (tmp_path / "Dockerfile").write_text(f"FROM {TAG}\nRUN {fault}\n")
    with temporary_tag(flagship.engine) as tag:
        flagship.engine.build(Build(tmp_path, tag, "linux/amd64", cache=False))
        receipt = probe_image(flagship.engine, tag)
    failed = [check for check in receipt.checks if check.status == "failed"]
    assert receipt.status == "failed"
    assert any(cause in check.summary + check.remedy for check in failed)
    assert all(check.remedy for check in failed)


def test_the_child_example_builds_and_a_child_that_breaks_the_stack_does_not(flagship, tmp_path):
    shutil.copytree(ROOT / "examples/child", tmp_path, dirs_exist_ok=True)
    secrets = {"ca": Path(os.environ["SSL_CERT_FILE"])} if "SSL_CERT_FILE" in os.environ else {}
    dockerfile = tmp_path / "Dockerfile"
    with temporary_tag(flagship.engine) as tag:
        flagship.engine.build(Build(tmp_path, tag, "linux/amd64", secrets=secrets, cache=False))
        assert flagship.engine.run(tag, Run(["python", "/app/main.py"])).stdout == "cuDNN 8.9.2\n"

        dockerfile.write_text(f"FROM {tag}\nRUN pip uninstall -y nvidia-cublas-cu12\nRUN imgbuild-check\n")
        with pytest.raises(StepFailed, match="cublas"):
            flagship.engine.build(Build(tmp_path, tag, "linux/amd64", cache=False))


def test_the_company_example_runs_as_its_user_and_trusts_its_ca(flagship, podman, tmp_path):
    project = Project(shutil.copytree(ROOT / "examples/company-base", tmp_path / "acme"), podman)
    result = json.loads(project("build", "acme-base", "--json").stdout)
    try:
        assert result["status"] == "passed"
        assert any("company-ca" in check["id"] and check["status"] == "passed" for check in result["checks"])
        assert project.shell("acme-base", "id -un; pwd; touch here") == "app\n/srv/app\n"
        parent, fork = (flagship.engine.inspect(tag).diff_ids for tag in (TAG, result["image"]))
        assert fork[: len(parent) - 1] == parent[:-1]
    finally:
        flagship.engine.remove(result["image"])
