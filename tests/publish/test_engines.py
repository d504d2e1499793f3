"""A really built image, from the builder through a probing host to those who pull it."""

import json
import os
import subprocess

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from imgbuild.context import Context
from imgbuild.engine.jobs import loaded
from imgbuild.fetch.conda import conda_environment
from imgbuild.oci.compression import in_zstd
from imgbuild.oci.reference import Reference
from imgbuild.oci.store import Store
from imgbuild.publish.attachments import SBOM, local_attachments
from imgbuild.publish.verifying import Host, pull_release, verify_reference
from support.fronts import front
from support.images import Project
from support.releases import compose_image, prove

pytestmark = pytest.mark.engine

REPOSITORY = "tests/small"


@pytest.fixture
def to(shared_registry):
    """One repository for these tests, so that the image's layers go up once."""
    return f"{shared_registry.host}/{REPOSITORY}"


def test_stage_probe_and_promote_on_three_machines(small_image, docker_containerd, to, tmp_path):
    folder = small_image.project.folder
    candidate = small_image.project("publish", "small", "--to", to, "--stage").stdout.strip()

    prober = Project(tmp_path, docker_containerd, {"IMGBUILD_CACHE": str(tmp_path / "prober")})
    try:
        receipt = json.loads(prober("probe", candidate, "--json").stdout)
    finally:
        docker_containerd.engine.remove(candidate)
    assert receipt["image_id"] == small_image.result["image_id"]

    bare = {"IMGBUILD_CACHE": str(tmp_path / "promoter"), "IMGBUILD_ENGINE": "podman", "PATH": str(tmp_path)}
    promoter = Project(folder, env=bare)
    promoted = promoter("publish", "small", "--to", to, "--allow-no-gpu")
    assert promoted.stdout.strip() == candidate
    assert "warning" not in promoted.stderr
    verdict = json.loads(promoter("verify", f"{to}:small", "--json").stdout)
    assert receipt["created"] in [published["created"] for published in verdict["receipts"]]
    assert (verdict["cuda"], verdict["gpu"]) == ("12.1.1", receipt["gpu"])


def test_a_built_images_sbom_is_valid_and_holds_its_packages(small_image):
    sbom = local_attachments(Store(), Store().get(small_image.tag)).documents[SBOM].data.decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(sbom) is None
    components = {component["name"]: component for component in json.loads(sbom)["components"]}
    assert components["libc6"]["purl"].startswith("pkg:deb/debian/libc6@")
    assert components["bash"]["licenses"]
    assert components["nvidia-cuda-runtime-cu12"].keys() >= {"hashes", "licenses"}


def test_a_runner_without_its_gpu_attaches_nothing(small_image, shared_registry, to):
    if small_image.project.running.engine.has_gpu():
        pytest.skip("this host has a GPU")
    candidate = small_image.project("publish", "small", "--to", to, "--stage").stdout.strip()
    before = shared_registry.tags(REPOSITORY)
    try:
        assert (
            "no receipt was attached"
            in small_image.project("probe", candidate, "--require-gpu", status=1).stderr
        )
    finally:
        small_image.project.running.engine.remove(candidate)
    assert shared_registry.tags(REPOSITORY) == before


@pytest.fixture
def released(small_image, to):
    small_image.project("publish", "small", "--to", to, "--allow-no-gpu")
    return f"{to}:small"


def test_pull_docker_podman_and_skopeo_take_a_release(
    small_image, released, docker_containerd, podman, tmp_path
):
    assert "Pulled" in small_image.project("pull", released).stderr
    podman.engine.remove(released)
    for running, options in ((docker_containerd, []), (podman, ["--tls-verify=false"])):
        command = [*running.engine.cli(), "pull", "-q", *options, released]
        subprocess.run(command, env={**os.environ, **running.env}, check=True)
        try:
            assert running.engine.inspect(released).id == small_image.result["image_id"]
        finally:
            running.engine.remove(released)

    skopeo = conda_environment("skopeo", ["skopeo"]) / "bin/skopeo"
    copy = [skopeo, "--insecure-policy", "copy", "-q", "--src-tls-verify=false"]
    subprocess.run([*copy, f"docker://{released}", f"dir:{tmp_path}"], check=True)
    assert (
        json.loads((tmp_path / "manifest.json").read_text())["config"]["digest"]
        == small_image.result["image_id"]
    )


