"""Which fixes a spec can take, by solving."""

import json

import pytest

from imgbuild.advisories.fixes import upgrade_vulnerable
from imgbuild.advisories.scanning import find_database
from imgbuild.solve.pins import lock_status
from imgbuild.solve.update import ensure_lock
from support.cli import imgbuild
from support.solving import stack_of

CUDA = "cuda: 12.1 | libraries: [] | "


@pytest.fixture
def locked_then(scanner, tiny, advisories, write):
    """Locks a spec while each package has only its release 1. Releases 2 to 4 come afterwards."""

    def release(version):
        for name in ("lib", "other", "bystander"):
            tiny.release(name, version, f"202{version}-01-01")
        tiny.release("app", version, f"202{version}-01-01", requires=[f"lib<{int(version) + 1}"])

    def lock(text, name="app"):
        release("1")
        spec = write(CUDA + text, name)
        ensure_lock(spec)
        for version in "234":
            release(version)
        return spec

    return lock


def upgrade(spec):
    outcome, left = upgrade_vulnerable(spec, find_database())
    assert (lock_status(spec).state, lock_status(spec).lock) == ("current", outcome.lock)
    return {it.name: it.new for it in outcome.changes}, {it.id: it for it in left}


def test_exactly_the_fixes_that_fit_are_taken_at_their_first_releases(locked_then, advisories):
    spec = locked_then("packages: [lib<4, other, bystander]")
    advisories.add("A-1", "lib", "2")
    advisories.add("A-2", "lib", "4")
    advisories.add("A-3", "other", "2")
    advisories.add(
        "A-4",
        "other",
        affected={"ranges": [{"type": "ECOSYSTEM", "events": [{"introduced": "2"}, {"fixed": "3"}]}]},
    )
    advisories.add("A-5", "bystander")
    moved, left = upgrade(spec)
    assert (moved, set(left)) == ({"lib": "2", "other": "3"}, {"A-2", "A-5"})
    assert (left["A-2"].fits, left["A-2"].held_by) == (False, ("app.yaml:3 (lib<4)",))
    assert (left["A-2"].remedy, left["A-5"].fits) == ("This resolves: lib==4", None)
    assert "lib" not in " ".join(stack_of(lock_status(spec).lock).constraints).replace("cublas", "")
    assert upgrade(spec)[0] == {}


def test_a_package_that_is_free_moves_for_its_dependencys_fix(locked_then, advisories):
    spec = locked_then("packages: [app, bystander]")
    advisories.add("A-1", "lib", "3")
    moved, _ = upgrade(spec)
    assert (moved["lib"], set(moved)) == ("3", {"app", "lib"})


@pytest.mark.parametrize(
    ("text", "held_by", "remedy"),
    [
        ("packages: [app==1, bystander==1]", ("app.yaml:3 (app==1)",), "This resolves: app=="),
        ("packages: [lib] | constraints: [lib<2, other<2]", ("app.yaml:4 (lib<2)",), "This resolves: lib==3"),
        ("packages: [lib] | overrides: [lib==1]", ("app.yaml:4 (lib==1)",), "This resolves: lib==3"),
        ("packages: [lib] | as_of: 2021-06-01", ("app.yaml:4 (as_of: 2021-06-01)",), "no `as_of`"),
    ],
)
def test_the_line_that_holds_a_fix_back_is_named(locked_then, advisories, text, held_by, remedy):
    spec = locked_then(text)
    advisories.add("A-1", "lib", "3")
    moved, left = upgrade(spec)
    assert (moved, left["A-1"].fits, left["A-1"].held_by) == ({}, False, held_by)
    assert remedy in left["A-1"].remedy


def test_a_fix_that_was_never_released_is_not_promised(locked_then, advisories):
    spec = locked_then("packages: [lib]")
    advisories.add("A-1", "lib", "9")
    assert upgrade(spec)[1]["A-1"].remedy == "The index has no release with the fix."


def test_the_release_after_the_last_affected_one_is_the_fix_if_there_is_one(locked_then, advisories):
    spec = locked_then("packages: [lib, other, bystander]")
    advisories.add("A-1", "lib", ("last_affected", "2"))
    advisories.add("A-2", "other", ("last_affected", "4"))
    advisories.add("A-3", "bystander", affected={"ranges": [], "versions": ["1.0"]})
    moved, left = upgrade(spec)
    assert (moved, set(left), left["A-2"].is_fixable) == ({"lib": "3", "bystander": "2"}, {"A-2"}, False)


def test_a_fork_keeps_its_fix_and_leaves_its_parent_alone(locked_then, advisories, write, tmp_path):
    parent = locked_then("packages: [lib]", "base")
    before = parent.lock_path.read_bytes()
    fork = write("extends: ./base.yaml")
    advisories.add("A-1", "lib", "2")
    (report,) = json.loads(imgbuild("lock", fork.path, "--upgrade-vulnerable", "--json").stdout)
    assert (report["changes"], report["vulnerable"]) == ([{"name": "lib", "old": "1", "new": "2"}], [])
    assert "unchanged" in imgbuild("lock", fork.path).stdout
    assert parent.lock_path.read_bytes() == before
