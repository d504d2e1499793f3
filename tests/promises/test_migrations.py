"""A cache of an earlier release is migrated once, whatever else happens to it meanwhile."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from imgbuild.build.unchanged import borrowed
from imgbuild.context import Context
from imgbuild.fetch.binaries import is_scanned
from imgbuild.image.recipe import Recipe
from imgbuild.image.stages import cached_stage, stage_tag
from imgbuild.image.wheels import spliced
from imgbuild.image.workspace import Workspace
from imgbuild.lock import read_lock
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.store import Store
from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.layers import SETTINGS, member, one_member, tar_layer
from support.locks import make_lock

FOLDER = Path(__file__).parent
BUILT = "localhost/imgbuild/sources:latest"
FIRST_BUILD_SH = "edb458cf2c1da124995c8eb931948d376203f9aa6a11b7274f916c318514238f"
PASSWORD = "index-pass-4f9c1"

# It kills itself just before its Nth rename, by which every file of the cache appears.
OPEN = """
import itertools, os, signal, sys
from imgbuild.context import Context
renames = itertools.count(1)
def hook(event, _):
    if event == "os.rename" and next(renames) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
Context().store
"""


def unpack(release, cache):
    with tarfile.open(FOLDER / release / "cache.tar.gz") as archive:
        archive.extractall(cache, filter="data")


def assert_six_is_ready():
    wheels = read_lock(FOLDER / "0.1.0/legacy.lock").platforms["linux/amd64"].wheels
    (six,) = (it for it in wheels if it.name == "six")
    assert is_scanned(six)
    assert b"six.py" in one_member(Store().read(spliced(Store(), six).blob))


def test_the_notes_of_a_built_image_become_its_record(empty_cache):
    unpack("585f280", empty_cache)
    image = Store().get(BUILT)
    old = {key: Store().read_note(f"{key} {image.id}") for key in ("spec of", "circumstances of")}
    record = read_record(Context().store, image.id)
    assert record["path"] == old["spec of"]["path"]
    assert record["provenance"] == old["circumstances of"]["facts"]
    assert len(record["attachments"]) == 3


def test_a_record_that_is_newer_than_the_notes_stays(empty_cache):
    unpack("585f280", empty_cache)
    image = Store().get(BUILT)
    update_record(Store(), image.config, path="ab")
    assert read_record(Context().store, image.id)["path"] == "ab"


def test_prune_spares_what_an_old_note_kept(empty_cache):
    unpack("585f280", empty_cache)
    store = Store()
    image, stage = store.get(BUILT), tar_layer(store, member("stage", b"kept"))
    store.write_note(f"kept with {image.id}", image.config, {"kept": [stage.blob.digest]})
    imgbuild("prune")
    assert store.has(stage.blob)


def test_a_borrowed_image_still_knows_its_registry(empty_cache):
    store = Store()
    image = store.put_image(SETTINGS, [tar_layer(store, member("file", b"1"))])
    home = f"registry.example/gpu@{image.manifest.digest}"
    store.tag(BUILT, image)
    store.evict(image.layers[0].blob.digest)
    store.write_note(f"borrowed {image.manifest.digest}", image.manifest, {"from": home})
    assert str(borrowed(Context().store, BUILT)[1]) == home


@pytest.mark.parametrize("rename", [2, 4, 7])
def test_after_a_kill_two_processes_at_once_carry_on(empty_cache, rename):
    unpack("0.1.0", empty_cache)
    assert subprocess.run([sys.executable, "-c", OPEN, str(rename)]).returncode == -signal.SIGKILL
    others = [subprocess.Popen([sys.executable, "-c", OPEN, "0"]) for _ in range(2)]
    assert [it.wait() for it in others] == [0, 0]
    assert_six_is_ready()
    # No rename is left to make.
    assert subprocess.run([sys.executable, "-c", OPEN, "1"]).returncode == 0


def test_other_files_and_damaged_ones_are_left_alone(empty_cache, tmp_path):
    unpack("0.1.0", empty_cache)
    scan, scans = json.dumps({"libraries": {}, "binaries": []}), empty_cache / "scans"
    files = {scans / "mine-1.json": scan, tmp_path / "outside": scan}
    files |= {scans / f"{'a' * 64}-1.json": '{"tenancy": "acme"}', scans / f"{'b' * 64}-1.json": "[1"}
    for path, text in files.items():
        path.write_text(text)
    os.symlink(tmp_path / "outside", link := scans / f"{'c' * 64}-1.json")
    assert Context().store.tags()
    assert {path: path.read_text() for path in files} == files
    assert link.is_symlink()
    assert_six_is_ready()


def test_a_migration_that_fails_stops_no_command_and_is_tried_again(empty_cache, capsys):
    unpack("0.1.0", empty_cache)
    (empty_cache / "locks").write_text("in the way")
    assert Context().store.tags()
    assert "cannot bring the cache up to date" in capsys.readouterr().err
    (empty_cache / "locks").unlink()
    assert Context().store.tags()
    assert_six_is_ready()


@pytest.mark.parametrize("leaks", [False, True])
def test_a_stage_of_the_first_release_serves_unless_it_holds_a_password(empty_cache, monkeypatch, leaks):
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, f"http://builder:{PASSWORD}@127.0.0.1:1/simple")
    recipe = Recipe(load_spec(FOLDER / "0.1.0/legacy.yaml"), make_lock(), "linux/amd64")
    work = Workspace(recipe, Context(offline=True), ExitStack())
    store, text = work.store, f"builder:{PASSWORD}" if leaks else "nothing"
    parent = store.put_image(SETTINGS, [tar_layer(store, member("bin/sh", b""))])
    stage = store.put_image(SETTINGS, [*parent.layers, tar_layer(store, member("etc/left", text.encode()))])
    store.tag(stage_tag(work, parent, "os", FIRST_BUILD_SH), stage)
    assert cached_stage(work, parent, "os") == (None if leaks else stage)
    assert store.get(stage_tag(work, parent, "os")) == (None if leaks else stage)
