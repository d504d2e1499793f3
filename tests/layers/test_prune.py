import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta

from imgbuild import layers, oci, progress
from imgbuild.cache.folders import cache_dir
from imgbuild.cache.scratch import scratch_dir, secret_dir
from imgbuild.oci.tags import image_tags
from support.layers import SETTINGS, member, tar_layer

BUILT = "localhost/imgbuild/demo:latest"
WEEK = timedelta(days=7)


def layer_of(store, seed):
    return tar_layer(store, member("data", random.Random(seed).randbytes(100_000)))


def tagged(store, name, *parts):
    image = store.put_image({**SETTINGS, "author": name}, parts)
    store.tag(name, image)
    return image


def file_in(*folder):
    path = cache_dir(*folder) / "file"
    path.write_bytes(bytes(100_000))
    return path


def wait_a_month(cache):
    for path in [*cache.glob("oci/stamps/*"), *cache.glob("downloads/**/*"), *cache.glob("tmp/**/*")]:
        os.utime(path, (time.time() - 30 * 86400,) * 2)


def test_a_built_image_survives_any_limit(store, empty_cache):
    image, loose = tagged(store, BUILT, layer_of(store, 1)), layer_of(store, 2)
    wait_a_month(empty_cache)

    pruned = layers.prune(timedelta(0), 0)

    assert store.get(BUILT) == image
    assert store.recall(image.layers[0].diff_id) == image.layers[0]
    assert (pruned.freed, pruned.kept) == (loose.blob.size, sum(blob.size for blob in image.blobs))
    assert len(list((store.root / "layers").iterdir())) == 1


def test_an_image_for_any_platform_survives(store):
    images = {tag: tagged(store, tag, layer_of(store, tag)) for tag in image_tags("demo")}
    assert layers.prune().tags == ()
    assert {tag: store.get(tag) for tag in images} == images
    assert "localhost/imgbuild/demo:latest-arm64" in images


def test_a_folder_in_use_survives_and_an_abandoned_one_goes_at_once(empty_cache):
    abandon = "from imgbuild.cache.scratch import *; a, b = scratch_dir(), secret_dir()\n"
    abandon += "print(a.__enter__(), b.__enter__(), sep='\\n', flush=True); os.kill(os.getpid(), 9)"
    with scratch_dir() as scratch, secret_dir() as secrets:
        left = subprocess.run(
            [sys.executable, "-c", abandon], capture_output=True, text=True
        ).stdout.splitlines()
        assert len(left) == 2
        assert os.path.exists(left[0])
        layers.prune(WEEK)
        assert list(map(os.path.exists, [scratch, secrets, *left])) == [True, True, False, False]
    assert not secrets.is_relative_to(empty_cache)


def test_age_counts_from_the_last_use(store, empty_cache):
    used, unused = layer_of(store, 1), layer_of(store, 2)
    old = [file_in("downloads", "a"), file_in("tmp", "a")]
    wait_a_month(empty_cache)
    new = [file_in("downloads", "b"), file_in("tmp", "b")]
    store.recall(used.diff_id)

    pruned = layers.prune(WEEK)

    assert store.digests() == [used.blob.digest]
    assert [path.exists() for path in old + new] == [False, False, True, True]
    assert (pruned.freed, pruned.removed) == (unused.blob.size + 200_000, 3)


def test_size_takes_the_least_recently_used_and_no_more(store, empty_cache):
    stage = tagged(store, "stage/old", layer_of(store, 1))
    wait_a_month(empty_cache)
    recent = tagged(store, "stage/new", layer_of(store, 2))

    pruned = layers.prune(max_size=150_000)

    assert (pruned.tags, pruned.freed) == (("stage/old",), sum(blob.size for blob in stage.blobs))
    assert store.get("stage/new") == recent


def test_an_old_stage_goes_but_not_the_layers_that_it_shares(store, empty_cache):
    shared = layer_of(store, 1)
    tagged(store, "stage/os", shared)
    image = tagged(store, BUILT, shared)
    wait_a_month(empty_cache)

    assert layers.prune(max_size=0).tags == ()
    assert layers.prune(WEEK).tags == ("stage/os",)
    assert set(store.digests()) == {blob.digest for blob in image.blobs}


def test_a_dry_run_tells_the_same_and_removes_nothing(store):
    image, download = tagged(store, "base/x", layer_of(store, 1)), file_in("downloads", "a")

    foreseen = layers.prune(dry_run=True)

    assert store.get("base/x") == image and download.exists()
    assert layers.prune() == foreseen
    assert store.digests() == [] and not download.exists()


def test_prune_waits_for_a_running_build(store, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(progress, "say", lambda _: waiting.set())
    pruning = threading.Thread(target=layers.prune)

    with oci.cache_in_use(), oci.cache_in_use():
        layer = layer_of(store, 1)
        pruning.start()
        assert waiting.wait(60)
        image = tagged(store, BUILT, layer)
    pruning.join()

    assert store.get(BUILT) == image
