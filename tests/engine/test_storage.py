"""What imgbuild moves into the embedded Podman's storage is, to Podman, what it would have pulled."""

import os
import random
import subprocess
import time
from contextlib import ExitStack

import pytest

from imgbuild.engine import podman as podman_module
from imgbuild.engine.jobs import loaded
from imgbuild.engine.storage import Storage
from imgbuild.host.cache import Folder
from imgbuild.image.wheels import splice_wheel
from imgbuild.oci import unpacked as unpacked_module
from imgbuild.oci.compression import zstd_layer
from imgbuild.oci.model import digest_of_file
from imgbuild.oci.reading import note_confined
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.oci.unpacked import Unpacked
from support.fronts import front
from support.layers import SETTINGS, damage, locked, member, symlink, tar_layer
from support.registries import push_image
from support.wheels import make_wheel

pytestmark = pytest.mark.engine


@pytest.fixture
def moved(monkeypatch):
    """The diff IDs of the layers that Podman did not unpack itself."""
    found, move_in = [], Storage._move_in

    def moving(self, id, parent, layer, tree):
        found.append(layer.diff_id)
        return move_in(self, id, parent, layer, tree)

    monkeypatch.setattr(podman_module, "_WORTH_MOVING", 1)
    monkeypatch.setattr(Storage, "_move_in", moving)
    return found


@pytest.fixture
def unpacked():
    with ExitStack() as held:
        yield Unpacked(held)


def wheel_layer(folder, name, unpacked=None):
    files = {f"{name}/é {'n' * 120}": os.urandom(600_000), f"{name}/empty": "", f"{name}/block": bytes(512)}
    path = make_wheel(folder, name, files=files, scripts={name: "os:getcwd"})
    return splice_wheel(Store(), locked(path), path, unpacked=unpacked)


def other_layer(*more):
    return tar_layer(Store(), member(f"other-{random.Random().random()}", b"", uid=7), *more)


def podman_says(podman, *words):
    return subprocess.check_output([*podman.engine.cli(), *map(str, words)], text=True)


def stored(podman):
    return {it["diff-digest"] for it in podman.engine._storage._read()}


def survey(podman, tag):
    """Each file of the mounted image."""
    listing = r'cd "$("$0" image mount "$1")" && find . -mindepth 1 -printf "%p %y %m %U %G %s %T@\n" | sort'
    script = (
        f'{listing}; find . -type f -print0 | sort -z | xargs -0 sha256sum; cd /; "$0" image umount "$1" >&2'
    )
    return subprocess.check_output([*podman.engine.as_root(), "sh", "-ec", script, *podman.engine.cli(), tag])


def test_podman_shows_checks_saves_and_removes_them_as_its_own(
    podman, moved, unpacked, tmp_path, monkeypatch
):
    store, engine = Store(), podman.engine
    ready, cached, third = (wheel_layer(tmp_path, *it) for it in (("a", unpacked), ("b",), ("c",)))
    layers = [other_layer(), ready, cached, other_layer(), zstd_layer(store, third), other_layer()]
    image = store.put_image(SETTINGS, layers)
    with loaded(engine, store, image, unpacked) as tag:
        assert moved == [it.diff_id for it in (ready, cached, third)]
        ours = survey(podman, tag)
        podman_says(podman, "save", "--format=oci-dir", "--uncompressed", "--output", tmp_path / "saved", tag)
    saved = {digest_of_file(it) for it in (tmp_path / "saved/blobs/sha256").iterdir()}
    assert saved >= {it.diff_id for it in layers}
    assert stored(podman).isdisjoint(saved)

    monkeypatch.setattr(podman_module, "_WORTH_MOVING", 1 << 60)
    with loaded(engine, store, image) as tag:
        assert (len(moved), survey(podman, tag)) == (3, ours)


def test_a_pull_of_the_published_image_knows_them(podman, moved, shared_registry, repository, tmp_path):
    store, layers = Store(), [other_layer(), wheel_layer(tmp_path, "a")]
    push_image(
        store,
        store.put_image(SETTINGS, [*layers, new := other_layer()]),
        f"{shared_registry.host}/{repository}:new",
    )
    with loaded(podman.engine, store, store.put_image(SETTINGS, layers)), front(shared_registry) as server:
        podman.engine.pull(name := f"{server.host}/{repository}:new")
        podman.engine.remove(name)
    fetched = {it.path.rpartition("/")[2] for it in server.requests if it.method == "GET"}
    assert (len(moved), [it for it in (*layers, new) if it.blob.digest in fetched]) == (1, [new])


@pytest.mark.parametrize(
    "odd",
    [
        symlink("link", "/"),
        member("mine", b"", uid=1),
        member(".wh.a", b""),
        member("no/folder", b""),
        member("s", b"", mode=0o4755),
    ],
)
def test_what_only_claims_to_be_a_wheels_layer_is_left_to_podman(podman, moved, odd):
    store = Store()
    note_confined(store, layer := tar_layer(store, odd), "/opt/venv")
    with loaded(podman.engine, store, image := store.put_image(SETTINGS, [other_layer(), layer])) as tag:
        assert (moved, podman.engine.inspect(tag).id) == ([], image.id)


def test_a_damaged_layer_is_not_moved_in(podman, moved, tmp_path):
    store, layer = Store(), wheel_layer(tmp_path, "a")
    image = store.put_image(SETTINGS, [other_layer(), layer])
    damage(store.path(layer.blob.digest))
    with pytest.raises(DamagedLayer), loaded(podman.engine, store, image):
        pass
    assert (moved, layer.diff_id in stored(podman)) == ([], False)


def test_gigabytes_are_removed_after_the_command_has_gone_on(empty_cache, tmp_path, monkeypatch):
    (tmp_path / "slow").write_text(f'while [ ! -e {tmp_path}/go ]; do sleep 0.05; done; "$@"')
    monkeypatch.setattr(unpacked_module, "_REMOVED_LATER_FROM", 1)
    with ExitStack() as held:
        wheel_layer(tmp_path, "a", Unpacked(held, ["sh", str(tmp_path / "slow")]))
    try:
        assert len(list(Folder.TMP.path().iterdir())) == 1
    finally:
        (tmp_path / "go").touch()
    while any(Folder.TMP.path().iterdir()):
        time.sleep(0.05)
