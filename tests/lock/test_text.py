import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgbuild.errors import BadInput
from imgbuild.lock import dump_lock, lock_changes, read_lock, write_lock
from support.locks import make_lock, wheel

GOLDEN = Path(__file__).with_name("format-1.lock")
"""Locks like this one are in users' repositories. Never edit it to suit the code."""
TEXT = GOLDEN.read_text()


@pytest.fixture
def refusal(tmp_path):
    def read(text):
        (tmp_path / "app.lock").write_text(text)
        with pytest.raises(BadInput) as caught:
            read_lock(tmp_path / "app.lock")
        return str(caught.value)

    return read


def test_format_1_still_opens():
    stack = read_lock(GOLDEN).platforms["linux/amd64"]
    assert (stack.cuda, stack.packages["nvidia-cudnn-cu12"]) == ("12.1.1", "8.9.2.26")
    assert [file.role for file in stack.files] == ["cuda", "cudnn", "other", "nvcc"]


def test_a_file_is_one_line():
    lines = dump_lock(read_lock(GOLDEN)).splitlines()
    assert sum('"filename"' in line and '"sha256"' in line for line in lines) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(tmp_path, encoding):
    (tmp_path / "app.lock").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_lock(tmp_path / "app.lock") == read_lock(GOLDEN)


def test_a_huge_lock_is_refused_unread(tmp_path):
    (tmp_path / "app.lock").touch()
    os.truncate(tmp_path / "app.lock", 1 << 40)
    with pytest.raises(BadInput, match="over the limit of 16 MiB"):
        read_lock(tmp_path / "app.lock")


@pytest.mark.parametrize("exists", [True, False])
def test_a_lock_is_written_through_a_link(tmp_path, exists):
    link, real = tmp_path / "app.lock", tmp_path / "locks/app.lock"
    link.symlink_to("locks/app.lock")
    if exists:
        real.parent.mkdir()
        real.touch()
    write_lock(link, make_lock())
    assert link.is_symlink() and read_lock(real) == make_lock()


def test_a_lock_keeps_its_owner_and_mode_and_gets_a_new_time(tmp_path):
    path, owner = tmp_path / "app.lock", (os.geteuid() or 1234, os.getegid() or 5678)
    path.touch()
    path.chmod(0o640)
    os.chown(path, *owner)
    os.utime(path, (0, 0))
    write_lock(path, make_lock())
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (*owner, 0o640) and status.st_mtime > 0


def test_merge_markers(refusal):
    text = TEXT.replace('  "spec_digest"', '<<<<<<< HEAD\n  "spec_digest"')
    assert "app.lock:3: the lock has merge conflict markers" in refusal(text)


def test_a_newer_format(refusal):
    assert "app.lock:2: a newer imgbuild wrote this lock" in refusal(
        TEXT.replace('"format": 1', '"format": 3')
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"nvidia_cudnn', '"../nvidia_cudnn'),
        ('"version": "8.9.2.26"', '"version": "8.9.7.29"'),
        ('"cuda": "12.1.1"', '"cuda": "12.1.1\\nRUN id"'),
        ('"make"', '"make; id"'),
        ('"make"', '"-y"'),
        ('"nvidia-cudnn-cu13<0"', '"--index-url=x"'),
        ('"nvidia-cudnn-cu13<0"', '"a<0\\n"'),
        ('"linux-64"', '"../x"'),
        ("debian:bookworm-slim", "debian AS x"),
    ],
)
def test_a_value_that_must_not_reach_a_dockerfile_or_a_path(refusal, old, new):
    line = TEXT[: TEXT.index(old)].count("\n") + 1
    assert f"app.lock:{line}: the lock is damaged" in refusal(TEXT.replace(old, new))


@given(st.integers(0, len(TEXT) - 3), st.binary(max_size=3))
def test_a_lock_that_was_cut_short_is_bad_input(tmp_path_factory, length, noise):
    path = tmp_path_factory.getbasetemp() / "cut.lock"
    path.write_bytes(TEXT.encode()[: length - 3 if length > 3 else 0] + noise)
    with pytest.raises(BadInput, match="damaged"):
        read_lock(path)


def test_changes():
    rebuilt = wheel("rebuilt").model_copy(update={"sha256": "c" * 64})
    old = make_lock(wheel("gone"), wheel("moved"), wheel("rebuilt"))
    new = make_lock(wheel("added"), wheel("moved", "2.0"), rebuilt)
    assert list(map(str, lock_changes(old, new))) == [
        "+ added 1.0",
        "- gone 1.0",
        "  moved 1.0 -> 2.0",
        "  rebuilt 1.0 (abababab) -> 1.0 (cccccccc)",
    ]
