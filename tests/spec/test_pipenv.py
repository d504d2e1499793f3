"""Pipfile and Pipfile.lock."""

import json
import subprocess
import sys

import pytest
from uv import find_uv_bin

from imgbuild.errors import BadInput
from imgbuild.spec.projects.reading import describe

PIPFILE = """
[[source]]
name = "main"
url = "https://me:$WORD@main.example/simple"
[[source]]
name = "own"
url = "https://own.example/simple"
[packages]
Lib_A = "*"
fast = {version = ">=1", extras = ["x"], index = "own"}
win = {version = "==2", sys_platform = "== 'win32'", skip_resolver = true}
tool = {git = "https://git.example/tool.git", ref = "main"}
[dev-packages]
checker = "~=1.2"
[docs]
writer = "*"
[requires]
python_version = "3.10"
[scripts]
serve = "python -m app"
"""
LOCK = {
    "_meta": {
        "hash": {"sha256": ""},
        "pipfile-spec": 6,
        "requires": {"python_version": "3.10"},
        "sources": [{"name": it, "url": f"https://{it}.example/simple"} for it in ("main", "own")],
    },
    "default": {
        "lib-a": {"version": "==1.0", "hashes": ["sha256:11"], "index": "main"},
        "base": {"version": "==3", "hashes": ["sha256:33"], "markers": "python_version >= '3.8'"},
        "fast": {"version": "==1.5", "hashes": ["sha256:15"], "extras": ["x"], "index": "own"},
        "tool": {"git": "https://git.example/tool.git", "ref": "a" * 40},
    },
    "develop": {"checker": {"version": "==1.4", "hashes": ["sha256:14"]}},
}


@pytest.fixture(autouse=True)
def password(monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")


def facts(spec):
    return sorted((it.requirement, str(it.address or ""), it.hashes) for it in spec.packages)


def test_a_pipfile(read, project):
    spec = read("Pipfile[dev]", {"Pipfile": PIPFILE})
    assert [it.requirement for it in spec.packages] == [
        "lib-a",
        "fast[x]>=1",
        'win==2; sys_platform == "win32"',
        "tool",
        "checker~=1.2",
    ]
    assert (str(spec.packages[3].address), spec.packages[0].origin.line) == (
        "git+https://git.example/tool.git@main",
        9,
    )
    first = spec.more_indexes[0]
    assert (first.url, first.login.password, first.closed_file) == (
        "https://main.example/simple",
        "hunter2",
        "../Pipfile[dev]",
    )
    assert spec.indexes == {"fast": "https://own.example/simple"}
    assert spec.left_out == ("Pipfile:11: skip_resolver for win, since imgbuild has nothing like it",)
    assert describe(project / "Pipfile")[:3] == (("3.10",), (), ("dev", "docs"))


def test_its_lock_is_followed_until_the_pipfile_asks_for_more(read):
    spec = read("Pipfile.lock", {"Pipfile": PIPFILE, "Pipfile.lock": json.dumps(LOCK)})
    assert facts(spec) == [
        ('base==3; python_version >= "3.8"', "", ("33",)),
        ("fast[x]==1.5", "", ("15",)),
        ("lib-a==1.0", "", ("11",)),
        ("tool", f"git+https://git.example/tool.git@{'a' * 40}", ()),
    ]
    assert ([it.name for it in spec.packages if not it.is_direct], spec.stale_lock) == (["base"], None)
    for old, new, reason in ((">=1", ">=2", "fast has changed in Pipfile"), ("Lib_A", "new", "it lacks new")):
        assert read("Pipfile.lock", {"Pipfile": PIPFILE.replace(old, new)}).stale_lock.reason == reason


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("Pipfile.lock", "{\n,", "Pipfile.lock:2: requirements: this is not JSON"),
        ("Pipfile.lock", "[]", "has the wrong type"),
        ("Pipfile", "[packages]\na = {hg = 'https://x.example/a'}", "Pipfile:2: a is in a repository of hg"),
        ("Pipfile", PIPFILE.replace('index = "own"', 'index = "x"'), "no source is named 'x'"),
    ],
)
def test_what_cannot_be_used_says_why(read, name, text, words):
    with pytest.raises(BadInput, match=words):
        read(name, {name: text})


@pytest.mark.extended
def test_pipenv_exports_what_is_read(read):
    spec = read("Pipfile.lock[dev]", {"Pipfile": PIPFILE, "Pipfile.lock": json.dumps(LOCK)})
    pipenv = [find_uv_bin(), "tool", "run", "-q", "-p", sys.executable, "pipenv==2026.14.2"]
    exported = subprocess.check_output([*pipenv, "requirements", "--dev", "--hash"], text=True)
    assert facts(read("exported.txt", {"exported.txt": exported})) == facts(spec)
