"""Runs an engine's command line so that no child outlives an interruption."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from imgbuild.engine import guard
from imgbuild.engine.failures import TAIL_LINES, build_error, engine_error
from imgbuild.engine.model import Build
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use
from imgbuild.host.credentials import redact

POLL = 0.1
_GRACE = 10.0
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Its input closes even if imgbuild is killed. With no container yet, the client must not go on to start one.
_WATCHDOG = 'read -r never; "$1" kill "$2" || kill -9 "$3"; exec "$1" rm --force --volumes "$2"'
_PROXIES = {"http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"}
_CHATTER = re.compile(
    r"#\d+ (DONE |CACHED|\[internal\]|transferring |resolve |building with )|.*\(Reading database "
)
_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP (\d+/\d+: .*)|#\d+ (\[(?!internal)[^]]*\d+/\d+\] .*)")


@contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process that is ended with the block, along with what it started.

    It has a session of its own, so Ctrl-C reaches it once, from here, and never cuts a clean-up short.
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
                        process.wait(_GRACE)


def attempt(
    command: Sequence[str], *, timeout: float | None = None, **options: Any
) -> "subprocess.CompletedProcess[str]":
    """Run a command that may fail."""
    options.setdefault("stdout", subprocess.PIPE)
    with child(command, stderr=subprocess.PIPE, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, process.returncode, text(stdout), text(stderr))


def output(doing: str, command: Sequence[str], **options: Any) -> str:
    """Run a command that must succeed."""
    result = attempt(command, **options)
    if result.returncode:
        raise engine_error(doing, result.stderr or result.stdout)
    return result.stdout


def text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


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


def proxy_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}


def proxy_arguments() -> list[str]:
    """Pass the proxy variables to a build.

    Engines give these to RUN steps, and keep them out of the cache key, the image and its history. They go by
    name alone, so that a proxy's password is not in the list of processes.
    """
    return [f"--build-arg={name}" for name in proxy_variables()]


def run_build(
    command: Sequence[str],
    build: Build,
    env: Mapping[str, str],
    podman_tmpdir: Path | None = None,
) -> None:
    """Finish a `build` command with the options that both engines share, and report its steps."""
    command = [*command, "--tag", build.tag, "--platform", build.platform]
    command += ["--network", "host" if build.network else "none"]
    command += ["--target", build.target] if build.target else []
    command += [] if build.cache else ["--no-cache"]
    for name, value in build.args.items():
        command += ["--build-arg", f"{name}={value}"]
    for name, path in build.secrets.items():
        command += ["--secret", f"id={name},src={path.absolute()}"]
    command.append(str(build.context.absolute()))

    tail: deque[str] = deque(maxlen=2 * TAIL_LINES)
    announced = set()
    guarded = [sys.executable, "-P", "-S", "-B", guard.__file__, str(podman_tmpdir or ""), *command]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # If this process is killed, `prune` waits for the guard, which then still holds the lock.
    with cache_in_use() as lock, child(guarded, **streams, env=env, pass_fds=[lock]) as process:
        assert process.stdout
        try:
            while line := text(process.stdout.readline(1 << 16)):
                if not _CHATTER.match(line):
                    tail.append(line)
                if (step := _STEP.match(line)) and step[0] not in announced:
                    announced.add(step[0])
                    words = redact(step[1] or step[2]).split()
                    progress.say("  " + " ".join(w for w in words if not w.startswith("--mount="))[:100])
        except BaseException:
            with uninterrupted():
                process.communicate()
            raise
        if process.wait():
            raise build_error(build.tag, "".join(tail), network=build.network)


def run_attached(
    program: str,
    name: str,
    options: Sequence[str],
    reference: str,
    command: Sequence[str],
    env: Mapping[str, str] | None = None,
) -> int:
    """Run `docker run` or `podman run` on this process's standard streams; return the container's status.

    A signal goes on to the container. Its first process ignores one that it has no handler for, so it is
    killed at the second signal, or after as long as `docker stop` waits.
    """
    terminal = ["--tty"] if os.isatty(0) and os.isatty(1) else []
    start = [program, "run", "--rm", "--interactive", "--pull=never", f"--name={name}", *terminal, *options]
    # A client that reads a terminal must stay in its foreground, and there it hands on Ctrl-C by itself.
    is_typed_to = os.isatty(0) and not terminal
    quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        uninterrupted() as signals,
        subprocess.Popen(
            [*start, "--", reference, *command], env=env, start_new_session=not os.isatty(0)
        ) as client,
        child(["/bin/sh", "-c", _WATCHDOG, "sh", program, name, str(client.pid)], env=env, **quiet),
    ):
        while not signals and _is_running(client):
            pass
        if signals:
            # `timeout` sends each signal twice: to the process, and to its group.
            time.sleep(POLL)
            del signals[1:]
            deadline, number = time.monotonic() + _GRACE, signals[0]
            send = [program, "kill", f"--signal={number:d}", name]
            is_sent = is_typed_to and number == signal.SIGINT
            while len(signals) < 2 and time.monotonic() < deadline and _is_running(client):
                # This fails until the container has started.
                is_sent = is_sent or attempt(send, env=env).returncode == 0
            if client.poll() is None:
                attempt([program, "kill", name], env=env)
                with suppress(subprocess.TimeoutExpired):
                    client.wait(_GRACE)
                client.kill()
        if (status := client.wait()) < 0 or signals:
            attempt([program, "kill", name], env=env)
            attempt([program, "rm", "--force", "--volumes", name], env=env)
        signals.clear()
        return 128 - status if status < 0 else status


def _is_running(process: "subprocess.Popen[bytes]") -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(POLL)
    return process.returncode is None
