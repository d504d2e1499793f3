"""A layer as zstd: one digest everywhere, the same tar, and all that a gzip layer can be used for."""

import gzip
import random
from pathlib import Path

import pytest
import zstandard

from imgbuild.image.splice import group_layers, split_group
from imgbuild.oci import compression
from imgbuild.oci.compression import in_gzip, in_zstd, zstd_layer
from imgbuild.oci.joining import joined_image, with_another_digest
from imgbuild.oci.model import LAYER_GZIP, LAYER_TAR, Layer, digest_of
from imgbuild.oci.reading import read_files
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.oci.tars import diff_id_of, file_entry, tar_chunks
from support.layers import SETTINGS, contents, damage, member, splice, tar_layer
from support.wheels import make_wheel


def repetitive(size):
    """Matches lie both within zstd's window and beyond it."""
    noise = random.Random(1)
    words = [noise.randbytes(noise.randrange(4, 3000)) for _ in range(3000)]
    return b"".join(noise.choice(words) for _ in range(size // 1500))


def moved(store, layer, other):
    """The layer in another store, which has it only as zstd."""
    made = zstd_layer(store, layer)
    return Layer(other.put(made.blob.media_type, [store.read(made.blob)]), layer.diff_id)


def test_a_wheels_zstd_layer_has_this_digest_on_every_machine(store):
    layer = splice(store, Path(__file__).with_name("demo-1.0-py3-none-any.whl"))
    assert (
        zstd_layer(store, layer).blob.digest
        == "sha256:2c7a147c8baa11d12ceb1c0871da1e62fa9d7dbec0e52101a006a43941b24a49"
    )


def test_the_digest_follows_from_the_tar_alone_and_every_reader_has_room_for_its_window(store, tmp_path):
    tar = b"".join(tar_chunks([file_entry("weights", repetitive(12_000_000))]))
    other = Store(tmp_path / "other")
    members = [gzip.compress(part, 1) for part in (tar[:777], tar[777:])]
    made = zstd_layer(store, store.put_tar([tar]))
    assert made == zstd_layer(other, Layer(other.put(LAYER_GZIP, members), digest_of(tar)))
    assert made.blob.digest == "sha256:e30d9c109eec9bc8bf0c14ea77dc3dc500d2243de62d09aa3079b924a8c8e006"
    frame, reader = store.read(made.blob), zstandard.ZstdDecompressor().decompressobj()
    assert (reader.decompress(frame), reader.eof, reader.unused_data) == (tar, True, b"")
    assert zstandard.get_frame_parameters(frame).window_size == 4 << 20


def test_an_image_keeps_its_id_and_its_files_and_is_compressed_once(store, monkeypatch):
    weights = b"".join(tar_chunks([file_entry("weights", b"w")]))
    plain = Layer(store.put(LAYER_TAR, [weights]), digest_of(weights))
    image = store.put_image(SETTINGS, [tar_layer(store, member("a", b"text")), plain])
    packed = in_zstd(store, image)
    assert (packed.id, [it.is_zstd for it in packed.layers]) == (image.id, [True, False])
    assert read_files(store, packed, ["/a", "/weights"]) == {"/a": b"text", "/weights": b"w"}
    monkeypatch.setattr(compression, "_tar", None)
    assert (in_zstd(store, image), joined_image(store, packed), in_gzip(store, packed)) == (
        packed,
        packed,
        image,
    )

    store.evict(packed.layers[0].blob.digest)
    assert in_zstd(store, image, lambda blob: blob == packed.layers[0].blob) == packed


def test_a_layer_that_came_as_zstd_goes_back_to_gzip(store, tmp_path):
    other, layer = Store(tmp_path / "other"), tar_layer(store, member("a", b"text"))
    image = other.put_image(SETTINGS, [moved(store, layer, other)])
    assert contents(other, in_gzip(other, image).layers[0]) == {"a": b"text"}
    again = with_another_digest(other, image.layers[0])
    assert again.blob != image.layers[0].blob
    assert (again.is_zstd, diff_id_of(other.path(again.blob.digest))) == (True, layer.diff_id)


@pytest.mark.parametrize("convert", [in_zstd, in_gzip])
def test_damage_does_not_pass_into_the_other_form(store, tmp_path, monkeypatch, convert):
    layer = tar_layer(store, member("a", b"text"))
    if convert is in_gzip:
        layer = moved(store, layer, store := Store(tmp_path / "other"))
    image = store.put_image(SETTINGS, [layer])
    damage(store.path(layer.blob.digest))
    monkeypatch.setattr(Store, "rehash", lambda self, digest: True)
    with pytest.raises(DamagedLayer):
        convert(store, image)
    assert not store.path(layer.blob.digest).exists()


def test_a_merged_layer_that_came_as_zstd_is_taken_apart_and_merged_with_more(store, tmp_path):
    files = {"a/__init__.py": "A = 1", "a/empty": "", f"a/é{'n' * 120}": repetitive(900_000)}
    wheels = [
        make_wheel(tmp_path, "a", files=files, scripts={"a": "a:A"}),
        *(make_wheel(tmp_path, it) for it in "bc"),
    ]
    a, b, c = (splice(store, wheel) for wheel in wheels)
    other = Store(tmp_path / "other")
    split_group(other, moved(store, group_layers(store, [a, b]), other))
    merged = group_layers(other, [other.recall(a.diff_id), other.recall(b.diff_id), moved(store, c, other)])
    wanted = group_layers(store, [a, b, c])
    assert (merged.diff_id, contents(other, merged)) == (wanted.diff_id, contents(store, wanted))
