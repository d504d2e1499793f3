"""Runs other programs so that none outlives an interruption."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

POLL = 0.1
GRACE = 10.0
"""As long as `docker stop` waits."""
_KILLED = 128 + signal.SIGKILL
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str
    timed_out: bool = False


def run(
    command: Sequence[str | Path],
    given: str = "",
    *,
    timeout: float | None = None,
    stop: threading.Event | None = None,
    on_line: Callable[[str], None] | None = None,
    end: Callable[[], None] | None = None,
    **options: Any,
) -> Outcome:
    """Run a command that may fail, with `given` as its input. Other options are Popen's.

    `stop` ends it as a timeout does. `on_line` hears the last line of its output now and then. `end` is
    called before a command that has not finished is sent a signal.
    """
    with ExitStack() as stack:
        if given:
            # Popen stops writing to a pipe at the first timeout.
            options["stdin"] = stdin = stack.enter_context(TemporaryFile())
            stdin.write(given.encode())
            stdin.seek(0)
        options.setdefault("stdout", subprocess.PIPE)
        process = stack.enter_context(child(command, stderr=subprocess.PIPE, **options))

        @stack.callback
        def _() -> None:
            if end and process.returncode is None:
                # Nothing reads them any more, and a full pipe would keep the command from ending.
                for stream in filter(None, (process.stdout, process.stderr)):
                    stream.close()
                end()

        started = time.monotonic()
        while True:
            try:
                stdout, stderr = process.communicate(timeout=POLL)
                return Outcome(process.returncode, text(stdout), text(stderr))
            except subprocess.TimeoutExpired as running:
                if (stop and stop.is_set()) or (
                    timeout is not None and time.monotonic() - started >= timeout
                ):
                    return Outcome(_KILLED, text(running.output), text(running.stderr), timed_out=True)
                if on_line and running.output:
                    on_line(text(running.output[-1000:]).rstrip().rpartition("\n")[2])


@contextmanager
def child(command: Sequence[str | Path], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process that is ended with the block, along with what it started.

    It has a session of its own, so Ctrl-C reaches it once, from here, and never cuts a clean-up short. It
    therefore cannot ask the terminal for a password.
    """
    options.setdefault("stdin", subprocess.DEVNULL)
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            for ending in (signal.SIGTERM, signal.SIGKILL):
                if process.poll() is None:
                    with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, ending)
                        process.wait(GRACE)


@contextmanager
def uninterrupted() -> Iterator[list[int]]:
    """Hold Ctrl-C and the signals that act like it back until the block has ended.

    A block that acts on them itself takes them out of the list.
    """
    held: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield held
        return
    heeded = [number for number in _ENDINGS if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda received, _: held.append(received)) for number in heeded}
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


def text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def proxy_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.lower() in PROXIES}
