import base64
import gzip
import json

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from imgbuild.oci import model
from imgbuild.oci.model import Layer
from imgbuild.oci.reference import image_tag
from imgbuild.oci.referrers import Artifact, attach
from imgbuild.oci.store import Store
from imgbuild.publish.attachments import RECEIPT
from support.fronts import add_referrers_api
from support.registries import push_image
from support.releases import STACK, compose_image, prove


def writes(site):
    return [request for request in site.server.requests if request.method not in ("GET", "HEAD")]


def test_a_proven_image_gets_a_moving_and_an_immutable_tag(site):
    digest = prove(compose_image(), "sm_86").manifest.digest
    stdout, _ = site.run("publish", "demo", "--to", site.to)
    exact = f"demo-cuda12.1.1-cudnn8.9.2.26-py3.11-torch2.3.1_cu121-{digest[7:19]}"
    assert site.tags() == {"demo": digest, exact: digest}
    assert stdout == f"{site.to}@{digest}\n"


def test_the_tags_are_the_last_things_written(site):
    prove(compose_image(), "sm_86")
    tags = site.publish()["tags"]
    assert [request.path.rpartition("/")[2] for request in writes(site)[-2:]] == [tags[0], "demo"]


def test_a_new_release_leaves_the_old_immutable_tag(site):
    old = prove(compose_image(), "sm_86")
    tag = site.publish()["tags"][0]
    new = prove(compose_image(), "sm_86")
    site.publish()
    assert (site.tags()[tag], site.tags()["demo"]) == (old.manifest.digest, new.manifest.digest)


def test_an_immutable_tag_that_names_something_else_is_not_overwritten(site):
    squatter = compose_image("other")
    prove(compose_image(), "sm_86")
    tag = site.publish("--dry-run")["tags"][0]
    push_image(Store(), squatter, f"{site.to}:{tag}")
    assert "never overwritten" in site.refusal()
    assert site.tags() == {tag: squatter.manifest.digest}


def test_a_rebuilt_image_needs_new_receipts(site):
    prove(compose_image(), "sm_86")
    compose_image()
    assert "no passing receipt" in site.refusal("--allow-no-gpu")
    assert writes(site) == []


@pytest.mark.parametrize("option", ["--allow-no-gpu", "--stage"])
def test_nothing_waives_a_failed_check(site, option):
    prove(prove(compose_image()), "sm_86", failed="gpu.kernel")
    assert "Nothing waives a failed check" in site.refusal(option)


def test_without_a_gpu_pass_the_refusal_names_both_ways_on(site):
    prove(compose_image())
    refusal = site.refusal()
    assert "--stage" in refusal
    assert "--allow-no-gpu" in refusal


@pytest.mark.parametrize(("gpu", "waived"), [(None, True), ("sm_86", False)])
def test_the_published_receipt_says_whether_the_gpu_tier_was_waived(site, gpu, waived):
    image = prove(compose_image(), gpu)
    site.publish("--allow-no-gpu")
    (receipt,) = (json.loads(artifact.data) for artifact in site.attachments(image, "receipt.json"))
    assert (receipt["gpu_waived"], receipt["image_id"]) == (waived, image.id)


def test_tested_on_comes_from_the_image_and_from_the_spec(site):
    site.write_spec("tested_on: [a100]")
    prove(compose_image(tested_on=["sm_90"]), "sm_86")
    assert "no GPU pass on sm_80, sm_90" in site.refusal()


def test_one_refused_spec_holds_back_the_others(site):
    site.write_spec(name="second")
    prove(compose_image(), "sm_86")
    compose_image("second")
    assert "will not publish second" in site.run("publish", "demo", "second", "--to", site.to, status=1)[1]
    assert writes(site) == []


def test_a_dry_run_lists_what_is_missing_and_writes_nothing(site):
    image = prove(compose_image(), "sm_86")
    stdout, _ = site.run("publish", "demo", "--to", site.to, "--dry-run")
    assert all(text in stdout for text in (image.layers[0].blob.digest, "sbom.cdx.json", "demo-cuda12.1.1"))
    assert writes(site) == []


def test_an_unchanged_image_uploads_nothing_and_reads_no_layer(site, monkeypatch):
    prove(compose_image(), "sm_86")
    site.publish()
    site.server.requests.clear()
    monkeypatch.delattr("imgbuild.publish.attachments.read_files")
    assert site.publish()["uploads"] == []
    assert writes(site) == []


