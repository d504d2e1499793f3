import pytest

from imgbuild.probe import Receipt
from imgbuild.publish import weigh
from imgbuild.publish.names import immutable_tag
from imgbuild.registry import Reference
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


@pytest.mark.parametrize(
    ("gpu", "summary", "counts"),
    [
        ("sm_120", "no kernel image is available", False),
        ("sm_86", "cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY (2)", False),
        ("sm_86", "driver 470.82 (CUDA 11.4) is too old for CUDA 12", False),
        ("sm_86", "torch on GPU 0: did not finish in time", False),
        ("sm_86", "torch on GPU 0: did not finish in time\ntorch on GPU 1: wrong result", True),
        ("sm_86", "no kernel image is available", True),
    ],
)
def test_an_earlier_releases_failure_counts_only_if_it_was_the_images(gpu, summary, counts):
    old = make_receipt(IMAGE, "sm_86", failed="gpu.kernel").to_json()
    old["gpus"][0]["architecture"], old["checks"][-1]["summary"] = gpu, summary
    old["facts"]["gpus"]["sm_120"] = "unsupported"
    proof = weigh(IMAGE, [make_receipt(IMAGE, "sm_80"), Receipt.model_validate(old)], ["sm_80"])
    assert bool(proof.objection(waive_gpu=False)) == counts
