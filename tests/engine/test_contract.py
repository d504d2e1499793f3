"""What every driver must do. The other files here try each behaviour on the engines where it differs."""

import json
import subprocess
import tarfile
from unittest import mock

import pytest

from imgbuild.engine.discovery import find_engine
from imgbuild.engine.failures import StepFailed
from imgbuild.engine.model import Build, Run
from imgbuild.errors import SurroundingsError
from imgbuild.host.process import Outcome
from imgbuild.oci.reading import read_files
from imgbuild.oci.store import Store
from support.engines import ENGINES

pytestmark = pytest.mark.engine
also_remote = pytest.mark.parametrize("running", [*ENGINES, "podman_remote"], indirect=True)


@also_remote
def test_it_describes_itself(running, request):
    expected = {
        "podman": ("Podman 5.", "(embedded)"),
        "podman_remote": ("Podman 5.", "(remote)"),
        "docker_classic": ("Docker 20.10.", "(classic store)"),
        "docker_containerd": ("Docker 26.", "(containerd store)"),
    }[request.node.callspec.params["running"]]
    description = find_engine().describe()
    assert description.startswith(expected[0]) and description.endswith(expected[1])


@also_remote
@pytest.mark.parametrize(
    "check", [None, {"Test": ["CMD-SHELL", "true"], "Retries": 2}], ids=["oci", "health"]
)
def test_an_image_goes_in_and_out_with_its_id(engine, maker, new_tag, tmp_path, check):
    """With a health check, Podman keeps an image in Docker's format, and reads it back another way."""
    twice, tag, store = maker.layer({"twice": b"2"}), new_tag(), Store(tmp_path)
    config = {"Labels": {"a": "b"}} | ({"Healthcheck": check} if check else {})
    image = maker.image(twice, maker.layer(), twice, **config)
    engine.load(maker.store, image, tag)
    info = engine.inspect(tag)
    assert (info.id, info.platform, info.config["Labels"]) == (image.id, image.platform, {"a": "b"})
    assert info.diff_ids == tuple(layer.diff_id for layer in image.layers)
    assert engine.inspect(info.handle) == info
    if check:
        (found,) = json.loads(subprocess.check_output([*engine.cli(), "image", "inspect", tag]))
        assert (found.get("Healthcheck") or found["Config"]["Healthcheck"]) == check

    exported = engine.export(tag, store)
    assert exported.id == image.id
    assert store.verify(exported)
    assert read_files(store, exported, ["/twice"]) == {"/twice": b"2"}
    engine.remove(tag)
    assert engine.inspect(info.handle) is None


@also_remote
def test_load_reads_nothing_that_the_engine_has(engine, maker, new_tag):
    shared = maker.layer({"shared": new_tag().encode()})
    first, second = maker.image(shared, maker.layer()), maker.image(shared, maker.layer({"top": b"new"}))
    engine.load(maker.store, first, new_tag())
    for blob in (shared.blob, first.manifest, first.config, first.layers[-1].blob):
        maker.store.evict(blob.digest)

    engine.load(maker.store, second, tag := new_tag())
    assert engine.run(tag, Run(["sh", "-c", "test -f /shared && cat /top"])).stdout == "new"
    engine.load(maker.store, first, tag := new_tag())
    assert engine.inspect(tag).id == first.id
    with mock.patch.object(type(engine), "_tag", side_effect=AssertionError("it has that tag already")):
        engine.load(maker.store, first, tag)


def test_a_damaged_blob_loads_no_image_and_moves_no_tag(engine, maker, shell, new_tag):
    image, taken = maker.image(maker.layer()), new_tag()
    blob = image.layers[-1].blob
    maker.store.path(blob.digest).write_bytes(b"\x1f\x8b" + bytes(blob.size - 2))
    engine.tag(shell, taken)
    for tag, before in ((new_tag(), None), (taken, engine.inspect(taken))):
        with pytest.raises(SurroundingsError, match="loading"):
            engine.load(maker.store, image, tag)
        assert engine.inspect(tag) == before


