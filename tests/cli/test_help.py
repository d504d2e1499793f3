"""What `--help` and the shell's completion offer, of commands that are loaded only when they are chosen."""

import re

import pytest
from typer.testing import CliRunner

from imgbuild.cli.app import COMMANDS, app, load_command
from support.cli import imgbuild


def sections(*arguments):
    """The first word of each row, by heading."""
    text = CliRunner().invoke(app, [*arguments, "--help"]).stdout
    found = re.findall(r"(?m)^(\w[^:\n]*):\n((?:  .*\n)+)", text)
    return {heading: re.findall(r"(?m)^  (?:-\w, )?([^\s,]+)", rows) for heading, rows in found}


def test_help_lists_every_command_in_order():
    assert sections()["Commands"] == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_lists_each_option_once(name):
    listed = [word for heading, words in sections(name).items() if heading != "Arguments" for word in words]
    options = (it for it in load_command(name).params if it.param_type_name == "option" and not it.hidden)
    assert sorted(listed) == sorted(["--help", *(max(it.opts, key=len) for it in options)])


def test_options_stand_under_headings():
    build, publish = sections("build"), sections("publish")
    assert (
        build["Signatures"] == sections("verify")["Signatures"] == ["--key", "--identity", "--issuer", "--ca"]
    )
    assert build["Output"] == ["--verbose", "--json"]
    assert {"--locked", "--cache-from"} <= set(build["Building"]) & set(publish["Building"])
    assert publish["Probing elsewhere"][:2] == ["--on", "--context"]


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'build'" in imgbuild("biuld", status=2).stderr


@pytest.mark.parametrize(("words", "offered"), [("pu", ["publish", "pull"]), ("lock --al", ["--all"])])
def test_the_shell_completes_commands_and_options(words, offered):
    env = {"COMP_WORDS": f"imgbuild {words}", "COMP_CWORD": str(len(words.split()))}
    assert imgbuild(env=env | {"_IMGBUILD_COMPLETE": "complete_bash"}).stdout.split() == offered
