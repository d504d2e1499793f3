"""A real Slurm with Apptainer. Its node has no GPU, so the honest result there is "not-run"."""

import json
import os
import signal
import socket
from dataclasses import replace

import pytest

from support.namespaces import ADDRESS, REGISTRY, eventually
from support.slurm import running_slurm

pytestmark = [pytest.mark.engine, pytest.mark.extended]


@pytest.fixture(scope="module")
def cluster(shared_cache, tmp_path_factory):
    with running_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def stage(cluster, built, name, *more):
    options = {"cwd": built.folder, "env": built.environment()}
    staging = ("publish", name, "--stage", f"--to={REGISTRY}/gpu", *more)
    return replace(cluster, enters=["--net"]).imgbuild(*staging, **options).stdout.strip()


@pytest.fixture(scope="module")
def staged(cluster, built):
    return stage(cluster, built, "proven")


def attachments(cluster):
    return set(cluster.folder.glob("registry/**/_manifests/revisions/*/*/link"))


def jobs(cluster, states="pending,running"):
    return cluster.run("squeue", "--noheader", "--format=%i", f"--states={states}").stdout.split()


def test_a_receipt_comes_back_from_the_gpu_that_slurm_chose(cluster, built):
    built.spec(
        "chosen",
        "tested_on: [H100]\nprobes: {gpu: 'test -e /.imgbuild-probe -o \"$CUDA_VISIBLE_DEVICES\" = 0'}",
    )
    built("build", "chosen")
    staged = stage(cluster, built, "chosen")
    before = attachments(cluster)
    printed = cluster.imgbuild(
        "probe", staged, "--on=slurm", "--srun=--constraint={architecture} -t 10", "--json"
    ).stdout
    receipt = json.loads(printed)
    assert (receipt["status"], receipt["gpu"], receipt["site"]) == ("passed", "not-run", "slurm")
    assert not [it for it in receipt["checks"] if it["status"] == "warning"]
    assert [it["status"] for it in receipt["checks"] if it["id"] == "spec.gpu"] == ["passed"]
    assert (receipt["digest"], socket.gethostname() in printed) == (staged.partition("@")[2], False)
    assert attachments(cluster) > before


def test_a_service_is_probed_there(cluster, built, serving):
    serving(cluster.imgbuild("probe", stage(cluster, built, "serving"), "--on=slurm", "--json").stdout)


def test_no_node_and_no_image(cluster, staged):
    before = attachments(cluster)
    said = cluster.imgbuild("probe", staged, "--on=slurm", "--srun=--gres=gpu:a100:1", status=3).stderr
    assert "no node fits" in said
    gone = {"APPTAINER_CACHEDIR": str(cluster.folder / "empty"), "HTTP_PROXY": "http://127.0.0.1:1"}
    export = f"--srun=--export=ALL,{','.join(map('='.join, gone.items()))}"
    env = {"IMGBUILD_INSECURE_REGISTRIES": f"{ADDRESS}:5000"}
    said = cluster.imgbuild(
        "probe", staged.replace("127.0.0.1", ADDRESS), "--on=slurm", export, env=env, status=3
    ).stderr
    assert "the node cannot pull the image" in said
    assert (attachments(cluster), jobs(cluster)) == (before, [])


@pytest.mark.parametrize(
    ("ending", "words"), [("scancel", "the job was evicted"), ("interrupt", "Interrupted")]
)
def test_a_run_that_is_ended(cluster, staged, ending, words):
    before = attachments(cluster)
    with cluster.start_imgbuild("probe", staged, "--on=slurm", env={"APPTAINERENV_BUSY": "1"}) as caller:
        eventually(lambda: cluster.run("squeue", "--noheader", "--steps").stdout)
        if ending == "scancel":
            cluster.run("scancel", *jobs(cluster))
        else:
            os.killpg(caller.pid, signal.SIGINT)
        assert words in caller.communicate()[1]
    assert (attachments(cluster), jobs(cluster)) == (before, [])


def test_under_apptainer_it_runs_as_its_caller_and_takes_nothing_from_home(cluster, staged):
    home, packages = "/run/home", "/run/home/.local/lib/python3.11/site-packages"
    cluster.run("sh", "-ec", f"mkdir -p {packages}; touch {packages}/torch.py; chown -R nobody {home}")
    script = f"""
        test "$HOME" = {home}; test "$(id -un)" = nobody
        if touch /opt/x || python -c 'import torch' 2> /dev/null; then exit 1; fi
        /usr/bin/python3 -c 'import torch'
        imgbuild-check
    """
    caller = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env", f"--chdir={home}"]
    caller += [f"{name}={home}" for name in ("HOME", "APPTAINER_CACHEDIR", "APPTAINER_CONFIGDIR")]
    run = [
        "apptainer",
        "exec",
        "--no-https",
        "--unsquash",
        f"--home={home}",
        f"docker://{staged}",
        "sh",
        "-ec",
        script,
    ]
    assert "Checks passed" in cluster.run(*caller, *run).stdout


@pytest.mark.parametrize("choice", ["zstd", "both"])
def test_apptainer_reads_zstd(cluster, built, choice):
    staged = stage(cluster, built, "proven", f"--compression={choice}")
    assert json.loads(cluster.imgbuild("probe", staged, "--on=slurm", "--json").stdout)["status"] == "passed"
    cluster.run("apptainer", "exec", "--no-https", f"docker://{staged}", "python", "-c", "pass")
