"""A platform team publishes a base, and another team builds on it with none of its files."""

import json
from dataclasses import dataclass

import pytest

from imgbuild.engine.jobs import loaded, temporary_tag
from imgbuild.oci.reading import read_files
from imgbuild.oci.store import Store
from support.caches import share_downloads
from support.engines import remove_storage
from support.images import Project, file_tree
from support.indexes import serve_index
from support.plain import comparable, plain_build, settings
from support.registries import pull_image, running_registry
from support.sources import write_tree
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

SITE = "/opt/venv/lib/python/site-packages"
BASE = """
packages: [./acme_core-1.0-py3-none-any.whl, demo-lib<3, demo-util]
setup: ["date +%s%N > /stamp"]
env: {TZ: UTC}
user: app
workdir: /srv/app
probes: {stamped: test -s /stamp}
tested_on: [A10G]
"""


@dataclass
class Company:
    platform: Project
    registry: object
    index: object

    def reference(self, name):
        return f"{self.registry.host}/{name}"

    def publish(self, project, name, to, *options):
        words = ("--to", self.reference(to), "--allow-no-gpu", "--json", *options)
        return json.loads(project("publish", name, *words).stdout)

    def spec(self, project, name, text=""):
        indexes = f"indexes: {{demo-*: '{self.index.url}'}}\n"
        return project.spec(name, f"extends: {self.reference('platform/gpu:acme-base')}\n{indexes}{text}")


def demo_lib(version):
    return {"demo_lib/__init__.py": f"VERSION = {version!r}", f"demo_lib/only_in_{version[0]}/part.py": ""}


