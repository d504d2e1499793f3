"""Copied files as a layer, and the tar writer beneath it."""

import hashlib
import io
import os
import tarfile

import pytest

from imgbuild.image.copies import FileChanged, Member, copy_layer
from imgbuild.oci.tars import tar_chunks, tree_entries
from support.layers import unpacked


def copied(path, name="app/x.py", uid=0):
    return Member(f"/{name}", 0o104750, uid, 7, hashlib.sha256(path.read_bytes()).hexdigest(), str(path))


@pytest.mark.parametrize("name", ["a", "app/x.py", "n" * 100, "app/" + "n" * 97, "n" * 101, "app/café"])
@pytest.mark.parametrize(("size", "uid"), [(0, 0), (1801, 1000), (5, 8**7)])
def test_a_file_keeps_its_name_mode_and_owner(store, tmp_path, name, size, uid):
    (path := tmp_path / "file").write_bytes(b"x" * size)
    info, data = unpacked(store, copy_layer(store, [copied(path, name, uid)], 1_700_000_000))[name]
    assert (info.mode, info.uid, info.gid, info.mtime, data) == (0o4750, uid, 7, 1_700_000_000, b"x" * size)


@pytest.mark.parametrize("change", [os.unlink, lambda path: path.write_text("new")])
def test_a_file_that_has_changed_gives_no_layer(store, tmp_path, change):
    (path := tmp_path / "file").write_text("old")
    members = [copied(path)]
    change(path)
    with pytest.raises(FileChanged):
        copy_layer(store, members, 0)
    assert store.digests() == []


def test_a_folder_is_packed_as_tarfile_would_for_root(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / ("n" * 120)).write_text("long")
    (tmp_path / "bin/tool").write_bytes(bytes(700))
    os.link(tmp_path / "bin/tool", tmp_path / "hard")
    os.symlink("bin", tmp_path / "soft")
    expected = io.BytesIO()
    with tarfile.open(fileobj=expected, mode="w") as archive:
        archive.add(tmp_path, "opt", filter=lambda it: it.replace(uid=0, gid=0, uname="", gname=""))
    packed = b"".join(tar_chunks(tree_entries(tmp_path, "opt")))
    assert packed.rstrip(b"\0") == expected.getvalue().rstrip(b"\0")
