"""The engine unpacks the first layers while a later wheel is still on its way."""

import _thread
import os
import random
import subprocess
import time
from dataclasses import replace
from threading import Event, Thread

import pytest

from imgbuild.build.pipeline import Options, build_image, fetch_inputs
from imgbuild.context import Context
from imgbuild.errors import ImgbuildError, Refused
from imgbuild.fetch.transfer import discard
from imgbuild.image import assembler, assembly, packages
from imgbuild.image.packages import missing_wheels
from imgbuild.image.wheels import wheel_key
from imgbuild.oci.store import Store
from imgbuild.solve import ensure_lock
from imgbuild.spec.loading import load_spec
from support.engines import on_podman_first
from support.images import Project
from support.layers import locked
from support.wheels import make_wheel

pytestmark = pytest.mark.engine


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(assembly, "BATCH_BYTES", 1)


@pytest.fixture
def a_users_own(podman, monkeypatch):
    """The embedded Podman is given files, and unpacks nothing meanwhile."""
    monkeypatch.setattr(podman.engine, "embedded", False)


def spec_with_wheels(project, served, name):
    """After cudart: a large wheel of data, a large one with code, and a small one. No cache has them."""
    folder, noise = project.folder / "images", random.Random(str(project.folder))
    data = make_wheel(folder, "data", files={"data/weights": noise.randbytes(8_200_000)})
    code = make_wheel(folder, "code", files={"coded.py": "X = 1", "weights": noise.randbytes(8_100_000)})
    late = make_wheel(served.folder, "late", files={"late.py": f"X = {noise.random()}"})
    text = f"packages: [./{data.name}, ./{code.name}, late]\nindexes: {{late: '{served.url}'}}"
    ensure_lock(spec := load_spec(str(project.spec(name, text))))
    discard(locked(late))
    return spec


def watch_loads(monkeypatch, engine):
    """Returns the images that the engine gets until it has the large wheels, and the event of that."""
    early, unpacked, load = [], Event(), type(engine).load

    def loading(self, store, image, *more):
        load(self, store, image, *more)
        if not unpacked.is_set():
            early.append(image)
        if sum(layer.blob.size > 8e6 for layer in image.layers[-2:]) == 2:
            unpacked.set()

    monkeypatch.setattr(type(engine), "load", loading)
    return early, unpacked


def stage_tags(running):
    listing = [*running.engine.cli(), "images", "--format", "{{.Repository}}"]
    names = subprocess.check_output(listing, env={**os.environ, **running.env}, text=True).split()
    return {name for name in names if "imgbuild-stage" in name}


@on_podman_first
def test_early_layers_start_the_image_and_do_not_change_it(
    any_engine, small_image, a_users_own, served, tmp_path, monkeypatch
):
    project, engine = Project(tmp_path, any_engine), any_engine.engine
    spec = spec_with_wheels(project, served, "early")
    early, unpacked = watch_loads(monkeypatch, engine)
    served.intercept = lambda request: not unpacked.wait(120)
    built = build_image(spec, engine, Options(probe=False))
    assert len(early) == 3
    assert all(built.image.layers[: len(image.layers)] == image.layers for image in early)
    assert project.shell("early", "python -c 'import coded, data, late'") == ""

    # With every wheel in the cache, nothing is left to overlap.
    Store().untag(built.recipe.tag)
    assert project.build("early").id == built.image.id
    project("prune", "--image", "early", "--older-than", "52w")
    assert not any(engine.inspect(image.id) or engine.inspect(image.manifest.digest) for image in early)


@on_podman_first
def test_a_failed_download_leaves_no_early_layers(
    any_engine, small_image, a_users_own, served, tmp_path, monkeypatch
):
    project, engine = Project(tmp_path, any_engine), any_engine.engine
    spec = spec_with_wheels(project, served, "lost")
    early, unpacked = watch_loads(monkeypatch, engine)

    def gone(request):
        unpacked.wait(120)
        request.answer(404)
        return True

    served.intercept = gone
    with pytest.raises(ImgbuildError, match="late"):
        build_image(spec, engine)
    assert early
    assert not engine.inspect(early[-1].id)
    assert not engine.inspect(early[-1].manifest.digest)
    assert stage_tags(any_engine) == set()


def test_ctrl_c_ends_the_compiler_that_runs_beside_the_unpacking(project, served, monkeypatch):
    engine, spec = project.running.engine, spec_with_wheels(project, served, "interrupted")
    run, containers = type(engine).run, [*engine.cli(), "ps", "--all", "--quiet"]

    def interrupt():
        while not subprocess.check_output(containers):
            time.sleep(0.1)
        _thread.interrupt_main()

    def slow(self, reference, job):
        Thread(target=interrupt, daemon=True).start()
        return run(self, reference, replace(job, command=["sleep", "600"]))

    monkeypatch.setattr(type(engine), "run", slow)
    with pytest.raises(KeyboardInterrupt):
        build_image(spec, engine)
    assert subprocess.check_output(containers) == b""


@pytest.mark.parametrize("load", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_bytecode_is_made_while_nvidias_wheels_are_on_their_way(project, served, monkeypatch, load):
    engine, spec = project.running.engine, spec_with_wheels(project, served, "ahead")
    cudart = next(it for it in ensure_lock(spec).platforms["linux/amd64"].wheels if it.role == "cuda")
    Store()._note(wheel_key(cudart)).unlink()
    merged, splice, group = Event(), packages.splice_wheel, assembler.group_layers

    def splicing(store, wheel, *more):
        assert wheel != cudart or merged.wait(60)
        return splice(store, wheel, *more)

    monkeypatch.setattr(packages, "splice_wheel", splicing)
    monkeypatch.setattr(assembler, "group_layers", lambda *it, **more: (group(*it, **more), merged.set())[0])
    built = build_image(spec, engine, Options(probe=False, load=load))
    Store().untag(built.recipe.tag)
    assert project.build("ahead").id == built.image.id


def test_fetch_unpacks_nothing(project, served, monkeypatch):
    engine, spec = project.running.engine, spec_with_wheels(project, served, "fetched")
    loaded, _ = watch_loads(monkeypatch, engine)
    recipe = fetch_inputs(spec, Context(found_engine=engine), Options())
    assert (missing_wheels(Store(), recipe.stack.wheels), loaded) == ([], [])


def test_the_engine_builds_no_os_stage_before_the_binaries_are_checked(project, monkeypatch, capsys):
    def refuse(spec, stack):
        raise Refused("a library is missing")

    spec = load_spec(str(project.spec("unchecked")))
    monkeypatch.setattr(assembler, "check_binaries", refuse)
    with pytest.raises(Refused, match="a library is missing"):
        build_image(spec, project.running.engine, Options(refresh_os=True))
    assert "Building the os stage" not in capsys.readouterr().err
