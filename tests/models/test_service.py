"""The service's checks, on real processes of this host."""

import json
import re
import sys
import zipfile
from types import SimpleNamespace

import pytest

from imgbuild.check import service
from imgbuild.check.process import ProcessRunner
from imgbuild.errors import BadInput
from imgbuild.image.parcel import make_parcel
from imgbuild.image.program import program_for
from imgbuild.image.recipe import Recipe
from imgbuild.image.render import render
from imgbuild.spec.loading import load_spec
from support.locks import make_lock
from support.sources import write_tree

SERVE = "import signal, sys, time\n{}\nprint('listening')\nopen('up', 'w').close()\ntime.sleep(60)"
GRACEFUL = SERVE.format("signal.signal(signal.SIGTERM, lambda *_: sys.exit())")


def spec_of(folder, text):
    write_tree(folder, {"images/app.yaml": f"cuda: 12.1\n{text}"})
    return load_spec(folder / "images/app.yaml")


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Run the checks, as the program would that this spec's parcel is packed into."""

    def check(command, text="", **config):
        spec = spec_of(tmp_path, f"healthcheck: {{command: test -e up, interval: 100ms}}\n{text}")
        (tmp_path / "program").write_bytes(program_for(make_parcel(spec), {"Cmd": command, **config}))
        with zipfile.ZipFile(tmp_path / "program") as program:
            monkeypatch.setattr(service.pkgutil, "get_data", lambda *path: program.read("/".join(path)))
            parcel = service.open_parcel(str(tmp_path))
        runner, inventory = ProcessRunner(1, str(tmp_path)), SimpleNamespace(as_stranger=False)
        checks = service.check_service(inventory, runner, parcel, lambda name: True)
        return {it.id.removeprefix("service."): it for it in checks}

    (tmp_path / "srv").mkdir()
    monkeypatch.chdir(tmp_path / "srv")
    monkeypatch.setattr(service, "_LEAST_WAIT", 0)
    return check


def python(code):
    return [sys.executable, "-c", code]


def test_it_starts_answers_with_the_probes_files_beside_its_own_and_stops(checked, tmp_path):
    write_tree(tmp_path, {"tests/call.sh": "cat tests/data/word own", "tests/data/word": "a", "srv/own": "b"})
    probes = "probe_files: [tests/]\nservice_probes: {right: 'sh tests/call.sh | grep ab', wrong: exit 3}"
    checks = checked(python(GRACEFUL), probes)
    assert {name: it.status for name, it in checks.items()} == {
        "starts": "passed",
        "right": "passed",
        "wrong": "failed",
        "stops": "passed",
    }
    assert "status 3" in checks["wrong"].summary and "listening" in checks["wrong"].output


@pytest.mark.parametrize(
    ("command", "name", "status", "said"),
    [
        (python("print('loading'); raise KeyError('port')"), "starts", "failed", "loading(?s:.*)KeyError"),
        (
            python("print('waiting'); import time; time.sleep(60)"),
            "starts",
            "failed",
            "not healthy(?s:.*)waiting",
        ),
        (["no-such-server"], "starts", "failed", "does not start"),
        (python("raise RuntimeError('Found no NVIDIA driver')"), "starts", "skipped", "needs a GPU"),
        (
            python(SERVE.format("signal.signal(15, signal.SIG_IGN)")),
            "stops",
            "failed",
            "still runs(?s:.*)listening",
        ),
        (["sh", "-c", '"$@"; true', "sh", *python(GRACEFUL)], "stops", "failed", "does not pass SIGTERM on"),
        (python(SERVE.format("")), "stops", "warning", "no handler for SIGTERM"),
        (python(GRACEFUL.replace("exit()", "exit(7)")), "stops", "warning", "status 7"),
    ],
)
def test_each_fault_shows_with_the_servers_log(checked, command, name, status, said):
    check = checked(command)[name]
    assert check.status == status and re.search(said, f"{check.summary}\n{check.output}")


