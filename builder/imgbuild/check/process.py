"""Runs commands and workers in processes of their own, with a time limit."""

from __future__ import annotations

import copy
import json
import os
import re
import select
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import imgbuild
from imgbuild.check.workers import ANSWER

TIMEOUT = 300
_KEPT_BYTES = 4 << 20
"""An import's answer lists every file that it loaded."""
_START_WORKER = (
    # The working folder leaves sys.path, or a file there called torch.py would be checked instead.
    "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)];"
    "from imgbuild.check.workers import serve; serve(*sys.argv[2:])"
)
_STRANGER = 54321
# As under OpenShift, its group is root's.
_BECOME_STRANGER = (
    f"import os, sys; os.setgroups([]); os.setgid(0); os.setuid({_STRANGER});"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


class Done(NamedTuple):
    status: int | None
    """None if the time ran out; negative for a signal."""
    output: str


class Answer(NamedTuple):
    value: Any
    error: str
    """Empty if the worker's function returned."""
    remedy: str
    output: str
    mapped: Sequence[str] = ()
    """The shared objects in the worker's memory at its end."""
    crashed_in: Sequence[str] = ()
    """The Python files that it was running when it crashed, outermost first."""
    message: str = ""
    """All that the exception says, of which `error` has the start."""
    cause: str = ""
    """That of the `Fault`, if it has one."""
    status: int | None = 0
    """How the process ended, as in `Done`."""


def ending(status: int | None) -> str:
    if status is None:
        return "did not finish in time"
    if -status in set(signal.Signals):
        return f"crashed with {signal.Signals(-status).name}"
    return f"exited with status {status}"


def last_lines(output: str) -> str:
    return "\n".join(line[:500] for line in _fit_for_a_receipt(output).strip().splitlines()[-20:])


def _fit_for_a_receipt(text: str) -> str:
    """Take out colours, the passwords of addresses, and what names the host."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", text)
    plain = re.sub(r"://[^/\s]*@", "://***@", plain)
    # NCCL and MPI start their lines with HOST:PID. NCCL also names sockets, and ONNX Runtime the host.
    plain = re.sub(r"(?<=hostname=)\S+|\b[0-9a-f.:]{7,39}(%\w+)?(?=<\d+>)", "HOST", plain)
    return re.sub(rf"\b{re.escape(os.uname().nodename.partition('.')[0])}(?=:\d)", "HOST", plain)


class ProcessRunner:
    def __init__(
        self, timeout: float, scratch: str | None, flags: Sequence[str] = (), lends_home: bool = False
    ) -> None:
        self.timeout = timeout
        self.scratch = scratch
        """A folder for the checks' files, unless nothing is writable."""
        self.cancelled = threading.Event()
        self._flags, self._lends_home = flags, lends_home
        self.is_stranger = False

    def as_stranger(self) -> ProcessRunner:
        """Return a runner whose processes have an ID with no account, and so can write only in TMPDIR.

        That is how clusters run an image. Only root can change its ID, and not in a container with just one.
        """
        other = copy.copy(self)
        other.is_stranger = bool(self.scratch and _can_change_id())
        if other.is_stranger:
            os.chmod(str(self.scratch), 0o711)
        return other

    def within(self, timeout: float) -> ProcessRunner:
        other = copy.copy(self)
        other.timeout = timeout
        return other

    @property
    def patience(self) -> float:
        """The limit, if the user has set one."""
        return 0 if self.timeout == TIMEOUT else self.timeout

    def new_home(self) -> dict[str, str]:
        """Return the variables for a clean start: no cached kernel is found, and none is left.

        A user who has no home to write in gets none here either, unless the image never promised one.
        """
        if self.scratch is None or self.is_stranger:
            return {}
        folder = tempfile.mkdtemp(dir=self.scratch)
        if not (self._lends_home or os.access(os.path.expanduser("~"), os.W_OK)):
            return {"TMPDIR": folder}
        return {
            "TMPDIR": folder,
            "HOME": folder,
            "XDG_CACHE_HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),
        }

    def command(
        self, command: Sequence[str], env: Mapping[str, str] | None = None, cwd: str | None = None
    ) -> Done:
        """Run it with `env` added, and end whatever it leaves running."""
        temporary = {"TMPDIR": self.scratch} if self.scratch else {}
        if self.is_stranger:
            temporary = {"TMPDIR": tempfile.mkdtemp(dir=self.scratch), "HOME": "/"}
            os.chown(temporary["TMPDIR"], _STRANGER, 0)
            command = [sys.executable, "-ISc", _BECOME_STRANGER, *command]
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **temporary, **(env or {})},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Done(127, str(error))
        with process:
            try:
                return self._watch(process)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _watch(self, process: subprocess.Popen[bytes]) -> Done:
        assert process.stdout is not None
        deadline = time.monotonic() + self.timeout
        pipes, output, status = [process.stdout.fileno()], b"", None
        while time.monotonic() < deadline and not self.cancelled.is_set():
            # Not "until the pipe closes": a daemon that the command started may hold it open for ever.
            status = process.poll()
            if select.select(pipes, [], [], 0 if status is not None else 0.1 if pipes else 0.005)[0]:
                chunk = os.read(pipes[0], 65536)
                output = (output + chunk)[-_KEPT_BYTES:]
                pipes = pipes if chunk else []
            elif status is not None:
                break
        return Done(status, output.decode(errors="replace"))

    def worker(self, function: str, *arguments: object, env: Mapping[str, str] | None = None) -> Answer:
        """Call `module:function` of `workers` in a new interpreter."""
        root = os.path.dirname(os.path.abspath(imgbuild.__path__[0]))
        # -u also unbuffers C's stdout, where NCCL gives its reasons.
        start = [sys.executable, *self._flags, "-B", "-u", "-c", _START_WORKER, root]
        done = self.command([*start, function, json.dumps(arguments)], env)
        output, marker, rest = done.output.rpartition(ANSWER)
        if done.status == 0 and marker:
            answer = Answer(output=last_lines(output), **json.loads(rest.partition("\n")[0]))
            return answer._replace(error=_fit_for_a_receipt(answer.error))
        output, _, stack = done.output.partition("Fatal Python error: ")
        files = re.findall(r'File "(.+)", line', stack.rpartition("Current thread")[2].partition("\n\n")[0])
        return Answer(
            None, ending(done.status), "", last_lines(output), crashed_in=files[::-1], status=done.status
        )


def without_network() -> dict[str, str]:
    """A cluster's container cannot give up its network. There, send HTTP to a proxy that refuses."""
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        return {}
    proxies = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), "http://127.0.0.1:9")
    proxies["no_proxy"] = f"localhost,127.0.0.1,0.0.0.0,::1,{os.uname().nodename}"
    return {spelt: value for name, value in proxies.items() for spelt in (name, name.upper())}


@lru_cache(maxsize=None)
def _can_change_id() -> bool:
    trial = [sys.executable, "-ISc", _BECOME_STRANGER, "true"]
    return os.getuid() == 0 and subprocess.run(trial, stderr=subprocess.DEVNULL).returncode == 0


@contextmanager
def scratch_folder() -> Iterator[str | None]:
    """Lend a folder to write to, if there is one.

    On a read-only root, Docker leaves only /dev/shm to write to.
    """
    for parent in (os.environ.get("TMPDIR") or "/tmp", "/tmp", "/dev/shm"):
        try:
            folder = tempfile.TemporaryDirectory(prefix="imgbuild-check-", dir=parent)
        except OSError:
            continue
        with folder as path:
            yield path
        return
    yield None
