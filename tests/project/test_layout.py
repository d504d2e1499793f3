import ast
import importlib.metadata
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from urllib.parse import urlsplit

import pytest
import rattler
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.fetch.user_config import channel_index, index_settings, uvs_own_index
from imgbuild.host.settings import read_settings
from imgbuild.image.bootstrap import apt_mirror
from support.cli import ROOT
from support.locks import BOOKWORM

PACKAGE = ROOT / "builder/imgbuild"


ORDER = """
    errors host check spec lock fetch oci engine migrations context image probe solve build repair advisories
    publish project cli
""".split()  # noqa: SIM905


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def graph():
    """Each module, with those that it imports: at its top, in a function, or only for its types."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py") if path.stem != "__main__"}
    del paths["__init__"]

    def module_of(name):
        return name if name in paths else name.rpartition(".")[0]

    ours = {
        module: [it.removeprefix("imgbuild.") for it in imported(path) if it.startswith("imgbuild.")]
        for module, path in paths.items()
    }
    return {module: set(map(module_of, names)) - {""} for module, names in ours.items()}


def edges(graph):
    return [(module, used, used.partition(".")[0]) for module in graph for used in graph[module]]


def test_a_package_imports_only_from_those_before_it(graph):
    backwards = [
        (module, used)
        for module, used, package in edges(graph)
        if ORDER.index(package) > ORDER.index(module.partition(".")[0])
    ]
    assert backwards == []


def test_no_modules_import_each_other(graph):
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_the_probe_imports_only_itself(graph):
    assert {package for module, _, package in edges(graph) if module.startswith("check")} == {"check"}


def test_the_solver_is_handed_its_builder(graph):
    builders = [module for module, _, package in edges(graph) if package in ("engine", "context", "image")]
    assert {module for module in builders if module.startswith("solve")} == {"solve.update"}


def test_render_loads_no_engine_registry_or_solver():
    program = "import sys, imgbuild.image.render; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", program], text=True).split()
    assert not {f"imgbuild.{name}" for name in ("engine", "oci.session", "solve", "probe")} & set(modules)


def test_every_library_that_is_imported_is_declared_and_no_other():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    modules = {
        name.partition(".")[0]
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "check")
        for name in imported(path)
    }
    # pydantic pins its own core.
    modules -= {*sys.stdlib_module_names, "imgbuild", "pydantic_core"}
    owners = importlib.metadata.packages_distributions()
    used = {canonicalize_name(owners[module][0]) for module in modules}
    # It has a program and no module.
    used.add("shfmt-py")
    assert used == {canonicalize_name(Requirement(text).name) for text in declared}


def test_help_and_list_load_no_heavy_library():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import imgbuild.__main__"
    for argument in ("--help", "list"):
        modules = subprocess.check_output([sys.executable, "-Pc", program, argument], text=True).split()
        assert not {"docker", "httpx", "jinja2", "packaging", "pydantic", "rattler"} & set(modules)


def test_no_file_names_a_package_registry():
    """Each client's own default finds its registry, so that one tree serves every mirror."""
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("not a git checkout")
    mirror = apt_mirror(BOOKWORM, read_settings(), from_host=True)
    configured = [
        index_settings().default.url,
        channel_index().url,
        *([mirror.archive] if mirror else []),
    ]
    defaults = [uvs_own_index(), rattler.Channel("conda-forge").base_url]
    hosts = {urlsplit(url).hostname.encode() for url in (*configured, *defaults)} - {
        b"localhost",
        b"127.0.0.1",
    }
    files = [ROOT / name for name in listing.stdout.splitlines() if (ROOT / name).is_file()]
    assert [path for path in files if any(host in path.read_bytes() for host in hosts)] == []
