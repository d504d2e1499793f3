"""The manual's examples: each spec loads, each command parses, and the walk-throughs run."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from imgbuild.cli.app import load_command
from imgbuild.image.render import render_context
from imgbuild.spec.loading import load_spec
from support.cli import COMMAND, ROOT
from support.docs import blocks
from support.locks import make_lock

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_parses(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?m)^(?:\w+=\S+ )*(?:\./)?imgbuild (\w[^|>&\n]*)", lines):
        name, *arguments = shlex.split(line, comments=True)
        assert load_command(name).make_context(name, arguments).args == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]


def test_the_specs_and_the_template_of_your_own_image_render(tmp_path):
    page = ROOT / "docs/your-image.md"
    (tmp_path / "Dockerfile.j2").write_text(blocks(page, "jinja")[0])
    (tmp_path / "train.py").touch()
    for text in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert render_context(load_spec(str(tmp_path / "example.yaml")), make_lock())["Dockerfile"]


@pytest.mark.engine
@pytest.mark.extended
def test_the_walk_throughs_run(project, registry, tmp_path):
    """As printed, in an empty repository, except that the parent is a small image and the registry local."""
    project.spec("cu121-cudnn8-runtime")
    launcher = f'imgbuild() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    steps = blocks(ROOT / "docs/your-image.md", "sh")[0]
    script = launcher + steps.replace("registry.example", registry.host)
    env = {**os.environ, **project.environment()}
    subprocess.run(["sh", "-ec", script], cwd=project.folder, env=env, check=True)
    assert "acme-base" in registry.tags("gpu")

    program = blocks(ROOT / "docs/commands.md", "python")[0].replace("registry.example", registry.host)
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=project.folder, env=env, text=True)
    assert printed.splitlines()[0].endswith("passed not-run")
