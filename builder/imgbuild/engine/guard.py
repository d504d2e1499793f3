"""Runs an engine's build, and stops it when standard input closes, as it does even if imgbuild is killed.

Usage: guard.py PODMAN_TMPDIR COMMAND...    (the folder is empty unless the engine is a local Podman)

This is a program of its own, and uses only the standard library.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PATIENCE = 10.0


def main(temporary: str, *command: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)
    build = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    stopping = threading.Lock()

    def stop() -> None:
        os.read(0, 1)
        with stopping:
            if temporary:
                _make_podman_fail(Path(temporary), build)
            for ending in (signal.SIGTERM, signal.SIGKILL):
                if build.poll() is None:
                    os.killpg(0, ending)
                    with suppress(subprocess.TimeoutExpired):
                        build.wait(_PATIENCE)

    threading.Thread(target=stop, daemon=True).start()
    assert build.stdout
    # Podman would die of a broken pipe, with no clean-up, if its output went straight to imgbuild.
    with open(1, "wb", closefd=False) as output, suppress(BrokenPipeError):
        for line in build.stdout:
            output.write(line)
            output.flush()
    build.stdout.read()
    status = build.wait()
    with stopping:
        return status


def _make_podman_fail(temporary: Path, build: "subprocess.Popen[bytes]") -> None:
    """Kill any step that runs, and take away the `temporary` folder, which a commit or a new step needs.

    On a signal Podman exits at once, and leaves its step running and its working container mounted. It does
    clean up after a failure.
    """
    deadline = time.monotonic() + _PATIENCE
    while build.poll() is None and time.monotonic() < deadline:
        steps = list(_contained(build.pid))
        for pid in steps:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            build.wait(2 if steps else 0.1)
        # A step that is starting or ending may have its root and its mounts in there.
        if not steps and not any(temporary.glob("buildah*/mnt")):
            shutil.rmtree(temporary, ignore_errors=True)


def _contained(ancestor: int) -> Iterator[int]:
    """Return the descendants of a process that are in a process namespace below its own."""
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
