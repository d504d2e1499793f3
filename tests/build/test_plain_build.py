"""The rendered context, built with no imgbuild, against the spliced build."""

import pytest

from imgbuild.engine.jobs import temporary_tag
from imgbuild.oci.reading import read_files
from imgbuild.oci.store import Store
from imgbuild.probe.images import probe_image
from support.images import Project, architectures_in, file_tree
from support.plain import comparable, plain_build, settings
from support.sources import commit, compiled_sources, git, project_files, write_tree
from support.wheels import make_wheel

pytestmark = pytest.mark.engine

AWKWARD = r"""it's "quoted" $HOME ${PATH} {{ x }} %{y} `id` \n back\\slash \ naïve 日本語 #end\ """.strip()

SPEC = r"""
description: &text >-
  TEXT
packages: [./wheels/tool-1.0-py3-none-any.whl, six==1.16.0]
env: {AWKWARD: *text, EMPTY: ""}
labels: {awkward: *text}
path: ["/srv/a b/$bin"]
library_paths: [/srv/lib]
entrypoint: [env]
expose: [8080, 53/udp]
""".replace("TEXT", AWKWARD)

STEPS = r"""
extends: plain
user: app
workdir: /srv/$work dir
copy: {"data [1].txt": "/srv/it's $here/", tree: /opt/new/tree, ../top: .}
cmd: [printenv, AWKWARD]
"""


def placed_packages(project, index):
    """Return a spec's lines for each kind of place, and the keys that go with them."""
    index.archive("demo-index", "1.0", build_requires=["setuptools", "demo-tool"])
    index.archive("demo-tool", "1.0")
    write_tree(project.folder / "images/helper", project_files("helper"))
    # As flash-attn's are, it is named for more than its metadata says.
    wheel = make_wheel(index.folder / "elsewhere", "attn", "2.6.3")
    wheel = wheel.rename(wheel.with_name(wheel.name.replace("2.6.3", "2.6.3+cu123cxx11abiFALSE")))
    return (
        f"demo-index, ./helper, '{index.root}/files/elsewhere/{wheel.name}'",
        f"indexes: {{demo-*: '{index.url}'}}\n",
    )


