"""Runs a build: how many compilers fit, how far it has got, and whether it hangs."""

from __future__ import annotations

import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from job import HUNG, Failure

IDLE_SECONDS = 120
"""With no network, a build that neither prints nor computes for this long has nothing to wait for."""
_REPORT_SECONDS = 10
_PROGRESS = re.compile(rb"(?m)^(?:\[ *(\d+/\d+|\d+%)\]|(building '[\w.]+' extension))")


def parallel_jobs(job_gb: float, root: Path = Path("/")) -> int:
    """Count the compilers that fit in the cores and the memory of the machine and of its cgroup."""

    def numbers(*names: str) -> list[int]:
        texts = (path.read_text() for name in names if (path := root / "sys/fs/cgroup" / name).exists())
        return [int(word) for text in texts for word in text.split() if word.isdigit()]

    quota = numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    cores = [len(os.sched_getaffinity(0)), *([quota[0] // quota[1]] if len(quota) == 2 else [])]
    free = [1024 * int(kb) for kb in re.findall(r"MemAvailable: *(\d+)", (root / "proc/meminfo").read_text())]
    memory = min([*free, *numbers("memory.max", "memory/memory.limit_in_bytes")])
    return max(1, min(*cores, int(memory / 1e9 / job_gb)))


def supervise(command: list[str], folder: Path, env: dict[str, str], timeout: int) -> None:
    build = subprocess.Popen(
        command,
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        _follow(build, timeout, env["MAX_JOBS"])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(build.pid, signal.SIGKILL)
    if status := build.wait():
        raise Failure(1, f"it was killed by signal {-status}" if status < 0 else f"it exited with {status}")


def _follow(build: subprocess.Popen[bytes], timeout: int, jobs: str) -> None:
    assert build.stdout
    started = active = reported = time.monotonic()
    state, ticks = "working", 0
    while True:
        if select.select([build.stdout], [], [], 0.5)[0]:
            if not (output := os.read(build.stdout.fileno(), 1 << 16)):
                with suppress(subprocess.TimeoutExpired):
                    build.wait(0.5)
            sys.stderr.buffer.write(output)
            sys.stderr.flush()
            state = next((b"".join(it).decode() for it in reversed(_PROGRESS.findall(output))), state)
            active = time.monotonic() if output else active
        else:
            output = b""
        # A process that the build left behind may hold the pipe open.
        if not output and build.poll() is not None:
            return
        now = time.monotonic()
        if now - reported >= _REPORT_SECONDS:
            print(f"{state}, {jobs} at a time, after {(now - started) // 60:.0f} min", flush=True)
            before, ticks, reported = ticks, _processor_ticks(), now
            active = now if abs(ticks - before) > _REPORT_SECONDS else active
        if now - active > IDLE_SECONDS:
            raise Failure(HUNG, f"it hangs: it has printed and computed nothing for {IDLE_SECONDS} s")
        if now - started > timeout:
            raise Failure(HUNG, f"it hangs, or is slow: it has not ended within its limit of {timeout} s")


def _processor_ticks() -> int:
    """Sum the time of the container's other processes, with that of their ended children."""
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            own = path.parent.name == str(os.getpid())
            total += 0 if own else sum(map(int, path.read_text().rpartition(")")[2].split()[11:15]))
    return total
