"""The receipt's format, and which receipts the cache keeps and reuses."""

import json
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.process import Outcome
from imgbuild.image.program import probe_version
from imgbuild.probe import gate as receipts
from imgbuild.probe.gate import receipts_for, reusable_receipt, store_receipt, weigh
from imgbuild.probe.host import HostGpu
from imgbuild.probe.images import SiteRun, receipt_from, recorded
from imgbuild.probe.model import ProbeOptions, Receipt, parse_receipt, read_answer
from support.cli import ROOT

GOLDEN = json.loads((Path(__file__).parent / "golden-receipt.json").read_text())
IMAGE = GOLDEN["image_id"]
FAILURE = {"id": "load.cudnn", "status": "failed", "summary": "planted"}

pytestmark = pytest.mark.usefixtures("empty_cache")


def store(architecture=None, *, failed=False, **fields):
    value = {**GOLDEN, "probe_version": probe_version(), "created": datetime.now(UTC), **fields}
    value["gpus"] = [{"name": "GPU", "architecture": architecture}] if architecture else []
    if not architecture:
        value |= {"gpu": "not-run", "checks": GOLDEN["checks"][:1]}
    if failed:
        value |= {"status": "failed", "checks": [*value["checks"], FAILURE]}
    receipt = Receipt.model_validate(value)
    store_receipt(receipt)
    return receipt


@pytest.fixture
def reusable(monkeypatch):
    def ask(*architectures, has_gpu=None):
        monkeypatch.setattr(
            receipts, "host_gpus", lambda: [HostGpu("GPU", sm, "535") for sm in architectures]
        )
        return reusable_receipt(IMAGE, SimpleNamespace(has_gpu=lambda: has_gpu or bool(architectures)))

    return ask


def test_a_receipt_of_format_1_reads_and_writes_unchanged():
    assert parse_receipt(json.dumps({**GOLDEN, "added later": 1}).encode()).to_json() == GOLDEN


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade imgbuild"),
        ({"format": None}, "no format"),
        ({"image_id": "../x"}, "image_id"),
        ({"checks": []}, "checks"),
        ({"checks": [*GOLDEN["checks"], FAILURE]}, "a check failed"),
        ({"checks": GOLDEN["checks"][:2]}, "claims a GPU pass"),
        ({"gpus": []}, "claims a GPU pass"),
    ],
)
def test_a_receipt_that_is_newer_or_contradicts_itself_is_refused(change, message):
    with pytest.raises(BadInput, match=message):
        parse_receipt(json.dumps(GOLDEN | change).encode())


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[]", b"[" * 100_000], ids=["empty", "binary", "list", "deep"]
)
def test_what_is_no_receipt_is_refused(data):
    with pytest.raises(BadInput):
        parse_receipt(data)


def test_receipts_accumulate_by_exact_architecture_and_the_latest_of_each_counts():
    store("sm_80", failed=True)
    kept = [store(), store("sm_86"), store("sm_80")]
    assert receipts_for(IMAGE) == kept


def test_a_run_on_a_gpu_replaces_an_earlier_failure_without_one():
    store(failed=True)
    assert [store("sm_86")] == receipts_for(IMAGE)


def test_a_misplaced_or_damaged_receipt_never_counts(empty_cache):
    store()
    (file,) = empty_cache.glob("receipts/*/*.json")
    file.write_text(file.read_text().replace("abab", "cdcd"))
    file.with_name("sm_86.json").write_text("{")
    assert receipts_for(IMAGE) == []


@pytest.mark.parametrize("name", [None, "sm_86.json"])
@pytest.mark.parametrize("damage", [lambda text: text[:90], lambda text: text.replace('at": 1', 'at": 2')])
def test_a_failure_that_cannot_be_read_stands_until_a_new_run(empty_cache, name, damage):
    store("sm_86", failed=True)
    (file,) = empty_cache.glob("receipts/*/*.json")
    file.write_text(damage(file.read_text()))
    file.rename(file.with_name(name or file.name))
    store("sm_80")
    assert weigh(IMAGE, receipts_for(IMAGE), ()).failures == ["probe.receipt on a GPU (sm_86)"]
    store("sm_86")
    assert [it.status for it in receipts_for(IMAGE)] == ["passed", "passed"]


