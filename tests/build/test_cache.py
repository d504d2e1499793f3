"""A cache that was pruned, moved or damaged still builds the same image."""

import json
import os
import shutil
import subprocess

import pytest

from imgbuild.oci.store import Store
from support.caches import copy_cache, share_downloads
from support.engines import remove_storage, require_root
from support.images import Project
from support.registries import running_registry

pytestmark = pytest.mark.engine


def project_on(cache, folder):
    """A project with a cache of its own, and the embedded Podman in it."""
    return Project(folder, env={"IMGBUILD_CACHE": str(cache), "IMGBUILD_ENGINE": "podman"})


@pytest.fixture(scope="module")
def small(small_image, shared_cache, tmp_path_factory):
    """A cache that holds one image. A registry has its OS layers, which would take a minute to make again."""
    folder = tmp_path_factory.mktemp("cached")
    share_downloads(shared_cache, folder / "cache")
    with running_registry() as registry:
        project = project_on(folder / "cache", folder / "project")
        project.cache, project.remote = folder / "cache", f"{registry.host}/gpu"
        small_image.project("publish", "small", "--build", "--to", project.remote, "--allow-no-gpu")
        project.spec("app", "packages: [six]")
        project("build", "app", "--cache-from", project.remote)
        yield project
    remove_storage(folder / "cache")


@pytest.fixture
def alone(small, tmp_path):
    yield project_on(copy_cache(small.cache, tmp_path / "caches/first", portable=True), tmp_path / "project")
    remove_storage(tmp_path / "caches")


def build(project, *options):
    result = project("build", "app", "--no-probe", "--json", *options)
    return json.loads(result.stdout)["image_id"], "is up to date" in result.stderr


def test_a_built_image_stays_up_to_date_after_a_prune_and_a_move(alone, tmp_path):
    alone.spec("app", "run: [date +%N > /built]")
    image_id, _ = build(alone)
    alone("prune")
    assert build(alone, "--offline") == (image_id, True)

    alone.env["IMGBUILD_CACHE"] = str((tmp_path / "caches/first").rename(tmp_path / "caches/moved"))
    assert build(alone, "--offline") == (image_id, True)
    assert alone.shell("app", "echo runs") == "runs\n"


@pytest.mark.parametrize("free", [45, pytest.param(110, marks=pytest.mark.extended)])
def test_a_disk_that_fills_during_a_step_is_not_the_steps_fault(small, tmp_path, free):
    require_root()
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8g", "small", disk], check=True)
    try:
        project = project_on(copy_cache(small.cache, disk / "cache"), tmp_path)
        big = project.spec("app").with_name("big")
        build(project)
        big.write_bytes(os.urandom(20_000_000))
        project.spec("app", "copy: {big: /big}\nrun: [cp /big /again]")
        size = shutil.disk_usage(disk).used + free * 1_000_000
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        assert "the disk is full" in project("build", "app", status=3).stderr
    finally:
        remove_storage(disk)


@pytest.mark.parametrize("kept", [pytest.param(0, marks=pytest.mark.extended), 0.5])
@pytest.mark.parametrize(
    "files",
    ["oci/layers/*", "oci/stamps/*", "oci/index.json", "oci/blobs/*/*", "scans/**/*", "receipts/**/*"],
)
def test_each_kind_of_file_may_be_emptied_or_cut(small, files, kept):
    """Each case leaves the cache whole for the next."""
    paths = [path for path in small.cache.glob(files) if path.is_file()]
    assert paths
    for path in paths:
        path.chmod(0o644)
        os.truncate(path, int(path.stat().st_size * kept))
    result = json.loads(small("build", "app", "--json", "--cache-from", small.remote).stdout)
    store = Store(small.cache / "oci")
    assert (result["status"], store.verify(store.get(result["image"]))) == ("passed", True)
