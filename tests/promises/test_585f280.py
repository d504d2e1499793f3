"""Lock format 2, and the cache and the attachments that came with it, keep opening, whole.

The files are those of one real build from two sources. To stay small, the cached and the published image
lack that build's OS and CUDA layers.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest

from imgbuild.check.nvidia import StackRecord
from imgbuild.context import Context
from imgbuild.fetch.binaries import is_scanned
from imgbuild.fetch.evidence import Contents, cache_path
from imgbuild.host.cache import read_sealed, sealed
from imgbuild.image.remote_cache import Releases
from imgbuild.image.wheels import spliced
from imgbuild.lock import dump_lock, read_lock
from imgbuild.oci.pruning import prune
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.store import Store
from imgbuild.probe.gate import receipts_for
from imgbuild.probe.model import parse_receipt
from imgbuild.solve.pins import lock_status
from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.layers import contents
from support.registries import pull_image

FOLDER = Path(__file__).parent / "585f280"
SPEC, LOCK = FOLDER / "sources.yaml", FOLDER / "sources.lock"
IMAGE_ID = "sha256:8f45a65422ad3ee6e48723386250892b38e3981555c03c09faa9422ed94753e1"
CERTIFICATES = {name: os.environ.get(name, "") for name in ("SSL_CERT_FILE", "PIP_CERT")}
SIX = "sha256:fa4aa48e5054b4c3cca18143ee580e986ba17ee19c988d6b9de160a700c4dc06"


def unpack(name, target):
    with tarfile.open(FOLDER / name) as archive:
        archive.extractall(target, filter="data")


@pytest.fixture
def published(registry, no_engine):
    unpack("registry.tar.gz", registry.folder / "data")
    return f"{registry.host}/gpu:sources"


def test_the_lock_is_current_and_is_written_as_it_was_read():
    lock = read_lock(LOCK)
    assert lock.format == 2
    assert [it.kind for it in lock.platforms["linux/amd64"].sources] == ["index", "folder"]
    assert lock_status(load_spec(SPEC)).state == "current"
    assert dump_lock(lock) == LOCK.read_text()


def test_the_receipt_and_the_stack_record_lose_nothing():
    receipt, stack = (FOLDER / "receipt.json").read_bytes(), (FOLDER / "stack.json").read_bytes()
    assert parse_receipt(receipt).to_json().items() >= json.loads(receipt).items()
    assert json.loads(StackRecord.parse(stack).dump()).items() >= json.loads(stack).items()


def test_the_cache_gives_its_image_receipt_layer_and_scan_even_after_a_prune(empty_cache):
    unpack("cache.tar.gz", empty_cache)
    assert prune(Context().store).removed == 3  # The attachments, which are read from the image again.
    (six,) = (it for it in read_lock(LOCK).platforms["linux/amd64"].wheels if it.name == "six")
    image = Store().get("localhost/imgbuild/sources:latest")
    assert image.id == IMAGE_ID
    assert "opt/venv/lib/python/site-packages/docopt.py" in contents(Store(), image.layers[0])
    assert [receipt.status for receipt in receipts_for(IMAGE_ID)] == ["passed"]
    assert is_scanned(six)
    assert spliced(Store(), six).diff_id == SIX


def test_what_the_solver_read_of_a_wheel_is_kept(empty_cache):
    unpack("cache.tar.gz", empty_cache)
    path = cache_path("0" * 64, thorough=False)
    path.write_bytes(sealed({"libraries": ["demo/libdemo.so"], "modules": ["demo"]}))
    assert Context().store
    found = Contents.model_validate(read_sealed(path))
    assert (list(found.libraries), found.modules) == (["demo/libdemo.so"], ["demo"])


def test_the_cached_image_can_be_published_with_its_provenance(registry, empty_cache, no_engine):
    unpack("cache.tar.gz", empty_cache)
    arguments = ["--to", f"{registry.host}/gpu", "--allow-no-gpu", "--json"]
    assert IMAGE_ID in imgbuild("publish", SPEC, *arguments, env=no_engine).stdout
    blobs = registry.folder.glob("data/**/blobs/sha256/*/*/data")
    assert any(b"git.example/acme/gpu" in blob.read_bytes() for blob in blobs)


def test_the_published_image_verifies_lists_its_packages_and_can_be_pulled(published, no_engine):
    said = imgbuild("verify", published, "--gpu=a100", "--driver=535", "--json", env=no_engine)
    verdict, sbom = json.loads(said.stdout), json.loads(imgbuild("sbom", published, env=no_engine).stdout)
    assert (verdict["image_id"], verdict["cuda"], len(verdict["receipts"])) == (IMAGE_ID, "12.1.1", 1)
    assert {it["id"] for it in verdict["checks"] if it["status"] == "passed"} >= {"receipt", "gpu", "driver"}
    assert {"six", "docopt", "helper"} <= {it["name"] for it in sbom["components"]}
    assert pull_image(published, "linux/amd64", Store()).id == IMAGE_ID


def test_the_published_record_of_layers_opens(published):
    with Repository(Reference.parse(published)) as repository:
        releases = Releases(repository, load_spec(SPEC), "linux/amd64", lambda *_: None)
        (release,) = releases.own(lambda it: True)
    assert SIX in release.origins.layers.values()
    assert {wheel.name for wheel in release.origins.built.values()} >= {"docopt", "helper"}


def test_the_published_image_has_a_history_and_can_be_shown_and_extended(published, no_engine, tmp_path):
    (release,) = json.loads(imgbuild("history", published, "--json", env=no_engine).stdout)
    shown = json.loads(imgbuild("show", published, "--json", env=no_engine).stdout)
    assert "sources" in release["tags"] and shown["packages"]["helper"]
    (tmp_path / "child.yaml").write_text(f"extends: {published}\npackages: [idna==3.7]")
    # The index needs the machine's CAs.
    imgbuild("lock", tmp_path / "child.yaml", env=no_engine | CERTIFICATES)
    parent, child = read_lock(LOCK), read_lock(tmp_path / "child.lock")
    assert child.built_on.digest == release["digest"]
    before, after = (set(it.platforms["linux/amd64"].files) for it in (parent, child))
    assert before < after and [it.name for it in after - before] == ["idna"]
