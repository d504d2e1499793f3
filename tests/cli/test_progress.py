"""What a long step shows, on a terminal and in a log."""

import io
import sys

from imgbuild.host import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_shows_brackets_as_they_are(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with progress.step("Building") as step:
        step.tell("cc [/usr/include] fast[gpu]")
        progress._bars.refresh()
    assert "cc [/usr/include] fast[gpu]" in terminal.getvalue()


def test_a_log_gets_each_change_of_each_step_once(capsys):
    with progress.step("One") as one, progress.step("Two", 3000) as two:
        for state in ("queued", "queued", "", "run\x1bning"):
            one.tell(state)
        two(2000)
    *told, second, first = capsys.readouterr().err.splitlines()
    assert told == ["One ...", "Two ...", "One: queued", "One: running"]
    assert second.startswith("Two: done in") and "(2 kB of 3 kB at " in second
    assert first.startswith("One: done in") and first.endswith(" s")