def test_the_sbom_is_valid_and_lists_every_kind_of_package(site):
    image = prove(compose_image(), "sm_86")
    site.publish()
    (sbom,) = site.attachments(image, "sbom.cdx.json")
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(sbom.data.decode()) is None
    found = {
        part["purl"]: (
            [each["content"][0] for each in part.get("hashes", [])],
            json.dumps(part.get("licenses")),
        )
        for part in json.loads(sbom.data)["components"]
        if "purl" in part
    }
    expected = {
        "pkg:deb/debian/libc6@2.36-9?arch=amd64&distro=debian-12&upstream=glibc": ([], "LGPL-2.1+"),
        "pkg:deb/debian/libstdc%2B%2B6@1:12.2?arch=amd64&distro=debian-12": ([], "null"),
        "pkg:pypi/nvidia-cudnn-cu12@8.9.2.26": (["a"], "NVIDIA Proprietary Software"),
        "pkg:pypi/torch@2.3.1%2Bcu121": (["a"], '"id": "BSD-3-Clause"'),
        "pkg:pypi/pip@24.0": ([], '"expression": "MIT OR Apache-2.0"'),
        "pkg:conda/cuda-nvcc-tools@12.1.105?build=h0_0&channel=conda-forge&subdir=linux-64&type=conda": (
            ["b"],
            "NVIDIA",
        ),
    }
    assert found.keys() == expected.keys()
    for purl, (hashes, licence) in expected.items():
        assert found[purl][0] == hashes
        assert licence in found[purl][1]


def test_the_attached_lock_is_the_images_own(site):
    image = prove(compose_image(), "sm_86")
    site.publish()
    (lock,) = site.attachments(image, "lock.json")
    assert json.loads(lock.data)["platforms"] == {"linux/amd64": STACK.model_dump(mode="json")}


def test_a_registry_with_the_referrers_api_gets_no_fallback_tag(site):
    add_referrers_api(site.server)
    prove(compose_image(), "sm_86")
    site.publish()
    assert site.server.registry.tags(site.repository) == site.tags()
    assert site.verify()["passed_on"] == {"sm_86": "A10G"}


@pytest.mark.parametrize("flavor", ["devel", "runtime"])
def test_only_a_devel_image_warns_about_nvcc(site, flavor):
    prove(compose_image(flavor=flavor), "sm_86")
    assert ("nvcc" in site.run("publish", "demo", "--to", site.to)[1]) == (flavor == "devel")


def test_an_image_that_imgbuild_did_not_make_is_refused(site):
    store = Store()
    store.tag(
        image_tag("demo"), prove(store.put_image({"os": "linux", "architecture": "amd64"}, []), "sm_86")
    )
    assert "/opt/imgbuild" in site.refusal()


def test_an_image_that_is_neither_built_nor_staged_is_bad_usage(site):
    assert "neither built here for linux/amd64 nor staged" in site.refusal(status=2)


def test_a_remedy_names_a_spec_outside_images_by_its_path(site):
    path = (site.folder / "images/demo.yaml").rename(site.folder / "demo.yaml")
    assert f"`imgbuild build {path}`" in site.run("publish", "demo.yaml", "--to", site.to, status=2)[1]


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_key_that_is_pasted_in_place_of_its_name_is_not_repeated(site, monkeypatch, is_encoded):
    body = base64.b64encode(json.dumps({"ciphertext": "sealed" * 60}).encode()).decode()
    key = f"-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----\n{body}\n"
    monkeypatch.setenv("COSIGN_KEY", base64.b64encode(key.encode()).decode() if is_encoded else key)
    assert site.refusal("--sign", status=2).startswith("the value given is not a file\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "IMGBUILD_REPOSITORY"),
        (["--to", "localhost:5000"], "not REGISTRY/REPO"),
        (["--to", "localhost:5000/a:tag"], "names an image"),
        (["--to", "localhost:5000/a", "--sign"], "needs a key"),
        (["--to", "localhost:5000/a", "--key", "k"], "Pass --sign"),
        (["--to", "localhost:5000/a", "--candidate", ""], "digest"),
    ],
)
def test_bad_usage(site, options, message):
    assert message in site.run("publish", "demo", *options, status=2)[1]


def test_a_staged_image_has_no_release_tag(site):
    image = prove(compose_image())
    site.publish("--stage")
    assert site.tags() == {"_candidate-demo": image.manifest.digest}


def test_a_machine_with_no_image_promotes_the_staged_digest_once_every_gpu_has_passed(site):
    image = prove(compose_image(tested_on=["sm_80", "sm_86"]))
    staged = site.publish("--stage")["digest"]
    site.move_to("promoter")
    site.report(image, "sm_80")
    assert "no GPU pass on sm_86" in site.refusal()
    site.report(image, "sm_86")
    assert site.publish()["uploads"] == []
    assert site.tags()["demo"] == staged
    assert list((site.folder / "promoter").glob("tools/*")) == []


