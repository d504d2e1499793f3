import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.host.cache import require_free_space
from imgbuild.oci import store as blobs
from imgbuild.oci.model import digest_of_file
from imgbuild.oci.store import Store, _identity
from support.layers import SETTINGS, contents, damage, member, splice, tar_layer
from support.wheels import make_wheel


@pytest.fixture
def image(store):
    image = store.put_image(SETTINGS, [tar_layer(store, member("a", b"1"))])
    store.tag("demo", image)
    return image


@pytest.fixture
def hashed(monkeypatch):
    paths = []
    monkeypatch.setattr(blobs, "digest_of_file", lambda path: paths.append(path) or digest_of_file(path))
    return paths


def test_a_whole_image_is_found_without_hashing_its_layers(image, hashed):
    assert Store().get("demo") == image
    assert hashed == []


@pytest.mark.parametrize("part", range(3))
def test_damage_that_keeps_the_size_is_noticed(store, image, part):
    path = store.path(image.blobs[part].digest)
    damage(path)

    assert store.get("demo") is None
    assert not path.exists()


def test_damage_that_also_keeps_the_time_is_noticed(store, image):
    path = store.path(image.layers[0].blob.digest)
    before = path.stat()
    damage(path)
    while True:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        if path.stat().st_ctime_ns != before.st_ctime_ns:
            break

    assert store.get("demo") is None


def test_verify_finds_what_stamps_cannot(store, image):
    assert store.verify(image)
    path = store.path(image.layers[0].blob.digest)
    damage(path)
    (store.root / "stamps" / path.name).write_bytes(_identity(path.stat()))
    assert store.get("demo") == image

    assert not store.verify(image)
    assert store.get("demo") is None


@pytest.mark.parametrize("rubbish", [b"", b"\xff\0", b"[]", b"null", b'{"manifests":[{}]}', b'{"check":1}'])
def test_damaged_records_are_misses_and_are_written_again(store, image, rubbish):
    for path in [store.root / "index.json", *store.root.glob("layers/*"), *store.root.glob("stamps/*")]:
        path.write_bytes(rubbish)
    (layer,) = image.layers

    assert store.get("demo") is None and store.recall(layer.diff_id) is None
    store.tag("demo", store.put_image(SETTINGS, [layer]))
    assert store.get("demo") == image and store.recall(layer.diff_id) == layer


def test_a_note_with_a_changed_diff_id_is_not_believed(store, image):
    (note,) = store.root.glob("layers/*")
    diff_id = image.layers[0].diff_id
    note.write_text(note.read_text().replace(diff_id, "sha256:" + "0" * 64))

    assert store.recall(diff_id) is None


def test_a_copied_cache_is_hashed_once_and_then_trusted(store, image, tmp_path, hashed):
    copy = Store(shutil.copytree(store.root, tmp_path / "elsewhere"))
    shutil.rmtree(store.root)

    assert copy.get("demo") == copy.get("demo") == image
    assert len(hashed) == len(image.blobs)


def test_a_digest_cannot_name_another_file(store):
    with pytest.raises(SurroundingsError, match="not a sha256 digest"):
        store.path("sha256:../../index.json")


def test_a_full_disk_is_explained_and_leaves_nothing(store):
    def chunks():
        yield b"start"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(SurroundingsError, match=r"is full\n.*imgbuild prune"):
        store.put("any", chunks())
    assert not [path for path in store.root.glob("*/**/*") if path.is_file()]


def test_free_space_is_checked_for_a_folder_that_does_not_exist_yet(tmp_path):
    require_free_space(tmp_path / "a/b", 1)
    with pytest.raises(SurroundingsError, match=r"needs about 1000000000\.00 GB"):
        require_free_space(tmp_path / "a/b", 10**18)


def test_a_dead_writers_file_is_swept_and_a_live_one_is_not(store):
    def chunks():
        (store.root / "incoming" / ("dead" * 4)).touch()
        for path in store.root.glob("incoming/*"):
            os.utime(path, (0, 0))
        Store()
        yield b"alive"

    assert store.read(store.put("any", chunks())) == b"alive"
    assert list(store.root.glob("incoming/*")) == []


def test_processes_share_a_store_and_lose_no_tag(store):
    program = """if True:
        import sys
        from imgbuild.oci.store import Store
        store = Store()
        for number in range(15):
            store.tag(f"{sys.argv[1]}{number}", store.put_image({}, [store.put_tar([bytes(1024 + number)])]))
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: subprocess.run([sys.executable, "-c", program, name], check=True), "abc"))

    assert len([name for name in store.tags() if store.get(name)]) == 45


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_9_before_any_file_operation_leaves_a_store_that_works(tmp_path):
    wheel = make_wheel(tmp_path, "demo")

    def build(root):
        store = Store(root)
        store.tag("demo", store.put_image(SETTINGS, [splice(store, wheel)]))
        return store.get("demo")

    def killed_at(moment, root):
        if (child := os.fork()) == 0:
            events = count()

            def hook(event, _):
                if event.startswith(("open", "os.", "fcntl.")) and next(events) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

            try:
                sys.addaudithook(hook)
                build(root)
            finally:
                os._exit(0)
        return os.WIFSIGNALED(os.waitpid(child, 0)[1])

    expected = build(tmp_path / "undisturbed")
    for moment in count():
        root = tmp_path / str(moment)
        if not killed_at(moment, root):
            break
        store = Store(root)
        assert all(digest_of_file(store.path(digest)) == digest for digest in store.digests())
        assert store.get("demo") in (None, expected)
        assert build(root) == expected
        assert contents(store, expected.layers[0])
    assert moment > 40
