"""`init`: which file it reads, what it settles by solving, and what it says."""

import json
import subprocess
import sys
from datetime import date

import pytest
import yaml
from uv import find_uv_bin

from imgbuild.errors import BadInput, Refused
from imgbuild.image.parts import _wiring_files
from imgbuild.lock import existing_lock
from imgbuild.project import init
from imgbuild.project.init import init_spec
from imgbuild.project.reading import read_project
from imgbuild.solve.pins import lock_status
from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.credentials import GITHUB
from support.solving import stock_with_cuda
from support.sources import commit, project_files, write_tree

DOCKERFILE = """FROM nvidia/cuda:12.1.1-cudnn9-runtime-ubuntu22.04
RUN apt-get update && apt-get install -y python3.11
RUN pip install torch==2.3.1+cu121 --index-url https://download.pytorch.org/whl/cu121
RUN pip install "numpy<2"
"""
SETUP = "from setuptools import setup\nsetup(name='tool', description='Cuts things', {})"
EXTRAS = '[project]\nname = "a"\nversion = "1"\noptional-dependencies = {cpu = [], gpu = ["torch"]}'
CFG = "[metadata]\nname = tool\n[options]\ninstall_requires = lib\n"


@pytest.fixture
def tiny(index, folder):
    """An index with two releases of lib, and a parent that needs none of NVIDIA's large libraries."""
    stock_with_cuda(index.folder)
    index.days |= {path.name: "2021-01-01" for path in index.folder.iterdir()}
    index.release("lib", "1", "2022-01-01")
    index.release("lib", "2", "2026-01-01")
    write_tree(folder, {"base.yaml": "cuda: 12.1\nlibraries: []"})
    return index


def keys_of(done):
    return yaml.safe_load(done.path.read_text())


def test_an_address_that_only_the_build_names_goes_into_the_spec(folder, tiny, tmp_path):
    for tool in ("setuptools", "wheel"):
        tiny.release(tool, "70.0", "2022-01-01")
    commit(tmp_path / "dep", project_files("dep"), "v1")
    address = f"dep @ git+{(tmp_path / 'dep').as_uri()}@v1"
    write_tree(folder, {"setup.py": SETUP.format(f"version='1', install_requires=['{address}']")})
    done = init_spec(parent="base.yaml")
    assert (keys_of(done)["packages"], done.stack.packages["dep"]) == (["..", address], "1.0")

    commit(tmp_path / "bare", {"README.md": ""}, "v1")
    write_tree(folder, {"setup.py": (folder / "setup.py").read_text().replace("/dep@", "/bare@")})
    with pytest.raises(Refused, match=r"has no pyproject\.toml") as refused:
        init_spec("other", parent="base.yaml")
    assert "no index has" not in str(refused.value)


def test_what_the_scripts_import_and_no_file_lists(folder, tiny):
    tiny.release("kit", "1", "2022-01-01", requires=["lib; extra == 'more'"])
    tiny.release("stranger", "1", "2022-01-01")
    files = {
        "requirements.txt": "kit",
        "train.py": "import os, kit\nfrom core import loop\ntry:\n  import optional\nexcept: pass",
        "core/loop.py": '"""\nimport prose\n"""\nimport lib as short\nimport stranger',
        "core/unused.py": "import never_reached",
    }
    write_tree(folder, files)
    done = init_spec(parent="base.yaml")
    assert (keys_of(done)["packages"], "stranger" in done.stack.packages) == (["lib"], False)
    assert [it.partition(",")[0] for it in done.left] == ["stranger"]


def test_it_solves_once_extends_the_nearest_image_and_overwrites_nothing(folder, real_index, monkeypatch):
    write_tree(folder, {"Dockerfile": DOCKERFILE, "tools/py/pyvenv.cfg": ""})
    starts, solve = [], init.solve_spec
    monkeypatch.setattr(init, "solve_spec", lambda *it, **more: starts.append(it[2]) or solve(*it, **more))
    done = init_spec()
    text = done.path.read_text()
    assert (done.path.name, keys_of(done)["extends"]) == ("my-project.yaml", "cu121-cudnn8-torch2.3")
    assert [start.previous is None for start in starts] == [True, False]
    assert "#   cudnn: 9, with which the packages do not resolve" in text
    assert lock_status(load_spec("my-project")).state == "current"
    assert (folder / ".dockerignore").read_text().endswith("\ntools/py\n")

    (folder / ".dockerignore").write_text("mine")
    with pytest.raises(BadInput, match="already exists"):
        init_spec()
    assert (done.path.read_text(), (folder / ".dockerignore").read_text()) == (text, "mine")


