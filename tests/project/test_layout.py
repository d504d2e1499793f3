import ast
import importlib.metadata
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest
import rattler
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.fetch.conda import conda_channel
from imgbuild.fetch.user_config import index_settings, uvs_own_index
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


def test_imports_follow_the_pipeline():
    backwards = []
    for path in PACKAGE.rglob("*.py"):
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not owner.startswith("__"):
            used = {name.split(".")[1] for name in imported(path) if name.startswith("imgbuild.")}
            later = ORDER[ORDER.index(owner) + 1 :]
            backwards += [f"{path.relative_to(PACKAGE)} imports {name}" for name in used if name in later]
    assert backwards == []


def test_render_loads_no_engine_registry_or_solver():
    program = "import sys, imgbuild.image.render; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", program], text=True).split()
    assert not {f"imgbuild.{name}" for name in ("engine", "oci.session", "solve", "probe")} & set(modules)


def test_every_library_that_is_imported_is_declared_and_no_other():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    modules = {
        name.partition(".")[0]
        for path in PACKAGE.rglob("*.py")
        if "check" not in path.parts
        for name in imported(path)
    }
    # pydantic pins its own core.
    modules -= {*sys.stdlib_module_names, "imgbuild", "pydantic_core"}
    owners = importlib.metadata.packages_distributions()
    used = {canonicalize_name(owners[module][0]) for module in modules}
    assert used == {canonicalize_name(Requirement(text).name) for text in declared}


def test_help_and_list_load_no_heavy_library():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import imgbuild.__main__"
    for argument in ("--help", "list"):
        modules = subprocess.check_output([sys.executable, "-Pc", program, argument], text=True).split()
        assert not {"docker", "httpx", "jinja2", "rattler"} & set(modules)


def test_no_file_names_a_package_registry():
    """Each client's own default finds its registry, so that one tree serves every mirror."""
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("not a git checkout")
    mirror = apt_mirror(BOOKWORM, read_settings(), from_host=True)
    configured = [
        index_settings().default.url,
        conda_channel(),
        *([mirror.archive] if mirror else []),
    ]
    defaults = [uvs_own_index(), rattler.Channel("conda-forge").base_url]
    hosts = {urlsplit(url).hostname.encode() for url in (*configured, *defaults)} - {
        b"localhost",
        b"127.0.0.1",
    }
    files = [ROOT / name for name in listing.stdout.splitlines() if (ROOT / name).is_file()]
    assert [path for path in files if any(host in path.read_bytes() for host in hosts)] == []
