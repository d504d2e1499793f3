import json
import os
import re
import subprocess

import pytest
import yaml

from imgbuild.cli.app import load_command
from imgbuild.errors import BadInput
from imgbuild.fetch.conda import conda_environment
from imgbuild.project.bake import ci_matrix
from imgbuild.spec.loading import project_specs
from support.cli import ROOT
from support.images import Project

WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """In a folder of a repository, not at its top."""
    project = Project(tmp_path / "gpu")
    project.spec("base")
    project.spec("child", "extends: base\nrequirements: [needs.txt]\ncopy: {certs/: /certs/}")
    project.spec("other", "tested_on: [a10g, a10, h100]\nplatforms: [linux/amd64, linux/arm64]")
    (project.folder / "images/certs").mkdir()
    for name in ("images/needs.txt", "images/certs/naïve.pem", "images/base.lock", "README.md"):
        (project.folder / name).write_text("six\n")
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@lab.example", "-C", tmp_path]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], check=True)
    monkeypatch.chdir(project.folder)
    return project


def changed(revision="HEAD"):
    return {entry["name"] for entry in ci_matrix(project_specs(), revision)["include"]}


def test_the_matrix_is_one_line_with_a_runner_for_each_platform_and_architecture(project):
    (line,) = project("matrix").stdout.splitlines()
    runners = {
        entry["name"]: [" ".join(it) for it in entry["runners"]] for entry in json.loads(line)["include"]
    }
    assert runners["child"] == ["self-hosted x64 gpu"]
    assert runners["other"] == [
        f"self-hosted {cpu} gpu {gpu}" for cpu in ("x64", "arm64") for gpu in ("sm_86", "sm_90")
    ]


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("README.md", set()),
        ("images/base.yaml", {"base", "child"}),
        ("images/base.lock", {"base", "child"}),
        ("images/needs.txt", {"child"}),
        ("images/certs/naïve.pem", {"child"}),
        ("images/other.lock", {"other"}),
    ],
)
def test_a_change_selects_the_images_that_it_reaches(project, path, names):
    with (project.folder / path).open("a") as file:
        file.write("\n")
    assert changed() == names


def test_a_change_to_the_stock_template_selects_every_image(project, monkeypatch):
    monkeypatch.setattr("imgbuild.project.bake.shipped", lambda name: project.folder / name)
    (project.folder / "templates").mkdir()
    (project.folder / "templates/Dockerfile.j2").touch()
    assert changed() == {"base", "child", "other"}


def test_a_branchs_first_push_selects_every_image(project):
    assert changed("0" * 40) == {"base", "child", "other"}


@pytest.mark.parametrize("revision", ["absent", "--output=x"])
def test_an_unknown_revision_is_bad_usage(project, revision):
    with pytest.raises(BadInput, match="fetch the whole history"):
        changed(revision)


@pytest.mark.network
def test_the_workflows_are_clean_under_actionlint_and_shellcheck():
    tools = conda_environment("actionlint", ["actionlint", "shellcheck"]) / "bin"
    environment = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["actionlint", *WORKFLOWS], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (len(WORKFLOWS), result.returncode, result.stdout) == (4, 0, "")


def test_the_workflows_use_only_commands_and_options_that_exist():
    jobs = [job for path in WORKFLOWS for job in yaml.safe_load(path.read_text())["jobs"].values()]
    scripts = "\n".join(step.get("run", "") for job in jobs for step in job.get("steps", ()))
    calls = re.findall(r"\./imgbuild (\w+)(.*)", scripts)
    assert {name for name, _ in calls} >= {"probe", "publish", "lock", "matrix", "bake"}
    for name, rest in calls:
        assert set(re.findall(r"--[\w-]+", rest)) <= {
            option for it in load_command(name).params for option in it.opts
        }
