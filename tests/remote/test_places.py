"""What needs no cluster: the options, the Job, and the tie between a receipt and its image."""

import subprocess
import sys

import pytest

from imgbuild.oci.model import Image
from imgbuild.probe.kubernetes import _node_terms
from imgbuild.probe.remote import ImageToProbe, Launch
from support.cli import imgbuild


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--on=k8s"], "Write kubernetes, slurm or ssh://HOST"),
        (["--on=ssh://-oProxyCommand=x"], "is not ssh://[USER@]HOST[:PORT]"),
        (["--on=ssh://me:hunter2@host"], "is not ssh://[USER@]HOST[:PORT]"),
        (["--on=slurm", "--namespace=x"], "--namespace is for --on kubernetes"),
        (["--on=slurm", "--srun=rm -rf"], "--srun starts with 'rm'"),
        (["--on=kubernetes", "--gpus=0"], "the scheduler chooses the GPU"),
        (["--on=kubernetes", "--patch=absent.yaml"], "cannot read absent.yaml"),
        (["--timeout=0"], "--timeout is 0"),
    ],
)
def test_bad_options(options, words):
    said = imgbuild("probe", "127.0.0.1:1/gpu:x", *options, status=2).stderr
    assert (words in said, "hunter2" in said) == (True, False)


def test_with_no_architecture_any_served_gpu_will_do_given_its_driver():
    target = ImageToProbe(
        None, None, {"sm_80": "525.60.13", "sm_86": "525.60.13", "sm_90": "535.54.03"}, None
    )
    terms = [[it.get("values") for it in term] for term in _node_terms(target, None)]
    assert terms[::2] == [[["8"], ["0", "6"], ["524"]], [["9"], ["0"], ["534"]], [None]]
    assert len(list(_node_terms(target, "sm_90"))) == 2


def test_a_result_counts_only_whole_and_from_its_own_run():
    def run(launch):
        command = [sys.executable, *launch.command[1:]]
        return subprocess.check_output(
            command, input=ImageToProbe(None, Image(None, None, {}, ()), {}, None).program, text=True
        )

    log = run(launch := Launch(["--help"], 60))
    assert launch.outcome(f"noise{log}more noise").stdout.startswith("usage: imgbuild-check")
    assert (launch.outcome(log[:-9]), Launch(["--help"], 60).outcome(log)) == (None, None)
    late = Launch(["--help"], 0.001)
    assert late.outcome(run(late)).timed_out
