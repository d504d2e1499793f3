import json
import subprocess
from unittest import mock

import pytest

from imgbuild.engine import archive
from imgbuild.engine.driver import check_reference
from imgbuild.engine.model import Build, Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci.model import INDEX
from imgbuild.oci.reading import read_files
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.oci.store import Store
from support.engines import ENGINES
from support.registries import push_image

pytestmark = pytest.mark.engine


def test_a_loaded_image_has_its_config_digest_as_its_id(engine, maker, new_tag):
    image, tag = maker.image(maker.layer(), Labels={"a": "b"}), new_tag()
    engine.load(maker.store, image, tag)
    info = engine.inspect(tag)
    assert (info.id, info.platform, info.config["Labels"]) == (image.id, image.platform, {"a": "b"})
    assert info.diff_ids == tuple(layer.diff_id for layer in image.layers)
    assert engine.inspect(info.handle) == info
    engine.remove(tag)
    assert engine.inspect(info.handle) is None


@pytest.mark.parametrize(
    "running", ["podman", "docker_classic", "docker_containerd", "podman_remote"], indirect=True
)
def test_load_reads_no_layer_that_came_with_another_image(engine, maker, new_tag):
    shared = maker.layer({"shared": new_tag().encode()})
    first, second = maker.image(shared, maker.layer()), maker.image(shared, maker.layer({"top": b"new"}))
    engine.load(maker.store, first, new_tag())
    maker.store.evict(shared.blob.digest)

    engine.load(maker.store, second, tag := new_tag())
    assert engine.run(tag, Run(["sh", "-c", "test -f /shared && cat /top"])).stdout == "new"


def test_load_reads_nothing_of_an_image_that_the_engine_has(engine, maker, new_tag):
    image = maker.image(maker.layer())
    engine.load(maker.store, image, new_tag())
    for blob in (image.manifest, image.config, image.layers[-1].blob):
        maker.store.evict(blob.digest)
    engine.load(maker.store, image, tag := new_tag())
    assert engine.inspect(tag).id == image.id
    with mock.patch.object(type(engine), "_tag", side_effect=AssertionError("it has that tag already")):
        engine.load(maker.store, image, tag)


@pytest.mark.parametrize("running", ["docker_classic", "docker_containerd", "podman_remote"], indirect=True)
def test_load_sends_everything_if_a_partial_load_fails(engine, maker, new_tag, monkeypatch):
    write, sent = archive.write_archive, []

    def losing_the_first(store, image, tag, layers, advance):
        sent.append(len(layers))
        return write(store, image, tag, layers[1:] if len(sent) == 1 else layers, advance)

    engine.load(maker.store, maker.image(), new_tag())
    monkeypatch.setattr(archive, "write_archive", losing_the_first)
    engine.load(maker.store, maker.image(maker.layer({"top": b"whole"}), maker.layer()), tag := new_tag())
    assert sent == [2, 3]
    assert engine.run(tag, Run(["cat", "/top"])).stdout == "whole"


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_damaged_blob_loads_no_image_and_moves_no_tag(engine, maker, new_tag, is_taken):
    image, tag = maker.image(maker.layer()), new_tag()
    if is_taken:
        engine.load(maker.store, maker.image(maker.layer()), tag)
    before = engine.inspect(tag)
    blob = image.layers[-1].blob
    maker.store.path(blob.digest).write_bytes(b"\x1f\x8b" + bytes(blob.size - 2))
    with pytest.raises(SurroundingsError, match="loading"):
        engine.load(maker.store, image, tag)
    assert engine.inspect(tag) == before


@pytest.mark.parametrize("running", ["docker_containerd"], indirect=True)
def test_moving_a_tag_keeps_the_layers_that_both_images_have(engine, maker, new_tag):
    # containerd's collector races the unpacking, and wins more often the longer the chain is.
    shared, tag = [maker.layer() for _ in range(60)], new_tag()
    engine.load(maker.store, maker.image(*shared), tag)
    for layer in shared:
        maker.store.evict(layer.blob.digest)
    for _ in range(12):
        engine.load(maker.store, image := maker.image(*shared, maker.layer()), tag)
    assert engine.inspect(tag).id == image.id


def test_moving_a_tag_drops_only_an_image_that_nothing_else_names(engine, maker, new_tag):
    tag, keeper = new_tag(), new_tag("localhost/users-own")
    handles = []
    for count in range(3):
        engine.load(maker.store, maker.image(maker.layer()), tag)
        handles.append(engine.inspect(tag).handle)
        if count == 0:
            engine.tag(tag, keeper)
    assert [engine.inspect(handle) is not None for handle in handles] == [True, False, True]


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_moving_a_users_tag_drops_nothing(engine, maker, new_tag):
    first, tag = maker.image(maker.layer()), new_tag("localhost/users-own")
    for image in (first, maker.image(maker.layer())):
        engine.load(maker.store, image, tag)
    assert engine.inspect(first.id)