def test_the_builder_finds_a_gpu_hosts_receipt(site):
    image = prove(compose_image())
    site.publish("--stage")
    site.report(image, "sm_86")
    assert site.publish()["passed_on"] == {"sm_86": "A10G"}


def test_an_attached_receipt_for_another_image_never_counts(site):
    image = prove(compose_image())
    site.publish("--stage")
    site.report(image, "sm_86", made_for=compose_image("other").id)
    assert "no GPU pass" in site.refusal()


def test_a_gpu_hosts_failure_blocks_even_a_waiver(site):
    image = prove(compose_image())
    site.publish("--stage")
    site.report(image, "sm_86", failed="gpu.kernel")
    assert "gpu.kernel on A10G" in site.refusal("--allow-no-gpu")


def test_a_receipt_that_cannot_be_read_may_be_a_failure(site):
    image = prove(compose_image(), "sm_86")
    site.publish()
    with site.client() as client:
        (digest,) = attach(client, image.manifest, [Artifact(RECEIPT, "receipt.json", b'{"format": 99}')])
    assert f"cannot read the receipt {digest}" in site.refusal()
    assert digest in site.verify(status=1)["checks"]["receipt"]["summary"]


def test_a_rebuild_after_staging_inherits_no_receipt(site):
    image = prove(compose_image())
    site.publish("--stage")
    site.report(image, "sm_86")
    prove(compose_image())
    refusal = site.refusal()
    assert "no GPU pass" in refusal
    assert f"--candidate {image.manifest.digest}" in refusal


def test_a_broken_release_can_be_replaced(site):
    old = prove(compose_image(), "sm_86")
    site.publish()
    site.server.registry.blob_file(old.id).unlink()
    new = prove(compose_image(), "sm_86")
    assert site.publish()["digest"] == new.manifest.digest


def test_a_named_candidate_wins_over_a_later_one(site):
    image = prove(compose_image())
    reference = site.publish("--stage")["reference"]
    site.report(image, "sm_86")
    prove(compose_image())
    site.publish("--stage")
    assert site.publish("--candidate", reference)["digest"] == site.tags()["demo"] == image.manifest.digest


def test_another_specs_candidate_is_refused(site):
    site.write_spec(name="other")
    digest = prove(compose_image("other"), "sm_86").manifest.digest
    site.run("publish", "other", "--to", site.to, "--stage")
    assert "is a build of other" in site.refusal("--candidate", digest)


def test_a_candidate_that_lost_a_layer_is_not_promoted(site):
    image = prove(compose_image(), "sm_86")
    site.publish("--stage")
    site.server.registry.blob_file(image.layers[0].blob.digest).unlink()
    site.move_to("promoter")
    assert "has lost layers" in site.refusal()


def test_the_staged_digest_is_promoted_even_if_this_copy_is_compressed_otherwise(site):
    store, image = Store(), prove(compose_image())
    site.publish("--stage")
    site.report(image, "sm_86")
    tars = {layer.diff_id: gzip.decompress(store.read(layer.blob)) for layer in image.layers}
    layers = [
        Layer(store.put(model.LAYER_GZIP, [gzip.compress(tar, 1)]), diff_id) for diff_id, tar in tars.items()
    ]
    store.tag(image_tag("demo"), store.put_config(store.read(image.config), layers))
    assert site.publish()["digest"] == image.manifest.digest


def test_each_platform_is_gated_and_they_share_one_index(site):
    site.write_spec("platforms: [linux/amd64, linux/arm64]")
    amd = prove(compose_image(), "sm_86")
    assert "--platform linux/arm64" in site.refusal(status=2)
    arm = prove(compose_image(platform="linux/arm64"))
    digest = site.publish("--stage")["digest"]
    site.move_to("promoter")
    assert "linux/arm64" in site.refusal()
    site.report(arm, "sm_90")
    assert site.publish()["digest"] == digest
    with site.client() as client:
        entries = client.require_manifest("demo").content["manifests"]
    assert [(it["digest"], it["platform"]["architecture"]) for it in entries] == [
        (amd.manifest.digest, "amd64"),
        (arm.manifest.digest, "arm64"),
    ]
    assert site.verify("--platform", "linux/arm64")["passed_on"] == {"sm_90": "H100"}


def test_an_optional_platform_is_released_if_it_is_built_and_no_child_inherits_it(site):
    site.write_spec("optional_platforms: [arm64]")
    prove(compose_image(), "sm_86")
    assert list(site.publish()["image_ids"]) == ["linux/amd64"]
    prove(compose_image(platform="linux/arm64"), "sm_90")
    assert list(site.publish()["image_ids"]) == ["linux/amd64", "linux/arm64"]

    site.write_spec("extends: demo", "child")
    assert "is for linux/amd64, not" in site.run("build", "child", "--platform", "linux/arm64", status=2)[1]
