import json
import os
import signal
import subprocess
import time

import pytest

from imgbuild.build.pipeline import Options, build_image
from imgbuild.image import assembly, stages
from imgbuild.oci.store import Store
from imgbuild.spec.loading import load_spec
from support.caches import copy_cache
from support.cli import COMMAND
from support.images import Project

pytestmark = pytest.mark.engine


def blobs(image):
    return [layer.blob.digest for layer in image.layers]


def test_the_json_is_the_contracts(small_image):
    result = small_image.result
    assert (result["status"], result["gpu"]) == ("passed", "not-run")
    assert result["image_id"] == small_image.project.running.engine.inspect(result["image"]).id
    assert all(check.keys() >= {"id", "status", "summary", "remedy"} for check in result["checks"])


def test_every_engine_builds_and_probes_the_same_image(any_engine, small_image, tmp_path):
    project = Project(tmp_path, any_engine)
    project.spec("small")
    Store().untag(small_image.tag)
    result = json.loads(project("build", "small", "--json").stdout)
    assert (result["status"], result["image_id"]) == ("passed", small_image.result["image_id"])
    assert any_engine.engine.inspect(small_image.tag).id == result["image_id"]
    assert project("run", "small", "--", "sh", "-c", "cat; exit 7", stdin="in", status=7).stdout == "in"


def test_an_unchanged_build_starts_no_container(small_image, monkeypatch):
    engine = small_image.project.running.engine
    monkeypatch.setattr(type(engine), "run", None)
    built = build_image(load_spec(str(small_image.project.folder / "images/small.yaml")), engine)
    assert built.to_json() == small_image.result


def test_an_unchanged_build_needs_no_engine(small_image, shared_cache, tmp_path):
    cache = copy_cache(shared_cache, tmp_path / "cache")
    (cache / "tools").unlink()
    bare = Project(small_image.project.folder, env={"IMGBUILD_CACHE": str(cache), "PATH": str(tmp_path)})
    result = bare("build", "small", "--no-probe", "--json")
    assert json.loads(result.stdout)["image_id"] == small_image.result["image_id"]
    assert not (cache / "tools").exists()


def test_a_user_and_a_copy_are_reproducible_and_dated_by_source_date_epoch(project):
    notes = project.spec("dated", "user: app\ncopy: {notes: /srv/}").with_name("notes")
    images = []
    for _ in range(2):
        notes.write_text("notes")
        Store().untag("localhost/imgbuild/dated:latest")
        images.append(project.build("dated", env={"SOURCE_DATE_EPOCH": "1700000000"}))
    assert images[0].id == images[1].id
    assert images[0].settings["created"] == "2023-11-14T22:13:20Z"
    assert max(entry["created"] for entry in images[0].settings["history"]) == "2023-11-14T22:13:20Z"


@pytest.mark.extended
def test_one_more_small_package_keeps_the_apt_layer(project):
    project.spec("grown", "apt: [hello]\npackages: [six==1.16.0]")
    before = project.build("grown")
    project.spec("grown", "apt: [hello]\npackages: [six==1.16.0, idna==3.7]")
    result = project("build", "grown", "--no-probe")
    after = Store().get("localhost/imgbuild/grown:latest")
    assert "Installing hello" not in result.stderr
    # Only the package's group and the wiring are new.
    assert len(set(blobs(after)) - set(blobs(before))) == 2
    assert project.shell("grown", "hello; python -c 'import idna, six'") == "Hello, world!\n"


def test_a_failed_probe_exits_1_with_its_remedy(project):
    project.spec("broken", "run: [rm /etc/ld.so.conf.d/imgbuild.conf]")
    result = project("build", "broken", status=1)
    assert "libcudart.so.12" in result.stdout
    assert "Run it" not in result.stdout


def test_build_all_carries_on_past_a_failure(project):
    project.spec("a-fails", "run: [exit 9]")
    project.spec("b-works")
    table = project("build", "--all", status=1).stdout.splitlines()
    assert [row.split()[:1] for row in table] == [["IMAGE"], ["a-fails"], ["b-works"]]
    assert "not built" in table[1]
    assert "passed" in table[2]


def test_locked_refuses_a_missing_lock(project):
    lock = project.spec("unlocked").with_suffix(".lock")
    lock.unlink()
    project("build", "unlocked", "--locked", status=1)
    assert not lock.exists()


def test_run_says_when_there_is_nothing_to_run(project):
    project.spec("unbuilt")
    assert "imgbuild build unbuilt" in project("run", "unbuilt", "--", "true", status=2).stderr


def test_a_damaged_layer_is_made_again(project):
    project.spec("damaged", "packages: [mdurl==0.1.2]")
    image = project.build("damaged")
    project.running.engine.remove("localhost/imgbuild/damaged:latest")
    blob = Store().path(image.layers[-2].blob.digest)
    blob.write_bytes(bytes(blob.stat().st_size))
    assert project.build("damaged").id == image.id
    assert project.shell("damaged", "python -c 'import mdurl'") == ""


def test_an_old_os_stage_is_mentioned_and_can_be_refreshed(small_image, monkeypatch, capsys):
    spec = load_spec(str(small_image.project.folder / "images/small.yaml"))
    engine = small_image.project.running.engine
    monkeypatch.setattr(assembly, "OLD_AFTER_DAYS", -1)
    build_image(spec, engine, Options(probe=False))
    assert "--refresh-os" in capsys.readouterr().err

    def stop(job, parent, section, files):
        raise InterruptedError(section)

    monkeypatch.setattr(stages, "build_section", stop)
    # The base counts as refreshed. The weekly rebuild in test_cache_from.py bootstraps it again.
    monkeypatch.setattr("imgbuild.image.base.checked_at", lambda *_: float("inf"))
    with pytest.raises(InterruptedError, match="os"):
        build_image(spec, engine, Options(probe=False, refresh_os=True))


def test_ctrl_c_leaves_nothing_running_and_the_next_run_carries_on(project):
    project.spec("slow", "probes: {wait: sleep 600}")
    containers = [*project.running.engine.cli(), "ps", "--all", "--format", "{{.Command}}", "--no-trunc"]
    env = {**os.environ, **project.environment()}
    with subprocess.Popen(
        [*COMMAND, "build", "slow"],
        cwd=project.folder,
        env=env,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as build:
        while not subprocess.check_output(containers) and build.poll() is None:
            time.sleep(0.1)
        os.killpg(build.pid, signal.SIGINT)
        stderr = build.communicate()[1].decode()
    assert (build.returncode, stderr.splitlines()[-1]) == (
        130,
        "Interrupted. Run the command again to carry on.",
    )
    assert subprocess.check_output(containers) == b""
    project.build("slow")


def test_prune_keeps_built_images_until_they_are_dropped(project, tmp_path):
    project.spec("pruned", "labels: {only: here}")
    image = project.build("pruned")
    freed = json.loads(project("prune", "--dry-run", "--max-size", "0", "--json").stdout)
    assert "localhost/imgbuild/pruned:latest" not in freed["tags"]
    project("export", "pruned", "--oci", tmp_path / "layout")
    assert (tmp_path / "layout/blobs/sha256" / image.id.removeprefix("sha256:")).exists()

    project("prune", "--image", "pruned", "--older-than", "52w")
    assert project.running.engine.inspect("localhost/imgbuild/pruned:latest") is None
    project("run", "pruned", status=2)
