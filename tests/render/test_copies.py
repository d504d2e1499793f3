"""Copied files reach a context as they are, or are refused by name."""

import os
import stat

import pytest

from imgbuild.errors import BadInput
from imgbuild.image.folders import context_drift, write_context
from imgbuild.image.render import render_context
from imgbuild.spec.loading import load_spec
from support.images import Project
from support.locks import make_lock


@pytest.fixture
def source(tmp_path):
    (tmp_path / "images/app").mkdir(parents=True)
    return tmp_path / "images/app"


@pytest.fixture
def render(tmp_path, source):
    """Into the same folder each time."""

    def render():
        files = render_context(load_spec(str(Project(tmp_path).spec("x", "copy: {app: /app}"))), make_lock())
        write_context(files, tmp_path / "out")
        assert context_drift(files, tmp_path / "out") == []
        return tmp_path / "out/copy/0"

    return render


@pytest.mark.parametrize(
    "name", ["n" * 255, "Icon\r", "two\nlines", '"quoted"', " ", "é\u2028", "a.wh.b", "caf\udce9"]
)
def test_an_odd_name_is_copied_and_later_removed(render, source, name):
    (source / name).write_text("data")
    for _ in range(2):
        assert (render() / name).read_text() == "data"
    (source / name).rename(source / "plain")
    assert os.listdir(render()) == ["plain"]


def test_a_name_that_means_a_deletion_is_refused(render, source):
    (source / ".wh.keep").touch()
    with pytest.raises(BadInput, match=r"x\.yaml:4: .*images/app/\.wh\.keep' cannot be in an image"):
        render()


def test_a_file_may_become_a_folder_a_link_and_a_file_again(render, source):
    path = source / "thing"
    path.write_text("file")
    (source / "other").touch()
    render()
    path.unlink()
    path.mkdir()
    (path / "inner").touch()
    assert (render() / "thing/inner").exists()
    (path / "inner").unlink()
    path.rmdir()
    path.symlink_to("other")
    assert os.readlink(render() / "thing") == "other"
    path.unlink()
    path.write_text("again")
    assert (render() / "thing").read_text() == "again"


def test_modes_are_kept(render, source):
    (source / "sealed").mkdir()
    modes = {"sealed/tool": 0o4755, "key": 0o400, "sealed": 0o555}
    for name in ("sealed/tool", "key"):
        (source / name).touch()
    for name, mode in modes.items():
        (source / name).chmod(mode)
    for _ in range(2):
        out = render()
        assert {name: stat.S_IMODE((out / name).stat().st_mode) for name in modes} == modes