def test_moving_a_tag_drops_only_an_image_that_nothing_else_names(engine, maker, new_tag):
    tag, keeper = new_tag(), new_tag("localhost/users-own")
    handles = []
    for count in range(3):
        engine.load(maker.store, maker.image(maker.layer()), tag)
        handles.append(engine.inspect(tag).handle)
        if count == 0:
            engine.tag(tag, keeper)
    assert [engine.inspect(handle) is not None for handle in handles] == [True, False, True]


@also_remote
def test_a_run_takes_files_gives_its_result_and_leaves_nothing(engine, shell, maker, containers, tmp_path):
    (tmp_path / "in.tar").write_bytes(maker.tar({"bin/sent": b"sent\n"}))
    listing = [*engine.cli(), "images", "-aq"]
    before = sorted(subprocess.check_output(listing).split())
    script = 'cat /bin/sent; echo "$(stat -c %u /bin/sent) $# $(id -u) $WORD"; echo trouble >&2; exit 7'
    run = Run(["sh", "-c", script], env={"WORD": "a b,$c"}, user="55", send=tmp_path / "in.tar")
    assert engine.run(shell, run) == Outcome(7, "sent\n0 0 55 a b,$c\n", "trouble\n")
    assert containers() == []
    assert sorted(subprocess.check_output(listing).split()) == before


def test_files_go_into_and_out_of_an_image_with_no_shell(engine, maker, new_tag, tmp_path):
    settings = {**maker.image(User="1234:99").settings, "history": []}
    engine.load(
        maker.store, maker.store.put_image(settings, [maker.layer({"data": b"own"})]), tag := new_tag()
    )
    assert engine.run(tag, Run(["sh"])).status == 127

    programs = maker.store.path(maker.shell.blob.digest)
    run = Run(["sh", "-c", "id -u; cat /data"], send=programs, receive=("/data", tmp_path / "out.tar"))
    assert engine.run(tag, run).stdout == "1234\nown"
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert tar.extractfile("data").read() == b"own"


@also_remote
def test_a_build_has_secrets_and_proxies_keeps_neither_and_exports_only_its_own_layer(
    engine, maker, new_tag, tmp_path, monkeypatch, capsys
):
    base, parent, tag = maker.image(maker.layer()), new_tag(), new_tag()
    engine.load(maker.store, base, parent)
    step = "RUN --mount=type=secret,id=key key=$(cat /run/secrets/key); echo ${#key} ${#ftp_proxy} > /lengths"
    (context := tmp_path / "a context").mkdir()
    (context / "Dockerfile").write_text(f"FROM {parent}\n{step}\n")
    (tmp_path / "key").write_text("opensesame")
    monkeypatch.setenv("ftp_proxy", "http://someone:hunter2@127.0.0.1:9")
    engine.build(Build(context, tag, base.platform, secrets={"key": tmp_path / "key"}))
    assert f"FROM {parent}" in capsys.readouterr().err
    run = Run(["sh", "-c", "cat /lengths /run/secrets/key; echo $ftp_proxy"])
    assert engine.run(tag, run).stdout == "10 34\n\n"

    info, keep, kept = engine.inspect(tag), Store.put_layer_file, []
    monkeypatch.setattr(Store, "put_layer_file", lambda *args: kept.append(args[2]) or keep(*args))
    image = engine.export(tag, maker.store)
    assert image.id == info.id
    assert image.layers[:2] == base.layers
    assert set(kept) <= {info.diff_ids[2]}
    assert read_files(maker.store, image, ["/lengths"]) == {"/lengths": b"10 34\n"}
    config = json.dumps(image.settings)
    assert "/lengths" in config
    assert "hunter2" not in config and "opensesame" not in config


def test_a_failed_step_is_its_own_fault_and_shows_its_output_without_passwords(build, containers):
    step = "RUN echo broke at https://me:$((6 * 7))secret@mirror.example/ $((1000 + 1))"
    with pytest.raises(StepFailed, match="Connection refused") as caught:
        build(f"{step}; echo 'psql: Connection refused: No space' && exit 2")
    assert "mirror.example/ 1001" in caught.value.message
    assert "42secret" not in str(caught.value)
    assert containers() == []
