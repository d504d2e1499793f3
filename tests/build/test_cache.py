"""A cache that was pruned, moved or damaged still builds the same image."""

import json
import os
import shutil
import subprocess

import pytest

from imgbuild.oci.store import Store
from support.engines import remove_storage, require_root
from support.images import Project, copy_cache

pytestmark = pytest.mark.engine


@pytest.fixture
def alone(small_image, shared_cache, tmp_path):
    """A project with a cache of its own, and the embedded Podman in it."""
    cache = copy_cache(shared_cache, tmp_path / "caches/first")
    yield Project(tmp_path / "project", env={"IMGBUILD_CACHE": str(cache), "IMGBUILD_ENGINE": "podman"})
    remove_storage(cache.parent)


def build(project, *options):
    result = project("build", "app", "--no-probe", "--json", *options)
    return json.loads(result.stdout)["image_id"], "is up to date" in result.stderr


@pytest.mark.extended
def test_a_built_image_stays_up_to_date_after_a_prune_and_a_move(alone, tmp_path):
    alone.spec("app", "run: [date +%N > /built]")
    image_id, _ = build(alone)
    alone("prune")
    assert build(alone, "--offline") == (image_id, True)

    alone.env["IMGBUILD_CACHE"] = str((tmp_path / "caches/first").rename(tmp_path / "caches/moved"))
    assert build(alone, "--offline") == (image_id, True)
    assert alone.shell("app", "echo runs") == "runs\n"


@pytest.mark.extended
@pytest.mark.parametrize("free", [45, 110])
def test_a_disk_that_fills_during_a_step_is_not_the_steps_fault(small_image, shared_cache, tmp_path, free):
    require_root()
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8g", "small", disk], check=True)
    try:
        cache = copy_cache(shared_cache, disk / "cache")
        project = Project(tmp_path, env={"IMGBUILD_CACHE": str(cache), "IMGBUILD_ENGINE": "podman"})
        big = project.spec("app").with_name("big")
        build(project)
        big.write_bytes(os.urandom(20_000_000))
        project.spec("app", "copy: {big: /big}\nrun: [cp /big /again]")
        size = shutil.disk_usage(disk).used + free * 1_000_000
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        assert "the disk is full" in project("build", "app", status=3).stderr
    finally:
        remove_storage(disk)


@pytest.mark.extended
@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(
    "files",
    ["oci/layers/*", "oci/stamps/*", "oci/index.json", "oci/blobs/*/*", "scans/**/*", "receipts/**/*"],
)
def test_each_kind_of_file_may_be_emptied_or_cut(alone, tmp_path, files, kept):
    alone.spec("app", "packages: [six]")
    alone("build", "app")
    paths = [path for path in (tmp_path / "caches/first").glob(files) if path.is_file()]
    assert paths
    for path in paths:
        path.chmod(0o644)
        os.truncate(path, int(path.stat().st_size * kept))
    result = json.loads(alone("build", "app", "--json").stdout)
    store = Store(tmp_path / "caches/first/oci")
    assert (result["status"], store.verify(store.get(result["image"]))) == ("passed", True)
