"""Builds from source, on a real engine with the real setuptools, g++ and nvcc."""

import json
import re
import shutil
from pathlib import Path

import pytest

from imgbuild.build.pipeline import Options, build_image
from imgbuild.image import source_builds as sources
from imgbuild.image.source_builds import _run
from imgbuild.lock import read_lock
from imgbuild.oci.reading import read_files
from imgbuild.oci.store import Store
from imgbuild.publish.sbom import InstalledPackages, make_sbom
from imgbuild.solve.search import PYTHONS
from imgbuild.spec.loading import load_spec
from support.caches import copy_cache
from support.images import architectures_in
from support.solving import stack_of
from support.sources import commit, compiled_sources, make_archive, project_files

pytestmark = pytest.mark.engine

SITE = "/opt/venv/lib/python/site-packages"

# Its requirements and its build's are known only by running it. It records what it could reach.
DYNAMIC = """
import os, socket, sys
from setuptools import setup
if "egg_info" not in sys.argv:
    import demo_gen
    facts = [it for _, it in socket.if_nameindex()], os.path.exists("/run/secrets/pip"), "TOKEN" in os.environ
    open("demo_pure.py", "w").write(f"FACTS = {facts!r}; BY = {demo_gen.VERSION!r}")
setup(name="demo-pure", version="1.0", py_modules=["demo_pure"],
      install_requires=["s" + "ix"], setup_requires=["demo" + "-gen"])
"""


def test_pure_sources_build_offline_once_and_the_same_from_an_empty_cache(
    project, served, shared_cache, tmp_path
):
    served.archive("demo-pure", "1.0", files={"setup.py": DYNAMIC})
    served.archive("demo-gen", "2.0")
    versioned = project_files("from-git", build_requires=["setuptools", "setuptools-scm"])
    versioned["pyproject.toml"] = versioned["pyproject.toml"].replace(
        'version = "1.0"', 'dynamic = ["version"]'
    )
    versioned["pyproject.toml"] += "[tool.setuptools_scm]\n"
    versioned["from_git/data.yaml"] = "tracked"
    revision = commit(tmp_path / "repository", versioned, "v3.1")
    spec = project.spec(
        "pure",
        f"packages: [demo-pure, 'git+{(tmp_path / 'repository').as_uri()}@v3.1']\n"
        f"indexes: {{demo-*: '{served.url}'}}\n",
    )
    other = {"IMGBUILD_CACHE": str(copy_cache(shared_cache, tmp_path / "other")), "TOKEN": "secret"}

    built = json.loads(project("build", "pure", "--json", env={"TOKEN": "secret"}).stdout)
    assert {"import.demo-pure", "import.from-git"} <= {
        it["id"] for it in built["checks"] if it["status"] == "passed"
    }
    packages = json.loads(project("show", "pure", "--json").stdout)["packages"]
    assert (packages["from-git"], "six" in packages, "demo-gen" in packages) == ("3.1", True, False)
    image = Store().get(built["image"])
    files = read_files(
        Store(), image, [f"{SITE}/demo_pure.py", f"{SITE}/from_git/data.yaml", "/opt/imgbuild/inventory.json"]
    )
    assert files[f"{SITE}/demo_pure.py"] == b"FACTS = (['lo'], False, False); BY = '2.0'"
    assert files[f"{SITE}/from_git/data.yaml"] == b"tracked"
    assert "Building" not in project("build", "pure", "--no-probe").stderr

    inventory = InstalledPackages.model_validate_json(files["/opt/imgbuild/inventory.json"])
    sbom = json.loads(make_sbom("pure", image, stack_of(read_lock(spec.with_suffix(".lock"))), inventory))
    components = {it["name"]: it for it in sbom["components"]}
    assert components["from-git"]["pedigree"]["commits"] == [{"uid": revision}]
    assert any(
        it["value"].startswith("demo-gen==2.0 sha256:") for it in components["demo-pure"]["properties"]
    )
    assert "setuptools" not in components

    project("fetch", "pure", env=other)
    for folder in (served.folder, tmp_path / "repository"):
        shutil.rmtree(folder)
    again = project("build", "pure", "--offline", "--no-probe", "--json", env=other)
    assert "Building demo-pure" in again.stderr
    assert json.loads(again.stdout)["image_id"] == image.id


