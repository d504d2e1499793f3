"""What `copy` leaves out, and whose the files become."""

import os
import time
from unittest.mock import Mock

import pytest

from imgbuild.errors import BadInput
from imgbuild.image.folders import write_context
from imgbuild.image.render import render_context
from imgbuild.spec import credentials
from imgbuild.spec import walking as ignoring
from imgbuild.spec.loading import load_spec
from imgbuild.spec.walking import _judge_of, walk
from support.images import Project
from support.locks import make_lock
from support.sources import write_tree

NETRC = "machine example.com login me password x7Gq92mzPl"
KEY = "-----BEGIN {0}-----\n{1}\n-----END {0}-----\n".format("PRIVATE KEY", "MC4CAQAwBQYDK2VwBCIEI" * 3)
FILES = [
    "a.md",
    "README.md",
    "x.py",
    "sub/b.md",
    "sub/x.pyc",
    "sub/deep/c.md",
    "data/big",
    "data/keep/it",
    "Temp1",
]


@pytest.fixture
def load(tmp_path):
    return lambda text="copy: {..: /app}": load_spec(Project(tmp_path).spec("x", text))


@pytest.mark.parametrize(
    ("patterns", "gone"),
    [
        ("*.md", ["a.md", "README.md"]),
        ("*.md\n!README.md", ["a.md"]),
        ("!README.md\n*.md", ["a.md", "README.md"]),
        ("**/*.md", ["a.md", "README.md", "sub/b.md", "sub/deep/c.md"]),
        ("*/*.md", ["sub/b.md"]),
        ("\ufeff/data/\r\n", ["data/big", "data/keep/it"]),
        ("data\n!data/keep", ["data/big"]),
        ("data\n!**/it", ["data/big"]),
        ("# x.py\n  ./sub/../x.py  \n\n", ["x.py"]),
        ("**/*.py[cod]\ntemp?", ["sub/x.pyc"]),
        ("Temp[^2]", ["Temp1"]),
        ("sub/**", ["sub/b.md", "sub/x.pyc", "sub/deep/c.md"]),
        ("data\n!x|keep/*", ["data/big", "data/keep/it"]),
        ("**.md", ["a.md", "README.md", "sub/b.md", "sub/deep/c.md"]),
        ("**/*.md\n!sub", ["a.md", "README.md", "sub/b.md", "sub/deep/c.md"]),
        ("*\n!x.py", [name for name in FILES if name != "x.py"]),
    ],
)
def test_dockers_rules(load, tmp_path, patterns, gone):
    write_tree(tmp_path, dict.fromkeys(FILES, "") | {".dockerignore": patterns})
    kept = {name for name, _ in walk(load().copy[0].source)}
    assert sorted(set(FILES) - kept) == sorted(gone)


def test_patterns_start_from_their_own_file(load, tmp_path):
    write_tree(
        tmp_path, dict.fromkeys(FILES, "") | {".dockerignore": "sub/deep\nx.py", "sub/.dockerignore": "*.pyc"}
    )
    assert [name for name, _ in walk(load("copy: {../sub: /s}").copy[0].source)] == [".dockerignore", "b.md"]
    with pytest.raises(BadInput, match="is left out by"):
        load("copy: {../x.py: /s/}")


@pytest.mark.parametrize("patterns", ["data", "*", "d*\n!data/absent", "data\n!**/*.txt"])
@pytest.mark.parametrize("source", ["data", "data/keep", "link"])
def test_a_folder_that_is_left_out_is_an_error(load, tmp_path, patterns, source):
    write_tree(tmp_path, dict.fromkeys(FILES, "") | {".dockerignore": patterns})
    (tmp_path / "link").symlink_to("data")
    with pytest.raises(BadInput, match=f"'../{source}' is left out by"):
        load(f"copy: {{../{source}: /models}}")


@pytest.mark.parametrize(("patterns", "kept"), [("data\n!data/big", ["big"]), ("data/*", [])])
def test_a_folder_that_docker_would_copy_is_no_error(load, tmp_path, patterns, kept):
    write_tree(tmp_path, dict.fromkeys(FILES, "") | {".dockerignore": patterns})
    assert [name for name, _ in walk(load("copy: {../data: /d}").copy[0].source)] == kept


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_the_file_need_not_be_utf_8(load, tmp_path, encoding):
    write_tree(tmp_path, {"sub/a": "", "sub/b": ""})
    (tmp_path / ".dockerignore").write_text("# données\r\nsub/a\r\n", encoding)
    assert [name for name, _ in walk(load("copy: {../sub: /s}").copy[0].source)] == ["b"]


@pytest.mark.parametrize("line", ["data[", "data\\", "data\\models", "!"])
def test_what_docker_refuses_is_no_pattern(load, tmp_path, line):
    write_tree(tmp_path, {".dockerignore": line})
    with pytest.raises(BadInput, match=r"in .*\.dockerignore is not a pattern"):
        load()


def copied(spec, folder):
    write_context(render_context(spec, make_lock()), folder)
    files = (it for it in (folder / "copy").rglob("*") if not it.is_dir())
    return sorted(it.relative_to(folder / "copy").as_posix() for it in files)


