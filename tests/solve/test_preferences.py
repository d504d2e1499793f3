"""What guides a solve and refuses nothing: the stack that a project's authors used."""

import pytest

from imgbuild.context import Context
from imgbuild.solve.pins import Hints, Start
from imgbuild.solve.update import ensure_lock, solve_spec
from support.solving import LINUX, stack_of


@pytest.fixture
def hinted(tiny, write):
    for version, day in (("2.2.0", "2024-01-30"), ("2.3.1", "2024-06-05"), ("2.4.0", "2024-07-24")):
        tiny.release("torch", version, day, tag=LINUX)
    for name in ("numpy", "setuptools"):
        tiny.release(name, "1.26", "2023-01-01")
    tiny.release("tool", "1", "2024-01-01", requires=["torch"])
    tiny.release("tool", "2", "2024-08-01", requires=["torch>=2.4"])

    def solve(packages, **hints):
        spec = write(f"libraries: [] | packages: [{packages}]")
        return stack_of(solve_spec(spec, Context(), Start(hints=Hints(**hints))).lock)

    return solve


@pytest.mark.parametrize(
    ("packages", "hints", "torch"),
    [
        ("tool", {}, "2.4.0"),
        ("tool", {"versions": {"torch": "2.2.0"}}, "2.2.0"),
        ("torch", {"cuda": "12.1", "cudnn": "8"}, "2.3.1"),
        ("tool==2", {"cudnn": "8", "versions": {"torch": "2.2.0"}}, "2.4.0"),
        ("torch", {"cuda": "11.3", "cudnn": "9", "versions": {"torch": "2.2.0"}}, "2.2.0"),
        ("torch", {"versions": {"torch": "2.1.9"}}, "2.4.0"),
    ],
)
def test_a_hint_is_kept_where_it_resolves(hinted, packages, hints, torch):
    assert hinted(packages, **hints).packages["torch"] == torch


def test_a_hint_installs_nothing_and_binds_no_child(hinted):
    stack = hinted("numpy", versions={"tool": "1"})
    assert "tool" not in stack.packages
    assert not [it for it in stack.constraints if it.startswith("tool")]


def test_a_pinned_setuptools_stands_beside_a_torch_that_would_rather_have_an_old_one(tiny, solve, write):
    tiny.release("torch", "2.1.2", "2023-12-14", tag=LINUX)
    for name, version in (("numpy", "1.26"), ("setuptools", "69.0"), ("setuptools", "80.0")):
        tiny.release(name, version, "2024-01-01")
    assert solve("libraries: [] | packages: [torch]").packages["setuptools"] == "69.0"
    stack = stack_of(ensure_lock(write("libraries: [] | packages: [torch, setuptools==80.0]", "pinned")))
    assert stack.packages["setuptools"] == "80.0"
    assert "setuptools<70" not in stack.constraints
