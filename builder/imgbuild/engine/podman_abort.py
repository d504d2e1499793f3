"""Stops a local `podman build`.

On a signal it exits at once, and leaves its step running and its working container mounted. It does clean up
after a failure, so the build is made to fail.
"""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PATIENCE = 10.0


def abort_build(temporary: Path, build: "subprocess.Popen[bytes]") -> None:
    """Kill any step that runs, and take away the `temporary` folder, which a commit or a new step needs."""
    deadline = time.monotonic() + _PATIENCE
    while build.poll() is None and time.monotonic() < deadline:
        steps = list(_contained(build.pid))
        for pid in steps:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            build.communicate(timeout=2 if steps else 0.1)
        # A step that is starting or ending may have its root and its mounts in there.
        if not steps and not any(temporary.glob("buildah*/mnt")):
            shutil.rmtree(temporary, ignore_errors=True)


def _contained(ancestor: int) -> Iterator[int]:
    """The descendants of a process that are in a process namespace below its own."""
    parents: dict[int, int] = {}
    depths: dict[int, int] = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(
                line.partition(":")[::2] for line in status.read_text(errors="replace").splitlines()
            )
            pid = int(status.parent.name)
            parents[pid], depths[pid] = int(fields["PPid"]), len(fields.get("NSpid", "").split())
    for pid, parent in parents.items():
        while parent in parents and parent != ancestor:
            parent = parents[parent]
        if parent == ancestor and depths[pid] > depths.get(ancestor, depths[pid]):
            yield pid
