"""Real layers, read through a real lazy puller."""

import hashlib
import random
import tarfile

import pytest

from imgbuild.oci.joining import joined_image
from imgbuild.oci.store import Store
from support.engines import require_root
from support.images import file_tree
from support.layers import SETTINGS, member, split, tar_layer
from support.lazy_mount import read_lazily

pytestmark = [pytest.mark.engine, pytest.mark.extended]


def hashes(image):
    return {path: entry[-1] for path, entry in file_tree(image).items() if entry[0] == tarfile.REGTYPE}


def test_every_file_of_a_built_image_reads_right_through_soci(project):
    require_root()
    project.spec("lazy", "cuda: 12.1\ncudnn: none\nlibraries: [nvrtc]\npackages: [numpy==1.26.4, six, idna]")
    image = project.build("lazy")
    read = read_lazily("localhost/imgbuild/lazy:latest")
    assert read["lazy_layers"] == len(image.layers)
    assert read["files"] == hashes(image)
    assert any(path.endswith("libnvrtc.so.12") for path in read["files"])


def test_this_soci_misreads_a_split_layer_and_reads_it_once_it_is_joined():
    require_root()
    store, data = Store(), random.Random(0).randbytes(1 << 20)
    image = split(store.put_image(SETTINGS, [tar_layer(store, member("library", data))]), "tests/lazy")
    right = {"files": {"/library": hashlib.sha256(data).hexdigest()}, "lazy_layers": 1}
    try:
        assert read_lazily("tests/lazy")["files"] == {"/library": hashlib.sha256(bytes(1 << 20)).hexdigest()}
        store.tag("tests/lazy", joined_image(store, image))
        assert read_lazily("tests/lazy") == right
    finally:
        store.untag("tests/lazy")