@pytest.mark.parametrize(
    "running", ["podman", "docker_classic", "docker_containerd", "podman_remote"], indirect=True
)
def test_export_keeps_the_id_and_reuses_known_layers(engine, maker, new_tag, tmp_path, monkeypatch):
    base, parent, tag = maker.image(maker.layer()), new_tag(), new_tag()
    engine.load(maker.store, base, parent)
    (tmp_path / "Dockerfile").write_text(f"FROM {parent}\nRUN echo made > /made\n")
    engine.build(Build(tmp_path, tag, base.platform))
    info = engine.inspect(tag)
    keep, kept = Store.put_layer_file, []
    monkeypatch.setattr(Store, "put_layer_file", lambda *args: kept.append(args[2]) or keep(*args))

    image = engine.export(tag, maker.store)
    assert image.id == info.id
    assert image.layers[:2] == base.layers
    assert set(kept) <= {info.diff_ids[2]}
    assert read_files(maker.store, image, ["/made"]) == {"/made": b"made\n"}


def test_export_fills_an_empty_store(engine, maker, new_tag, tmp_path):
    twice = maker.layer({"twice": b"2"})
    image, store = maker.image(twice, maker.layer(), twice), Store(tmp_path)
    engine.load(maker.store, image, tag := new_tag())
    exported = engine.export(tag, store)
    assert exported.id == image.id
    assert store.verify(exported)
    assert read_files(store, exported, ["/twice"]) == {"/twice": b"2"}


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_export_keeps_the_id_of_an_image_in_dockers_format(engine, shell, new_tag, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {shell}\nHEALTHCHECK CMD true\n")
    tag = new_tag()
    subprocess.run([*engine.cli(), "build", "-q", "--format=docker", "-t", tag, tmp_path], check=True)
    assert engine.export(tag, Store(tmp_path / "store")).id == engine.inspect(tag).id


@pytest.mark.parametrize("running", ["podman", "docker_containerd"], indirect=True)
def test_an_index_pulled_by_digest_has_the_config_digest_as_its_id(engine, maker, registry):
    image = maker.image(maker.layer())
    name = Reference.parse(f"{registry.host}/app:one")
    push_image(maker.store, image, name)
    platform = {key: image.settings[key] for key in ("os", "architecture")}
    entry = {**image.manifest.to_json(), "platform": platform}
    content = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]})
    index = Manifest(INDEX, content.encode())
    with Repository(name, push=True) as repository:
        repository.put_manifest(index, "all")
    reference = f"{registry.host}/app@{index.digest}"

    engine.pull(reference)
    try:
        assert engine.inspect(reference).id == image.id
        assert engine.run(reference, Run(["sh", "-c", "exit 4"])).status == 4
    finally:
        engine.remove(reference)


@pytest.mark.parametrize("running", ["podman", "docker_classic"], indirect=True)
def test_an_absent_image_is_never_pulled(engine, maker):
    absent = "localhost/imgbuild-tests/absent:latest"
    assert engine.inspect(absent) is None
    engine.remove(absent)
    with pytest.raises(SurroundingsError, match="has no image"):
        engine.run(absent, Run(["sh"]))
    with pytest.raises(SurroundingsError, match="has no image"):
        engine.export(absent, maker.store)


@pytest.mark.parametrize("reference", ["--all", "", "a b", "../containers/x", "a?b"])
def test_what_is_no_image_name_is_refused(reference):
    with pytest.raises(BadInput):
        check_reference(reference)


@pytest.mark.parametrize("running", [*ENGINES, "podman_remote"], indirect=True)
def test_a_healthcheck_survives_loading_and_exporting(running, engine, maker, new_tag, tmp_path):
    check = {"Test": ["CMD-SHELL", "true"], "Retries": 2}
    image = maker.image(maker.layer(), Healthcheck=check)
    engine.load(maker.store, image, tag := new_tag())
    (found,) = json.loads(subprocess.check_output([*engine.cli(), "image", "inspect", tag]))
    assert (found.get("Healthcheck") or found["Config"]["Healthcheck"]) == check
    assert engine.export(tag, Store(tmp_path)).id == image.id


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_a_child_that_the_embedded_podman_builds_inherits_it(engine, maker, new_tag, tmp_path):
    parent, child, check = new_tag(), new_tag(), {"Test": ["CMD", "true"]}
    engine.load(maker.store, maker.image(Healthcheck=check), parent)
    (tmp_path / "Dockerfile").write_text(f"FROM {parent}\nLABEL a=b\n")
    subprocess.run([*engine.cli(), "build", "-q", "-t", child, tmp_path], check=True)
    assert engine.export(child, Store(tmp_path / "store")).settings["config"]["Healthcheck"] == check