def test_a_pass_is_not_reused_beside_another_probes_failure(reusable):
    store("sm_86", failed=True, probe_version="0.0.1+old")
    store()
    assert reusable() is None


FULL = {"id": "gpu.driver", "status": "skipped", "summary": "GPU 0 is not free", "origin": "host"}


@pytest.mark.parametrize(
    ("check", "origin", "output", "more", "is_the_hosts"),
    [
        ("load.torch", "host", "", [], True),
        ("load.together", "image", "", [], False),
        ("import.app", "host", "", [FAILURE], False),
        ("spec.serves", "host", "", [], True),
        ("spec.serves", "image", "AssertionError", [], False),
        ("spec.serves", "image", "RuntimeError: Found no NVIDIA driver", [], True),
        ("spec.serves", "image", "AssertionError", [FULL], True),
        ("load.cudnn", "image", "", [FULL], False),
        ("probe.run", None, "RuntimeError: can't start new thread", [], True),
        ("probe.run", None, "ImportError", [], False),
    ],
)
def test_an_image_that_has_passed_gets_no_receipt_from_a_host_in_want(
    check, origin, output, more, is_the_hosts
):
    checks = [FAILURE | {"id": check, "origin": origin, "output": output}, *more]
    answer = json.dumps({"status": "failed", "gpu": "not-run", "checks": checks}, indent=2)
    outcome = Outcome(1, "", output) if check == "probe.run" else Outcome(1, answer, "")
    site = SimpleNamespace(run=lambda arguments: SiteRun(outcome, IMAGE))
    assert receipt_from(site, "it", ProbeOptions()).status == "failed"
    store()
    with pytest.raises(SurroundingsError, match="no receipt") if is_the_hosts else nullcontext():
        recorded(receipt_from(site, "it", ProbeOptions()), False, ProbeOptions())
    assert bool(weigh(IMAGE, receipts_for(IMAGE), ()).failures) != is_the_hosts


@pytest.mark.parametrize("release", ["0.1.0", "585f280"])
def test_an_earlier_releases_checks_get_their_origin_and_cause(release):
    old = json.loads((ROOT / "tests/promises" / release / "receipt.json").read_text())
    checks = [
        {"id": "gpu.host", "status": "skipped", "summary": "GPU 1 is not free", "remedy": "Free it."},
        {"id": "gpu.bf16", "status": "skipped", "summary": "it is not to be had on these GPUs"},
        {"id": "gpu.nccl", "status": "failed", "summary": "an all-reduce: wrong result: value 0 is 1"},
    ]
    receipt = parse_receipt(json.dumps(old | {"status": "failed", "checks": checks}).encode())
    assert [(it.origin, it.cause) for it in receipt.checks] == [("host", ""), ("", ""), ("", "wrong numbers")]
    assert parse_receipt(receipt.model_dump_json().encode()) == receipt


def test_only_a_passing_receipt_of_this_probe_is_reused(reusable):
    assert reusable() is None
    store(probe_version="0.0.1+old")
    assert reusable() is None
    store(failed=True)
    assert reusable() is None
    assert store() == reusable()


def test_a_gpu_without_a_result_needs_a_new_run(reusable):
    store()
    assert reusable("sm_86") is None
    assert store("sm_86") == reusable("sm_86")
    assert reusable("sm_80") is None
    assert reusable("sm_86", "sm_80") is None
    assert reusable(has_gpu=True) is None


def test_noise_around_the_programs_answer_is_ignored():
    assert (
        read_answer(Outcome(0, f"hello {{\n{json.dumps({})}\n{json.dumps(GOLDEN, indent=2)}\nbye", ""))
        == GOLDEN
    )


@pytest.mark.parametrize("status", [2, 1, 139])
def test_an_answer_counts_only_with_the_exit_status_that_belongs_to_it(status):
    assert read_answer(Outcome(status, json.dumps(GOLDEN, indent=2), ""))["status"] == "failed"


@pytest.mark.parametrize(
    ("outcome", "remedy"), [(Outcome(137, "", ""), "more memory"), (Outcome(137, "", "", True), "--timeout")]
)
def test_a_probe_that_the_host_ended_gives_no_receipt(outcome, remedy):
    with pytest.raises(SurroundingsError, match=remedy):
        read_answer(outcome)
