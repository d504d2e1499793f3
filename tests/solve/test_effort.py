"""A solve is bounded by what it asks of uv and the index, and says what it is doing."""

import threading

from imgbuild.context import Context
from imgbuild.host import progress
from imgbuild.solve.pins import Start
from imgbuild.solve.update import ensure_lock, open_solver
from support.solving import offers

CUDA = "cuda: 12.1 | libraries: [] | "


def test_a_fork_that_starts_from_a_first_lock_resolves_twice_and_lists_no_project_again(tiny, write):
    for version in "12":
        tiny.release("dep", version, f"2024-0{version}-01")
    tiny.release("tool", "1", "2024-01-01", requires=["dep<2"])
    context, parent = Context(), ensure_lock(write(CUDA + "cudnn: none", "parent"))
    first = ensure_lock(write(CUDA + "packages: [dep, tool]"), context=context)
    tiny.requests.clear()
    fork = write("extends: parent.yaml | packages: [dep, tool]", "fork")
    with open_solver(fork, context, Start(first, parent)) as solver:
        assert solver.solve(explain=True).lock.platforms.keys() == first.platforms.keys()
    # Each resolution is followed by a run that lists the new files.
    assert len(solver.index.runs) <= 4
    assert not [path for path, headers in tiny.requests if "imgbuild" in headers["User-Agent"]]


def test_the_search_for_more_offers_ends_when_its_work_is_spent(tiny, refuse, monkeypatch):
    for name, needs in (("left", "12"), ("right", "21")):
        for version, need in zip("12", needs, strict=True):
            tiny.release("base", need, "2024-01-01")
            tiny.release(name, version, "2024-01-01", requires=[f"base=={need}"])
    text = CUDA + "packages: [left==2, right==2]"
    assert offers(refuse(text)) == ["left==1", "right==1"]
    monkeypatch.setattr("imgbuild.solve.suggestions._MOST_WORK", 1)
    assert offers(refuse(text)) == ["left==1"]


def test_a_log_hears_from_a_step_that_has_been_silent(monkeypatch):
    lines, heard = [], threading.Event()

    def say(line):
        lines.append(line)
        if "resolving" in line:
            heard.set()

    monkeypatch.setattr(progress, "say", say)
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.01)
    with progress.step("Locking"):
        progress.doing("resolving")
        assert heard.wait(60)
    assert lines[1].startswith("Locking: resolving (")
    assert lines[-1].startswith("Locking: done")
