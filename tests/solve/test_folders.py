"""Which files of a local package are packed, against what its own back end makes of the folder."""

import io
import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
from uv import find_uv_bin

from imgbuild.errors import BadInput
from imgbuild.fetch.folders import local_sha256, pack_folder
from imgbuild.image.render import render_context
from imgbuild.spec.loading import load_spec
from support.images import Project
from support.locks import make_lock
from support.sources import commit, git, project_files, write_tree

NETRC = "machine example.com login me password x7Gq92mzPl"
IGNORED = "*.pt\n*.bin\n*_pb2.py\nbuild/\ndist/\ndata/\n_version.py\n"
CODE = ["__init__.py", "images/classes.yaml", "env.yaml", "env.lock", "table [1].csv"]
FORCED = ["small.pt", "build/__init__.py", "dist/app.js"]
UNTRACKED = ["api_pb2.py", "big.bin", "data/rows.csv", "nested/made.json", "new.py", "new.txt"]


def pyproject(back_end, more=""):
    system = f"[build-system]\nrequires = []\nbuild-backend = '{back_end}'\n"
    return {"pyproject.toml": f"{system}[project]\nname = 'helper'\nversion = '1'\ndescription = 'x'\n{more}"}


SETUP = "from setuptools import find_packages, setup\ndata = {'helper': ['*.bin']}\nsetup(name='helper', %s)"
LAYOUTS = {
    "setuptools": pyproject(
        "setuptools.build_meta",
        "[tool.setuptools.package-data]\nhelper = ['*.pt', 'images/*', 'nested/*.json', '*.lock']",
    ),
    "setup.py": {"setup.py": SETUP % "packages=find_packages(), package_data=data"},
    "MANIFEST.in": {
        "setup.py": SETUP % "packages=find_packages(), include_package_data=True",
        "MANIFEST.in": "graft helper/data\nrecursive-include helper *.pt *.json  # weights",
    },
    "setup.cfg": {
        "setup.py": SETUP % "",
        "setup.cfg": "[options]\npackages = find:\n[options.package_data]\n* = *.bin, data/*",
    },
    "setuptools-scm": pyproject("setuptools.build_meta", "[tool.setuptools_scm]"),
    "hatchling": pyproject("hatchling.build", "[tool.hatch.build]\nartifacts = ['*_pb2.py']"),
    "force-include": pyproject(
        "hatchling.build",
        "[tool.hatch.build.targets.sdist]\nartifacts = ['/data/v1']\n"
        "[tool.hatch.build.targets.wheel.force-include]\n'data/v1' = 'helper/v1'",
    ),
    "flit": pyproject("flit_core.buildapi"),
    "poetry": pyproject(
        "poetry.core.masonry.api",
        "[tool.poetry]\ninclude = [{path = 'src/helper/*_pb2.py', format = ['sdist', 'wheel']}]",
    ),
    "pdm": pyproject("pdm.backend"),
    "uv": pyproject("uv_build"),
}


def packed(folder, text="packages: [../lib]"):
    stream = io.BytesIO()
    pack_folder(address_in(folder, text), stream)
    return tarfile.open(fileobj=io.BytesIO(stream.getvalue()))


def address_in(folder, text="packages: [../lib]"):
    return load_spec(Project(folder).spec("x", text)).packages[0].address


def names(folder, *text):
    return {name.removeprefix("source/") for name in packed(folder, *text).getnames()}


def write_layout(folder, layout):
    home = "helper" if "setup.py" in LAYOUTS[layout] else "src/helper"
    files = LAYOUTS[layout] | {".gitignore": IGNORED, f"{home}/nested/.gitignore": "*.json"}
    commit(folder, files | {f"{home}/{name}": "" for name in CODE})
    write_tree(folder, {f"{home}/{name}": "" for name in FORCED})
    git(folder, "add", "--force", home)
    return write_tree(
        folder, {f"{home}/{name}": "" for name in UNTRACKED} | {"data/v1/a": "", "data/raw": ""}
    )


@pytest.fixture(scope="module")
def back_ends(tmp_path_factory):
    """A Python with the back ends, and one with setuptools-scm, which changes what setuptools packs."""
    folders = [tmp_path_factory.mktemp("venv") for _ in range(2)]
    wanted = (
        ["setuptools", "hatchling", "flit-core", "poetry-core", "pdm-backend", "uv-build"],
        ["setuptools-scm"],
    )
    for folder, packages in zip(folders, wanted, strict=True):
        subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
        subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", folder, *packages], check=True)
    return folders


@pytest.mark.network
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_wheel_is_that_of_uv_build(back_ends, tmp_path, layout):
    def wheel_of(folder, *options):
        python, out = back_ends[layout == "setuptools-scm"], folder.parent / "out"
        command = [find_uv_bin(), "build", "-q", "--no-build-isolation", "-p", python, "-o", out, *options]
        subprocess.run(command, cwd=folder, check=True, env=os.environ | {"SOURCE_DATE_EPOCH": "1000000000"})
        return {name for name in zipfile.ZipFile(*out.glob("*.whl")).namelist() if "-info/" not in name}

    folder = write_layout(tmp_path / "lib", layout)
    with packed(tmp_path) as archive:
        assert "source/data/raw" not in archive.getnames()
        archive.extractall(tmp_path / "ours", filter="data")
    assert wheel_of(tmp_path / "ours/source", "--wheel") == wheel_of(folder) > {"helper/__init__.py"}


