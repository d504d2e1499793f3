"""What `copy` leaves out, what it warns of, and whose the files become."""

import pytest

from imgbuild.errors import BadInput
from imgbuild.render import render_context, write_context
from imgbuild.spec import load_spec
from imgbuild.spec.ignoring import walk
from support.images import Project
from support.locks import make_lock
from support.sources import write_tree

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


def test_without_the_file_there_is_a_warning_and_a_render_never_copies_the_last(load, tmp_path, capsys):
    strays = {".git/HEAD": "", ".env": "", "env/pyvenv.cfg": "", "tls/a.pem": "BEGIN PRIVATE KEY"}
    write_tree(tmp_path, strays | {".env.example": "", "tls/ca.pem": "CERTIFICATE", "env/bin/activate": ""})
    (tmp_path / "env/bin/python").symlink_to("/usr/bin/python3")
    for _ in range(2):
        write_context(render_context(load(), make_lock()), tmp_path / "build/x")
    assert "'.env', '.git', 'env', 'tls/a.pem' will be in the image" in capsys.readouterr().err
    assert not (tmp_path / "build/x/copy/0/build/x").exists()
    (tmp_path / ".dockerignore").touch()
    render_context(load(), make_lock())
    assert capsys.readouterr().err == ""


def test_files_go_to_the_user_but_not_in_the_systems_folders(load, tmp_path):
    write_tree(tmp_path, {"a/x": "", "b/x": ""})
    text = "user: app\ncopy: {../a: /srv/a, ../b: /etc/b}\n"
    dockerfile = render_context(load(text), make_lock())["Dockerfile"].decode()
    assert 'COPY --chown=app ["copy/0/", "/srv/a"]\nCOPY ["copy/1/", "/etc/b"]' in dockerfile
    dockerfile = render_context(load(text + "run: [useradd app]"), make_lock())["Dockerfile"].decode()
    assert dockerfile.index("useradd") < dockerfile.index("chown -h app:$(id -g app) /srv/a")
    assert "--chown" not in dockerfile