@pytest.mark.extended
@pytest.mark.parametrize("python", [PYTHONS[0], PYTHONS[-1]])
def test_a_real_setuptools_archive_builds_on_the_oldest_and_the_newest_python(project, python):
    project.spec("hydra", f"python: '{python}'\npackages: [omegaconf==2.3.0]\n")
    built = json.loads(project("build", "hydra", "--json").stdout)
    assert built["facts"]["packages"]["antlr4-python3-runtime"] == "4.9.3"
    assert "import.omegaconf" in [it["id"] for it in built["checks"] if it["status"] == "passed"]


@pytest.mark.extended
def test_refreshing_the_os_compiles_again_only_if_a_library_has_changed(project, tmp_path, monkeypatch):
    compiled_sources(project.folder / "images")
    make_archive(project.folder / "images", "pure")
    spec = load_spec(project.spec("fresh", "packages: [./native, pure-1.0.tar.gz]"))
    built, run, read = [], _run, read_files
    monkeypatch.setattr(
        sources, "_run", lambda work, build, *rest: built.append(build.source.name) or run(work, build, *rest)
    )

    # The stages count as refreshed already, which saves installing g++ three times.
    for module in ("image.stages", "image.base"):
        monkeypatch.setattr(f"imgbuild.{module}.checked_at", lambda *_: float("inf"))

    def refreshed(updated=None):
        """Build as if Debian had a new version of that package."""

        def status(*arguments):
            pattern = rf"(?s)(Package: {updated}\n.*?\nVersion: )".encode()
            return {path: re.sub(pattern, rb"\g<1>9:", text) for path, text in read(*arguments).items()}

        built.clear()
        monkeypatch.setattr(sources, "read_files", status)
        build_image(spec, project.running.engine, Options(probe=False, refresh_os=True))
        return built

    refreshed()
    assert refreshed("tzdata") == []
    assert refreshed("libc6") == ["demo-c"]


@pytest.mark.extended
def test_c_and_cuda_leave_no_compiler_behind_and_the_kernels_are_checked(project, tmp_path):
    compiled_sources(project.folder / "images")
    text = "packages: [./native, kernel-1.0.tar.gz]\ngpus: [H100]\n"

    project.spec("compiled", text)
    error = project("build", "compiled", status=1).stderr
    assert "it has CUDA sources, but its wheel has no GPU code at all, and so none for sm_90" in error
    project.spec("compiled", text + "source: {kernel: {env: {ONE_KERNEL: 70 80 90}}}")
    image = project.build("compiled")

    assert architectures_in(image, f"{SITE}/kernel/libkernel.so", tmp_path) == {90}
    assert image.labels["imgbuild.gpus"] == "sm_90"
    script = (
        "python -c 'from demo_c import core; print(core.__doc__)'; command -v nvcc gcc g++ make || echo none"
    )
    assert project.shell("compiled", script) == "compiled\nnone\n"


@pytest.mark.parametrize(
    ("script", "entry", "words"),
    [
        ("import time; time.sleep(999)", "{timeout: 1}", ["it hangs", "limit of 1 s", "timeout: "]),
        ("print('the cause'); import absent_module", "{}", ["  the cause", 'requires: ["absent-module"]']),
    ],
    ids=["hangs", "fails"],
)
def test_a_failed_build_says_what_to_try_and_keeps_only_its_log(project, shared_cache, script, entry, words):
    make_archive(project.folder / "images", "faulty", more={"setup.py": script})
    project.spec("faulty", f"packages: [faulty-1.0.tar.gz]\nsource: {{faulty: {entry}}}")
    error = project("build", "faulty", status=1).stderr
    assert [word for word in words if word not in error] == []
    assert Path(error.partition("The whole log is ")[2].splitlines()[0]).is_file()
    assert list((shared_cache / "downloads").rglob("faulty*")) == []
