"""A real arm64 image, under a qemu that only the test's own namespace has."""

import json

import pytest

from support.caches import copy_cache
from support.emulation import own_handlers
from support.engines import remove_storage

pytestmark = pytest.mark.engine

NAME = "cu130-cudnn9-runtime"
ARM = ("--platform", "linux/arm64")


@pytest.fixture
def cache(small_image, shared_cache, tmp_path):
    """With an embedded Podman that starts inside the namespace."""
    yield {"IMGBUILD_CACHE": str(copy_cache(shared_cache, tmp_path / "cache"))}
    remove_storage(tmp_path / "cache")


def test_without_an_emulator_the_error_says_that_before_anything_is_fetched(cache, tmp_path):
    with own_handlers(tmp_path, qemu=False) as inside:
        said = inside.imgbuild("build", NAME, *ARM, env=cache, status=3).stderr
    assert said.partition("error: ")[2].startswith("there is no emulator for linux/arm64")
    assert "Fetching and splicing" not in said
    assert "Bootstrapping" not in said


@pytest.mark.extended
@pytest.mark.timeout(3600)
def test_it_is_built_probed_and_published_with_amd64_under_one_index(cache, tmp_path, registry):
    to = f"{registry.host}/gpu"
    publish = ("publish", NAME, "--to", to, "--allow-no-gpu", "--json")
    with own_handlers(tmp_path, qemu=True) as inside:

        def run(*words):
            return json.loads(inside.imgbuild(*words, env=cache).stdout)

        native = run("build", NAME, "--json")
        assert list(run(*publish)["image_ids"]) == ["linux/amd64"]
        emulated = run("build", NAME, *ARM, "--json")
        published = run(*publish)
        verdict = run("verify", f"{to}:{NAME}", *ARM, "--json")
        components = run("sbom", f"{to}:{NAME}", *ARM)["components"]
    assert ("emulated" in native, emulated["emulated"], emulated["status"]) == (False, True, "passed")
    assert {it["id"] for it in emulated["checks"] if it["status"] == "passed"} >= {
        "load.cudnn",
        "load.cublas",
    }
    assert published["image_ids"] == {"linux/amd64": native["image_id"], "linux/arm64": emulated["image_id"]}
    index = json.loads(registry.blob_file(registry.tags("gpu")[NAME]).read_bytes())
    assert [it["platform"]["architecture"] for it in index["manifests"]] == ["amd64", "arm64"]
    assert [it["summary"] for it in verdict["checks"] if "under emulation" in it["summary"]]
    assert any("arch=arm64" in it.get("purl", "") for it in components)

    with own_handlers(tmp_path, qemu=False) as inside:
        for words in (("probe", NAME, *ARM), ("run", NAME, *ARM), ("probe", f"{to}:{NAME}", *ARM)):
            assert "error: there is no emulator" in inside.imgbuild(*words, env=cache, status=3).stderr
