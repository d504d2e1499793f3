"""Asking a setup.py for its metadata, on a real engine with the real setuptools."""

import pytest

from imgbuild.lock import read_lock
from support.solving import LINUX, stack_of
from support.sources import write_tree

pytestmark = pytest.mark.engine

ASKS_TORCH = """
import subprocess, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension
assert torch.__version__ >= "1.13"
assert b"release 12" in subprocess.check_output([f"{CUDA_HOME}/bin/nvcc", "-V"])
setup(name="asks", version="1.0", install_requires=[f"demo-torch-{torch.__version__.replace('.', '-')}"],
      ext_modules=[CppExtension("asks", ["asks.cpp"])], cmdclass={"build_ext": BuildExtension})
"""


@pytest.mark.extended
def test_a_stand_in_shows_the_locked_torch_and_the_answer_is_kept(project, served):
    # Were this torch installed, the script would fail.
    served.release("torch", "2.3.1+cu121", "2024-06-01", tag=LINUX)
    served.release("demo-torch-2-3-1", "1.0", "2024-06-01")
    write_tree(project.folder / "images/asks", {"setup.py": ASKS_TORCH, "asks.cpp": ""})
    indexes = f"indexes: {{torch: '{served.url}', demo-*: '{served.url}'}}"
    lock = project.spec("asks", f"cuda: 12.1\nlibraries: []\npackages: [./asks]\n{indexes}").with_suffix(
        ".lock"
    )

    assert "g++" not in project("lock", "asks").stderr
    assert "demo-torch-2-3-1" in stack_of(read_lock(lock)).packages
    lock.unlink()
    assert "Reading the metadata" not in project("lock", "asks").stderr


@pytest.mark.extended
def test_a_project_that_declares_no_packages_is_importable_and_shadows_nothing(project):
    files = {"pyproject.toml": '[project]\nname = "lab"\nversion = "1"\ndependencies = ["six"]\n'}
    files |= {"ldm/models/a.py": "X = 1", "ops/b.py": "", "six.py": "raise SystemExit('shadowed')"}
    write_tree(project.folder / "images/lab", files)
    project.spec("lab", "packages: [./lab]")
    project.build("lab")
    assert project.shell("lab", "python -c 'import six, ldm.models.a as a; print(a.X)'") == "1\n"
