import json
from itertools import permutations

import pytest

from imgbuild.check.results import gpu_status, overall_status
from imgbuild.image.program import probe_version
from imgbuild.oci.reference import Reference
from imgbuild.probe.gate import receipts_for, store_receipt, weigh
from imgbuild.probe.model import parse_receipt, requiring_gpu
from imgbuild.publish.releasing import immutable_tag
from support.cli import ROOT
from support.releases import make_receipt

IMAGE, OTHER = "sha256:" + "1" * 64, "sha256:" + "2" * 64
CPU, A100, A10G = (None, None), ("sm_80", None), ("sm_86", None)
CPU_FAILS, A10G_FAILS = (None, "load.cudnn"), ("sm_86", "gpu.kernel")


def objection(runs, tested_on=(), waive=False):
    receipts = [make_receipt(IMAGE, gpu, failed=failed) for gpu, failed in runs]
    return weigh(IMAGE, reversed(receipts), tested_on).objection(waive_gpu=waive)


@pytest.mark.parametrize(
    ("runs", "tested_on", "waive"),
    [
        ([A100], [], False),
        ([A100, A10G], ["sm_80", "sm_86"], False),
        ([A10G, CPU], ["sm_86"], False),
        ([CPU], ["sm_86"], True),
        ([A10G_FAILS, A10G], ["sm_86"], False),
        ([CPU_FAILS, A10G], [], False),
    ],
)
def test_the_gate_admits(runs, tested_on, waive):
    assert objection(runs, tested_on, waive) is None


@pytest.mark.parametrize(
    ("runs", "tested_on", "waive", "reason"),
    [
        ([], [], True, "no passing receipt"),
        ([CPU], [], False, "it has no GPU pass"),
        ([A100], ["sm_86"], False, "no GPU pass on sm_86"),
        ([A10G], ["sm_80", "sm_86"], False, "no GPU pass on sm_80"),
        ([CPU_FAILS], [], True, "load.cudnn on a host with no GPU"),
        ([A10G, CPU_FAILS], [], True, "load.cudnn"),
        ([A10G, A10G_FAILS], [], True, "gpu.kernel on A10G (sm_86)"),
        ([A10G_FAILS, CPU], [], True, "gpu.kernel"),
        ([A10G_FAILS, A100], ["sm_80"], True, "gpu.kernel"),
    ],
)
def test_the_gate_refuses(runs, tested_on, waive, reason):
    assert reason in objection(runs, tested_on, waive)


def test_another_images_receipt_proves_nothing():
    assert weigh(IMAGE, [make_receipt(OTHER, "sm_86")], []).objection(waive_gpu=True)


def test_the_immutable_tag_holds_exact_versions_and_a_short_digest():
    versions = {"cuda": "12.1.1", "cudnn": None, "torch": "2.3.1+cu121", "ctranslate2": "4.4.0"}
    assert (
        immutable_tag("a", versions, IMAGE) == "a-cuda12.1.1-torch2.3.1_cu121-ctranslate2_4.4.0-111111111111"
    )


@pytest.mark.parametrize("length", [90, 128])
def test_a_long_name_still_gives_a_valid_tag_with_the_digest(length):
    tag = immutable_tag("n" * length, {"cuda": "12.1.1", "onnxruntime-gpu": "1.18.1"}, IMAGE)
    assert Reference.parse(f"lab.example/a:{tag}").tag.endswith("-111111111111")


FIRST_PROBE = json.loads((ROOT / "tests/promises/0.1.0/receipt.json").read_text())["probe_version"]
WRONG = "kernel on GPU 0: wrong result: value 3 is 7, and the CPU's is 6"


def run(*gpus, checks=None, summary=WRONG, **fields):
    """A new receipt with those statuses, as earlier releases wrote it. A skip is for a fault of the host."""
    statuses = {"gpu.driver": "passed", "gpu.kernel": "passed"} if gpus else {"gpu.driver": "skipped"}
    statuses |= checks or {}
    value = make_receipt(IMAGE).to_json() | {
        "status": overall_status(statuses.items()),
        "gpu": gpu_status(statuses.items()),
        "gpus": [{"name": "GPU", "architecture": it} for it in gpus],
        "facts": {"gpus": {"sm_80": "native", "sm_86": "native", "sm_120": "unsupported"}},
        "checks": [
            {"id": id, "status": it, "summary": summary, "remedy": "?"} for id, it in statuses.items()
        ],
    }
    return parse_receipt(json.dumps(value | fields).encode())


