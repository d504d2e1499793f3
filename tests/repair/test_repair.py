"""`build --repair`, on small packages that rot as real ones do."""

import json

import pytest

from support.indexes import serve_index

pytestmark = pytest.mark.engine


@pytest.fixture
def rotten(tmp_path):
    """Each dependency has a release from before 2023, and one from after it that has lost `old`."""
    with serve_index(tmp_path / "index") as index:
        for name in ("hub", "web", "calm"):
            for version, day in (("1.0", "2022-01-01"), ("1.1", "2022-06-01"), ("2.0", "2025-01-01")):
                code = "old = 1" if version < "2" or name == "calm" else ""
                index.release(f"rot-{name}", version, day, {f"rot_{name}/__init__.py": code})

        index.release("rot-hub", "1.2", "2024-01-01", {"rot_hub/__init__.py": "old = 1"})

        def spec(project, code, more=""):
            needs = ["rot-calm", "rot-hub", "rot-web"]
            index.release("rot-app", "1.0", "2023-01-01", {"rot_app/__init__.py": code}, requires=needs)
            text = (
                f"# Mine.\npackages: [rot-app==1.0{more}]  # the paper's\nindexes: {{rot-*: {index.url}}}\n"
            )
            return project.spec("rot", text)

        yield spec


def repair(project, status=0):
    return json.loads(project("build", "rot", "--repair", "--json", status=status).stdout)


def test_each_fault_gets_one_hold(project, rotten):
    spec = rotten(project, "import rot_calm\nfrom rot_hub import old\nimport rot_web\nrot_web.old")
    before = spec.read_text()
    assert "--repair" in project("build", "rot", status=1).stdout
    result = repair(project)
    assert (result["status"], len(result["repair"]["tried"])) == ("passed", 2)
    assert spec.read_text() == before + "constraints: [rot-hub<=1.1, rot-web<=1.1]\n"
    assert result["facts"]["packages"]["rot-calm"] == "2.0"
    assert "up to date" in project("build", "rot", "--locked").stderr


@pytest.mark.extended
def test_it_widens_when_the_traceback_names_nobody_and_then_narrows(project, rotten):
    rotten(project, "if not hasattr(__import__('rot_' + 'web'), 'old'): raise RuntimeError('no')")
    assert repair(project)["repair"]["constraints"] == ["rot-web<=1.1"]


@pytest.mark.extended
def test_a_pin_never_moves_and_a_failure_changes_no_file(project, rotten):
    spec = rotten(project, "from rot_hub import old", more=", rot-hub==2.0")
    project("lock", "rot")
    before = [path.read_bytes() for path in (spec, spec.with_suffix(".lock"))]
    said = project("build", "rot", "--repair", status=1).stdout
    assert "Tried:\n  rot-calm<=1.1, rot-web<=1.1: import.rot-app" in said
    assert [path.read_bytes() for path in (spec, spec.with_suffix(".lock"))] == before
    assert project.shell("rot", "pip list | grep rot.web").split()[1] == "2.0"
    assert "forbid" in project("build", "rot", "--repair", "--locked", status=2).stderr


@pytest.mark.extended
def test_a_hold_gives_way_to_another_packages_floor(project, rotten):
    spec = rotten(project, "from rot_hub import old", more=", rot-hub>=1.2")
    spec.write_text(spec.read_text() + "constraints:\n  - rot-web<9  # mine\n")
    result = repair(project)["repair"]
    assert result["constraints"] == ["rot-hub<=1.2"]
    assert result["tried"][0].startswith("rot-hub<=1.1: does not resolve")
    assert spec.read_text().endswith("  - rot-web<9  # mine\n  - rot-hub<=1.2\n")


@pytest.mark.extended
def test_a_partial_repair_gives_its_holds_and_the_next_remedy(project, rotten):
    spec = rotten(project, "from rot_hub import old\nimport undeclared")
    before = spec.read_text()
    advice = project("build", "rot", "--repair", status=1).stdout.partition("It got furthest with:\n")[2]
    assert advice.startswith("  constraints: [rot-hub<=1.1]\n")
    assert "  packages: [undeclared]\n" in advice
    assert spec.read_text() == before
