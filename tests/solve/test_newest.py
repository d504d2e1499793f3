"""Which release a named package gets, and what `lock` says when that is an old one."""

import pytest

from imgbuild.context import Context
from imgbuild.solve.pins import Upgrade
from imgbuild.solve.update import update_lock
from support.cli import imgbuild
from support.solving import write_spec

CUDA = "cuda: 12.1 | libraries: [] | "


@pytest.fixture
def rivals(tiny):
    """The newest of each needs another `base` than the newest of the other."""
    for version in "12":
        tiny.release("base", version, "2024-01-01")
    for name, needs in (("left", "12"), ("right", "21")):
        for version, need in zip("12", needs, strict=True):
            tiny.release(name, version, f"2024-0{version}-01", requires=[f"base=={need}"])


@pytest.mark.parametrize("order", [("left", "right"), ("right", "left")])
def test_the_first_named_gets_its_newest(rivals, solve, order):
    packages = solve(CUDA + f"packages: [{', '.join(order)}]").packages
    assert [packages[name] for name in order] == ["2", "1"]


def test_a_locked_pin_is_not_raised(rivals, tiny, solve):
    solve(CUDA + "packages: [left]")
    tiny.release("left", "3", "2024-03-01")
    assert solve(CUDA + "packages: [left, base]").packages["left"] == "2"


def test_a_pre_release_only_if_asked_for_or_alone(tiny, solve, refuse, write):
    tiny.release("tool", "1.0", "2024-01-01", tag="cp27-cp27m-win32")
    for name in ("tool", "young"):
        tiny.release(name, "0.9.dev1", "2020-01-01")
    assert "tool has no wheel" in refuse(CUDA + "packages: [tool]")
    packages = solve(CUDA + "packages: [tool>=0.9.dev0, young]").packages
    assert (packages["tool"], packages["young"]) == ("0.9.dev1", "0.9.dev1")


def test_lock_says_why_a_package_is_a_year_behind(tiny, tmp_path):
    for name, day in (("old", "2021-01-01"), ("recent", "2023-06-01")):
        tiny.release(name, "1", day)
        tiny.release(name, "2", "2024-01-01", requires=["absent"])
    spec = write_spec(tmp_path, CUDA + "packages: [old, recent]")
    said = imgbuild("lock", spec.path).stderr
    assert (
        "old 1 (2021-01-01) is more than a year behind 2: with that, no index has a package named absent"
        in said
    )
    assert "recent" not in said


def test_a_release_without_a_wheel_still_counts_as_the_newest(tiny, write):
    tiny.release("tool", "1", "2024-01-01")
    tiny.release("tool", "2", "2024-02-01", tag="cp311-cp311-win32")
    (held,) = update_lock(write(CUDA + "packages: [tool]"), Upgrade(packages=("tool",)), Context()).holds
    assert "the newest is 2" in str(held)
    assert "tool has no wheel for Python 3.11 on linux/amd64" in str(held)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "oldest"), [("vllm", (0, 19)), ("sglang", (0, 5, 9))])
def test_servers_on_cuda_12(solve, name, oldest):
    """Against the live index: uv alone takes vllm 0.11.0 and sglang 0.5.2."""
    stack = solve(f"cuda: 12.8 | python: 3.12 | packages: [{name}]")
    assert tuple(map(int, stack.packages[name].split(".")[:3])) >= oldest
    assert {"g++", "cuda-nvcc-tools"} <= {*stack.system, *(package.name for package in stack.conda)}


@pytest.mark.extended
def test_an_offer_of_an_older_release_is_the_newest_that_fits(refuse):
    """Against the live index: uv's first solution has vllm 0.11.0."""
    assert "\n  vllm==0.19." in refuse("cuda: 12.8 | python: 3.12 | packages: [vllm==0.35.0]")