def test_a_project_that_cannot_work_gets_its_spec_and_the_refusal(folder, real_index):
    write_tree(folder, project_files("app", requires=["torch==2.3.1", "ctranslate2==4.5.0"]))
    with pytest.raises(Refused, match=r"(?s)cannot share one cuDNN.*images/app.yaml is written"):
        init_spec()


def test_it_says_what_it_read_and_which_driver_it_needs(tiny, folder):
    write_tree(folder, {"requirements.txt": "absent", "gpu/needs.txt": "lib==1"})
    arguments = ["--file", "gpu/needs.txt", "--from", "base.yaml", "--cuda", "cu121", "--driver", "r535"]
    said = imgbuild("init", "a", *arguments).stdout
    assert said.startswith("Read gpu/needs.txt. Not read: requirements.txt; choose with --file.\n")
    assert "It has Python 3.11 and CUDA 12.1.1, and needs driver 525" in said
    spec = load_spec("a")
    assert (spec.parent.name, spec.cuda, spec.driver) == ("base", "12.1", "535")
    assert lock_status(spec).state == "current"

    about = json.loads(imgbuild("init", "b", *arguments, "--json").stdout)
    assert (about["read"], about["unread"], about["cuda"]) == (
        ["gpu/needs.txt"],
        ["requirements.txt"],
        "12.1.1",
    )
    assert about["driver"].startswith("525.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"files": ["absent.txt"]}, "there is no file"),
        ({"files": ["../outside.txt"]}, "is outside"),
        ({"cuda": "new"}, "--cuda: .* is not a CUDA version"),
        ({"driver": "5"}, "--driver: .* is not a driver version"),
        ({"parent": "cu121-cudnn8-runtme"}, "Did you mean cu121-cudnn8-runtime"),
    ],
)
def test_a_bad_option_writes_nothing(folder, options, cause):
    write_tree(folder, {"requirements.txt": "lib", "../outside.txt": "lib"})
    with pytest.raises(BadInput, match=cause):
        init_spec(**options)
    assert [it.name for it in folder.iterdir()] == ["requirements.txt"]


def test_an_empty_folder_stays_empty(folder):
    with pytest.raises(BadInput, match="has no file that says what the project needs"):
        init_spec()
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("needs", "day", "as_of", "python", "version"),
    [
        ("lib", "2022-12-01", date(2022, 12, 1), "3.10", "1"),
        ("lib", str(date.today()), None, "3.11", "2"),
        ("lib>1", "2024-12-01", None, "3.11", "2"),
    ],
)
def test_a_dormant_project_gets_packages_of_its_time(
    tiny, folder, monkeypatch, needs, day, as_of, python, version
):
    monkeypatch.setenv("GIT_COMMITTER_DATE", f"{day}T12:00:00Z")
    commit(folder, {"requirements.txt": needs})
    monkeypatch.delenv("GIT_COMMITTER_DATE")
    commit(folder, {"README.md": "Archived."})
    if python != "3.11":
        # Locking it would ask conda-forge for that Python.
        assert read_project(folder).pythons[0] == python
        write_tree(folder, {".python-version": "3.11"})
    done = init_spec(parent="base.yaml")
    assert (keys_of(done).get("as_of"), done.stack.packages["lib"]) == (as_of, version)


@pytest.mark.network
def test_another_python_is_taken_if_the_packages_need_it(tiny, folder):
    tiny.release("modern", "1", "2026-01-01", tag="cp312-cp312-manylinux_2_17_x86_64")
    write_tree(folder, {"requirements.txt": "modern"})
    done = init_spec(parent="base.yaml")
    assert (keys_of(done)["python"], done.stack.python) == ("3.12", "3.12")


