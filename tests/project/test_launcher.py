"""./imgbuild, in a checkout whose program only says which Python runs it."""

import os
import shutil
import subprocess
import sys

import pytest

from support.cli import ROOT
from support.sources import write_tree

# As pyenv's does, it obeys the .python-version of the folder that it is called in.
SHIM = f"""#!/bin/sh
[ -e .python-version ] && echo 'pyenv: version 3.6 is not installed' >&2 && exit 1
exec {sys._base_executable} "$@"
"""


@pytest.fixture
def launch(tmp_path):
    files = {
        "checkout/requirements/run.txt": "",
        "checkout/builder/imgbuild/__main__.py": "import os, sys; print(os.getcwd(), sys.argv[1:])",
        "project/.python-version": "3.6",
        "project/uv.toml": 'required-version = "==0.0.1"',
        "bin/python3": SHIM,
    }
    write_tree(tmp_path, files)
    (tmp_path / "bin/python3").chmod(0o755)
    for program in ("dirname", "readlink"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    (tmp_path / "bin/uv").symlink_to(os.path.join(os.path.dirname(sys.executable), "uv"))
    (tmp_path / "bin/imgbuild").symlink_to(shutil.copy(ROOT / "imgbuild", tmp_path / "checkout"))

    def launch():
        path = {"PATH": str(tmp_path / "bin")}
        return subprocess.run(
            ["imgbuild", "a b"], cwd=tmp_path / "project", env=path, capture_output=True, text=True
        )

    return launch


def test_it_starts_under_a_projects_old_python(launch, tmp_path):
    said = f"{tmp_path / 'project'} ['a b']\n"
    first, second = launch(), launch()
    assert (first.stdout, second.stdout, second.stderr) == (said, said, ""), first.stderr

    (tmp_path / "checkout/requirements/run.txt").write_text("# changed")
    third = launch()
    assert (third.stdout, third.stderr.split()[0]) == (said, "Installing")


def test_it_says_what_it_needs(launch, tmp_path):
    (tmp_path / "checkout/.python-version").write_text("3.6")
    done = launch()
    assert (done.returncode, done.stderr.splitlines()[0]) == (3, "error: imgbuild needs Python 3.11 or newer")
