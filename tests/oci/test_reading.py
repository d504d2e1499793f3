import io
import tarfile

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import read_files, read_layer
from support.layers import SETTINGS, SITE, hard_link, member, splice, symlink, tar_layer
from support.wheels import make_wheel

BASE = [member("./etc"), member("./etc/a", b"old"), member("./etc/b", b"b")]


def read(store, stack, *wanted):
    image = store.put_image(SETTINGS, [tar_layer(store, *members) for members in stack])
    return read_files(store, image, wanted)


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ([member("etc/a", b"new")], {"/etc/a": b"new", "etc/b": b"b"}),
        ([member("etc/.wh.a", b"")], {"etc/b": b"b"}),
        ([member(".wh.etc", b"")], {}),
        ([member("etc/.wh..wh..opq", b""), member("etc/a", b"new")], {"/etc/a": b"new"}),
        ([member("etc", b"a file now")], {}),
        ([member("etc/a")], {"etc/b": b"b"}),
        ([symlink("etc/a", "../etc/b")], {"/etc/a": b"b", "etc/b": b"b"}),
        ([symlink("etc/a", "/etc/a")], {"etc/b": b"b"}),
        ([symlink("etc", "usr/etc"), member("usr/etc/a", b"moved")], {"/etc/a": b"moved"}),
        ([member("c", b"linked"), hard_link("etc/a", "c")], {"/etc/a": b"linked", "etc/b": b"b"}),
    ],
)
def test_the_top_layer_has_the_last_word(store, top, expected):
    assert read(store, [BASE, top], "/etc/a", "etc/b", "/absent") == expected


def test_a_folder_replaces_a_link_beneath_it(store):
    assert read(store, [[*BASE, symlink("lib", "etc")], [member("lib")]], "/lib/a") == {}


def test_layers_that_cannot_matter_are_not_read(store, tmp_path):
    lowest, base = tar_layer(store, member("z", b"")), tar_layer(store, *BASE)
    wheel = splice(store, make_wheel(tmp_path, "demo"))
    image = store.put_image(SETTINGS, [lowest, base, wheel])
    store.evict(lowest.blob.digest)
    module = f"/{SITE}/demo/__init__.py"
    assert read_files(store, image, [module]) == {module: b"VERSION = '1.0'\n"}

    store.evict(wheel.blob.digest)

    assert read_files(store, image, ["/etc/a"]) == {"/etc/a": b"old"}


def test_an_uncompressed_layer_is_read(store):
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        archive.addfile(member("a")[0])
    blob = store.put("application/vnd.oci.image.layer.v1.tar", [tar.getvalue()])

    with read_layer(store, Layer(blob, blob.digest)) as archive:
        assert archive.getnames() == ["a"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\x28\xb5\x2f\xfd" + bytes(99), "not a readable"),
        (b"\x1f\x8b" + bytes(99), "not a readable"),
        (b"x" * 600, "not a readable"),
    ],
)
def test_an_unreadable_layer_is_explained(store, data, reason):
    blob = store.put("any", [data])

    with pytest.raises(SurroundingsError, match=reason), read_layer(store, Layer(blob, blob.digest)):
        pass
