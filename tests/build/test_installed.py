"""imgbuild as a wheel, away from its checkout."""

import subprocess
import sys

import pytest

from support.cli import ROOT

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel's own files, which stand before the checkout's on the path."""
    folder = tmp_path_factory.mktemp("installed")
    uv = [sys.executable, "-m", "uv", "--quiet", "--cache-dir", folder / "cache"]
    subprocess.run([*uv, "build", "--wheel", "--out-dir", folder, ROOT], check=True)
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", folder / "site"]
    subprocess.run([*uv, *install, *folder.glob("*.whl")], check=True)
    return folder / "site"


def test_the_wheel_carries_the_catalog_and_the_templates(installed):
    for folder in ("images", "templates"):
        shipped = {
            p.relative_to(installed / "imgbuild/data") for p in (installed / "imgbuild/data").rglob("*")
        }
        files = [p for p in (ROOT / folder).rglob("*") if p.is_file() and p.suffix != ".pyc"]
        assert {p.relative_to(ROOT) for p in files} <= shipped


def test_it_builds_a_fork_of_its_own_catalog(installed, project):
    project.spec("fork", "extends: cu121-cudnn8-runtime\ncudnn: none\nlibraries: [cudart]")
    said = project("build", "fork", env={"PYTHONPATH": str(installed)}).stdout
    assert "CUDA 12.1.1, cuDNN none" in said and "Checks passed" in said
