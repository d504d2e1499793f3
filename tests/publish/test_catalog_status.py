"""The catalog's view of what was published."""

import json
from pathlib import Path

import pytest

from imgbuild.probe.gate import store_receipt
from imgbuild.probe.model import Check
from support.locks import make_lock
from support.releases import compose_image, make_receipt, prove


@pytest.fixture
def entry(site, monkeypatch):
    monkeypatch.setattr("imgbuild.project.catalog.ensure_lock", lambda spec, locked: make_lock())
    return lambda *options: json.loads(site.run("catalog", "--json", *options)[0])[0]


def test_an_unpublished_image_says_so_and_offers_a_build(site, entry):
    found = entry("--repository", site.to)
    assert (found["validation"], found["commands"]) == ("not published", ["imgbuild build demo"])


def test_a_published_image_shows_its_own_size_stack_and_receipts(site, entry):
    image = prove(compose_image())
    site.publish("--allow-no-gpu")
    found = entry("--repository", site.to)
    assert found["size"] == image.config.size + image.manifest.size + sum(it.blob.size for it in image.layers)
    assert (found["frameworks"], found["commands"]) == (
        {"torch": "2.3.1+cu121"},
        [f"docker pull {site.to}:demo"],
    )
    assert found["validation"] == "passed without a GPU"
    site.report(image, "sm_86")
    assert entry("--repository", site.to)["validation"] == "passed on sm_86"
    site.report(image, "sm_90", failed="gpu.kernel")
    assert entry("--repository", site.to)["validation"] == "a probe failed"


def test_an_image_built_here_counts_only_when_asked_for(entry):
    prove(compose_image())
    assert (entry()["validation"], entry("--local")["validation"]) == (
        "not validated",
        "built here: passed without a GPU",
    )


def test_an_image_built_only_for_arm64_counts(site, entry, monkeypatch):
    lock = make_lock()
    both = {**lock.platforms, "linux/arm64": lock.platforms["linux/amd64"]}
    lock = lock.model_copy(update={"platforms": both})
    monkeypatch.setattr("imgbuild.project.catalog.ensure_lock", lambda spec, locked: lock)
    site.write_spec("platforms: [amd64, arm64]")
    prove(compose_image(platform="linux/arm64"))
    assert entry("--local")["validation"] == "built here: passed without a GPU"


def test_an_accepted_failure_and_its_reason_are_shown(site, entry):
    receipt = make_receipt(compose_image().id)
    accepted = Check(id="import.kit", status="warning", summary="fails", accepted="it opens a <camera>")
    store_receipt(receipt.model_copy(update={"checks": (*receipt.checks, accepted)}))
    site.publish("--allow-no-gpu")
    assert entry("--repository", site.to)["accepted"] == {"import.kit": "it opens a <camera>"}
    assert "accepts that: it opens a <camera>" in site.run("verify", f"{site.to}:demo")[0]
    site.run("catalog", "--repository", site.to)
    assert "accepts import.kit: it opens a &lt;camera&gt;" in Path("catalog/index.html").read_text()
