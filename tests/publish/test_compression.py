"""One image goes up as gzip, as zstd or as both, and all that reads a release takes each."""

import json

import pytest

from imgbuild.context import Context
from imgbuild.oci import compression, transfer
from imgbuild.oci.compression import in_zstd
from imgbuild.oci.model import LAYER_GZIP, LAYER_ZSTD, ZSTD_MARK
from imgbuild.oci.reference import Reference
from imgbuild.oci.store import Store
from imgbuild.publish.parents import Parents
from imgbuild.spec.loading import load_spec
from support.registries import pull_image
from support.releases import compose_image, prove


def top(site):
    return json.loads(site.server.registry.blob_file(site.tags()["demo"]).read_bytes())


def layer_types(site, digest):
    return {
        it["mediaType"] for it in json.loads(site.server.registry.blob_file(digest).read_bytes())["layers"]
    }


@pytest.mark.parametrize(("choice", "types"), [("zstd", [LAYER_ZSTD]), ("both", [LAYER_GZIP, LAYER_ZSTD])])
def test_each_form_is_a_whole_release_of_the_same_image(site, choice, types):
    image = prove(compose_image(), "sm_86")
    done = site.publish("--compression", choice)
    assert (done["compression"], done["image_ids"]) == (choice, {"linux/amd64": image.id})
    assert [layer_types(site, it["digest"]) for it in done["forms"]] == [{it} for it in types]
    again = site.publish("--compression", choice)
    assert (again["digest"], again["moved"], again["uploads"]) == (done["digest"], False, [])

    site.move_to("reader")
    verdict = site.verify()
    assert (verdict["compression"], verdict["platforms"], len(verdict["receipts"])) == (
        choice,
        ["linux/amd64"],
        1,
    )
    for form in done["forms"]:
        pinned = json.loads(site.run("verify", f"{site.to}@{form['digest']}", "--json")[0])
        assert (pinned["image_id"], pinned["gpu"], len(pinned["provenance"])) == (image.id, "passed", 1)
        assert pull_image(f"{site.to}@{form['digest']}", "linux/amd64", Store()).id == image.id
    (release,) = json.loads(site.run("history", f"{site.to}:demo", "--json")[0])
    assert (release["digest"], len(release["receipts"])) == (done["digest"], 1)
    assert image.id in site.run("sbom", f"{site.to}:demo")[0]
    assert json.loads(site.run("show", f"{site.to}:demo", "--json")[0])["cuda"] == "12.1.1"
    (site.folder / "child.yaml").write_text(f"extends: {site.to}:demo")
    assert load_spec("child.yaml", Parents(Context())).published.pin.digest == done["digest"]


def test_with_both_every_platforms_gzip_comes_first_and_podman_is_told_of_the_rest(site):
    site.write_spec("platforms: [linux/amd64, linux/arm64]")
    images = [prove(compose_image(platform=it), "sm_86") for it in ("linux/amd64", "linux/arm64")]
    site.publish("--compression", "both")
    entries = top(site)["manifests"]
    assert [it["digest"] for it in entries[:2]] == [it.manifest.digest for it in images]
    assert [(it["platform"]["architecture"], it.get("annotations")) for it in entries] == [
        (name, mark) for mark in (None, {ZSTD_MARK: "true"}) for name in ("amd64", "arm64")
    ]
    assert site.verify("--platform", "linux/arm64")["image_id"] == images[1].id


def test_gzip_is_the_default_and_a_release_can_change_its_form_and_go_back(site):
    image = prove(compose_image(), "sm_86")
    digests = [
        site.publish(*options)["digest"] for options in ([], ["--compression=both"], ["--compression=zstd"])
    ]
    assert (digests[0], len(set(digests))) == (image.manifest.digest, 3)
    history = json.loads(site.run("history", f"{site.to}:demo", "--json")[0])
    assert [it["digest"] for it in history] == digests[::-1]
    assert site.publish()["digest"] == digests[0]
    site.move_to("promoter")
    assert site.publish("--candidate", digests[1])["digest"] == site.tags()["demo"] == digests[1]


def test_a_gpu_receipt_for_the_staged_gzip_releases_the_zstd(site):
    image = prove(compose_image())
    site.publish("--stage")
    assert "GPU" in site.refusal("--compression", "zstd")
    site.report(image, "sm_86")
    assert site.publish("--compression", "zstd")["passed_on"] == {"sm_86": "A10G"}
    site.move_to("reader")
    assert site.verify("--require-gpu")["compression"] == "zstd"


@pytest.mark.parametrize("machine", ["builder", "promoter"])
def test_a_candidate_is_promoted_as_it_was_staged(site, machine):
    image = prove(compose_image())
    staged = site.publish("--stage", "--compression", "both")
    site.report(in_zstd(Store(), image), "sm_86")
    site.move_to(machine)
    assert "--compression both" in site.refusal(
        "--candidate", staged["digest"], "--compression=gzip", status=2
    )
    assert site.publish()["digest"] == staged["digest"]


def test_a_failure_or_a_lost_layer_of_either_form_fails_the_release(site):
    image = prove(compose_image(), "sm_86")
    site.publish("--compression", "both")
    packed = in_zstd(Store(), image)
    site.server.registry.blob_file(packed.layers[0].blob.digest).unlink()
    assert site.verify(status=1)["checks"]["layers"]["status"] == "failed"
    assert site.publish("--compression", "both")["uploads"] == [packed.layers[0].blob.to_json()]
    site.report(packed, "sm_86", failed="gpu.kernel")
    assert site.verify(status=1)["checks"]["receipt"]["status"] == "failed"
    assert "gpu.kernel" in site.refusal()


def test_a_zstd_layer_that_the_registry_holds_damaged_gets_another_digest(site):
    image = prove(compose_image(), "sm_86")
    site.publish("--compression", "zstd")
    blob = in_zstd(Store(), image).layers[0].blob
    transfer._note_damaged(Reference.parse(site.to), blob)
    (upload,) = site.publish("--compression", "zstd")["uploads"]
    assert upload["size"] == blob.size + 8
    site.move_to("reader")
    assert pull_image(f"{site.to}:demo", "linux/amd64", Store()).id == image.id


def test_whoever_took_the_gzip_of_both_knows_the_zstd_without_making_it(site, monkeypatch):
    prove(compose_image(), "sm_86")
    wanted = site.publish("--compression", "both")["forms"][1]["digest"]
    site.move_to("runner")
    image = pull_image(f"{site.to}:demo", "linux/amd64", Store())
    monkeypatch.setattr(compression, "_tar", None)
    with site.client() as client:
        assert in_zstd(Store(), image, client.has_blob).manifest.digest == wanted


def test_an_unknown_compression_is_refused(site):
    assert "zstd" in site.refusal("--compression", "xz", status=2)
