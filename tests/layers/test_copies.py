"""The headers of copied files."""

import tarfile

import pytest

from imgbuild.image.copies import Member, file_header
from imgbuild.image.splice import header_bytes


@pytest.mark.parametrize("name", ["a", "app/x.py", "n" * 100, "app/" + "n" * 97, "n" * 101, "app/café"])
@pytest.mark.parametrize(("size", "uid"), [(0, 0), (1801, 1000), (8**11 - 1, 0), (8**11, 0), (5, 8**7)])
def test_they_are_tarfiles_own(name, size, uid):
    info = tarfile.TarInfo(name)
    info.mode, info.uid, info.gid, info.mtime, info.size = 0o4750, uid, 7, 1_700_000_000, size
    assert file_header(Member(f"/{name}", 0o104750, uid, 7), size, info.mtime) == header_bytes(info)
