"""Files that release 0.1.0 wrote keep opening, whole.

The spec, lock, receipt and stack.json are those of one real build. To stay small, the cached and the
published image hold only that build's layer of `six` and its files from /opt/imgbuild.
"""

import json
import tarfile
from pathlib import Path

from imgbuild.advisories.records import packages_of
from imgbuild.check.nvidia import StackRecord
from imgbuild.context import Context
from imgbuild.fetch.binaries import is_scanned
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.image.wheels import spliced
from imgbuild.lock import dump_lock, read_lock
from imgbuild.oci.store import Store
from imgbuild.probe.gate import receipts_for
from imgbuild.probe.model import parse_receipt
from imgbuild.solve.pins import lock_status
from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.layers import contents
from support.registries import pull_image

FOLDER = Path(__file__).parent / "0.1.0"
SPEC = FOLDER / "legacy.yaml"
IMAGE_ID = "sha256:c547168770382af00c52496878d6f20afea3183d34daa0fd4c52f26a976abeb8"
SIX = "sha256:fa4aa48e5054b4c3cca18143ee580e986ba17ee19c988d6b9de160a700c4dc06"


def unpack(name, target):
    with tarfile.open(FOLDER / name) as archive:
        archive.extractall(target, filter="data")


def test_the_lock_is_current_and_is_written_as_it_was_read():
    assert lock_status(load_spec(SPEC)).state == "current"
    assert dump_lock(read_lock(FOLDER / "legacy.lock")) == (FOLDER / "legacy.lock").read_text()


def test_the_receipt_loses_nothing():
    data = (FOLDER / "receipt.json").read_bytes()
    assert parse_receipt(data).to_json().items() >= json.loads(data).items()


def test_the_stack_record_loses_nothing():
    data = (FOLDER / "stack.json").read_bytes()
    assert json.loads(StackRecord.parse(data).dump()).items() >= json.loads(data).items()


def test_the_cache_gives_its_image_receipt_layer_scan_and_download(empty_cache):
    unpack("cache.tar.gz", empty_cache)
    (six,) = (
        it for it in read_lock(FOLDER / "legacy.lock").platforms["linux/amd64"].wheels if it.name == "six"
    )
    assert Context().store.get("localhost/imgbuild/legacy:latest").id == IMAGE_ID
    assert [receipt.status for receipt in receipts_for(IMAGE_ID)] == ["passed"]
    assert is_scanned(six)
    assert fetch_file(six, None, index_settings(offline=True)).stat().st_size == six.size
    layer = spliced(Store(), six)
    assert layer.diff_id == SIX
    assert "opt/venv/lib/python/site-packages/six.py" in contents(Store(), layer)


def test_the_cached_image_opens_but_must_be_built_again_to_be_published(registry, empty_cache, no_engine):
    unpack("cache.tar.gz", empty_cache)
    assert IMAGE_ID in imgbuild("sbom", SPEC, env=no_engine).stdout
    said = imgbuild(
        "publish", SPEC, "--to", f"{registry.host}/gpu", "--allow-no-gpu", env=no_engine, status=1
    )
    assert "no record of its inputs" in said.stderr
    assert registry.tags("gpu") == {}


def test_the_published_image_verifies_and_can_be_pulled(registry, no_engine):
    unpack("registry.tar.gz", registry.folder / "data")
    reference = f"{registry.host}/gpu:legacy"
    verdict = json.loads(
        imgbuild("verify", reference, "--gpu=a100", "--driver=535", "--json", env=no_engine).stdout
    )
    assert (verdict["image_id"], verdict["cuda"], len(verdict["receipts"])) == (IMAGE_ID, "12.1.1", 1)
    assert {check["id"] for check in verdict["checks"] if check["status"] == "passed"} >= {
        "receipt",
        "gpu",
        "driver",
    }
    assert pull_image(reference, "linux/amd64", Store()).id == IMAGE_ID


def test_the_published_sbom_gives_a_rebuilt_package_its_sources_version(tmp_path):
    unpack("registry.tar.gz", tmp_path)
    (sbom,) = (data for path in tmp_path.rglob("data") if b"pkg:deb" in (data := path.read_bytes()))
    (bash,) = (it for it in packages_of(sbom)[0] if it.name == "bash")
    assert bash.version == "5.2.15-2"
    assert bash.purls == ("pkg:deb/debian/bash@5.2.15-2%2Bb13?arch=amd64&distro=debian-12&upstream=bash",)


def test_the_published_image_can_be_extended(registry, empty_cache, tmp_path):
    unpack("registry.tar.gz", registry.folder / "data")
    (tmp_path / "child.yaml").write_text(f"extends: {registry.host}/gpu:legacy\npackages: [idna==3.7]")
    imgbuild("lock", tmp_path / "child.yaml")
    before, after = (read_lock(it) for it in (FOLDER / "legacy.lock", tmp_path / "child.lock"))
    assert after.platforms["linux/amd64"].packages == before.platforms["linux/amd64"].packages | {
        "idna": "3.7"
    }