def test_pull_takes_the_digest_that_it_verified_though_the_tag_moves(any_engine, site):
    engine, image = any_engine.engine, prove(compose_image(), "sm_86")
    site.publish()
    prove(compose_image(), "sm_86")
    name = f"{site.to}:demo"
    verdict = verify_reference(Reference.parse(name), Context(), Host("linux/amd64"))
    site.publish()
    for variable, value in any_engine.env.items():
        site.monkeypatch.setenv(variable, value)
    try:
        pull_release(verdict, Context(found_engine=engine))
        assert engine.inspect(name).id == image.id
    finally:
        engine.remove(name)
        engine.remove(str(Reference.parse(name).with_digest(image.manifest.digest)))


@pytest.mark.parametrize("choice", ["zstd", "both"])
def test_each_engine_gets_the_form_that_it_reads(any_engine, shared_registry, repository, tmp_path, choice):
    engine, project, to = (
        any_engine.engine,
        Project(tmp_path, any_engine),
        f"{shared_registry.host}/{repository}",
    )
    image = prove(compose_image(spec=project.spec("demo")), "sm_86")
    done = json.loads(project("publish", "demo", "--to", to, "--compression", choice, "--json").stdout)
    is_old, reference = "20.10" in engine.describe(), f"{to}:demo"
    if is_old and choice == "zstd":
        assert "--compression both" in project("pull", reference, status=3).stderr
        with loaded(engine, Store(), in_zstd(Store(), image)) as tag:
            assert engine.inspect(tag).id == image.id
        return

    def pulled(pull):
        with front(shared_registry) as server:
            pull(name := f"{server.host}/{repository}:demo")
            assert engine.inspect(name).diff_ids == tuple(it.diff_id for it in image.layers)
            subprocess.run(
                [*engine.cli(), "rmi", "--force", engine.inspect(name).handle], env=env, check=True
            )
        is_gzip = any(
            it.path.endswith(image.layers[0].blob.digest) and it.method == "GET" for it in server.requests
        )
        return "gzip" if is_gzip else "zstd"

    env = {**os.environ, **any_engine.env}
    assert pulled(engine.pull) == ("gzip" if engine.name == "docker" and choice == "both" else "zstd")
    assert pulled(lambda name: project("pull", name)) == ("gzip" if is_old else "zstd")
    assert done["image_ids"] == {"linux/amd64": image.id}


def test_a_probe_of_both_attaches_its_receipt_to_each_form(
    small_image, docker_containerd, shared_registry, repository, tmp_path
):
    # Apart from the releases of other tests, whose waivers would let it pass.
    to = f"{shared_registry.host}/{repository}"
    options = ["--to", to, "--stage", "--compression", "both", "--json"]
    staged = json.loads(small_image.project("publish", "small", *options).stdout)
    prober = Project(tmp_path, docker_containerd, {"IMGBUILD_CACHE": str(tmp_path / "prober")})
    # Docker then downloads none of the zstd layers.
    with loaded(docker_containerd.engine, Store(), Store().get(small_image.tag)):
        done = prober("probe", staged["reference"], "--json", "--rm")
    assert staged["forms"][1]["digest"] in done.stderr
    for form in staged["forms"]:
        verdict = json.loads(prober("verify", f"{to}@{form['digest']}", "--json", status=1).stdout)
        assert json.loads(done.stdout)["created"] in [it["created"] for it in verdict["receipts"]]
