"""`requirements` reads the files that projects have."""

from pathlib import Path

import pytest
from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.solve.target import Target
from imgbuild.spec.model import SourceSettings
from imgbuild.spec.projects.reading import describe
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


def test_what_has_no_effect_is_listed_with_its_line(read):
    text = (
        "a -C x=1\npkg_resources==0.0.0\n--trusted-host x.example\n--no-deps\n-c limits.txt\n--prefer-binary"
    )
    spec = read("r.txt", {"r.txt": text, "limits.txt": "b @ https://x.example/b.zip"})
    assert texts(spec.packages) == ["a"]
    assert [it.partition(", since ")[0] for it in spec.left_out] == [
        "r.txt:1: the option --config-settings",
        "r.txt:2: pkg-resources 0.0.0",
        "r.txt:3: the option --trusted-host",
        "r.txt:4: the option --no-deps",
        "limits.txt:1: a constraint that names a place",
    ]


def test_options_among_the_entries(load, write, refusal, monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")
    write("r.txt", "a\nb==1")
    entries = "['r.txt --no-deps --pre', '--extra-index-url https://me:${WORD}@x.example', '-f .']"
    spec = load(f"packages: [c, d==1 --no-deps]\nrequirements: {entries}")
    assert [it.name for it in spec.packages if it.no_deps] == ["d", "a", "b"]
    assert ([it.role for it in spec.more_indexes], texts(spec.constraints)) == (
        ["extra", "links"],
        ["a>=0.dev0"],
    )
    said = refusal("requirements: ['--extra-index-url https://me:hunter2@x.example']")
    assert "must hold no password" in said and "hunter2" not in said


def test_an_extra_that_names_the_project_under_a_marker(read):
    text = """
        [project]
        name = "app"
        [project.optional-dependencies]
        gpu = ["fast; python_version < '3.13'", "more"]
        all = ["App[gpu]>=1; sys_platform == 'linux'"]
    """
    assert texts(read("pyproject.toml[all]", {"pyproject.toml": text}).packages) == [
        'fast; python_version < "3.13" and sys_platform == "linux"',
        'more; sys_platform == "linux"',
    ]


def test_uvs_settings_take_effect_or_are_listed(read):
    text = """[project]
name = "app"
dependencies = ["a", "b"]
[tool.uv]
exclude-newer = 2024-03-26T00:00:00Z
exclude-newer-package = {A = "2025-01-01", b = false, c = "1 week"}
exclude-dependencies = ["heavy"]
resolution = "lowest"
no-build-package = ["c"]
no-binary-package = ["d"]
cache-dir = "x"
dependency-metadata = [{name = "b", requires-dist = ["e"]}]
extra-build-dependencies.a = ["cython<3", {requirement = "torch", match-runtime = true}]
extra-build-variables.a = {FAST = "1", A_SKIP_CUDA_BUILD = "TRUE", HF_TOKEN = "hf_%s"}
""" % ("aB3" * 12)
    spec = read("pyproject.toml", {"pyproject.toml": text})
    assert (spec.as_of, spec.cutoffs, spec.only_binary) == (
        "2024-03-25",
        {"a": "2025-01-01", "b": ""},
        ("c",),
    )
    assert texts(spec.overrides) == ['heavy; python_version < "0"']
    assert [(it.name, it.no_deps) for it in spec.packages] == [("a", False), ("b", True), ("e", False)]
    built = SourceSettings({"FAST": "1"}, requires=("cython<3", "torch"), takes_wheel=True)
    assert spec.source == {"a": built, "d": SourceSettings()}
    assert sorted(it.partition(", since ")[0] for it in spec.left_out) == [
        "pyproject.toml:14: A_SKIP_CUDA_BUILD for the build of a",
        "pyproject.toml:14: HF_TOKEN for the build of a",
        "pyproject.toml:5: exclude-newer '1 week'",
        "pyproject.toml:8: tool.uv.resolution",
    ]


def test_sources_follow_the_platform(read):
    text = """
        [project]
        name = "app"
        dependencies = ["lib", "tool>=1"]
        [tool.uv]
        index = [{name = "gpu", url = "https://x.example/gpu", explicit = true}]
        sources.lib = {index = "gpu", marker = "platform_machine == 'x86_64'"}
        sources.tool = {git = "https://git.example/tool", marker = "platform_machine == 'aarch64'"}
    """
    spec = read("pyproject.toml", {"pyproject.toml": text})
    assert {it.platform: it.url for it in spec.routes} == {
        "linux/amd64": "https://x.example/gpu",
        "linux/arm64": "",
    }
    for platform, has_place in (("linux/amd64", False), ("linux/arm64", True)):
        _, tool = Target(platform, Version("2.36"), "3.11").applicable(spec.packages)
        assert bool(tool.address) == has_place


def test_a_member_has_its_workspaces_sources_and_those_of_the_members_that_it_needs(read, project):
    def member(name, needs):
        return {f"libs/{name}/pyproject.toml": f'[project]\nname = "{name}"\ndependencies = {needs}'}

    root = '[tool.uv]\nworkspace.members = ["libs/*"]\nconstraint-dependencies = ["lib<2"]\n'
    root += "sources = {b.workspace = true, c.workspace = true}"
    files = {"pyproject.toml": root} | member("a", ["b"]) | member("b", ["c", "lib"]) | member("c", ["b"])
    spec = read("libs/a/pyproject.toml", files)
    assert {it.name: it.address.path for it in spec.packages} == {it: project / "libs" / it for it in "bc"}
    assert texts(spec.constraints) == ["lib<2"]


def test_one_release_on_two_indexes_keeps_the_one_that_linux_has(read):
    project = '[project]\nname = "app"\nversion = "1"\n'
    lock = 'version = 1\nrequires-python = ">=3.10"\n'
    own = '[[package]]\nname = "app"\nversion = "1"\nsource = { virtual = "." }\n'
    for host, test, digest in (("mac", "==", "a" * 64), ("linux", "!=", "b" * 64)):
        release = f'name = "lib"\nversion = "1"\nsource = {{ registry = "https://{host}.example" }}\n'
        wheel = f'url = "https://{host}.example/lib-1-py3-none-any.whl", hash = "sha256:{digest}"'
        lock += f"[[package]]\n{release}wheels = [\n    {{ {wheel} }},\n]\n"
        own += f"""[[package.dependencies]]\n{release}marker = "sys_platform {test} 'darwin'"\n"""
    spec = read("uv.lock", {"pyproject.toml": project, "uv.lock": lock + own})
    assert {(it.url, it.hashes) for it in spec.routes} == {("https://linux.example", ("b" * 64,))}


def test_a_file_says_what_may_be_chosen(read, project):
    text = """
        [project]
        name = "app"
        requires-python = ">=3.10.4,<3.12"
        optional-dependencies = {cpu = [], GPU = []}
        [dependency-groups]
        dev = []
        [tool.uv]
        conflicts = [[{extra = "cpu"}, {extra = "gpu"}]]
    """
    write_tree(project, {"pyproject.toml": text})
    assert describe(project / "pyproject.toml") == (
        ("3.10", "3.11"),
        ("cpu", "gpu"),
        ("dev",),
        (("cpu", "gpu"),),
    )
    with pytest.raises(BadInput, match="says that cpu and gpu conflict"):
        read("pyproject.toml[gpu,cpu]", {})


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
        ("r.txt", "--no-such-option", "pip would refuse this: no such option"),
        ("r.txt", "--no-binary :all:", "Name the packages that are to be built"),
        ("r.txt", "a==1 --hash=md5:00", "only sha256 hashes"),
        ("r.txt", "-i https://${UNSET_TOKEN}@x.example/simple", "UNSET_TOKEN is not set"),
        ("r.txt", "-r https://x.example/r.txt", "Save it in the project"),
        ("pyproject.toml", "[project]\nname = ", "pyproject.toml:1: requirements: this is not TOML"),
        ("pyproject.toml", "[project]\ndependencies = 3", "has the wrong type"),
        ("pyproject.toml", "[project]\ndynamic = ['dependencies']", "folder under `packages`"),
        ("pyproject.toml", "[tool.ruff]", "has no [project] table"),
        ("uv.lock", "version = 1", "there is no file 'pyproject.toml'"),
        ("poetry.lock", "", "empty or cut short"),
        ("pylock.toml", "lock-version = '2.0'", "not a lock of version 1"),
        ("pylock.toml", "lock-version = '1.0'", "not a valid lock: Missing required value in 'created-by'"),
    ],
)
def test_what_cannot_be_used_says_why(read, name, text, words):
    with pytest.raises(BadInput) as caught:
        read(name, {name: text})
    assert words in str(caught.value)