def test_ignored_data_and_what_a_build_writes_do_not_count(tmp_path):
    folder = write_layout(tmp_path / "lib", "setuptools")
    with (folder / "pyproject.toml").open("a") as stream:
        stream.write("\n[tool.setuptools_scm]\nversion_file = 'src/helper/_version.py'")
    write_tree(tmp_path, {".dockerignore": "lib/runs", "lib/logs/.gitignore": "*.log"})
    before = local_sha256(address_in(tmp_path))
    inside = [f"src/helper/{it}" for it in ("big.bin", "data/rows.csv", "_version.py", "nested/deep/x.pt")]
    write_tree(folder, dict.fromkeys(["data/raw", "logs/a.log", "runs/1", "build/lib/x.py", *inside], "new"))
    assert local_sha256(address_in(tmp_path)) == before
    write_tree(folder, {"src/helper/small.pt": "new"})
    assert local_sha256(address_in(tmp_path)) != before


def test_a_repositorys_gitignore_applies_unless_it_lists_the_package(tmp_path):
    commit(tmp_path, {".gitignore": "*.log\n/vendor\n\\"})
    files = project_files("helper") | {"a.log": "", "notes": ""}
    write_tree(tmp_path / "lib", files)
    write_tree(tmp_path / "vendor/lib", files)
    assert names(tmp_path) == files.keys() - {"a.log"}
    assert names(tmp_path, "packages: [../vendor/lib]") == files.keys()


@pytest.mark.parametrize("name", ["build", "dist", "images"])
def test_a_package_may_have_any_name(tmp_path, name):
    files = project_files(name) | {f"{name}/model.yaml": "cuda: 1"}
    write_tree(tmp_path / "lib", files)
    assert names(tmp_path) == files.keys()


@pytest.mark.parametrize("text", ["packages: [../lib]", "requirements: [../lib/needs/all.txt]"])
def test_dockerignore_and_credentials_are_left_out(tmp_path, text):
    kept = project_files("helper") | {"needs/all.txt": "..", ".dockerignore": "local.ini"}
    gone = {"local.ini": "", "helper/private.csv": "", "helper/.netrc": NETRC, "vendor/.git": ""}
    write_tree(tmp_path / "lib", kept | gone)
    write_tree(tmp_path, {".dockerignore": "**.csv", "shared.csv": "", ".netrc": NETRC})
    commit(tmp_path, {})
    for link, file in {"login": "../.netrc", "config": "../.git/config", "rows": "../shared.csv"}.items():
        (tmp_path / "lib" / link).symlink_to(file)
    assert names(tmp_path, text) == kept.keys()


def test_one_line_names_what_the_package_and_the_copy_lack(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tree(
        tmp_path, project_files("helper") | {".netrc": NETRC, "data/.netrc": NETRC, ".gitignore": "data"}
    )
    spec = load_spec(Project(tmp_path).spec("x", "packages: [..]\ncopy: {..: /app}"))
    render_context(spec, make_lock())
    [line] = capsys.readouterr().err.splitlines()
    assert ": .netrc, data/.netrc. " in line


def test_the_readme_that_a_project_names_is_packed_and_its_settings_must_be(tmp_path):
    files = pyproject("flit_core.buildapi", "readme = 'README.md'") | {"README.md": ""}
    write_tree(tmp_path / "lib", files | {"NOTES.md": ""})
    write_tree(tmp_path, {".dockerignore": "**/*.md"})
    assert names(tmp_path) == files.keys()
    write_tree(tmp_path, {".dockerignore": "lib"})
    with pytest.raises(BadInput, match=r"its pyproject\.toml is left out by"):
        names(tmp_path)


def test_a_dockerignore_that_keeps_setup_py_loses_none_of_the_settings(tmp_path):
    files = project_files("helper") | {"setup.py": ""}
    write_tree(tmp_path / "lib", files | {"other.toml": ""})
    write_tree(tmp_path, {".dockerignore": "**/*.toml"})
    assert names(tmp_path) == files.keys()


def test_a_link_to_ignored_weights_gives_the_file(tmp_path):
    write_tree(tmp_path / "lib", project_files("helper") | {".gitignore": "data", "data/w": "weights"})
    os.symlink("../data/w", tmp_path / "lib/helper/w")
    assert packed(tmp_path).extractfile("source/helper/w").read() == b"weights"


def test_nesting_has_a_limit(tmp_path):
    write_tree(tmp_path / "lib", project_files("helper") | {"d/" * 201 + "x": ""})
    with pytest.raises(BadInput, match="over the limit of 200 nested folders"):
        names(tmp_path)
