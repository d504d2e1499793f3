"""The keys `constraints`, `overrides` and `as_of`."""

import pytest

from imgbuild.fetch.digest import spec_digest
from imgbuild.lock import read_lock, write_lock
from imgbuild.solve.pins import lock_status
from support.solving import offers

CUDA = "cuda: 12.1 | libraries: [] | "


@pytest.fixture
def dated(tiny):
    for version, day in (("1", "2023-01-01"), ("2", "2024-09-01"), ("3", "2024-09-02")):
        tiny.release("dep", version, day)
        tiny.release("exact", version, day)
        tiny.release(
            "app", version, day, requires=["dep>=2" if version > "1" else "dep", f"exact=={version}"]
        )
    return tiny


def test_a_constraint_limits_a_package_and_installs_none(dated, solve):
    stack = solve(CUDA + "packages: [app==1] | constraints: [dep~=2.0, absent<1]")
    assert (stack.packages["dep"], "absent" in stack.packages) == ("2", False)
    assert "dep>=2.0,==2.*" in stack.constraints


def test_a_constraint_that_conflicts_is_named(dated, refuse):
    message = refuse(CUDA + "packages: [app==3] | constraints: [dep<2]")
    assert "app.yaml:4  dep<2   in `constraints`" in message
    assert offers(message) == ["app==1", "no dep<2 in constraints"]


def test_an_override_replaces_what_packages_declare_but_not_the_specs_own_line(dated, solve, refuse):
    assert "dep==3" in refuse(CUDA + "packages: [dep==3] | overrides: [dep<2]")
    assert solve(CUDA + "packages: [app==3] | overrides: [dep<2]").packages["dep"] == "1"


def test_as_of_includes_its_day_and_spares_pins(dated, solve, write):
    packages = solve(CUDA + "packages: [app] | as_of: 2024-09-01").packages
    assert [packages[name] for name in ("app", "dep", "exact")] == ["2", "2", "2"]
    packages = solve(CUDA + "packages: [app==3] | as_of: 2024-09-01").packages
    assert [packages[name] for name in ("app", "dep", "exact")] == ["3", "2", "3"]
    assert lock_status(write(CUDA + "packages: [app==3] | as_of: 2024-09-02")).state == "stale"


def test_as_of_before_the_first_release(dated, refuse):
    assert offers(refuse(CUDA + "packages: [app] | as_of: 2020-01-01")) == ["no as_of, or a later day"]


def test_as_of_on_an_index_without_upload_times(dated, refuse, solve):
    dated.days.clear()
    assert "needs upload times, and the index has none for dep" in refuse(
        CUDA + "packages: [dep] | as_of: 2024-09-01"
    )
    assert solve(CUDA + "packages: [dep==3] | as_of: 2024-09-01").packages["dep"] == "3"


@pytest.mark.parametrize(
    ("packages", "override"),
    [
        ("torch==2.3.1", "nvidia-cudnn-cu12==9.1.0.70"),
        ("torch==2.3.1", "nvidia-cublas-cu12==12.4.5.8"),
        ("torch==2.2.2", "numpy>=2"),
        ("torchvision==0.18.1", "torch==2.4.1"),
    ],
)
def test_an_override_that_breaks_a_gpu_rule_is_refused(real_index, refuse, packages, override):
    message = refuse(f"packages: [{packages}] | overrides: [{override}]")
    assert f"the override {override} breaks a rule" in message
    assert f"no {override} in overrides" in offers(message)


def test_as_of_gives_the_stack_of_its_day(real_index, solve):
    stack = solve("as_of: 2024-09-01 | packages: [torch, transformers]")
    assert (stack.packages["torch"], stack.packages["transformers"], stack.cuda) == (
        "2.4.0",
        "4.44.2",
        "12.1.1",
    )


def test_an_override_that_never_applies_removes_the_package(dated, solve, write, tmp_path):
    never = " | overrides: ['dep; sys_platform == \"never\"']"
    assert "dep" in solve(CUDA + "packages: [app]").packages
    # As an earlier release locked it.
    spec = write(CUDA + "packages: [app]" + never)
    write_lock(
        spec.lock_path, read_lock(spec.lock_path).model_copy(update={"spec_digest": spec_digest(spec)})
    )
    assert solve(CUDA + "packages: [app]" + never).packages.keys() & {"app", "dep"} == {"app"}
    (tmp_path / "r.txt").write_text("app\ndep")
    assert "dep" not in solve(CUDA + "requirements: [r.txt]" + never).packages
    either = never.replace("]", ", 'dep<3; os_name == \"posix\"']")
    assert solve(CUDA + "packages: [app]" + either).packages["dep"] == "2"


@pytest.mark.parametrize(
    ("name", "user"), [("dep", "`packages`"), ("nvidia-cuda-runtime-cu12", "the GPU stack")]
)
def test_an_override_cannot_remove_what_is_asked_for(dated, refuse, name, user):
    message = refuse(CUDA + f"packages: [dep] | overrides: ['{name}; os_name == \"nt\"']")
    assert f"no override of {name} applies on linux/amd64, which removes it, but {user} needs it" in message


def test_torch_does_without_triton(real_index, solve):
    stack = solve("packages: [torch==2.3.1] | overrides: ['triton; sys_platform == \"never\"']")
    assert (stack.packages["torch"], "triton" in stack.packages) == ("2.3.1", False)
