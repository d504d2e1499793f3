"""The engine unpacks the first layers while a later wheel is still on its way."""

import os
import random
import subprocess
from dataclasses import replace
from threading import Event

import pytest

from imgbuild.build.pipeline import Options, build_image, fetch_inputs
from imgbuild.context import Context
from imgbuild.errors import SurroundingsError
from imgbuild.fetch import download
from imgbuild.host import tasks
from imgbuild.image import assembly as unpacking
from imgbuild.image import jobs, stages
from imgbuild.image.assembly import EarlyUnpacking
from imgbuild.image.jobs import missing_wheels
from imgbuild.oci.store import Store
from imgbuild.spec.loading import load_spec
from support.images import Project
from support.wheels import make_wheel

pytestmark = pytest.mark.engine


def spec_with_wheels(project, name):
    """After cudart: a large wheel of data, a large one with code, and a small one. No cache has them."""
    folder, noise = project.folder / "images", random.Random(str(project.folder))
    made = [
        make_wheel(folder, "data", files={"data/weights": noise.randbytes(8_200_000)}),
        make_wheel(folder, "code", files={"coded.py": "X = 1", "weights": noise.randbytes(8_100_000)}),
        make_wheel(folder, "late", files={"late.py": f"X = {noise.random()}"}),
    ]
    return load_spec(str(project.spec(name, f"packages: [{', '.join(f'./{w.name}' for w in made)}]")))


def hold_back(monkeypatch, engine, then=lambda: None):
    """The late wheel arrives once the engine has the large ones. Returns the images loaded until then."""
    unpacked, early = Event(), []
    load, fetch_file = type(engine).load, download.fetch_file

    def loading(self, store, image, tag):
        load(self, store, image, tag)
        if not unpacked.is_set():
            early.append(image)
        if sum(layer.blob.size > 8e6 for layer in image.layers[-2:]) == 2:
            unpacked.set()

    def fetching(wheel, *args, **options):
        if wheel.name == "late":
            assert unpacked.wait(120)
            then()
        return fetch_file(wheel, *args, **options)

    monkeypatch.setattr(unpacking, "BATCH_BYTES", 1)
    monkeypatch.setattr(type(engine), "load", loading)
    monkeypatch.setattr("imgbuild.image.jobs.download.fetch_file", fetching)
    return early


def stage_tags(running):
    listing = [*running.engine.cli(), "images", "--format", "{{.Repository}}"]
    names = subprocess.check_output(listing, env={**os.environ, **running.env}, text=True).split()
    return {name for name in names if "imgbuild-stage" in name}


def test_early_layers_start_the_image_and_do_not_change_it(any_engine, small_image, tmp_path, monkeypatch):
    project, engine = Project(tmp_path, any_engine), any_engine.engine
    spec = spec_with_wheels(project, "early")
    with monkeypatch.context() as patch:
        early = hold_back(patch, engine)
        built = build_image(spec, engine, Options(probe=False))
    assert len(early) == 3
    assert all(built.image.layers[: len(image.layers)] == image.layers for image in early)
    assert project.shell("early", "python -c 'import coded, data, late'") == ""

    # With every wheel in the cache, nothing is left to overlap.
    Store().untag(built.recipe.tag)
    assert project.build("early").id == built.image.id
    project("prune", "--image", "early", "--older-than", "52w")
    assert not any(engine.inspect(image.id) or engine.inspect(image.manifest.digest) for image in early)


def test_a_failed_download_leaves_no_early_layers(any_engine, small_image, tmp_path, monkeypatch):
    project, engine = Project(tmp_path, any_engine), any_engine.engine

    def fail():
        raise SurroundingsError("the index went away", "Try again.")

    early = hold_back(monkeypatch, engine, fail)
    with pytest.raises(SurroundingsError, match="went away"):
        build_image(spec_with_wheels(project, "lost"), engine)
    assert early
    assert not engine.inspect(early[-1].id)
    assert not engine.inspect(early[-1].manifest.digest)
    assert stage_tags(any_engine) == set()


def test_ctrl_c_ends_the_compiler_that_runs_beside_the_unpacking(project, monkeypatch):
    engine, started = project.running.engine, Event()
    run = type(engine).run

    def slow(self, reference, job):
        started.set()
        return run(self, reference, replace(job, command=["sleep", "600"]))

    def interrupt(self):
        if started.is_set():
            raise KeyboardInterrupt
        return False

    monkeypatch.setattr(type(engine), "run", slow)
    monkeypatch.setattr(EarlyUnpacking, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_image(spec_with_wheels(project, "interrupted"), engine)
    assert subprocess.check_output([*engine.cli(), "ps", "--all", "--quiet"]) == b""


def test_fetch_unpacks_nothing(project, monkeypatch):
    monkeypatch.setattr(unpacking, "BATCH_BYTES", 1)
    monkeypatch.setattr(tasks, "IDLE_INTERVAL", 0)
    monkeypatch.setattr(type(project.running.engine), "load", None)
    recipe = fetch_inputs(
        spec_with_wheels(project, "fetched"), Context(found_engine=project.running.engine), Options()
    )
    assert missing_wheels(Store(), recipe.stack.wheels) == []


def test_the_engine_builds_no_os_stage_before_the_binaries_are_checked(project, monkeypatch):
    def refuse(spec, stack):
        raise InterruptedError("checked")

    monkeypatch.setattr(jobs, "check_binaries", refuse)
    monkeypatch.setattr(stages, "build_section", None)
    with pytest.raises(InterruptedError, match="checked"):
        build_image(spec_with_wheels(project, "unchecked"), project.running.engine, Options(refresh_os=True))
