"""A uv.lock or poetry.lock that its own tool calls stale stops the build, and no other does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from imgbuild.spec.loading import load_spec
from support.cli import imgbuild
from support.solving import stock_with_cuda
from support.sources import commit, write_tree
from support.wheels import make_wheel

ROOT = """
[project]
name = "App"
version = "1.0"
requires-python = ">=3.10"
dependencies = [
    "Lib (>=1,<2.0)", "old; python_version < '3.11'", "win; platform_system == 'Windows'",
    "member[x]>=0.1", "beside", "tool", "direct @ git+TOOLS/direct@v1", "routed",
]
[project.optional-dependencies]
GPU_x = ["fast; sys_platform == 'linux' or sys_platform == 'darwin'"]
all = ["app[gpu-x]", "more"]
[dependency-groups]
lint = ["checker"]
dev = [{include-group = "lint"}]
[tool.uv]
constraint-dependencies = ["lib<3"]
override-dependencies = ["triton; sys_platform == 'never'"]
workspace.members = ["libs/*"]
index = [{name = "own", url = "INDEX/", explicit = true}]
[tool.uv.sources]
member = {workspace = true}
beside = {path = "beside"}
tool = {git = "TOOLS/tool", tag = "v1"}
routed = [{index = "own", marker = "sys_platform == 'linux'"}]
"""
MEMBER = '[project]\nname = "member"\nversion = "0.1"\noptional-dependencies.x = ["more"]\n'
# Its back end tells its version, and leaves a mark wherever it runs.
BESIDE = {
    "beside/pyproject.toml": '[project]\nname = "beside"\ndynamic = ["version"]\ndependencies = ["lib"]\n'
    '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n',
    "beside/own.py": """
import pathlib
pathlib.Path("has-run").touch()
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "beside-1.dist-info")
    info.mkdir()
    text = "Metadata-Version: 2.2\\nName: beside\\nVersion: 1\\nRequires-Dist: lib"
    (info / "METADATA").write_text(text)
    return info.name
