"""A machine with an empty cache builds from the last release, and gets the same image without it."""

import json
import random
import re
import secrets
import shutil
import subprocess
import time
from dataclasses import dataclass

import pytest

from imgbuild.image.remote_cache import origins_blob
from imgbuild.image.stacking import created_at
from imgbuild.oci.model import Image
from imgbuild.oci.reading import read_files, read_layer
from imgbuild.oci.store import Store
from imgbuild.publish.signing import find_cosign
from support.caches import share_downloads
from support.engines import remove_storage
from support.fronts import Reply, front
from support.images import Project
from support.indexes import serve_index
from support.registries import free_port, running_registry

pytestmark = pytest.mark.engine

# The same archive gives another wheel each time, so a second build shows in the image's ID.
STAMPED = """
import time
from setuptools import setup
open("demo_made.py", "w").write(f"AT = {time.time()}")
setup(name="demo-made", version="1.0", py_modules=["demo_made"])
"""
SMALL = [f"demo-{letter}" for letter in "abcdef"]
BUILDING = re.compile("Bootstrapping|Building |Installing dbus|Compiling|Running the spec")


@dataclass
class Release:
    project: Project
    index: object
    registry: object
    image: Image

    @property
    def to(self):
        return f"{self.registry.host}/gpu"


def keys(index, *more, steps=""):
    packages = ", ".join(["demo-large", "demo-made", *SMALL, *more])
    return f"packages: [{packages}]\nindexes: {{demo-*: '{index.url}'}}\napt: [dbus]\n{steps}"