@pytest.mark.parametrize(
    ("files", "read", "keys"),
    [
        ({"Pipfile": "", "pyproject.toml": "[tool.ruff]"}, "Pipfile", {"requirements": ["../Pipfile"]}),
        ({"setup.cfg": CFG, "setup.py": "setup()"}, "setup.cfg", {"requirements": ["../setup.cfg"]}),
        ({"setup.py": SETUP.format("install_requires=needs()")}, "setup.py", {"packages": [".."]}),
        (
            {"setup.py": SETUP.format("entry_points={'console_scripts': []}"), "requirements.txt": ""},
            "requirements.txt",
            {"requirements": ["../requirements.txt"], "packages": [".."]},
        ),
        (
            {"requirements-dev.txt": "", "requirements_gpu.txt": "", "docs/requirements.txt": ""},
            "requirements_gpu.txt",
            {"requirements": ["../requirements_gpu.txt"], "packages": None},
        ),
    ],
)
def test_the_list_that_is_chosen(folder, files, read, keys):
    found = read_project(write_tree(folder, files)).found
    assert (found.read, {key: found.keys.get(key) for key in keys}) == ([read], keys)


@pytest.mark.parametrize(
    ("files", "description"),
    [
        ({"pyproject.toml": '[project]\nname = "a"\ndescription = "Finds: things"'}, "Finds: things"),
        ({"setup.py": SETUP.format("")}, "Cuts things"),
        ({"setup.cfg": "[metadata]\ndescription = Two\n  lines"}, "Two lines"),
        ({"README.md": "<p></p>\n\n# ![logo](a.png) [**Net**](https://a.example) 2\n# More"}, "Net 2"),
        ({"README.md": f"# {GITHUB}"}, "My Project"),
        ({"README.md": "# News: version 2 is out"}, "My Project"),
    ],
)
def test_the_description_is_the_projects_own(folder, files, description):
    found = read_project(write_tree(folder, files | {"requirements.txt": ""})).found
    assert found.keys["description"] == description


@pytest.mark.parametrize(
    ("files", "key", "value"),
    [
        (
            {
                "requirements.txt": "lib",
                "net/a.py": "import torch\nfrom torchvision import io",
                "docs/b.py": "import jax",
            },
            "packages",
            ["torch", "torchvision"],
        ),
        ({"requirements.txt": "lib", "a.py": "def later():\n    import torch"}, "packages", None),
        ({"requirements.txt": "jax", "a.py": "import torch"}, "packages", None),
        (
            {"pyproject.toml": EXTRAS},
            "requirements",
            ["../pyproject.toml[gpu]"],
        ),
    ],
)
def test_a_framework_that_no_list_has_is_added(folder, monkeypatch, files, key, value):
    write_tree(folder, files)
    monkeypatch.setenv("UV_DEFAULT_INDEX", (folder / "no-index").as_uri())
    done = init_spec("a")
    assert (done.stack, keys_of(done).get(key)) == (None, value)


@pytest.mark.parametrize(("requires", "version"), [("lib", "1"), ("lib>1", "2")])
def test_an_installed_project_follows_its_lock_unless_that_is_stale(tiny, folder, requires, version):
    write_tree(folder, project_files("app", requires=["lib"]))
    uv = [find_uv_bin(), "lock", "--quiet", "--no-cache", "--python", sys.executable]
    subprocess.run([*uv, "--upgrade-package", "lib==1"], check=True)
    dockerfile = "FROM python:3.11\nCOPY . /app\nRUN pip install /app"
    write_tree(folder, project_files("app", requires=[requires]) | {"Dockerfile": dockerfile})
    tiny.release("setuptools", "80", "2025-01-01")
    tiny.release("wheel", "1", "2025-01-01")
    assert init_spec(parent="base.yaml").stack.packages["lib"] == version


def test_a_list_outranks_the_packaging_that_it_contradicts(tiny, folder):
    files = project_files("app", requires=["lib>1"])
    files["pyproject.toml"] += "scripts = {app = 'app:main'}\n"
    write_tree(folder, files | {"requirements.txt": "lib==1"})
    tiny.release("setuptools", "80", "2025-01-01")
    tiny.release("wheel", "1", "2025-01-01")
    done = init_spec(parent="base.yaml")
    assert (keys_of(done)["packages"], done.stack.packages["lib"]) == ([".. --no-deps"], "1")
    spec = load_spec("app")
    record = _wiring_files(spec, existing_lock(spec), done.stack)["stack.json"]
    assert json.loads(record)["no_deps"] == ["app"]
    assert done.left == ("what pyproject.toml requires, since the other list contradicts it",)


def test_a_module_may_be_named_for_the_folder(tmp_path):
    files = {"pyproject.toml": '[project]\nname = "acme-howl"\nversion = "1"', "howl/__init__.py": ""}
    keys = read_project(write_tree(tmp_path / "howl", files)).found.keys
    assert (keys["imports"], keys["env"]) == (["howl"], {"PYTHONPATH": "/app"})