""",
}
TOP, INNER = "pyproject.toml", "libs/m/pyproject.toml"
STALE = [
    (TOP, '"beside",', '"beside", "more",'),
    (TOP, '"beside",', ""),
    (TOP, "<2.0)", "<1.5)"),
    (TOP, "member[x]", "member"),
    (TOP, "< '3.11'", "< '3.12'"),
    (TOP, '"more"]', '"more>=1"]'),
    (TOP, "all = [", "new = ['lib']\nall = ["),
    (TOP, '["checker"]', '["checker", "more"]'),
    (TOP, "lib<3", "lib<4"),
    (TOP, "triton;", "fast;"),
    (TOP, '">=3.10"', '">=3.11"'),
    (TOP, 'version = "1.0"', 'version = "1.1"'),
    (TOP, 'tag = "v1"', 'tag = "v1.1"'),
    (TOP, "direct@v1", "direct@v1.1"),
    (TOP, "routed = [", "lib = [{index = 'own'}]\nrouted = ["),
    (TOP, "\nrouted = [", "\n# ["),
    (INNER, '["more"]', '["more", "fast"]'),
    ("libs/new/pyproject.toml", "", '[project]\nname = "new"\nversion = "1"'),
]
FRESH = [
    (TOP, "", ""),
    (TOP, "Lib (>=1,<2.0)", "lib<2.0,>=1"),
    (TOP, "platform_system == 'Windows'", "sys_platform == 'win32'"),
    (TOP, '"beside", "tool"', '"tool", "beside"'),
    (TOP, "[project]", "[tool.ruff]\nfix = true\n[project]\ndescription = 'new'"),
]


def uv_lock(folder, *options):
    command = [find_uv_bin(), "lock", "-q", "-p", sys.executable, "--cache-dir", folder / "uv", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def stale_lock(folder, entry):
    write_tree(folder, {"app.yaml": f"requirements: ['{entry}']"})
    return load_spec(folder / "app.yaml").stale_lock


def test_uv_agrees_on_each_edit_and_no_back_end_runs(index, tmp_path):
    for name in ("lib", "old", "win", "fast", "more", "checker", "routed"):
        make_wheel(index.folder, name)
    for name in ("tool", "direct"):
        for version in ("1", "1.1"):
            commit(
                tmp_path / name, {TOP: f'[project]\nname = "{name}"\nversion = "{version}"'}, f"v{version}"
            )
    root = ROOT.replace("TOOLS", tmp_path.as_uri()).replace("INDEX", index.url)
    files = {TOP: root, INNER: MEMBER, **BESIDE}
    folder = write_tree(tmp_path / "app", files)
    assert uv_lock(folder).stderr == ""

    for path, old, new in (*FRESH, *STALE):
        write_tree(folder, files | {path: files.get(path, "").replace(old, new, 1)})
        is_stale = uv_lock(folder, "--check").returncode != 0
        (folder / "beside/has-run").unlink(missing_ok=True)
        index.requests.clear()
        assert bool(stale_lock(folder, "uv.lock")) == is_stale == ((path, old, new) in STALE), new
        assert not index.requests and not (folder / "beside/has-run").exists()


def test_dependencies_from_a_file_are_compared_too(tmp_path):
    project = '[project]\nname = "app"\nversion = "1"\ndynamic = ["dependencies"]\n'
    project += '[tool.setuptools.dynamic]\ndependencies.file = "r.txt"\n'
    lock = """
        version = 1
        requires-python = ">=3.10"
        [[package]]
        name = "app"
        version = "1"
        source = { editable = "." }
        metadata.requires-dist = [{ name = "six", marker = "python_full_version < '3'" }]
    """
    write_tree(tmp_path, {TOP: project, "uv.lock": lock, "r.txt": "six; python_version < '3'  # old"})
    assert stale_lock(tmp_path, "uv.lock") is None
    write_tree(tmp_path, {"r.txt": "six"})
    assert stale_lock(tmp_path, "uv.lock").reason == "six has changed in pyproject.toml"


def test_the_commands_exit_1_though_the_images_lock_looks_current(index, tmp_path):
    stock_with_cuda(index.folder)
    make_wheel(index.folder, "lib")
    project = '[project]\nname = "app"\nversion = "1"\ndependencies = ["lib"]\n'
    spec = "cuda: 12.1\ncudnn: none\nlibraries: []\nrequirements: [uv.lock]"
    write_tree(tmp_path, {TOP: project, "app.yaml": spec, "child.yaml": "extends: ./app.yaml"})
    assert uv_lock(tmp_path).returncode == 0
    imgbuild("lock", "app.yaml", cwd=tmp_path)

    write_tree(tmp_path, {TOP: project.replace('"lib"', '"lib", "new"')})
    for command in (
        "build app.yaml --locked",
        "build app.yaml --offline",
        "build child.yaml",
        "lock app.yaml",
    ):
        said = imgbuild(*command.split(), cwd=tmp_path, status=1).stderr
        assert (
            f"uv.lock:1: this lock is stale: new has changed in pyproject.toml\nRun `uv lock` in {tmp_path}"
            in said
        )
    [checked] = json.loads(imgbuild("lock", "app.yaml", "--check", "--json", cwd=tmp_path, status=1).stdout)
    assert checked["status"] == "stale"


@pytest.mark.parametrize("release", sorted(os.listdir(Path(__file__).with_name("poetry"))))
def test_what_each_poetry_wrote_is_fresh_until_a_dependency_changes(tmp_path, release):
    files = {it.name: it.read_text() for it in (Path(__file__).with_name("poetry") / release).iterdir()}
    write_tree(tmp_path, files | {TOP: files[TOP] + "[tool.ruff]\nfix = true\n"})
    assert stale_lock(tmp_path, "poetry.lock") is None
    for old, new in (("1.16", "1.15"), ("iniconfig", "pluggy")):
        write_tree(tmp_path, {TOP: files[TOP].replace(old, new)})
        assert stale_lock(tmp_path, "poetry.lock").command == "poetry lock"
