"""`build --repair`, on small packages that rot as real ones do.

One test builds images. The others give the search a trial that runs the real probe in a virtual environment.
"""

import json
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from imgbuild.check.diagnosis import apt
from imgbuild.check.results import Finding, conclude
from imgbuild.context import Context
from imgbuild.image.program import program
from imgbuild.probe.model import Check
from imgbuild.repair import repair_spec
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from support.environments import Environment
from support.indexes import serve_index
from support.solving import stack_of, stock_with_cuda, write_spec


def stock(index, code):
    """Each dependency has a release from before 2023, and one from after it that has lost `old`."""
    for name in ("hub", "web", "calm"):
        for version, day in (("1.0", "2022-01-01"), ("1.1", "2022-06-01"), ("2.0", "2025-01-01")):
            own = "old = 1" if version < "2" or name == "calm" else ""
            index.release(f"rot-{name}", version, day, {f"rot_{name}/__init__.py": own})
    index.release("rot-hub", "1.2", "2024-01-01", {"rot_hub/__init__.py": "old = 1"})
    index.release("rot-hub", "1.3", "2024-06-01", {"rot_hub/__init__.py": ""})
    needs = ["rot-calm", "rot-hub", "rot-web"]
    index.release("rot-app", "1.0", "2023-01-01", {"rot_app/__init__.py": code}, requires=needs)


@pytest.fixture
def rotten(index, empty_cache, tmp_path):
    def rotten(code, more="", lines=""):
        stock_with_cuda(index.folder)
        stock(index, code)
        return write_spec(tmp_path, f"cuda: 12.1 | libraries: [] | packages: [rot-app==1.0{more}]{lines}")

    return rotten


@pytest.fixture
def repair(index, tmp_path):
    def trial(spec, lock):
        environment = Environment(Path(tempfile.mkdtemp(dir=tmp_path)))
        venv.create(environment.prefix, symlinks=True)
        (environment.prefix / "imgbuild-check").write_bytes(program())
        for wheel in stack_of(lock).wheels:
            if wheel.name.startswith("rot-"):
                with zipfile.ZipFile(index.folder / wheel.filename) as archive:
                    archive.extractall(environment.site)
        result = environment.check(
            "import", options=environment.lock(named=[it.name for it in spec.packages])
        )
        return [Check.model_validate(check) for check in result["checks"]]

    def repair(spec):
        lock = ensure_lock(spec)
        return repair_spec(spec, lock, "linux/amd64", trial(spec, lock), trial, Context())

    return repair


@pytest.fixture
def rotten_text(tmp_path):
    with serve_index(tmp_path / "index") as index:
        stock(index, "import rot_calm\nfrom rot_hub import old\nimport rot_web\nrot_web.old")
        yield f"# Mine.\npackages: [rot-app==1.0]  # the paper's\nindexes: {{rot-*: {index.url}}}\n"


@pytest.mark.extended
def test_a_failure_leaves_the_image(project, rotten_text):
    project.spec("rot", rotten_text.replace("1.0]", "1.0, rot-web==2.0]"))
    assert "--repair" in project("build", "rot", status=1).stdout
    said = project("build", "rot", "--repair", status=1).stdout
    assert "Tried:\n  rot-hub<=1.1: import.rot-app" in said
    assert "It got furthest with:\n  constraints: [rot-hub<=1.1]\n" in said
    assert project.shell("rot", "pip list | grep rot.hub").split()[1] == "2.0"


@pytest.mark.engine
def test_each_fault_gets_one_constraint(project, rotten_text):
    spec = project.spec("rot", rotten_text)
    before = spec.read_text()
    assert "forbid" in project("build", "rot", "--repair", "--locked", status=2).stderr
    result = json.loads(project("build", "rot", "--repair", "--json").stdout)
    assert (result["status"], len(result["repair"]["tried"])) == ("passed", 4)
    assert spec.read_text() == before + "constraints: [rot-hub<=1.2, rot-web<=1.1]\n"
    assert result["facts"]["packages"]["rot-calm"] == "2.0"
    assert "up to date" in project("build", "rot", "--locked").stderr


def test_it_widens_when_the_traceback_names_nobody_and_then_narrows(rotten, repair):
    found = repair(rotten("if not hasattr(__import__('rot_' + 'web'), 'old'): raise RuntimeError('no')"))
    assert found.added == {"constraints": ("rot-web<=1.1",)}
    assert lock_status(found.spec).state == "current"


def test_a_pin_never_moves_and_a_failure_changes_no_file(rotten, repair):
    spec = rotten("from rot_hub import old", more=", rot-hub==2.0")
    ensure_lock(spec)
    before = [path.read_bytes() for path in (spec.path, spec.lock_path)]
    found = repair(spec)
    assert found.added == {}
    assert found.tried[0].startswith("rot-calm<=1.1, rot-web<=1.1: import.rot-app")
    assert [path.read_bytes() for path in (spec.path, spec.lock_path)] == before


def test_a_constraint_gives_way_to_another_packages_floor(rotten, repair):
    spec = rotten("from rot_hub import old", ", rot-hub>=1.2", " | constraints: |   - rot-web<9  # mine")
    found = repair(spec)
    assert found.added == {"constraints": ("rot-hub<=1.2",)}
    assert found.tried[0].startswith("rot-hub<=1.1: does not resolve")
    assert spec.path.read_text().endswith("  - rot-web<9  # mine\n  - rot-hub<=1.2\n")


def test_a_partial_repair_gives_its_constraints_and_the_next_remedy(rotten, repair):
    spec = rotten("from rot_hub import old\nimport undeclared")
    before = spec.path.read_text()
    advice = repair(spec).advice
    assert advice.startswith("It got furthest with:\n  constraints: [rot-hub<=1.1]\n")
    assert "  packages: [undeclared]\n" in advice
    assert spec.path.read_text() == before


def test_the_newest_release_that_works_is_kept(rotten, repair):
    found = repair(rotten("from rot_hub import old"))
    assert found.added == {"constraints": ("rot-hub<=1.2",)}
    assert stack_of(lock_status(found.spec).lock).packages["rot-hub"] == "1.2"


def test_an_undeclared_package_is_added_and_the_repair_goes_on(rotten, repair, index):
    spec = rotten("import rot_more\nimport rot_most\nfrom rot_web import old")
    for name in ("more", "most"):
        index.release(f"rot-{name}", "1.0", "2025-01-01", {f"rot_{name}/__init__.py": ""})
    found = repair(spec)
    assert found.added == {"packages": ("rot-more", "rot-most"), "constraints": ("rot-web<=1.1",)}
    assert "packages: [rot-app==1.0, rot-more, rot-most]\n" in spec.path.read_text()
    assert lock_status(found.spec).state == "current"


def test_an_os_library_is_added_and_an_image_can_name_no_address_or_option(rotten):
    spec = rotten("")
    lock = ensure_lock(spec)
    finding = Finding("libGL.so.1 is missing", "", (apt("libgl1"),))
    lacking = Check.model_validate(conclude("import.rot-app", [finding], "").to_json())
    forged = {"apt": (*lacking.apt, "--reinstall"), "packages": ("tool @ file:///tool.whl", "-r x")}

    def trial(changed, _):
        return [] if "libgl1" in changed.apt else [lacking]

    found = repair_spec(spec, lock, "linux/amd64", [lacking.model_copy(update=forged)], trial, Context())
    assert (found.added, found.spec.apt) == ({"apt": ("libgl1",)}, ("libgl1",))