def test_a_server_that_a_request_kills_fails_and_an_images_own_signal_is_sent(checked):
    dying = python("import os\n" + GRACEFUL.replace("'w').close()", "'w').write(str(os.getpid()))"))
    checks = checked(dying, "service_probes: {call: 'kill -9 $(cat up); sleep 0.2; rm up'}")
    assert "before it was asked to stop" in checks["stops"].summary
    gentle = python(GRACEFUL.replace("SIGTERM", "SIGQUIT"))
    assert checked(gentle, StopSignal="QUIT")["stops"].status == "passed"


@pytest.mark.parametrize(
    ("typed", "line", "config"),
    [
        ("curl -f localhost/up", "CMD curl -f localhost/up", {"Test": ["CMD-SHELL", "curl -f localhost/up"]}),
        ("[python, up.py]", 'CMD ["python", "up.py"]', {"Test": ["CMD", "python", "up.py"]}),
        (
            "'[ -e a ] \\'",
            r'CMD ["/bin/sh", "-c", "[ -e a ] \\"]',
            {"Test": ["CMD", "/bin/sh", "-c", "[ -e a ] \\"]},
        ),
        ("none", "NONE", {"Test": ["NONE"]}),
        (
            "{command: [CMD, up], interval: 1m30s, timeout: 500ms, start_period: 10, retries: 5}",
            '--interval=90s --timeout=0.5s --start-period=10s --retries=5 CMD ["up"]',
            {"Test": ["CMD", "up"], "Interval": 9e10, "Timeout": 5e8, "StartPeriod": 1e10, "Retries": 5},
        ),
    ],
)
def test_the_health_check_in_the_dockerfile_and_the_config(tmp_path, typed, line, config):
    recipe = Recipe(spec_of(tmp_path, f"healthcheck: {typed}"), make_lock(), "linux/amd64")
    assert f"\nHEALTHCHECK {line}\n" in render(recipe).files["Dockerfile"].decode()
    assert recipe.config.apply({})["Healthcheck"] == config
    assert ("curl" in recipe.packages, recipe.parcel is None) == ("curl" in typed, typed == "none")


def test_the_probes_files_are_not_copied_and_the_image_names_their_hash(tmp_path):
    write_tree(tmp_path, {"app.py": "", "tests/call.py": "1"})
    text = "copy: {..: /app}\nprobe_files: [../tests]"
    before = Recipe(spec_of(tmp_path, text), make_lock(), "linux/amd64")
    assert "copy/0/app.py" in before.copied and "tests" not in json.dumps([*before.copied])
    label = before.labels["imgbuild.probe"]
    write_tree(tmp_path, {"tests/call.py": "2"})
    assert Recipe(spec_of(tmp_path, text), make_lock(), "linux/amd64").labels["imgbuild.probe"] != label


def test_steps_go_in_sections_a_parents_first(tmp_path):
    write_tree(tmp_path, {"a": "", "b": "", "images/base.yaml": "cuda: 12.1\ncopy: {../a: /a}\nrun: [first]"})
    spec = spec_of(tmp_path, "extends: base\nrun: [third]\ncopy: {../b: /b}\nsetup: [second]")
    sections = render(Recipe(spec, make_lock(), "linux/amd64")).steps
    found = [re.findall(r'"/[ab]"|first|second|third', it) for it in sections]
    assert found == [['"/a"', "first"], ["second"], ['"/b"', "third"]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("service_probes: {a: b}", "there is none"),
        ("healthcheck: up\nservice_probes: {stops: b}", "imgbuild's own checks"),
        ("healthcheck: {interval: 5s}", "healthcheck: it has no `command`"),
        ("healthcheck: {command: up, every: 5s}", "unknown key 'every'"),
        ("healthcheck: {command: up, timeout: soon}", "not a length of time"),
        ("secrets: [TOKEN=hunter22]", "not a variable's name(?!(?s:.*)hunter22)"),
        ("probe_files: [absent/]", "no file or folder"),
        ("probe_files: [../../outside]", "outside the project"),
    ],
)
def test_bad_keys(tmp_path, text, said):
    with pytest.raises(BadInput, match=said):
        spec_of(tmp_path, text)
