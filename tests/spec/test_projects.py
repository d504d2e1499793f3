"""`requirements` reads the files that projects have."""

from pathlib import Path

import pytest

from imgbuild.errors import BadInput
from imgbuild.spec.loading import load_spec
from support.sources import write_tree

PYPROJECT = """
[project]
name = "App"
dependencies = ["torch>=2.3", "click (>=8,<9)", "tool", "helper[x]; os_name == 'posix'"]
[project.optional-dependencies]
gpu = ["triton"]
all = ["app[gpu]", "rich"]
[dependency-groups]
lint = ["ruff"]
dev = [{include-group = "lint"}, "pytest"]
[tool.uv]
constraint-dependencies = ["numpy<2"]
override-dependencies = ["protobuf<5"]
[tool.uv.sources]
torch = [{index = "cpu", marker = "sys_platform == 'darwin'"},
         {index = "gpu", marker = "sys_platform == 'linux'"}]
tool = {git = "https://git.example/tool", tag = "v1", subdirectory = "py"}
helper = {workspace = true}
[tool.uv.workspace]
members = ["libs/*"]
[[tool.uv.index]]
name = "cpu"
url = "https://wheels.example/cpu"
explicit = true
[[tool.uv.index]]
name = "gpu"
url = "https://wheels.example/cu121"
explicit = true
[[tool.uv.index]]
url = "https://company.example/simple"
"""

POETRY_1 = """
[tool.poetry]
name = "app"
[tool.poetry.dependencies]
python = "^3.10"
a = "^1.2.3"
b = "^0.2"
c = "~1.2.3"
d = "*"
e = {version = "1.0", extras = ["x"], python = "<3.11"}
f = {version = ">=1, <3", optional = true}
[tool.poetry.extras]
more = ["f"]
[tool.poetry.group.dev.dependencies]
g = "2.*"
"""


@pytest.fixture
def read(tmp_path):
    def read(entry, files):
        write_tree(tmp_path, files | {"images/app.yaml": f"requirements: ['../{entry}']"})
        return load_spec(tmp_path / "images/app.yaml")

    return read


def texts(packages):
    return [package.requirement for package in packages]


def test_pyproject_with_uvs_tables(read):
    files = {"pyproject.toml": PYPROJECT, "libs/h/pyproject.toml": '[project]\nname = "helper"'}
    spec = read("pyproject.toml", files)
    assert texts(spec.packages) == ["torch>=2.3", "click<9,>=8", "tool", 'helper[x]; os_name == "posix"']
    assert [str(it.address) for it in spec.packages[2:]] == ["git+https://git.example/tool@v1", "libs/h"]
    assert (spec.packages[2].address.subdirectory, spec.packages[1].origin.line) == ("py", 4)
    assert (texts(spec.constraints), texts(spec.overrides)) == (["numpy<2"], ["protobuf<5"])
    assert spec.indexes == {"torch": "https://wheels.example/cu121"}
    assert [it.url for it in spec.more_indexes if it.role == "first"] == ["https://company.example/simple"]
    assert texts(read("pyproject.toml[all,dev]", files).packages)[4:] == ["triton", "rich", "ruff", "pytest"]
    assert texts(read("pyproject.toml:lint", files).packages)[4:] == ["ruff"]
    with pytest.raises(BadInput, match=r"no extra or group 'gp'\nIt has all, dev, gpu, lint"):
        read("pyproject.toml[gp]", files)


def test_poetrys_own_tables(read):
    assert texts(read("pyproject.toml[more,dev]", {"pyproject.toml": POETRY_1}).packages) == [
        "a<2,>=1.2.3",
        "b<0.3,>=0.2",
        "c<1.3,>=1.2.3",
        "d",
        'e[x]==1.0; python_version < "3.11"',
        "f<3,>=1",
        "g==2.*",
    ]