@pytest.mark.parametrize("patterns", ["", "\n!**\n!.git\n!.netrc"])
def test_history_and_credentials_stay_out_and_are_named_once(load, tmp_path, capsys, monkeypatch, patterns):
    monkeypatch.chdir(tmp_path)
    history = {".git/HEAD": "", "lib/.git": "gitdir: ../.git", "old/.hg/store": "", "old/.svn/wc.db": ""}
    bare = dict.fromkeys(["mirror/HEAD", "mirror/objects/pack", "mirror/refs/main"], "")
    secrets = {".netrc": NETRC, "deep/deploy": KEY}
    write_tree(tmp_path, history | bare | secrets | {".env.example": "", ".gitignore": ""})
    (tmp_path / ".dockerignore").write_text(patterns + "\nimages\n.dockerignore")
    for _ in range(2):
        assert copied(load(), tmp_path / "build/x") == ["0/.env.example", "0/.gitignore"]
    [line] = capsys.readouterr().err.splitlines()
    assert ": .git, .netrc, deep/deploy, lib/.git, mirror, old/.hg, old/.svn. " in line


def test_what_the_user_lists_or_copies_by_name_is_not_mentioned(load, tmp_path, capsys):
    write_tree(tmp_path, {"a/.git/HEAD": "", "a/.netrc": NETRC, ".git/HEAD": "", ".dockerignore": "a/.git"})
    spec = load("copy: {../a: /a, ../a/.netrc: /root/, ../.git: /git}")
    assert copied(spec, tmp_path / "out") == ["1/.netrc", "2/HEAD"]
    assert capsys.readouterr().err == ""


def test_naming_a_folder_of_credentials_does_not_copy_them(load, tmp_path):
    keys = {".ssh/id_rsa": KEY, "home/.cache/huggingface/token": "abcdefghijklmnop"}
    write_tree(tmp_path, keys | {".ssh/known_hosts": ""})
    (tmp_path / "hub").symlink_to("home/.cache/huggingface")
    Project(tmp_path).spec("parent", "copy: {../.ssh: /root/.ssh, ../hub: /hub}")
    assert copied(load("extends: parent"), tmp_path / "out") == ["0/known_hosts"]


def test_a_link_shares_the_secrecy_of_its_file(load, tmp_path):
    write_tree(
        tmp_path, {"a/live": "DB_PASSWORD=x7Gq92mzPl", "a/key": KEY, "a/.env.example": "A=", "a/x": ""}
    )
    (tmp_path / "a/sub").mkdir()
    for link, file in {".env": "live", "alias": "key", "sub/.env": "../.env.example", "y": "x"}.items():
        (tmp_path / "a" / link).symlink_to(file)
    found = set(copied(load("copy: {../a: /a}"), tmp_path / "out"))
    assert found == {"0/.env.example", "0/sub/.env", "0/x", "0/y"}


def test_a_later_command_reads_only_what_has_changed(load, tmp_path, monkeypatch, empty_cache):
    write_tree(tmp_path / "a", {str(number): " " * len(KEY) for number in range(500)})
    monkeypatch.setattr(ignoring, "time", Mock(time=lambda: time.time() + 60))
    monkeypatch.setattr(credentials, "holds_credentials", spy := Mock(wraps=credentials.holds_credentials))
    source, before = load("copy: {../a: /a}").copy[0].source, (tmp_path / "a/0").stat()
    assert len(walk(source)) == len(walk(source)) == spy.call_count == 500
    _judge_of.cache_clear()
    (tmp_path / "a/0").write_text(KEY)
    os.utime(tmp_path / "a/0", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (len(walk(source)), spy.call_count) == (499, 501)


def test_a_cache_in_the_project_is_not_copied(load, tmp_path, empty_cache):
    write_tree(tmp_path, {"cache/logs/x": "", "env/pyvenv.cfg": "", "env/bin/activate": ""})
    (tmp_path / "env/bin/python").symlink_to("/usr/bin/python3")
    kept = ["0/env/bin/activate", "0/env/bin/python", "0/env/pyvenv.cfg", "0/images/x.yaml"]
    assert copied(load(), tmp_path / "out") == kept


def test_nesting_has_a_limit(load, tmp_path):
    write_tree(tmp_path, {"d/" * 200 + "x": ""})
    assert "0/" + "d/" * 200 + "x" in copied(load(), tmp_path / "out")
    (tmp_path / ("d/" * 201)).mkdir()
    with pytest.raises(BadInput, match="/d is over the limit of 200 nested folders"):
        load()


def test_files_go_to_the_user_but_not_in_the_systems_folders(load, tmp_path):
    write_tree(tmp_path, {"a/x": "", "b/x": ""})
    text = "user: app\ncopy: {../a: /srv/a, ../b: /etc/b}\n"
    dockerfile = render_context(load(text), make_lock())["Dockerfile"].decode()
    assert 'COPY --chown=app ["copy/0/", "/srv/a"]\nCOPY ["copy/1/", "/etc/b"]' in dockerfile
    dockerfile = render_context(load(text + "run: [useradd app]"), make_lock())["Dockerfile"].decode()
    assert dockerfile.index("useradd") < dockerfile.index("chown -h app:$(id -g app) /srv/a")
    assert "--chown" not in dockerfile
