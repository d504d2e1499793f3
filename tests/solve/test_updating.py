"""Stale locks, upgrades, and forks whose parents move."""

import json
import re

import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.lock import read_lock, write_lock
from imgbuild.solve.edits import Edits
from imgbuild.solve.pins import Upgrade, lock_status
from imgbuild.solve.update import ensure_lock, open_solver, update_lock, update_locks
from support.cli import ROOT, imgbuild
from support.solving import LINUX, stack_of
from support.wheels import make_wheel


def packages(lock):
    return stack_of(lock).packages


@pytest.fixture
def family(tiny, write):
    """A locked parent and its locked fork. Since then, `shared` and `own` have had a release."""
    for name in ("shared", "own", "extra"):
        make_wheel(tiny.folder, name, files={f"{name}.py": "x" * 10})
    parent = write("cuda: 12.1 | cudnn: 8 | packages: [shared]", "parent")
    ensure_lock(parent)
    make_wheel(tiny.folder, "shared", "2.0")
    fork = write("extends: parent.yaml | packages: [own]", "fork")
    ensure_lock(fork)
    make_wheel(tiny.folder, "own", "2.0")
    return parent, fork


def test_a_fork_starts_with_its_parents_wheels_in_their_order(family):
    parent, fork = (stack_of(ensure_lock(spec)).wheels for spec in family)
    assert fork[:-1] == parent


def test_a_current_lock_needs_no_network(tiny, family):
    tiny.requests.clear()
    ensure_lock(family[1], locked=True)
    imgbuild("lock", "--check", "parent.yaml", "fork.yaml")
    assert tiny.requests == []


def test_a_stale_lock_keeps_its_other_pins_and_shows_the_change(family, write, capsys):
    lock = ensure_lock(write("extends: parent.yaml | packages: [own, extra]", "fork"))
    assert [packages(lock)[name] for name in ("shared", "own", "extra")] == ["1.0"] * 3
    assert "+ extra 1.0" in capsys.readouterr().err


def test_locked_and_offline_write_nothing(family, write):
    stale = write("extends: parent.yaml | packages: [extra]", "fork")
    missing = write("cuda: 12.1", "missing")
    before = stale.lock_path.read_bytes()
    for spec in (stale, missing):
        with pytest.raises(Refused, match=f"imgbuild lock {spec.name}.yaml"):
            ensure_lock(spec, locked=True)
        with pytest.raises(SurroundingsError, match="needs the network"):
            ensure_lock(spec, offline=True)
    assert stale.lock_path.read_bytes() == before
    assert not missing.lock_path.exists()


def test_spelling_order_and_keys_that_do_not_affect_solving_leave_a_lock_current(tiny, write):
    make_wheel(tiny.folder, "a-b")
    make_wheel(tiny.folder, "c")
    ensure_lock(write("cuda: 12.1 | gpus: [A100, 8.6] | packages: ['a-b>=1,<2', c]"))
    same = write(
        "cuda: cu121 | gpus: [a10g, sm_80] | packages: [C, 'A_B <2, >=1'] | env: {A: b} | apt: [git]"
    )
    assert lock_status(same).state == "current"


def test_a_parents_new_pins_reach_a_fork_only_through_lock(family, write, capsys):
    parent, fork = family
    update_lock(parent, Upgrade(packages=("shared",)), Context())
    assert packages(ensure_lock(fork))["shared"] == "1.0"
    assert "the parent of fork moved" in capsys.readouterr().err

    edited = write("extends: parent.yaml | packages: [own, extra]", "fork")
    assert packages(ensure_lock(edited))["shared"] == "1.0"
    report = imgbuild("lock", "--check", "fork.yaml", status=1).stdout
    assert "the parent of fork moved" in report
    assert "shared 1.0 -> 2.0" in report

    assert list(map(str, update_lock(edited, Upgrade(), Context()).changes)) == ["  shared 1.0 -> 2.0"]
    assert lock_status(edited).state == "current"


def test_a_forks_own_upgrade_is_no_drift_and_lasts(family, write):
    _, fork = family
    update_lock(fork, Upgrade(packages=("Shared",)), Context())
    assert lock_status(fork).state == "current"
    edited = write("extends: parent.yaml | packages: [own, extra]", "fork")
    assert packages(update_lock(edited, Upgrade(), Context()).lock)["shared"] == "2.0"


def test_upgrade_frees_a_forks_own_pins_and_keeps_its_parents(family):
    assert list(map(str, update_lock(family[1], Upgrade(everything=True), Context()).changes)) == [
        "  own 1.0 -> 2.0"
    ]


def test_an_edit_to_the_users_own_parent_is_followed(family, write):
    write("cuda: 12.1 | cudnn: 9 | packages: [shared]", "parent")
    assert stack_of(ensure_lock(write("extends: parent.yaml | packages: [own]", "fork"))).cudnn == "9.1.0.70"


def test_a_changed_shipped_spec_stops_a_build_until_the_fork_is_locked_again(
    tiny, write, tmp_path, monkeypatch
):
    (tmp_path / "catalog").mkdir()
    monkeypatch.setattr("imgbuild.solve.pins.shipped", lambda name: tmp_path / "catalog")
    write("cuda: 12.1 | cudnn: 8", "catalog/line")
    before = ensure_lock(write("extends: catalog/line.yaml", "fork"))
    ensure_lock(write("cuda: 12.1 | cudnn: 9", "catalog/line"))
    fork = write("extends: catalog/line.yaml", "fork")
    with pytest.raises(Refused, match=r"(?s)parent of fork moved.*nvidia-cudnn-cu12 8.9.2.26 -> 9.1.0.70"):
        ensure_lock(fork)
    assert read_lock(fork.lock_path) == before
    assert stack_of(update_lock(fork, Upgrade(), Context()).lock).cudnn == "9.1.0.70"