def test_a_source_of_poetrys_holds_in_a_group_and_in_a_list(read):
    text = (
        POETRY_1
        + """
        h = {version = "1", source = "own"}
        i = [{version = "1", platform = "linux", source = "own"}, {version = "2", platform = "darwin"}]
        j = [{version = "1", markers = "sys_platform == 'darwin'", source = "own"}]
        [[tool.poetry.source]]
        name = "own"
        url = "https://company.example/simple"
        priority = "explicit"
    """
    )
    assert list(read("pyproject.toml[dev]", {"pyproject.toml": text}).indexes) == ["h", "i"]


@pytest.mark.parametrize("name", ["poetry.lock", "poetry-export.txt", "pip-compile.txt"])
def test_what_poetry_and_pip_tools_wrote(read, name):
    """The files are as Poetry 2.5.3 and pip-tools 7.7.0 left them."""
    spec = read(name, {it.name: it.read_text() for it in Path(__file__).with_name("written").iterdir()})
    pins = {it.requirement.partition(";")[0].strip(): it.hashes for it in (*spec.packages, *spec.constraints)}
    assert {"click==8.1.7", "python-dateutil==2.9.0.post0", "six==1.17.0"} <= pins.keys()
    assert [it[:8] for it in pins["six==1.17.0"]] == ["4721f391", "ff70335d"]
    assert "iniconfig" not in [it.name for it in spec.packages]


def test_pips_options(read, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    text = """
        -i https://me:${TOKEN}@company.example/simple --trusted-host company.example
        --extra-index-url=https://wheels.example/cu121
        -f https://pages.example/torch.html
        -r "my reqs.txt"
        -c limits.txt
        -e .[gpu]
        -e git+https://git.example/tool@main#egg=tool
        --no-binary pillow
        six==1.16.0 --hash=sha256:AB --hash sha256:cd
    """
    files = {
        "setup.py": "",
        "my reqs.txt": "rich",
        "limits.txt": "numpy[x]<2\n-r more.txt",
        "more.txt": "scipy",
    }
    spec = read("requirements.txt", files | {"requirements.txt": text})
    assert [it.name[:7] for it in spec.packages] == ["rich", "scipy", "unnamed", "tool", "six"]
    assert (spec.packages[2].address.path, spec.packages[4].hashes) == (tmp_path, ("ab", "cd"))
    assert (texts(spec.constraints), list(spec.source)) == (["numpy<2"], ["pillow"])
    assert [it.role for it in spec.more_indexes] == ["first", "extra", "links"]
    assert (spec.more_indexes[0].login.password, "hunter2" in repr(spec)) == ("hunter2", False)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (
            "r.txt",
            "six @ file:///tmp/build/80754af9/six_1644875935023/work",
            "means nothing here\nWrite six==VERSION",
        ),
        ("r.txt", "a @ file:///home/me/a-1.2-py3-none-any.whl#sha256=00", "Write a==1.2 instead"),
        ("r.txt", "-f absent\nsix", "there is no folder 'absent'"),
        ("r.txt", "-f file:///absent/wheels\nsix", "there is no folder 'file:///absent/wheels'"),
        ("r.txt", "-e /home/me/project", "on the machine where this file was written"),
        ("r.txt", "pkg_resources==0.0.0", "Remove the line"),
        ("r.txt", "-i https://${UNSET_TOKEN}@x.example/simple", "UNSET_TOKEN is not set"),
        ("r.txt", "a --config-settings=x=1", "goes under `source`"),
        ("r.txt", "-r https://x.example/r.txt", "Save it in the project"),
        ("pyproject.toml", "[project]\nname = ", "pyproject.toml:1: requirements: this is not TOML"),
        ("pyproject.toml", "[project]\ndependencies = 3", "has the wrong type"),
        ("pyproject.toml", "[project]\ndynamic = ['dependencies']", "folder under `packages`"),
        ("pyproject.toml", "[tool.ruff]", "has no [project] table"),
        ("uv.lock", "version = 1", "there is no file 'pyproject.toml'"),
        ("poetry.lock", "", "empty or cut short"),
        ("pylock.toml", "lock-version = '2.0'", "not a lock of version 1"),
    ],
)
def test_what_cannot_be_used_says_why(read, name, text, words):
    with pytest.raises(BadInput) as caught:
        read(name, {name: text})
    assert words in str(caught.value)
