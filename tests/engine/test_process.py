import os
import threading

import pytest

from imgbuild.host import process


def test_a_large_input_reaches_a_slow_reader():
    done = process.run(["sh", "-c", "sleep 0.3; wc -c; echo trouble >&2; exit 3"], "x" * 1_000_000)
    assert (done.status, done.stdout.strip(), done.stderr) == (3, "1000000", "trouble\n")


def test_a_timeout_ends_the_command_and_keeps_its_output(monkeypatch):
    lines = []
    # The time runs out as soon as the command has spoken.
    monkeypatch.setattr(process, "time", type("Clock", (), {"monotonic": lambda: 60 * len(lines)}))
    done = process.run(["sh", "-c", "echo $$; exec sleep 600"], timeout=30, on_line=lines.append)
    assert (done.timed_out, done.status, done.stdout) == (True, 137, f"{lines[0]}\n")
    with pytest.raises(ProcessLookupError):
        os.kill(int(lines[0]), 0)


def test_only_a_command_that_has_not_finished_is_ended():
    stop, ended = threading.Event(), []
    process.run(["true"], end=lambda: ended.append("true"))
    stop.set()
    assert process.run(["sleep", "600"], stop=stop, end=lambda: ended.append("sleep")).timed_out
    assert ended == ["sleep"]