def test_an_installed_catalog_is_read_only(family, monkeypatch):
    monkeypatch.setattr("imgbuild.solve.update.is_read_only", lambda spec: True)
    assert update_lock(family[0], Upgrade(), Context()).state == "unchanged"
    with pytest.raises(BadInput, match="imgbuild new NAME --from parent"):
        update_lock(family[0], Upgrade(everything=True), Context())


def test_a_base_pin_moves_only_when_asked_and_a_parent_without_one_is_no_drift(family, write, monkeypatch):
    _, fork = family
    lock = read_lock(fork.lock_path)
    old, new = (lock.base.model_copy(update={"digest": "sha256:" + digit * 64}) for digit in "12")
    write_lock(fork.lock_path, lock.model_copy(update={"base": old}))
    assert lock_status(fork).state == "current"
    assert update_lock(fork, Upgrade(packages=("base",)), Context()).lock.base == old  # No registry is asked.

    monkeypatch.setattr("imgbuild.solve.update.resolve_base", lambda *_: new)
    edited = write("extends: parent.yaml | packages: [extra]", "fork")
    assert update_lock(edited, Upgrade(), Context()).lock.base == old
    assert update_lock(edited, Upgrade(packages=("base",)), Context()).lock.base == new


def test_upgrading_cudnn_everywhere_says_what_moved_and_what_holds_the_rest(tiny, write, tmp_path):
    (tmp_path / "images").mkdir()
    make_wheel(tiny.folder, "pinner", requires=["nvidia-cudnn-cu12==9.1.0.70"])
    for version in ("1.9.0", "1.13.0", "1.18.0"):
        make_wheel(tiny.folder, "nvidia-cudnn-frontend", version, tag=LINUX)
    ensure_lock(write("cuda: 12.1 | cudnn: 9 | packages: [nvidia-cudnn-frontend]", "images/free"))
    ensure_lock(write("cuda: 12.1 | cudnn: 8", "images/keyed"))
    ensure_lock(write("extends: free | packages: [pinner]", "images/pinned"))
    make_wheel(tiny.folder, "nvidia-cudnn-cu12", "9.11.0.98", tag=LINUX)

    report = imgbuild("lock", "--all", "--upgrade-package", "cudnn").stdout
    assert "nvidia-cudnn-cu12 9.1.0.70 -> 9.11.0.98" in report
    assert "nvidia-cudnn-frontend 1.9.0 -> 1.13.0" in report
    assert "8.9.2.26 (the newest is 9.11.0.98) is held by images/keyed.yaml:2 (cudnn: 8)" in report
    assert "9.1.0.70 (the newest is 9.11.0.98) is held by pinner 1.0" in report
    assert {row["status"] for row in json.loads(imgbuild("lock", "--all", "--check", "--json").stdout)} == {
        "current"
    }


def test_a_misspelt_upgrade_is_an_error(family):
    with pytest.raises(BadInput, match="Did you mean shared"):
        list(update_locks(family, Upgrade(packages=("sharde",)), Context()))


def test_one_refusal_does_not_stop_the_other_specs(tiny, write):
    bad, good = write("cuda: 12.1 | packages: [absent]", "bad"), write("cuda: 12.1", "good")
    with pytest.raises(Refused, match="no index has a package named absent"):
        list(update_locks([bad, good], Upgrade(), Context()))
    assert good.lock_path.exists()


def test_a_parents_pin_of_cudart_yields_like_those_of_the_other_libraries(tiny, write, capsys):
    make_wheel(tiny.folder, "nvidia-cuda-runtime-cu12", "12.1.55", tag=LINUX)
    make_wheel(tiny.folder, "tool", requires=["nvidia-cuda-runtime-cu12==12.1.105"])
    ensure_lock(write("cuda: 12.1 | packages: [nvidia-cuda-runtime-cu12==12.1.55]", "parent"))
    lock = ensure_lock(write("extends: parent.yaml | packages: [tool]", "fork"))
    assert packages(lock)["nvidia-cuda-runtime-cu12"] == "12.1.105"
    assert "==12.1.55 gives way" in capsys.readouterr().err


def test_the_chosen_engine_also_serves_a_parents_lock_and_a_second_solve(tiny, write, monkeypatch):
    def interrupt(build, context, is_last_try):
        raise InterruptedError(context)

    monkeypatch.setattr("imgbuild.solve.update.description_of", interrupt)
    for name in ("setuptools", "wheel"):
        make_wheel(tiny.folder, name, "70.0")
    tiny.archive("dynamic", "1.0", files={"setup.py": "from setuptools import setup; setup()"})
    chosen, parent = Context("docker"), write("cuda: 12.1 | packages: [dynamic]", "parent")
    child, previous = write("extends: parent.yaml", "fork"), ensure_lock(write("cuda: 12.1"))

    def try_change(spec):
        with open_solver(spec, chosen) as solver:
            solver.try_change(Edits(), previous)

    for solve in (
        lambda: ensure_lock(child, context=chosen),
        lambda: try_change(parent),
        lambda: try_change(child),
    ):
        with pytest.raises(InterruptedError) as caught:
            solve()
        assert caught.value.args == (chosen,)


def test_only_the_file_of_ensure_lock_knows_how_images_are_made():
    imports = re.compile(r"^\s*(from|import) imgbuild(\.| import )(image|engine|context)\b", re.MULTILINE)
    files = (ROOT / "builder/imgbuild/solve").glob("*.py")
    assert [path.name for path in files if imports.search(path.read_text())] == ["update.py"]
