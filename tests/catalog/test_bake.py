import json
import os
import shutil
import subprocess

import pytest

from imgbuild.context import Context
from imgbuild.engine.jobs import loaded
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.conda import conda_environment
from imgbuild.image.base import base_image
from imgbuild.oci.reference import image_tag
from imgbuild.oci.store import Store
from imgbuild.project.bake import check_bake, write_bake
from imgbuild.spec.loading import project_specs
from support.cli import ROOT, imgbuild
from support.images import Project
from support.locks import BOOKWORM

AWKWARD = r"""it's "quoted" $ $HOME ${x} $${x} %{y} %%{y} {{ z }} \n \u007b back\\slash naïve 日本語 😀 \ #"""
SPEC = f"description: &text >-\n  {AWKWARD}\nenv: {{AWKWARD: *text}}\nlabels: {{awkward: *text}}\n"


def plan(folder, *arguments, **variables):
    """What the real buildx makes of the bake file. It needs no builder for that."""
    buildx = conda_environment("docker", ["docker-cli", "docker-buildx", "runc"]) / "bin/docker-buildx"
    environment = {"HOME": str(folder), "BUILDX_CONFIG": str(folder / ".buildx"), **variables}
    result = subprocess.run(
        [buildx, "bake", "--print", *arguments], cwd=folder, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)["target"]


@pytest.fixture(scope="module")
def baked(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("fork"))
    project.spec("odd.one", SPEC)
    project.spec("tools", "extends: odd.one\nplatforms: [linux/amd64, linux/arm64]\ncuda: 12.8")
    project("bake")
    return project.folder


@pytest.fixture
def fork(baked, tmp_path, monkeypatch):
    folder = shutil.copytree(baked, tmp_path / "fork", symlinks=True)
    monkeypatch.chdir(folder)
    return folder


def test_the_committed_bake_file_and_contexts_are_current():
    imgbuild("bake", "--check", cwd=ROOT)


def test_buildx_finds_a_target_for_each_image_and_platform(baked):
    found = {name: (target["platforms"], target["tags"]) for name, target in plan(baked).items()}
    assert found == {
        "odd_one": (["linux/amd64"], ["localhost/imgbuild/odd.one:latest"]),
        "tools-amd64": (["linux/amd64"], [image_tag("tools")]),
        "tools-arm64": (["linux/arm64"], [image_tag("tools", "linux/arm64")]),
    }
    assert plan(baked, "tools").keys() == {"tools-amd64", "tools-arm64"}
    assert plan(baked, "all-cuda12", "all-runtime").keys() == found.keys()


def test_variables_set_the_name_the_base_and_the_secrets(baked):
    (plain,) = plan(baked, "odd_one").values()
    assert not plain.get("args") and not plain.get("secret")
    variables = {
        "REGISTRY": "lab.example/gpu",
        "TAG": "v1",
        "BASE_IMAGE": "lab.example/os",
        "SECRET_CA": "bake.hcl",
    }
    (target,) = plan(baked, "odd_one", **variables).values()
    assert target["tags"] == ["lab.example/gpu/odd.one:v1"]
    assert (target["args"], target["secret"]) == (
        {"BASE_IMAGE": "lab.example/os"},
        [{"id": "ca", "src": "bake.hcl"}],
    )


def test_awkward_text_reaches_buildx_as_typed(baked):
    printed = plan(baked, "odd_one")["odd_one"]["description"]
    assert printed == AWKWARD


@pytest.mark.parametrize(
    "path", ["bake.hcl", "contexts/odd_one/Dockerfile", "contexts/stray", "images/odd.one.yaml"]
)
def test_a_changed_file_is_drift(fork, path):
    check_bake(project_specs(), fork, Context())
    with (fork / path).open("a") as file:
        file.write("workdir: /srv\n")
    with pytest.raises(Refused, match="Dockerfile" if path.endswith(".yaml") else path):
        check_bake(project_specs(), fork, Context())


def test_a_removed_spec_takes_its_context_along(fork):
    (fork / "images/tools.yaml").unlink()
    write_bake(project_specs(), fork, Context())
    assert {path.name for path in fork.glob("contexts/*/")} == {"odd_one", "tools"}
    check_bake(project_specs(), fork, Context())


def test_a_bake_file_of_the_users_own_is_kept(fork):
    (fork / "bake.hcl").write_text("mine")
    with pytest.raises(BadInput, match="did not write it"):
        write_bake(project_specs(), fork, Context())
    assert (fork / "bake.hcl").read_text() == "mine"


def test_two_specs_cannot_share_a_target(fork):
    for suffix in ("yaml", "lock"):
        shutil.copy(fork / f"images/odd.one.{suffix}", fork / f"images/odd_one.{suffix}")
    with pytest.raises(BadInput, match="both be the bake target odd_one"):
        write_bake(project_specs(), fork, Context())


@pytest.mark.engine
@pytest.mark.extended
def test_what_buildx_bakes_from_a_clean_clone_is_probed_and_published(
    baked, docker_containerd, registry, tmp_path
):
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@lab.example", "-C", baked]
    for command in (
        ["init", "-q"],
        ["add", "."],
        ["commit", "-qm", "Bake"],
        ["clone", "-q", ".", tmp_path / "clone"],
    ):
        subprocess.run([*git, *command], check=True)
    project, engine, store = Project(tmp_path / "clone", docker_containerd), docker_containerd.engine, Store()
    secrets = (
        {"SECRET_CA": shutil.copy(os.environ["SSL_CERT_FILE"], project.folder)}
        if "SSL_CERT_FILE" in os.environ
        else {}
    )
    command = [
        "docker",
        "buildx",
        "bake",
        "odd_one",
        "--load",
        "--allow=network.host",
    ]
    try:
        with loaded(engine, store, base_image(BOOKWORM, "linux/amd64", Context(found_engine=engine))) as base:
            environment = {
                **os.environ,
                **docker_containerd.env,
                **secrets,
                "BASE_IMAGE": base,
                "BUILD_NETWORK": "host",
            }
            result = subprocess.run(
                command, cwd=project.folder, env=environment, capture_output=True, text=True
            )
        assert result.returncode == 0, result.stderr[-3000:]

        receipt = json.loads(project("probe", "odd.one", "--json").stdout)
        project("publish", "odd.one", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
        verdict = json.loads(project("verify", f"{registry.host}/gpu:odd.one", "--json").stdout)
        config = engine.inspect(image_tag("odd.one")).config
    finally:
        engine.remove(image_tag("odd.one"))
    assert verdict["image_id"] == receipt["image_id"]
    assert config["Labels"]["awkward"] == AWKWARD
    assert f"AWKWARD={AWKWARD}" in config["Env"]
