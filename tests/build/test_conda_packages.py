"""An image with a spec's `conda`, from channels of tiny packages."""

import json
import subprocess

import pytest

from imgbuild.oci.store import Store
from support.caches import copy_stages, share_downloads
from support.environments import compiler, shared_object
from support.images import Project
from support.registries import running_registry

pytestmark = pytest.mark.engine

SITE = "lib/python3.11/site-packages"
BESIDE = "-Wl,-rpath,$ORIGIN/../lib"
SPEC = "packages: [six]\nconda: [tool, 'own::sim', tac]"


def newer_libgomp(folder):
    """One with a symbol version that no system's has yet."""
    folder.mkdir()
    (folder / "versions").write_text("GOMP_99.0 { global: newest; };")
    source = "int newest(void) { return 99; }"
    return shared_object(folder / "libgomp.so.1", source, f"-Wl,--version-script={folder}/versions")


def program(path, library):
    source = '#include <stdio.h>\nint answer(void); int main(void) { printf("%d\\n", answer()); }'
    subprocess.run(
        [compiler(), "-xc", "-", "-xnone", library, "-o", path, BESIDE, "-Wl,--allow-shlib-undefined"],
        input=source.encode(),
        check=True,
    )
    return path.read_bytes()


@pytest.fixture
def stocked(channels, tmp_path):
    gomp = newer_libgomp(tmp_path / "made")
    source = "int newest(void); int answer(void) { return newest(); }"
    library = shared_object(tmp_path / "made/libanswer.so.1", source, gomp, BESIDE)
    channels.add("libgomp", files={"lib/libgomp.so.1": gomp.read_bytes()})
    # Its programs only come along.
    files = {
        "lib/libanswer.so.1": library.read_bytes(),
        "bin/ls": "#!/bin/sh\necho conda",
        "bin/extra": "#!/bin/sh",
    }
    channels.add("libanswer", depends=["libgomp"], files=files)
    script = f"#!/bin/sh\ntouch {tmp_path}/ran"
    files = {"bin/tool": program(tmp_path / "made/tool", library), "bin/.tool-post-link.sh": script}
    channels.add("tool", depends=["libanswer"], files=files)
    channels.add("tac")
    channels.module("six", "1.17.0", noarch="python")
    code = "import ctypes, six\nANSWER = ctypes.CDLL('/opt/conda-env/lib/libanswer.so.1').answer()\n"
    link = {"noarch": {"type": "python", "entry_points": ["sim = sim:main"]}, "package_metadata_version": 1}
    files = {
        "site-packages/sim/__init__.py": f"{code}def main(): print(ANSWER)",
        "info/link.json": json.dumps(link),
    }
    channels.module(
        "sim", "2.0", ["six", "libanswer"], files, requires=["six"], noarch="python", channel="own"
    )
    return channels


def test_programs_and_modules_work_beside_the_images_own(project, stocked, tmp_path):
    project.spec("tools", SPEC)
    assert "conda would run bin/.tool-post-link.sh for tool" in project("fetch", "tools").stderr
    stocked.server.requests.clear()
    said = project("build", "tools", "--offline", "--verbose").stdout
    assert "5 conda packages find their libraries, and sim load beside the wheels" in said
    assert "import sim (2.0)" in said
    assert not stocked.server.requests
    assert not (tmp_path / "ran").exists()

    # A wheel takes libgomp by its name alone, and may come first.
    after_a_wheel = (
        "import ctypes; ctypes.CDLL('libgomp.so.1'); import sim; print(sim.ANSWER, sim.six.__file__)"
    )
    script = f'tool; sim; tac; extra; ls -d /opt; command -v python; pip check; python -c "{after_a_wheel}"'
    assert project.shell("tools", script).splitlines() == [
        "99",
        "99",
        "tac 1.0 /opt/conda-env",
        "/opt",
        "/opt/venv/bin/python",
        "No broken requirements found.",
        "99 /opt/venv/lib/python3.11/site-packages/six.py",
    ]
    assert json.loads(project("show", "tools", "--json").stdout)["conda"]["sim"] == "2.0"
    assert "pkg:conda/sim@2.0?build=0&channel=own" in project("sbom", "tools").stdout


def test_the_probe_finds_what_cannot_load(project, channels, tmp_path):
    absent = shared_object(tmp_path / "made/libabsent.so.1", "int answer(void) { return 1; }")
    files = {"bin/tool": program(tmp_path / "made/tool", absent), "lib/libcublas.so.12": absent.read_bytes()}
    channels.add("tool", files=files | {f"{SITE}/tool.py": "import left_out"})
    project.spec("broken", "conda: [tool]")
    result = project("build", "broken", status=1)
    said = " ".join((result.stdout + result.stderr).split())
    assert "/opt/conda-env/bin/tool needs libabsent.so.1" in said
    assert "has its own copy of a CUDA library" in said
    assert "import tool fails: ModuleNotFoundError" in said


@pytest.mark.extended
def test_another_machine_makes_or_takes_the_same_layers(project, channels, shared_cache, tmp_path):
    def elsewhere(name):
        cache = share_downloads(shared_cache, tmp_path / name)
        return Project(project.folder, project.running, {"IMGBUILD_CACHE": str(cache)})

    channels.module("sim", depends=["tool"], noarch="python")
    channels.add("tool")
    project.spec("tools", "conda: [sim]")
    with running_registry() as registry:
        project("publish", "tools", "--build", "--to", f"{registry.host}/gpu", "--allow-no-gpu")
        image = project.build("tools")
        project.spec("more", "extends: tools\nuser: app")
        project("lock", "more")
        channels.server.requests.clear()
        project.spec("tools", "conda: [sim]\nworkdir: /srv")
        taker = elsewhere("taker")
        taker("build", "tools", "--locked", "--no-probe", "--cache-from", f"{registry.host}/gpu")
    taker("prune")
    taker("build", "more", "--locked", "--no-probe", "--offline")
    assert not channels.server.requests

    maker = elsewhere("maker")
    copy_stages(Store(), Store(tmp_path / "maker/oci"))
    project.spec("tools", "conda: [sim]")
    assert json.loads(maker("build", "tools", "--no-probe", "--json").stdout)["image_id"] == image.id
    assert channels.server.requests
