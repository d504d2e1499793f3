"""A refusal names what is really in the way, and offers only what has been locked."""

from dataclasses import replace

import pytest

from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused
from imgbuild.solve.edits import Edits
from imgbuild.solve.update import ensure_lock, open_solver
from support.solving import LINUX, offers, stack_of

CUDA = "cuda: 12.1 | libraries: [] | "


@pytest.fixture
def speech(tiny):
    """A torch that needs an old torchcodec, and a `conf` of which only a pre-release needs no `parser`."""
    tiny.release("torch", "2.4.0", "2024-07-24", tag=LINUX)
    for name in ("numpy", "setuptools", "wheel"):
        tiny.release(name, "70.0", "2020-01-01")
    for version in ("0.0.3", "0.7", "0.12"):
        tiny.release("torchcodec", version, "2024-08-01")
    tiny.release("conf", "1.0", "2024-01-01", requires=["parser"])
    tiny.release("conf", "2.0.dev1", "2024-06-01")
    tiny.release("speech", "1", "2024-08-01", requires=["torchcodec"])
    return tiny


def test_a_rule_that_could_be_met_is_not_blamed_for_a_later_conflict(speech, refuse):
    speech.release("parser", "1.0", "2020-01-01", tag="cp27-cp27m-win32")
    message = refuse(CUDA + "packages: [torch==2.4.0, speech, conf]")
    assert "parser has no wheel" in message.splitlines()[0]
    assert "torchcodec" not in message


def test_nor_does_it_hide_that_a_source_would_do(speech, solve):
    project = "[project]\nname = 'parser'\nversion = '1.0'\n"
    speech.archive("parser", "1.0", files={"pyproject.toml": project, "parser.py": ""})
    packages = solve(CUDA + "packages: [torch==2.4.0, speech, conf]").packages
    assert [packages[name] for name in ("torchcodec", "conf", "parser")] == ["0.0.3", "1.0", "1.0"]


def test_another_name_is_offered_only_if_it_resolves(speech, refuse):
    assert offers(refuse(CUDA + "packages: [pytorch]")) == ["torch in place of pytorch"]
    assert "torch in place" not in refuse(CUDA + "cudnn: 8 | packages: [pytorch]")


def test_an_offer_is_not_made_if_a_later_step_of_locking_refuses_it(tiny, refuse):
    """Release 1 resolves, but then an override turns out to remove a part of CUDA."""
    tiny.release("tool", "1", "2024-01-01")
    tiny.release("tool", "2", "2024-02-01", requires=["absent"])
    assert offers(refuse(CUDA + "packages: [tool==2]")) == ["tool==1"]
    never = " | overrides: ['nvidia-cuda-runtime-cu12; os_name == \"nt\"']"
    assert "tool==1" not in offers(refuse(CUDA + "packages: [tool==2]" + never))


def test_the_nearest_cuda_is_named_only_if_the_packages_resolve_on_it(tiny, refuse):
    """The toolkit's table has 11.7 too, whose wheels this index lacks."""
    assert "The nearest: 12.1." in refuse("cuda: 11.9 | libraries: []", BadInput)


def test_an_old_driver_is_offered_a_stack_that_it_runs(real_index, refuse, write):
    text = "extends: cu130-cudnn9-torch2.14 | driver: 535"
    driver, stack = offers(refuse(text))
    assert driver == "driver: 580"
    lines = [it if ": " in it else f"packages: [{it}]" for it in stack.split(" and ")]
    assert stack_of(ensure_lock(write(" | ".join([text, *lines])))).cuda.startswith("12.")


def test_an_archive_from_before_the_wheels_is_taken_only_within_a_floor(speech, solve, refuse):
    speech.release("movies", "2.0", "2024-01-01", requires=["numpy>=99"])
    project = "[project]\nname = 'movies'\nversion = '1.0'\n"
    speech.archive("movies", "1.0", files={"pyproject.toml": project, "movies.py": ""})
    assert "no source archive" not in refuse(CUDA + "packages: [movies]")
    assert solve(CUDA + "packages: [movies>=1.0]").packages["movies"] == "1.0"


def test_of_a_projects_many_pins_only_those_that_must_move_are_offered(tiny, write):
    names = [f"dep{number}" for number in range(10)]
    for name in names:
        for version in "123":
            tiny.release(name, version, "2024-01-01")
    tiny.release("tool", "1", "2024-01-01", requires=[*names, "dep9>=3"])
    spec = write(CUDA + f"packages: [tool] | constraints: [{', '.join(f'{it}==1' for it in names)}]")
    locked = tuple(replace(it, is_direct=False) for it in spec.constraints)
    with pytest.raises(Refused) as caught:
        ensure_lock(replace(spec, constraints=locked))
    assert offers(str(caught.value)) == ["dep9==3 in constraints"]


def test_a_python_that_the_project_rules_out_is_no_change_that_resolves(speech, write, tmp_path):
    (tmp_path / "own").mkdir()
    project = "[project]\nname = 'own'\nversion = '1.0'\nrequires-python = '>=3.8,<3.12'\n"
    (tmp_path / "own/pyproject.toml").write_text(project)
    with open_solver(write(CUDA + "packages: [./own]"), Context()) as solver:
        assert "own needs Python" in solver.try_change(Edits(keys={"python": "3.12"})).text
