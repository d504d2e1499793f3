import hashlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from datetime import timedelta

import pytest

from imgbuild.build.built import note_built
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import cache_dir, cache_in_use, scratch_dir, secret_dir
from imgbuild.oci.model import INDEX, REF_NAME
from imgbuild.oci.pruning import prune
from imgbuild.oci.reference import image_tags
from imgbuild.oci.store import Store
from imgbuild.spec.model import Spec
from support.cli import imgbuild
from support.layers import SETTINGS, member, tar_layer

BUILT = "localhost/imgbuild/demo:latest"
WEEK = timedelta(days=7)


def layer_of(store, seed):
    return tar_layer(store, member("data", random.Random(seed).randbytes(100_000)))


def tagged(store, name, *parts):
    image = store.put_image({**SETTINGS, "author": name}, parts)
    store.tag(name, image)
    return image


def write(path, data=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def download(seed):
    data = random.Random(seed).randbytes(100_000)
    return write(cache_dir("downloads", hashlib.sha256(data).hexdigest()) / "a.whl", data)


def wait_a_month(cache):
    for path in [*cache.glob("oci/stamps/*"), *cache.glob("downloads/**/*"), *cache.glob("logs/*")]:
        os.utime(path, (time.time() - 30 * 86400,) * 2)


def test_a_built_image_survives_any_limit(store, empty_cache):
    image, loose = tagged(store, BUILT, layer_of(store, 1)), layer_of(store, 2)
    wait_a_month(empty_cache)

    pruned = prune(Store(), timedelta(0), 0)

    assert store.get(BUILT) == image
    assert store.recall(image.layers[0].diff_id) == image.layers[0]
    assert (pruned.freed, pruned.kept) == (loose.blob.size, sum(blob.size for blob in image.blobs))
    assert len(list((store.root / "layers").iterdir())) == 1


def test_an_image_for_any_platform_survives(store):
    images = {tag: tagged(store, tag, layer_of(store, tag)) for tag in image_tags("demo")}
    assert prune(Store()).tags == ()
    assert {tag: store.get(tag) for tag in images} == images
    assert "localhost/imgbuild/demo:latest-arm64" in images


def test_a_folder_in_use_survives_and_an_abandoned_one_goes_at_once(empty_cache):
    abandon = "from imgbuild.host.cache import *; a, b = scratch_dir(), secret_dir()\n"
    abandon += "print(a.__enter__(), b.__enter__(), sep='\\n', flush=True); os.kill(os.getpid(), 9)"
    with scratch_dir() as scratch, secret_dir() as secrets:
        left = subprocess.run(
            [sys.executable, "-c", abandon], capture_output=True, text=True
        ).stdout.splitlines()
        assert len(left) == 2
        assert os.path.exists(left[0])
        prune(Store(), WEEK)
        assert list(map(os.path.exists, [scratch, secrets, *left])) == [True, True, False, False]
    assert not secrets.is_relative_to(empty_cache)


def test_age_counts_from_the_last_use(store, empty_cache):
    used, unused = layer_of(store, 1), layer_of(store, 2)
    old = [download(1), write(empty_cache / "logs/a-0123abcd.imgbuild.log", bytes(100_000))]
    wait_a_month(empty_cache)
    new = [download(2), write(empty_cache / "logs/b-0123abcd.imgbuild.log")]
    store.recall(used.diff_id)

    pruned = prune(Store(), WEEK)

    assert store.digests() == [used.blob.digest]
    assert [path.exists() for path in old + new] == [False, False, True, True]
    assert (pruned.freed, pruned.removed) == (unused.blob.size + 200_000, 3)


def test_size_takes_the_least_recently_used_and_no_more(store, empty_cache):
    stage = tagged(store, "stage/old", layer_of(store, 1))
    wait_a_month(empty_cache)
    recent = tagged(store, "stage/new", layer_of(store, 2))

    pruned = prune(Store(), max_size=150_000)

    assert (pruned.tags, pruned.freed) == (("stage/old",), sum(blob.size for blob in stage.blobs))
    assert store.get("stage/new") == recent


def test_an_old_stage_goes_but_not_the_layers_that_it_shares(store, empty_cache):
    shared = layer_of(store, 1)
    tagged(store, "stage/os", shared)
    image = tagged(store, BUILT, shared)
    wait_a_month(empty_cache)

    assert prune(Store(), max_size=0).tags == ()
    assert prune(Store(), WEEK).tags == ("stage/os",)
    assert set(store.digests()) == {blob.digest for blob in image.blobs}


def test_a_dry_run_names_the_same_and_removes_nothing(store):
    image, file = tagged(store, "base/x", layer_of(store, 1)), download(1)

    foreseen, said = prune(Store(), dry_run=True), imgbuild("prune", "--dry-run").stdout

    assert set(foreseen.paths) == {str(file), *(str(store.path(blob.digest)) for blob in image.blobs)}
    assert set(said.splitlines()[:-1]) == {"base/x", *foreseen.paths}
    assert store.get("base/x") == image and file.exists()
    assert prune(Store()) == foreseen
    assert store.digests() == [] and not file.parent.exists()


def test_a_dry_run_counts_an_image_that_would_be_dropped(store):
    image = tagged(store, BUILT, layer_of(store, 1))
    foreseen = prune(Store(), dry_run=True, dropping=[BUILT])
    assert (foreseen.tags, foreseen.freed) == ((BUILT,), sum(blob.size for blob in image.blobs))
    assert store.get(BUILT) == image


def test_only_what_imgbuild_wrote_goes(store, empty_cache):
    file, other = download(1), "0" * 64
    ours = [
        file,
        write(file.with_name(".partial")),
        write(empty_cache / f"attachments/{other}/lock.json"),
        write(empty_cache / "logs/a-0123abcd.imgbuild.log"),
        write(empty_cache / "tmp/imgbuild-scratch-abcd1234/deep/file"),
        store.path(layer_of(store, 1).blob.digest),
    ]
    names = f"""
        notes.txt logs/train-20240101.log logs/run/1.log downloads/model.pt downloads/{other}/data.zip
        downloads/{file.parent.name}/notes.txt attachments/cv.pdf attachments/{other}/scan.pdf
        attachments/mail/lock.json tmp/draft.txt tmp/tmpabcd1234/data tmp/imgbuild-scratch-notes/a
        oci/config oci/layers/a.tar oci/layers/{other} oci/incoming/upload oci/blobs/sha256/{other}
        stages/stage1.ckpt stages/podman-notes stages/one/file
    """
    theirs = [write(empty_cache / name) for name in names.split()]
    for path in empty_cache.rglob("*"):
        os.utime(path, (0, 0))

    assert json.loads(imgbuild("prune", "--json").stdout)["removed"] == len(ours)

    assert [path for path in ours if path.exists()] == []
    assert [path for path in theirs if not path.exists()] == []


def test_dropping_an_image_installs_no_engine(store, empty_cache, tmp_path):
    tagged(store, BUILT, layer_of(store, 1))

    imgbuild("prune", "--image", "demo", env={"PATH": str(tmp_path), "IMGBUILD_ENGINE": "podman"})

    assert store.digests() == [] and not (empty_cache / "tools").exists()


def test_another_programs_images_in_the_same_layout_stay_whole(store, tmp_path):
    shared, other = layer_of(store, 1), Store(tmp_path / "other")
    images = [tagged(other, name, layer_of(other, 1), layer_of(other, name)) for name in ("base/a", "b")]
    index = json.dumps({"manifests": [images[1].manifest.to_json()]}).encode()
    nested = other.put(INDEX, [index])
    entries = [
        {**images[0].manifest.to_json(), "annotations": {REF_NAME: "base/a", "by": "skopeo"}},
        {**nested.to_json(), "platform": {"os": "linux"}},
    ]
    write(store.root / "index.json", json.dumps({"manifests": entries}).encode())
    for digest in set(other.digests()) - {shared.blob.digest}:
        write(store.path(digest), other.path(digest).read_bytes())
    tagged(store, "stage/os", shared)

    assert prune(Store()).tags == ("stage/os",)

    assert json.loads((store.root / "index.json").read_bytes())["manifests"] == entries
    assert all(store.path(digest).exists() for digest in other.digests())


def test_an_index_that_is_no_layouts_is_not_written_over(empty_cache):
    write(empty_cache / "oci/index.json", b'{"tenancy": "acme"}')
    with pytest.raises(SurroundingsError, match=r"did not write\nSet IMGBUILD_CACHE"):
        Store()


def test_an_image_stays_while_its_spec_does_though_a_namesake_took_the_tag(store, tmp_path):
    specs = [Spec("demo", write(tmp_path / folder / "Demo.yaml")) for folder in ("a", "gone", "b")]
    images = [tagged(store, BUILT, layer_of(store, str(spec.path))) for spec in specs]
    for spec, image in zip(specs, images, strict=True):
        note_built(store, spec, image)
    specs[1].path.unlink()

    prune(Store())
    assert [store.whole_image(image.manifest) for image in images] == [images[0], None, images[2]]

    store.untag(BUILT)
    prune(Store())
    assert store.digests() == []


def test_prune_waits_for_a_running_build(store, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(progress, "say", lambda _: waiting.set())
    pruning = threading.Thread(target=prune, args=[store])

    with cache_in_use(), cache_in_use():
        layer = layer_of(store, 1)
        pruning.start()
        assert waiting.wait(60)
        image = tagged(store, BUILT, layer)
    pruning.join()

    assert store.get(BUILT) == image
