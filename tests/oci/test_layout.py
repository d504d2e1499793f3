import json
import os
import subprocess

import pytest

from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.conda import conda_environment
from imgbuild.oci.export import export_layout
from imgbuild.oci.model import digest_of_file
from imgbuild.oci.store import Store
from support.layers import SETTINGS, damage, splice
from support.wheels import make_wheel

NAME = "localhost/imgbuild-test/exported:latest"


@pytest.fixture
def store(tmp_path):
    """Apart from the cache, so that the engines and skopeo are installed once for all tests."""
    return Store(tmp_path / "store")


@pytest.fixture
def image(store, tmp_path):
    return store.put_image(SETTINGS, [splice(store, make_wheel(tmp_path, name)) for name in ("one", "two")])


def run(*command, env=None):
    result = subprocess.run(command, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.network
def test_skopeo_reads_the_layout(store, image, tmp_path):
    skopeo = conda_environment("skopeo", ["skopeo"]) / "bin" / "skopeo"
    export_layout(store, image, NAME, tmp_path / "out")

    for number, source in enumerate([f"oci:{tmp_path}/out", f"oci:{tmp_path}/out:{NAME}"]):
        run(skopeo, "--insecure-policy", "copy", source, f"dir:{tmp_path}/{number}")
        assert digest_of_file(tmp_path / str(number) / "manifest.json") == image.manifest.digest


@pytest.mark.engine
def test_an_engine_loads_the_layout(any_engine, store, image, tmp_path):
    engine = any_engine.engine
    export_layout(store, image, NAME, tmp_path / "out")
    run("tar", "-C", tmp_path / "out", "-cf", tmp_path / "out.tar", ".")
    try:
        run(*engine.cli(), "load", "-i", tmp_path / "out.tar", env=any_engine.env)
        assert engine.inspect(NAME).id == image.id
    finally:
        engine.remove(NAME)


@pytest.mark.engine
def test_podman_pulls_the_folder_itself(podman, image, store, tmp_path):
    export_layout(store, image, NAME, tmp_path / "out")
    try:
        pulled = run(*podman.engine.cli(), "pull", f"oci:{tmp_path}/out", env=podman.env)
        assert f"sha256:{pulled.strip()}" == image.id
    finally:
        podman.engine.remove(image.id)


def test_a_second_export_adds_to_the_layout_and_mends_it(store, image, tmp_path):
    out, other = tmp_path / "out", store.put_image(SETTINGS, image.layers[:1])
    export_layout(store, image, "a", out)
    export_layout(store, image, "b", out)
    blob = out / "blobs" / other.layers[0].blob.digest.replace(":", "/")
    damage(blob)

    export_layout(store, other, "a", out)

    entries = json.loads((out / "index.json").read_text())["manifests"]
    assert [entry["digest"] for entry in entries] == [image.manifest.digest, other.manifest.digest]
    assert digest_of_file(blob) == other.layers[0].blob.digest


@pytest.mark.parametrize("target", ["out", "out/index.json", "store"])
def test_a_foreign_folder_is_left_alone(store, image, tmp_path, target):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/index.json").write_text("mine")

    with pytest.raises(BadInput, match="Name a new or empty folder"):
        export_layout(store, image, NAME, tmp_path / target)

    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_a_damaged_blob_is_not_exported(store, image, tmp_path):
    damage(store.path(image.layers[1].blob.digest))

    with pytest.raises(SurroundingsError, match="Build the image again"):
        export_layout(store, image, NAME, tmp_path / "out")

    assert not (tmp_path / "out").exists()
