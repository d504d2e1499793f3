import json
import subprocess

import pytest

from imgbuild.engine import archive
from imgbuild.engine.driver import check_reference
from imgbuild.engine.model import Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci.model import INDEX
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Manifest, Repository
from imgbuild.oci.store import Store
from support.registries import push_image

pytestmark = pytest.mark.engine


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


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_moving_a_users_tag_drops_nothing(engine, maker, new_tag):
    first, tag = maker.image(maker.layer()), new_tag("localhost/users-own")
    for image in (first, maker.image(maker.layer())):
        engine.load(maker.store, image, tag)
    assert engine.inspect(first.id)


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


@pytest.mark.parametrize("running", ["podman"], indirect=True)
def test_a_child_that_the_embedded_podman_builds_inherits_it(engine, maker, new_tag, tmp_path):
    parent, child, check = new_tag(), new_tag(), {"Test": ["CMD", "true"]}
    engine.load(maker.store, maker.image(Healthcheck=check), parent)
    (tmp_path / "Dockerfile").write_text(f"FROM {parent}\nLABEL a=b\n")
    subprocess.run([*engine.cli(), "build", "-q", "-t", child, tmp_path], check=True)
    assert engine.export(child, Store(tmp_path / "store")).settings["config"]["Healthcheck"] == check
