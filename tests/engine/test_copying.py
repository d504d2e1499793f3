"""Copying a result out of a stopped container."""

from types import SimpleNamespace

import pytest

from imgbuild.engine.driver import Driver
from imgbuild.errors import SurroundingsError


def podman_that_unmounts(times):
    copies = iter([1] * times + [0])

    def attempt(verb, *_, stdout=None):
        status = next(copies) if verb == "cp" else 0
        if stdout:
            stdout.write(b"part" if status else b"whole")
        return SimpleNamespace(status=status, stdout="", stderr="no such file or directory" * status)

    return SimpleNamespace(_attempt=attempt, _client=SimpleNamespace(is_podman=True, is_local=True))


def test_a_copy_that_podman_unmounts_is_tried_again_but_not_for_ever(tmp_path):
    arguments = ("container", "/result", tmp_path / "result.tar", "running it")
    Driver._receive_files(podman_that_unmounts(2), *arguments)
    assert (tmp_path / "result.tar").read_bytes() == b"whole"
    with pytest.raises(SurroundingsError, match="no such file"):
        Driver._receive_files(podman_that_unmounts(3), *arguments)
    assert not (tmp_path / "result.tar").exists()