@pytest.fixture(scope="module")
def company(podman, small_image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("company")
    with serve_index(folder / "index") as index, running_registry(tls=True, password=True) as registry:
        index.release("demo-lib", "1.0", "2024-01-01", demo_lib("1.0"), scripts={"old-tool": "os:getcwd"})
        index.release("demo-util", "1.0", "2024-01-01")
        index.release("demo-app", "1.0", "2024-01-01", requires=["acme-core", "demo-lib"])
        platform = Project(folder / "platform", podman, registry.client_env(folder / "docker"))
        make_wheel(platform.folder / "images", "acme-core", requires=["demo-util"])
        platform.spec("acme-base", f"{BASE}indexes: {{demo-*: '{index.url}'}}")
        company = Company(platform, registry, index)
        company.publish(platform, "acme-base", "platform/gpu", "--build", "--tag", "v1")
        for version in ("2.0", "3.0"):
            index.release("demo-lib", version, "2024-02-01", demo_lib(version))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_CONFIG", platform.env["DOCKER_CONFIG"])
            yield company


@pytest.fixture
def team(company, podman, tmp_path):
    """Another repository on the same machine."""
    return Project(tmp_path / "team", podman)


def published(company, name, store):
    return pull_image(company.reference(name), "linux/amd64", store)


@pytest.mark.extended
def test_a_team_builds_on_the_base_follows_it_and_goes_back(company, shared_cache, tmp_path, request):
    cache = share_downloads(shared_cache, tmp_path / "cache")
    request.addfinalizer(lambda: remove_storage(cache))
    team = Project(tmp_path / "team", env={"IMGBUILD_CACHE": str(cache), "IMGBUILD_ENGINE": "podman"})
    write_tree(team.folder, {"app/main.py": "import demo_app"})
    spec = company.spec(team, "speech", "packages: [demo-app]\ncopy: {../app: .}")
    base = published(company, "platform/gpu:v1", Store())

    team("lock", "speech")
    assert base.manifest.digest in spec.with_suffix(".lock").read_text()
    assert not any(Store(cache / "oci").has(layer.blob) for layer in base.layers)
    assert json.loads(team("show", "speech", "--json").stdout)["packages"]["demo-lib"] == "1.0"

    built = json.loads(team("build", "speech", "--json").stdout)
    passed = {it["id"] for it in built["checks"] if it["status"] == "passed"}
    assert built["status"] == "passed" and {"spec.stamped", "import.acme-core", "import.demo-app"} <= passed
    assert team.shell("speech", "python main.py; id -un; pwd; echo $TZ") == "app\n/srv/app\nUTC\n"
    assert "sm_86" in team("publish", "speech", "--to", company.reference("team/gpu"), status=1).stderr

    first = company.publish(team, "speech", "team/gpu", "--tag", "v1")
    child = published(company, "team/gpu:v1", Store(cache / "oci"))
    assert child.layers[: len(base.layers)] == base.layers
    assert not {it["digest"] for it in first["uploads"]} & {it.blob.digest for it in base.layers}
    assert sum(it["size"] for it in first["uploads"] + first["attachments"]) < 5_000_000
    assert base.manifest.digest[7:] in team("sbom", company.reference("team/gpu:v1")).stdout
    verdict = team("verify", company.reference("team/gpu:v1"), "--json").stdout
    assert base.manifest.digest[7:] in json.dumps(json.loads(verdict)["provenance"])
    team("lock", "speech", "--check")

    platform = company.platform
    platform("lock", "acme-base", "--upgrade-package", "demo-lib")
    company.publish(platform, "acme-base", "platform/gpu", "--build", "--tag", "v2")
    request.addfinalizer(lambda: company.publish(platform, "acme-base", "platform/gpu", "--candidate", "v1"))
    assert "demo-lib 1.0 -> 2.0" in team("lock", "speech", "--check", status=1).stdout
    team("lock", "speech")
    assert json.loads(team("build", "speech", "--offline", "--json").stdout)["image_id"] == built["image_id"]

    team("lock", "speech", "--upgrade")
    team("lock", "speech", "--check")
    second = company.publish(team, "speech", "team/gpu", "--build", "--tag", "v2")
    change = json.loads(team("diff", *(company.reference(f"team/gpu:v{n}") for n in (1, 2)), "--json").stdout)
    assert change["packages"] == [{"name": "demo-lib", "old": "1.0", "new": "2.0"}]
    assert 0 < change["pull_bytes"] < 5_000_000

    company.publish(team, "speech", "team/gpu", "--candidate", "v1")
    history = json.loads(team("history", company.reference("team/gpu:speech"), "--json").stdout)
    assert [(it["digest"], it["current"]) for it in history] == [
        (second["digest"], False),
        (first["digest"], True),
    ]


def test_a_package_moves_within_the_parents_range_and_leaves_no_file(company, team):
    company.spec(team, "newer", "constraints: [demo-lib>=2]")
    foreseen = json.loads(team("show", "newer", "--json").stdout)["sizes"]["packages"]
    image = team.build("newer")
    files = [it for it in file_tree(image) if "demo_lib" in it or "old-tool" in it]
    assert f"{SITE}/demo_lib/only_in_2/part.py" in files
    assert [it for it in files if "only_in_1" in it or "-1.0" in it or "old-tool" in it] == []

    base = published(company, "platform/gpu:acme-base", Store())
    assert image.layers[: len(base.layers)] == base.layers

    sizes = json.loads(team("show", "newer", "--json").stdout)["sizes"]
    packages = {it["name"]: it for it in sizes["packages"]}
    assert foreseen == [it for it in sizes["packages"] if it["name"] != "pip"]
    assert packages["demo-lib"]["unpacked"] == len("VERSION = '2.0'")
    assert packages["demo-util"]["needed_by"] == ["the spec", "acme-core"]
    assert sizes["os"][0]["unpacked"] > 1_000_000 and sizes["steps"] > 0


@pytest.mark.parametrize(
    ("text", "status", "reason"),
    [
        ("cuda: 12.4", 1, "CUDA 12.1.1 -> 12.4"),
        (
            "packages: [nvidia-cuda-runtime-cu12==12.4.127]",
            1,
            "CUDA 12.1.1 -> 12.4.1",
        ),
        ("python: 3.12", 2, "has 3.11, which a child must keep"),
        ("constraints: [demo-lib>=3]", 1, "demo-lib"),
    ],
)
def test_what_the_parent_rules_out_is_refused(company, team, text, status, reason):
    spec = company.spec(team, "refused", text)
    assert reason in team("lock", "refused", status=status).stderr
    assert not spec.with_suffix(".lock").exists()


def test_a_private_package_is_never_taken_from_the_default_index(company, team):
    team.spec("blind", f"extends: {company.reference('platform/gpu:acme-base')}")
    company.index.requests.clear()
    team("lock", "blind")
    assert json.loads(team("show", "blind", "--json").stdout)["packages"]["demo-lib"] == "1.0"
    assert company.index.requests == []


@pytest.mark.extended
def test_new_and_init_take_a_published_parent(company, team):
    write_tree(team.folder, {"requirements.txt": "six==1.16.0"})
    reference = company.reference("platform/gpu:acme-base")
    team("new", "fork", "--from", reference)
    team("init", "app", "--from", reference)
    for name in ("fork", "app"):
        assert json.loads(team("show", name, "--json").stdout)["parent"].startswith(f"{reference}@sha256:")


@pytest.mark.extended
def test_the_rendered_dockerfile_gives_the_same_child(company, team):
    company.spec(team, "plain-child", "packages: [demo-app]\nconstraints: [demo-lib>=2]\nrun: [touch /own]")
    image, engine = team.build("plain-child"), team.running.engine
    # The engine's own pull would need the registry's CA.
    base = published(company, "platform/gpu:acme-base", Store())
    with temporary_tag(engine) as tag, loaded(engine, Store(), base) as parent:
        plain = plain_build(team, "plain-child", tag, f"PARENT_IMAGE={parent}")
    assert comparable(image) == comparable(plain)
    assert settings(image) == settings(plain)


def test_a_local_parents_steps_run_once(project, tmp_path):
    project.spec("stamped", "run: ['date +%s%N > /stamp']\nuser: app")
    make_wheel(project.folder / "images", "tool")
    write_tree(project.folder, {"images/main.py": "1"})
    project.spec(
        "on-stamped", "extends: stamped\npackages: [./tool-1.0-py3-none-any.whl]\ncopy: {main.py: /srv/}"
    )
    parent, child = project.build("stamped"), project.build("on-stamped")
    write_tree(project.folder, {"images/main.py": "2"})
    edited = project.build("on-stamped")
    for image in (child, edited):
        assert image.layers[: len(parent.layers)] == parent.layers
    assert edited.layers[:-1] == child.layers[:-1]
    assert read_files(Store(), edited, ["/srv/main.py"]) == {"/srv/main.py": b"2"}


@pytest.mark.extended
def test_a_local_parent_with_steps_is_the_same_either_way(project):
    project.spec("stepped", "setup: [touch /first]\nrun: [touch /second]\nuser: app\npackages: [six==1.15.0]")
    project.spec("on-stepped", "extends: stepped\npackages: [six==1.16.0]\napt: [hello]\nrun: [touch /third]")
    project("lock", "stepped")
    image = project.build("on-stepped")
    with temporary_tag(project.running.engine) as tag:
        plain = plain_build(project, "on-stepped", tag)
    assert comparable(image) == comparable(plain)
    assert settings(image) == settings(plain)


@pytest.mark.extended
@pytest.mark.parametrize("choice", ["zstd", "both"])
def test_a_child_shares_its_parents_zstd_layers_and_is_gzip_by_default(
    company, shared_cache, tmp_path, request, choice
):
    parent = company.publish(company.platform, "acme-base", f"{choice}/gpu", "--compression", choice)
    cache = share_downloads(shared_cache, tmp_path / "cache")
    request.addfinalizer(lambda: remove_storage(cache))
    team = Project(tmp_path / "team", env={"IMGBUILD_CACHE": str(cache), "IMGBUILD_ENGINE": "podman"})
    team.spec(
        "child",
        f"extends: {parent['reference']}\npackages: [demo-app]\nindexes: {{demo-*: '{company.index.url}'}}",
    )
    child = company.publish(team, "child", f"{choice}/gpu", "--build", "--compression", choice)
    assert sum(it["size"] for it in child["uploads"]) < 1_000_000
    assert team.shell("child", "python -c 'import demo_app, acme_core'; id -un") == "app\n"
    assert company.publish(team, "child", f"{choice}/plain")["compression"] == "gzip"
    assert published(company, f"{choice}/plain:child", Store(tmp_path / "reader")).compression == "gzip"
