"""A program written against a release keeps working: names, parameters, commands, keys and blocks stay."""

import json
from pathlib import Path

import pytest

from support.surface import surface

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/surface.json")
}

pytestmark = pytest.mark.parametrize("then", RELEASES.values(), ids=RELEASES)


@pytest.fixture(scope="module")
def now():
    return surface()


def accepts_every_call(new, old):
    """Whether parameters were only added, after the others and with defaults."""
    if old is None or new is None:
        return old is new

    def positional(words):
        names = [word.rstrip("=") for word in words]
        return names[: names.index("*")] if "*" in names else names

    in_place = positional(new)[: len(positional(old))] == positional(old)
    kept = all(word == "*" or word in new or f"{word}=" in new for word in old)
    return in_place and kept and all(word in old or word[0] == "*" or word[-1] == "=" for word in new)


def test_python_names_keep_their_parameters(then, now):
    assert [name for name in then["python"] if name not in now["python"]] == []
    changed = {name: now["python"][name] for name, old in then["python"].items()}
    assert {
        name: new for name, new in changed.items() if not accepts_every_call(new, then["python"][name])
    } == {}


def test_commands_keep_their_arguments_and_options(then, now):
    for command, old in then["commands"].items():
        new = now["commands"][command]
        assert {name: new.get(name) for name in old} == old, command
        assert [name for name in new.keys() - old.keys() if "required" in new[name]] == [], command


def test_spec_keys_and_template_blocks_stay(then, now):
    assert set(then["spec_keys"]) <= set(now["spec_keys"])
    assert set(then["blocks"]) <= set(now["blocks"])


def test_the_comparison_tells_a_break_from_an_addition(then):
    old = then["python"]["build.build_image"]
    assert accepts_every_call([*old, "more=", "*", "flag="], old)
    for broken in (
        old[:-1],
        old[::-1],
        [*old[:-1], "options"],
        [*old, "*", "needed"],
        [old[0], "*", *old[1:]],
    ):
        assert not accepts_every_call(broken, old)