@pytest.mark.parametrize("version", [FIRST_PROBE, "0.1.0+8b81a3156b7f", probe_version()])
@pytest.mark.parametrize(
    ("gpu", "summary", "was_the_hosts"),
    [
        ("sm_120", "no kernel image is available", True),
        ("sm_86", "cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY (2)", True),
        ("sm_86", "driver 470.82 (CUDA 11.4) is too old for CUDA 12", True),
        ("sm_86", "torch on GPU 0: did not finish in time", True),
        ("sm_86", "torch on GPU 0: did not finish in time\ntorch on GPU 1: wrong result", False),
        ("sm_86", "no kernel image is available", False),
        ("sm_130", "no kernel image is available", False),
        ("sm_130", WRONG, False),
        ("sm_120", WRONG, False),
    ],
)
def test_only_the_first_probes_failure_can_have_been_the_hosts(version, gpu, summary, was_the_hosts):
    receipts = [
        run("sm_80"),
        run(gpu, checks={"gpu.kernel": "failed"}, summary=summary, probe_version=version),
    ]
    is_admitted = weigh(IMAGE, receipts, ["sm_80"]).objection(waive_gpu=False) is None
    assert is_admitted == (was_the_hosts and version == FIRST_PROBE)


TWO = ("sm_86", "sm_86")


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("gpus", "check", "later_gpus", "later_status", "is_lifted"),
    [
        ((), "gpu.driver", (), "skipped", False),
        ((), "gpu.driver", ("sm_86",), "passed", True),
        (TWO, "gpu.nccl", TWO, "skipped", False),
        (TWO, "gpu.nccl", TWO, None, False),
        (TWO, "gpu.nccl", ("sm_86",), "passed", False),
        (TWO, "gpu.nccl", TWO, "passed", True),
        (("sm_86",), "gpu.torch", ("sm_86",), None, False),
        (("sm_86",), "spec.serves", ("sm_86",), "skipped", False),
        (("sm_86",), "spec.serves", ("sm_86",), "passed", True),
        (("sm_80", "sm_86"), "gpu.torch", ("sm_86",), "passed", False),
    ],
)
def test_a_later_pass_lifts_only_what_it_repeats(gpus, check, later_gpus, later_status, is_lifted):
    receipts = [run("sm_90"), run(*gpus, checks={check: "failed"})]
    receipts.append(run(*later_gpus, checks={check: later_status} if later_status else {}))
    for order in permutations(receipts):
        assert (weigh(IMAGE, order, ()).objection(waive_gpu=False) is None) == is_lifted
    # Nor may the cache overwrite the failure, or take it back in when it is told of it again.
    for receipt in (*receipts, *receipts[::-1]):
        store_receipt(receipt)
    assert bool(weigh(IMAGE, receipts_for(IMAGE), ()).failures) != is_lifted


def test_what_lifted_a_failure_is_published_beside_a_newer_run():
    failure, *passes = (run(*TWO, checks={"gpu.nccl": it}) for it in ("failed", "passed", "skipped"))
    assert weigh(IMAGE, [failure, *passes], ()).standing == tuple(passes)


def test_a_pass_from_a_clock_that_is_ahead_lifts_nothing():
    receipts = [run("sm_86", created="2999-01-01T00:00:00Z"), run("sm_86", checks={"gpu.kernel": "failed"})]
    assert weigh(IMAGE, receipts, ()).failures


@pytest.mark.parametrize(("check", "counts"), [("load.cudnn", True), ("spec.serves", False)])
def test_the_lack_of_a_required_gpu_hides_no_failure_that_needs_none(check, counts):
    receipt = requiring_gpu(run(checks={check: "failed"}))
    assert (bool(weigh(IMAGE, [receipt], ()).failures), receipt.lacked_gpu) == (counts, not counts)
