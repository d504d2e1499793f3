"""What a publication takes from the cache is checked, or made again."""

import hashlib

import pytest

from imgbuild.host.cache import cache_dir
from imgbuild.oci.reference import image_tag
from support.layers import one_member, split
from support.releases import compose_image, prove

DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[:-20],
    "edited": lambda data: data.replace(b"1", b"2"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("filename", ["sbom.cdx.json", "stack.json", "lock.json"])
def test_a_damaged_attachment_is_made_again_from_the_image(site, filename, damage):
    image = prove(compose_image(), "sm_86")
    site.run("publish", "demo", "--to", site.to, "--dry-run")
    (path,) = cache_dir("attachments").glob(f"*/{filename}")
    whole = path.read_bytes()
    path.write_bytes(DAMAGE[damage](whole))
    site.publish()
    assert [artifact.data for artifact in site.attachments(image, filename)] == [whole]


def published_tars(site):
    with site.client() as client:
        manifest = client.require_manifest("demo").content
    blobs = (site.server.registry.blob_file(layer["digest"]).read_bytes() for layer in manifest["layers"])
    return manifest["config"]["digest"], [
        f"sha256:{hashlib.sha256(one_member(it)).hexdigest()}" for it in blobs
    ]


def test_an_old_caches_layers_are_joined_before_they_are_published(site):
    image = split(prove(compose_image(), "sm_86"), image_tag("demo"))
    site.publish()
    assert published_tars(site) == (image.id, [layer.diff_id for layer in image.layers])


def test_a_release_with_split_layers_is_replaced_and_its_gpu_receipts_carry_over(site, monkeypatch):
    image = split(prove(compose_image()), image_tag("demo"))
    with monkeypatch.context() as patch:
        patch.setattr("imgbuild.publish.candidates.joined_image", lambda store, image: image)
        site.publish("--allow-no-gpu")
    site.report(image, "sm_90")
    site.publish()
    assert published_tars(site) == (image.id, [layer.diff_id for layer in image.layers])
    assert site.verify()["passed_on"] == {"sm_90": "H100"}
