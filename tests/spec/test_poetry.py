"""Poetry's projects and locks give what Poetry would install."""

import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from uv import find_uv_bin

from imgbuild.solve.target import Target
from imgbuild.spec.projects.pip_files import logical_lines, parse_line
from imgbuild.spec.projects.reading import describe
from support.sources import commit, write_tree
from support.wheels import make_wheel

HEAD = (
    '[tool.poetry]\nname = "app"\nversion = "1"\ndescription = ""\nauthors = []\n[tool.poetry.dependencies]\n'
)
OWN = '\n[[tool.poetry.source]]\nname = "own"\nurl = "https://own.example/simple"\npriority = "explicit"\n'
TAIL = '[metadata]\ncontent-hash = ""\n'


def on(packages, python="3.11", platform="linux/amd64"):
    """Say what holds on one host: each package's range, or its place."""
    applicable = Target(platform, Version("2.36"), python).applicable(packages)
    return {it.name: str(it.address or Requirement(it.requirement).specifier) for it in applicable}


def entry(name, version, more=""):
    return f'[[package]]\nname = "{name}"\nversion = "{version}"\n{more}\n'


@pytest.mark.parametrize(
    ("typed", "allowed", "refused"),
    [
        ("^2.0 || ^1.0", "1.0 2.3", "0.9 3.0"),
        ("^1.2 || ^4", "1.2 4.1", "1.1 2.0 3.9 5"),
        ("~1.2 || ~1.5", "1.2.9 1.5", "1.3 1.4.9 1.6"),
        ("^1.0, !=1.5", "1.4 1.6", "1.5 2"),
        (">=1 <3", "1 2.9", "3"),
        ("=1.4", "1.4", "1.5"),
        ("^0.0.3", "0.0.3", "0.0.4"),
    ],
)
def test_ranges(read, typed, allowed, refused):
    spec = read("pyproject.toml", {"pyproject.toml": f'{HEAD}lib = "{typed}"'})
    specifier = Requirement(spec.packages[0].requirement).specifier
    assert (list(specifier.filter(f"{allowed} {refused}".split())), spec.left_out) == (allowed.split(), ())


def test_a_gap_that_no_range_can_say_is_listed(read):
    [said] = read("pyproject.toml", {"pyproject.toml": f'{HEAD}lib = "1.2.1 || 1.7.3"'}).left_out
    assert said.startswith("pyproject.toml:7: that lib must not be between 1.2.1 and 1.7.3")


def test_pre_releases_and_build_constraints(read):
    text = HEAD + 'a = {version = "*", allow-prereleases = true}\nb = "*"\n[tool.poetry.build-constraints]'
    spec = read("pyproject.toml", {"pyproject.toml": text})
    assert on(spec.constraints) == {"a": ">=0.dev0"}
    assert spec.left_out[0].startswith("pyproject.toml:9: build-constraints")


def test_a_dependency_for_some_pythons(read, project):
    text = HEAD + 'python = "~3.10 || ~3.12"\na = {version = "1", python = "~3.11 || ~3.12"}\n'
    text += 'b = {version = "1", python = ">=3.11.2"}'
    packages = read("pyproject.toml", {"pyproject.toml": text}).packages
    assert [list(on(packages, it)) for it in ("3.10", "3.11", "3.13")] == [[], ["a", "b"], ["b"]]
    assert describe(project / "pyproject.toml").pythons == ("3.10", "3.12")


def test_poetrys_table_refines_the_standard_one(read):
    text = """
        [project]
        name = "app"
        dependencies = ["tool"]
        optional-dependencies = {cpu = ["lib"], gpu = ["lib==2"], all = ["app[gpu]"]}
        [tool.poetry.dependencies]
        tool = {git = "https://git.example/tool", tag = "v1"}
        lib = [{markers = "extra == 'gpu' and extra != 'cpu'", source = "own"}]
    """
    spec = read("pyproject.toml[all]", {"pyproject.toml": text + OWN})
    assert on(spec.packages) == {"tool": "git+https://git.example/tool@v1", "lib": "==2"}
    assert spec.indexes == {"lib": "https://own.example/simple"}
    assert read("pyproject.toml[cpu]", {}).indexes == {}


def test_a_lock_gives_commits_also_of_what_another_package_needs(read):
    def at(name, commit):
        source = f'type = "git", url = "https://git.example/{name}", reference = "main"'
        return f'source = {{{source}, resolved_reference = "{commit}"}}\n'

    lock = entry(
        "tool", "1", at("tool", "a" * 40) + 'dependencies.inner = {git = "https://git.example/inner"}'
    )
    lock += entry("inner", "1", at("inner", "b" * 40)) + entry("unused", "1", at("unused", "c" * 40))
    text = HEAD + 'tool = {git = "https://git.example/tool", branch = "main"}'
    assert on(read("poetry.lock", {"pyproject.toml": text, "poetry.lock": lock + TAIL}).packages) == {
        "tool": f"git+https://git.example/tool@{'a' * 40}",
        "inner": f"git+https://git.example/inner@{'b' * 40}",
    }


