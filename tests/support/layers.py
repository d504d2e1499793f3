"""Small layers and images, written and read back with the standard library alone."""

import gzip
import hashlib
import io
import os
import tarfile
import zlib

import pytest

from imgbuild.image.wheels import splice_wheel
from imgbuild.lock import Wheel
from imgbuild.oci.model import LAYER_GZIP, Layer
from imgbuild.oci.store import Store

SITE = "opt/venv/lib/python/site-packages"
SETTINGS = {"os": "linux", "architecture": "amd64", "config": {}}


@pytest.fixture
def store(empty_cache):
    return Store()


def locked(path):
    name, version = path.name.split("-")[:2]
    data = path.read_bytes()
    sha256 = hashlib.sha256(data).hexdigest()
    return Wheel(name=name, version=version, filename=path.name, size=len(data), sha256=sha256)


def splice(store, path):
    return splice_wheel(store, locked(path), path)


def member(name, data=None, **fields):
    """A file if it has data, and by default a folder."""
    info = tarfile.TarInfo(name)
    info.type, info.mode = (tarfile.DIRTYPE, 0o755) if data is None else (tarfile.REGTYPE, 0o644)
    info.size = len(data or b"")
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def tar_layer(store, *members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data or b""))
    return store.put_tar([buffer.getvalue()])


def one_member(blob):
    """What a gzip file inflates to, once it is known to be a single member."""
    inflater = zlib.decompressobj(31)
    data = inflater.decompress(blob)
    assert (inflater.eof, inflater.unused_data) == (True, b"")
    return data


def split(image, tag):
    """Tag the image as an earlier release cached it, with several gzip members in each layer."""
    store, parts = Store(), []
    for layer in image.layers:
        tar = gzip.decompress(store.path(layer.blob.digest).read_bytes())
        members = [gzip.compress(part, 1, mtime=0) for part in (tar[:512], tar[512:])]
        parts.append(Layer(store.put(LAYER_GZIP, members), layer.diff_id))
    image = store.put_config(store.read(image.config), parts)
    store.tag(tag, image)
    return image


def unpacked(store, layer):
    """Each name's header and content, once both digests are checked and no name is seen twice."""
    blob = store.path(layer.blob.digest).read_bytes()
    tar = one_member(blob)
    assert layer.blob.digest == f"sha256:{hashlib.sha256(blob).hexdigest()}"
    assert layer.diff_id == f"sha256:{hashlib.sha256(tar).hexdigest()}"
    with tarfile.open(fileobj=io.BytesIO(blob), mode="r|gz") as archive:
        found = {
            info.name: (info, archive.extractfile(info).read() if info.isreg() else None) for info in archive
        }
        assert len(found) == len(archive.getmembers())
    return found


def contents(store, layer):
    return {name: data for name, (_, data) in unpacked(store, layer).items() if data is not None}


def damage(path):
    """Flip a bit, keeping the file's size."""
    with path.open("r+b") as stream:
        last = stream.seek(-1, os.SEEK_END)
        (byte,) = stream.read(1)
        stream.seek(last)
        stream.write(bytes([byte ^ 1]))