@pytest.mark.parametrize(
    ("fixture", "with_sources"),
    [
        ("podman", False),
        pytest.param("podman", True, marks=pytest.mark.extended),
        # Docker 20.10 cannot take the network from one step.
        pytest.param("docker_classic", False, marks=pytest.mark.extended),
    ],
)
def test_the_spliced_image_equals_the_plain_one(
    request, small_image, tmp_path, fixture, with_sources, served
):
    project = Project(tmp_path, request.getfixturevalue(fixture))
    places, keys = placed_packages(project, served) if with_sources else ("", "")
    project.spec("plain", SPEC.replace("six==1.16.0", f"six==1.16.0, {places}") + keys)
    project.spec("steps", STEPS).with_name("data [1].txt").write_text("data")
    write_tree(
        tmp_path,
        {"images/tree/deep/file": "deep", "top/main.py": "", "top/skipped": "", ".dockerignore": "top/sk*"},
    )
    (tmp_path / "images/tree/link").symlink_to("deep/file")
    files = {
        "tool/__init__.py": "def main():\n    print('tool ran')\n",
        "tool-1.0.data/data/share/tool/notes.txt": "notes",
        "tool-1.0.data/headers/tool.h": "int tool;",
        "tool-1.0.data/scripts/raw": "#!python\nprint('raw ran')\n",
    }
    make_wheel(tmp_path / "images/wheels", "tool", files=files, scripts={"tool": "tool:main"})

    for name in ("plain", "steps"):
        spliced = project.build(name)
        with temporary_tag(project.running.engine) as tag:
            plain = plain_build(project, name, tag)
        assert comparable(spliced) == comparable(plain)
        assert settings(spliced) == settings(plain)
        records = [path for path in file_tree(plain) if path.endswith("direct_url.json")]
        assert b"127.0.0.1" not in b"".join(read_files(Store(), plain, records).values())
        assert spliced.labels["imgbuild.python"].startswith(plain.labels["imgbuild.python"] + ".")
        for image in (spliced, plain):
            assert settings(image)["ExposedPorts"] == {"8080/tcp": {}, "53/udp": {}}
            assert settings(image)["Env"]["AWKWARD"] == AWKWARD
            assert settings(image)["Env"]["PATH"].startswith("/srv/a b/$bin:/opt/venv/bin:")
            assert image.labels["awkward"] == image.labels["org.opencontainers.image.description"] == AWKWARD

    assert plain.settings["config"]["WorkingDir"] == "/srv/$work dir"
    assert read_files(Store(), plain, ["/srv/it's $here/data [1].txt"]).popitem()[1] == b"data"
    assert project("run", "steps").stdout == f"{AWKWARD}\n"
    assert (
        project.shell("plain", "tool; pip uninstall -qy tool; test ! -e /opt/venv/bin/tool") == "tool ran\n"
    )


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_conda_packages_are_the_same_either_way(podman, tmp_path):
    project = Project(tmp_path, podman)
    project.spec("conda", "python: 3.13\nflavor: devel")
    spliced = project.build("conda")
    with temporary_tag(podman.engine) as tag:
        plain = plain_build(project, "conda", tag)
        assert probe_image(podman.engine, tag).status == "passed"
    assert comparable(spliced) == comparable(plain)


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_a_specs_conda_is_the_same_either_way(project, channels):
    channels.add("libgomp", files={"lib/libgomp.so.1": "older than the system's"})
    channels.add("tac", depends=["libgomp"])
    channels.module("sim", depends=["tac"], noarch="python", channel="own")
    project.spec("tools", "conda: [tac, 'own::sim']")
    spliced = project.build("tools")
    addresses = (f"CONDA_CHANNEL={channels.alias}/conda-forge", f"CONDA_CHANNELS=own={channels.alias}/own")
    with temporary_tag(project.running.engine) as tag:
        plain = plain_build(project, "tools", tag, *addresses)
    assert "/opt/conda-env/lib/python3.11/site-packages/sim/__init__.py" in file_tree(plain)
    assert comparable(spliced) == comparable(plain)
    assert settings(spliced) == settings(plain)


@pytest.mark.extended
def test_a_wheel_that_is_named_for_more_than_its_metadata_says(project):
    wheel = make_wheel(project.folder / "images", "attn", "2.6.3")
    wheel = wheel.rename(wheel.with_name(wheel.name.replace("2.6.3", "2.6.3+cu123cxx11abiFALSE")))
    project.spec("attn", f"packages: [{wheel.name}]")
    assert "import attn (2.6.3)" in project("build", "attn", "--verbose").stdout
    with temporary_tag(project.running.engine) as tag:
        assert any(path.endswith("attn/__init__.py") for path in file_tree(plain_build(project, "attn", tag)))


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_compiled_sources_and_a_served_repository_are_the_same_either_way(
    docker_containerd, tmp_path, served
):
    project = Project(tmp_path, docker_containerd)
    compiled_sources(tmp_path / "images")
    commit(tmp_path / "work", project_files("from-git"), "v1")
    git(tmp_path, "clone", "--bare", "work", served.folder / "tool.git")
    git(served.folder / "tool.git", "update-server-info")
    project.spec(
        "compiled",
        f"packages: [./native, kernel-1.0.tar.gz, 'git+{served.root}/files/tool.git@v1']\n"
        "gpus: [H100]\nsource: {kernel: {env: {ONE_KERNEL: 80 90}}}",
    )
    spliced = project.build("compiled")
    with temporary_tag(project.running.engine) as tag:
        plain = plain_build(project, "compiled", tag)
    kernel = "/opt/venv/lib/python/site-packages/kernel/libkernel.so"
    assert architectures_in(plain, kernel, tmp_path) == {90}
    # nvcc writes the names of its temporary files into what it compiles.
    assert comparable(spliced) | {kernel: None} == comparable(plain) | {kernel: None}
