import ast
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from imgbuild import fetch
from imgbuild.base import apt_mirror
from support.cli import ROOT, imgbuild
from support.locks import BOOKWORM

PACKAGE = ROOT / "builder/imgbuild"


def pipeline():
    """The order that docs/architecture.md gives, which is the order of its table's rows."""
    rows = re.findall(r"^\| (`\w+`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    return [name for row in rows for name in re.findall(r"`(\w+)`", row)]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_pipeline():
    order = pipeline()
    backwards = []
    for path in PACKAGE.rglob("*.py"):
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not owner.startswith("__"):
            used = {name.split(".")[1] for name in imported(path) if name.startswith("imgbuild.")}
            later = order[order.index(owner) + 1 :]
            backwards += [f"{path.relative_to(PACKAGE)} imports {name}" for name in used if name in later]
    assert backwards == []


def test_help_and_list_load_no_heavy_library():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import imgbuild.__main__"
    for argument in ("--help", "list"):
        modules = subprocess.check_output([sys.executable, "-Pc", program, argument], text=True).split()
        assert not {"docker", "httpx", "jinja2", "pydantic", "rattler"} & set(modules)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_list_prints_the_same_with_and_without_the_parser(options):
    quick = imgbuild("list", *options).stdout
    assert "cu121-cudnn8-runtime" in quick
    assert imgbuild("list", *options, "--").stdout == quick


def test_no_file_names_a_package_registry():
    """Each client's own default finds its registry, so that one tree serves every mirror."""
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("not a git checkout")
    urls = [
        fetch.index_settings().default.url,
        fetch.conda_channel(),
        apt_mirror(BOOKWORM, from_host=True).archive,
    ]
    hosts = {urlsplit(url).hostname.encode() for url in urls} - {b"localhost", b"127.0.0.1"}
    files = [ROOT / name for name in listing.stdout.splitlines() if (ROOT / name).is_file()]
    assert [path for path in files if any(host in path.read_bytes() for host in hosts)] == []