@pytest.mark.parametrize("has_markers", [True, False])
def test_a_package_that_is_locked_twice_keeps_each_pin_and_index(read, has_markers):
    def marked(marker):
        return f'groups = ["main"]\nmarkers = "{marker}"\n' if has_markers else ""

    x86, arm = "platform_machine == 'x86_64'", "platform_machine != 'x86_64'"
    text = f'{HEAD}lib = [{{version = "*", markers = "{x86}", source = "own"}}, '
    text += f'{{version = "1", markers = "{arm}"}}]'
    own = 'source = {type = "legacy", url = "https://own.example/simple", reference = "own"}\n'
    lock = entry(
        "lib", "2+cu1", marked(x86) + own + 'files = [{hash = "sha256:22"}]\ndependencies.base = "*"'
    )
    lock += entry("lib", "1", marked(arm) + 'files = [{hash = "sha256:11"}]')
    lock += entry("base", "4", marked(f"python_version < '3.12' and {x86}"))
    lock += entry("base", "5", marked(f"python_version >= '3.12' and {x86}") + 'python-versions = ">=3.12"')
    spec = read("poetry.lock", {"pyproject.toml": text + OWN, "poetry.lock": lock + TAIL})
    assert on(spec.constraints) == {"lib": "==2+cu1", "base": "==4"}
    assert on(spec.constraints, "3.12")["base"] == "==5"
    assert on(spec.constraints, platform="linux/arm64") == {"lib": "==1"}
    assert {(it.platform, it.url, it.hashes) for it in spec.routes if it.hashes} == {
        ("linux/amd64", "https://own.example/simple", ("22",)),
        ("linux/arm64", "", ("11",)),
    }


@pytest.fixture(scope="module", params=["1.8.5", "2.5.4"])
def poetry(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("poetry")
    subprocess.run([find_uv_bin(), "venv", "-q", "-p", sys.executable, folder], check=True)
    wanted = [f"poetry=={request.param}", "poetry-plugin-export"]
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "-p", folder, *wanted], check=True)
    env = {
        "POETRY_CACHE_DIR": str(folder / "cache"),
        "POETRY_KEYRING_ENABLED": "false",
        "VIRTUAL_ENV": str(folder),
    }
    return lambda *words: subprocess.check_output(
        [folder / "bin/poetry", *words], text=True, env=os.environ | env
    )


@pytest.mark.extended
def test_poetry_exports_what_is_read(poetry, index, read, project):
    for name, version, requires in (
        ("lib", "1.0", ["base<2", "more"]),
        ("lib", "2.0", ["base"]),
        *((name, version, []) for name in ("base", "more", "checker", "fast") for version in ("1.0", "2.0")),
    ):
        make_wheel(index.folder, name, version, requires=requires)
    commit(project / "tool", {"pyproject.toml": HEAD.replace("app", "tool")}, "v1")
    text = f"""{HEAD}python = "^3.10"
        lib = [{{version = "^1", python = "<3.12"}}, {{version = "^2", python = ">=3.12"}}]
        base = [{{version = "1.0", python = "<3.12"}}, {{version = "2.0", python = ">=3.12"}}]
        fast = {{version = "^2.0 || ^1.0", optional = true}}
        tool = {{git = "{(project / "tool").as_uri()}"}}
        [tool.poetry.extras]
        gpu = ["fast"]
        [tool.poetry.group.dev.dependencies]
        checker = "*"
        [[tool.poetry.source]]
        name = "own"
        url = "{index.url}"
    """
    write_tree(project, {"pyproject.toml": text})
    poetry("lock")
    commit(project / "tool", {"later.py": ""}, "v2")
    exported = poetry("export", "--extras=gpu", "--with=dev")
    lines = [line for _, line in logical_lines(exported) if not line.startswith("-")]
    theirs = read("exported.txt", {"exported.txt": "\n".join(lines)}).packages
    spec = read("poetry.lock[gpu,dev]", {})
    assert spec.stale_lock is None and len(theirs) == 8
    for python in ("3.11", "3.12"):
        ours = on(spec.packages, python) | on(spec.constraints, python)
        assert on(theirs, python).items() <= ours.items()
    hashes = {digest for line in lines for digest in parse_line(line).hashes}
    assert hashes == {f"sha256:{digest}" for it in spec.constraints for digest in it.hashes}
