"""A command works on the image of its own spec, as that stands, whatever else happens meanwhile."""

import json
import os
import stat

import pytest

from imgbuild.build.pipeline import Options, build_image
from imgbuild.image import assembler
from imgbuild.image.stages import run_script
from imgbuild.oci.store import Store
from imgbuild.probe import images
from imgbuild.spec.loading import load_spec
from support.engines import ENGINES
from support.images import Project, file_tree
from support.layers import one_member

pytestmark = pytest.mark.engine


def test_a_changed_spec_is_refused_by_publish_and_warned_of_by_the_rest(project, registry, tmp_path):
    notes = project.spec("edited", "copy: {notes: /srv/}").with_name("notes")
    notes.write_text("first")
    project("build", "edited")
    notes.write_text("second")
    project.spec("edited", "copy: {notes: /srv/}\nrun: ['false']")
    project("build", "edited", status=1)

    publish = ["publish", "edited", "--to", f"{registry.host}/gpu", "--allow-no-gpu"]
    for command in (
        publish,
        ["run", "edited", "true"],
        ["probe", "edited"],
        ["export", "edited", "--oci", "o"],
    ):
        said = project(*command, status=int(command is publish)).stderr
        assert "edited.yaml:5: `run` has changed\n  images/notes has changed" in said
    assert registry.tags("gpu") == {}

    other = Project(tmp_path / "other", project.running)
    other.spec("edited")
    assert "edited has not been built" in other("run", "edited", "true", status=2).stderr


def test_a_file_that_changes_during_the_build_is_not_taken_for_the_old_one(project, monkeypatch):
    path = project.spec("raced", "copy: {notes: /srv/}")
    notes, wire = path.with_name("notes"), run_script
    notes.write_text("kept")
    monkeypatch.setattr(assembler, "run_script", lambda *given: notes.write_text("slip") and wire(*given))
    build_image(load_spec(str(path)), project.running.engine, Options(probe=False))
    notes.write_text("kept")
    project.build("raced")
    assert project.shell("raced", "cat /srv/notes") == "kept"


def test_a_build_probes_its_own_image_though_another_takes_the_tag(project, small_image, monkeypatch):
    engine, probe_image = project.running.engine, images.probe_image
    spec = load_spec(str(project.spec("twin", "probes: {'no': 'false'}")))

    def after_the_other_build(*given, **options):
        engine.tag(small_image.tag, "localhost/imgbuild/twin:latest")
        return probe_image(*given, **options)

    monkeypatch.setattr("imgbuild.build.pipeline.probe_image", after_the_other_build)
    built = build_image(spec, engine)
    assert (built.receipt.image_id, built.exit_code) == (built.image.id, 1)


def test_two_files_of_one_name_are_not_built_as_one(project):
    first = Project(project.folder / "a").spec("x", "run: ['false']")
    second = Project(project.folder / "b").spec("x")
    assert "both give an image called x" in project("build", first, second, status=2).stderr


def test_probe_takes_the_platform_that_the_gate_names(project):
    project.spec("two", "cuda: 12.8\nplatforms: [amd64, arm64]")
    assert "two has not been built" in project("probe", "two", "--platform", "linux/arm64", status=2).stderr


@pytest.mark.parametrize(
    "running", ["podman", *(pytest.param(it, marks=pytest.mark.extended) for it in ENGINES[1:])]
)
@pytest.mark.extended
def test_odd_files_modes_and_accounts_reach_the_image_and_no_layer_repeats(request, running, project):
    project.running = request.getfixturevalue(running)
    project.spec("lender", "run: [useradd --uid 1000 app, 'true', 'true']")
    steps = ["echo 1 > /v", "echo 2 > /v", "echo 1 > /v"]
    copy = {"app": "/app", "app/sealed/tool": "/app/it's $HOME"}
    spec = project.spec("odd", f"extends: lender\nuser: worker\ncopy: {json.dumps(copy)}\nrun: {steps}")
    modes = {"n" * 245: 0o644, "Icon\r": 0o600, "caf\udce9": 0o644, "sealed/tool": 0o4755, "sealed": 0o555}
    (spec.with_name("app") / "sealed").mkdir(parents=True)
    for name, mode in modes.items():
        (spec.with_name("app") / name).touch()
        os.chmod(spec.with_name("app") / name, mode)

    image = project.build("odd")
    tree = file_tree(image)
    assert {name: stat.S_IMODE(tree[f"/app/{name}"][1]) for name in modes} == modes
    assert tree["/app/it's $HOME"][1] == 0o4755
    assert len({layer.diff_id for layer in image.layers}) == len(image.layers)
    assert project.shell("odd", "whoami; id -u app; cat /v").split() == ["worker", "1000", "1"]
    for layer in image.layers:
        one_member(Store().path(layer.blob.digest).read_bytes())