@pytest.fixture(scope="module")
def release(podman, small_image, tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("release"), random.Random(secrets.token_hex())
    with serve_index(folder / "index") as index, running_registry() as registry:
        large = {"demo_large/__init__.py": "X = 1", "demo_large/weights": noise.randbytes(8_100_000)}
        index.release("demo-large", "1.0", "2024-01-01", large)
        for name in (*SMALL, "demo-new"):
            index.release(name, "1.0", "2024-01-01", scripts={name: "os:getcwd"})
        index.archive("demo-made", "1.0", files={"setup.py": f"{STAMPED}# {noise.random()}"})
        project = Project(folder / "project", podman)
        project.spec("added", keys(index, "demo-new"))
        project("lock", "added")
        project.spec("app", keys(index))
        project("publish", "app", "--build", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
        yield Release(project, index, registry, Store().get("localhost/imgbuild/app:latest"))


@pytest.fixture
def runner(release, shared_cache, tmp_path):
    """The same checkout, on a machine with an empty cache and an empty engine."""
    shutil.copytree(release.project.folder, tmp_path / "project")
    share_downloads(shared_cache, tmp_path / "cache")
    release.index.requests.clear()
    yield Project(
        tmp_path / "project", env={"IMGBUILD_CACHE": str(tmp_path / "cache"), "IMGBUILD_ENGINE": "podman"}
    )
    remove_storage(tmp_path / "cache")


def build(runner, source, *options, name="app"):
    done = runner("build", name, "--locked", "--json", "--cache-from", source, *options)
    return json.loads(done.stdout), done.stderr


def layers_fetched(server, image):
    fetched = {it.path.rpartition("/")[2] for it in server.requests if it.method == "GET"}
    return [layer for layer in image.layers if layer.blob.digest in fetched]


def wheels_fetched(index):
    return {path.rpartition("/")[2].partition("-")[0] for path, _ in index.requests if "/files/" in path}


def test_with_nothing_changed_no_layer_moves_until_the_image_is_run(release, runner):
    with front(release.registry) as server:
        source = f"{server.host}/gpu"
        built, said = build(runner, source)
        assert (built["image_id"], built["status"], built["loaded"]) == (release.image.id, "passed", False)
        assert "app is up to date" in said
        assert len(server.pulls()) == 2  # The image, and its list of attachments.
        again = json.loads(runner("publish", "app", "--to", source, "--allow-no-gpu", "--json").stdout)
        assert (again["moved"], again["uploads"], layers_fetched(server, release.image)) == (False, [], [])
        assert len(server.pulls()) == 2
        assert [it.path for it in server.requests if it.method == "PUT" and "sha256:" not in it.path] == []
        assert runner.shell("app", "python -c 'import demo_made'; echo runs") == "runs\n"
    assert release.index.requests == []


def test_one_more_package_takes_all_the_rest_and_uploads_little(release, runner):
    for suffix in ("yaml", "lock"):
        (runner.folder / f"images/added.{suffix}").replace(runner.folder / f"images/app.{suffix}")
    options = ["--no-load", "--cache-from", release.to, "--to", release.to, "--stage", "--json"]
    done = runner("publish", "app", "--locked", *options)
    assert BUILDING.findall(done.stderr) == ["Compiling", "Compiling"]
    assert wheels_fetched(release.index) == {"demo_new"}
    assert sum(blob["size"] for blob in json.loads(done.stdout)["uploads"]) < 400_000
    image = Store(runner.folder.with_name("cache") / "oci").get("localhost/imgbuild/app:latest")
    assert len(set(image.layers) - set(release.image.layers)) == 2
    assert max(layer.blob.size for layer in image.layers[len(release.image.layers) - 5 :]) < 1_000_000


@pytest.mark.extended
@pytest.mark.parametrize("choice", ["zstd", "both"])
def test_zstd_layers_are_taken_and_shared_and_a_gzip_release_still_has_the_spliced_ones(
    release, runner, choice
):
    to = f"{release.to}-{choice}"
    release.project("publish", "app", "--to", to, "--allow-no-gpu", "--compression", choice)
    options = ["--locked", "--no-load", "--cache-from", to, "--to", to, "--allow-no-gpu", "--json"]
    same = json.loads(runner("publish", "app", *options, "--compression", choice).stdout)
    assert (same["moved"], same["uploads"]) == (False, [])

    for suffix in ("yaml", "lock"):
        (runner.folder / f"images/added.{suffix}").replace(runner.folder / f"images/app.{suffix}")
    done = runner("publish", "app", *options, "--compression", choice)
    assert (BUILDING.findall(done.stderr), wheels_fetched(release.index)) == (["Compiling"] * 2, {"demo_new"})
    assert "Compressing" not in done.stderr
    assert sum(blob["size"] for blob in json.loads(done.stdout)["uploads"]) < 700_000

    plan = json.loads(runner("publish", "app", "--to", release.to, "--stage", "--dry-run", "--json").stdout)
    large = next(layer for layer in release.image.layers if 8_000_000 < layer.blob.size < 9_000_000)
    store = Store(runner.folder.with_name("cache") / "oci")
    layers = json.loads(store.path(plan["digest"]).read_bytes())["layers"]
    assert (plan["compression"], large.blob.to_json() in layers) == ("gzip", True)


@pytest.mark.extended
def test_another_spec_takes_from_its_siblings_and_its_steps_from_its_own_release(release, runner, tmp_path):
    runner.spec("sibling", keys(release.index, steps="run: [date +%N > /built]"))
    (runner.folder / "images/sibling.lock").write_bytes((runner.folder / "images/app.lock").read_bytes())
    done = runner("publish", "sibling", "--cache-from", release.to, "--to", release.to, "--stage", "--json")
    assert set(BUILDING.findall(done.stderr)) == {"Running the spec"}
    assert wheels_fetched(release.index) == set()

    subprocess.run(["rm", "-r", tmp_path / "cache/oci"], check=True)
    built, said = build(runner, release.to, "--load", name="sibling")
    assert (built["image_id"], built["loaded"]) == (json.loads(done.stdout)["image_ids"]["linux/amd64"], True)
    assert not BUILDING.search(said)
    assert "Probing" not in said


@pytest.mark.parametrize("fault", ["damaged", pytest.param("missing", marks=pytest.mark.extended)])
def test_a_bad_layer_is_built_again_and_the_next_release_does_without_it(release, runner, fault):
    large = next(layer for layer in release.image.layers if 8_000_000 < layer.blob.size < 9_000_000)

    def serve(request):
        if request.path.endswith(f"/gpu/blobs/{large.blob.digest}"):
            return Reply(404) if fault == "missing" else None if request.method == "HEAD" else wrong
        return None

    wrong = Reply(200, body=bytes(large.blob.size))
    with front(release.registry, serve) as server:
        source = f"{server.host}/gpu"
        built, said = build(runner, source, *(["--load"] if fault == "damaged" else ["--no-load"]))
        assert (built["image_id"], wheels_fetched(release.index)) == (release.image.id, {"demo_large"})
        assert "building that layer instead" in said
        plan = json.loads(runner("publish", "app", "--to", source, "--stage", "--dry-run", "--json").stdout)
    (upload,) = plan["uploads"]
    assert (upload["size"], upload["digest"] == large.blob.digest) == (large.blob.size, fault == "missing")


def test_with_a_key_only_what_it_signed_is_taken(release, runner, tmp_path):
    password = {"COSIGN_PASSWORD": "sesame"}
    for name in ("ours", "theirs"):
        generate = [find_cosign(), "generate-key-pair", f"--output-key-prefix={name}"]
        subprocess.run(generate, cwd=tmp_path, env=password, check=True, capture_output=True)
    signed = f"{release.registry.host}/signed"
    sign = ["--sign", "--key", tmp_path / "ours.key"]
    release.project("publish", "app", "--to", signed, "--allow-no-gpu", *sign, env=password)

    # With nothing to take, the build must turn to a mirror that is not there.
    no_mirror = {"IMGBUILD_APT_MIRROR": "not an address"}
    for source, key in ((signed, "theirs"), (release.to, "ours")):
        options = ["--cache-from", source, "--key", tmp_path / f"{key}.pub"]
        said = runner("build", "app", "--locked", *options, env=no_mirror, status=2).stderr
        assert f"taking nothing from {source}:app: it is not signed by the key" in said
        assert "IMGBUILD_APT_MIRROR is not" in said
    built, _ = build(runner, signed, "--key", tmp_path / "ours.pub")
    assert (built["image_id"], built["status"], built["loaded"]) == (release.image.id, "passed", False)


@pytest.mark.parametrize("fault", ["no server", "no repository", "forged record"])
def test_a_cache_that_cannot_be_used_fails_no_build(release, fault):
    record = origins_blob(release.image)

    def forge(request):
        return Reply(200, body=b" " * record.size) if request.path.endswith(record.digest) else None

    with front(release.registry, forge) as server:
        sources = {"no server": f"127.0.0.1:{free_port()}/gpu", "no repository": f"{server.host}/none"}
        built, said = build(release.project, sources.get(fault, f"{server.host}/gpu"))
    assert (built["image_id"], built["published"]) == (release.image.id, None)
    assert ("taking nothing" in said) == (fault != "no repository")


def test_options_that_contradict_each_other_are_refused(release):
    for options in (["--key", "cosign.pub"], ["--cache-from", release.to, "--offline"], ["--cache-from="]):
        assert "--cache-from" in release.project("build", "app", *options, status=2).stderr


@pytest.mark.extended
@pytest.mark.parametrize("engine", ["docker_containerd", "docker_classic"])
def test_a_weekly_rebuild_on_another_engine_gives_the_same_bytes_and_releases_nothing(
    release, runner, engine, request
):
    runner.env |= request.getfixturevalue(engine).env
    with front(release.registry) as server:
        source = f"{server.host}/gpu"
        done = runner(
            "publish", "app", "--refresh-os", "--cache-from", source, "--to", source, "--allow-no-gpu"
        )
        assert layers_fetched(server, release.image) == []
    assert {"Bootstrapping", "Building ", "Installing dbus"} == set(BUILDING.findall(done.stderr))
    assert "Nothing to release" in done.stderr
    store = Store(runner.folder.with_name("cache") / "oci")
    made = {layer for tag in store.tags() if tag.startswith("stage/") for layer in store.get(tag).layers}
    assert len(made) == 3
    assert made <= set(release.image.layers)


def test_no_layer_holds_the_day_or_the_machine(release):
    files = read_files(Store(), release.image, ["/etc/shadow", "/var/lib/dbus/machine-id"])
    assert b"messagebus:!::" in files["/etc/shadow"]
    assert str(int(time.time()) // 86400).encode() not in files["/etc/shadow"]
    assert not files.get("/var/lib/dbus/machine-id")
    for layer in release.image.layers[:2]:
        with read_layer(Store(), layer) as archive:
            assert max(member.mtime for member in archive) <= created_at(release.image.settings)


def test_layers_go_up_before_the_probes_and_a_failed_probe_names_none_of_them(project, registry):
    project.spec("red", "probes: {'no': 'false'}")
    done = project("publish", "red", "--no-load", "--to", f"{registry.host}/gpu", "--allow-no-gpu", status=1)
    assert (done.stdout, registry.tags("gpu")) == ("", {})
    assert "will not publish red: a probe failed" in done.stderr
    image = Store().get("localhost/imgbuild/red:latest")
    assert [registry.blob_file(it.blob.digest).exists() for it in image.layers] == [True, True, True, False]
