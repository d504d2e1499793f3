"""What the backends of `--on` share.

Each takes the probe into a container that has no files in common with this machine, and brings its result
back.
"""

import base64
import json
import secrets
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Protocol

from imgbuild.errors import SurroundingsError
from imgbuild.host import process, tasks
from imgbuild.host.credentials import redact
from imgbuild.host.process import Outcome
from imgbuild.host.progress import printable
from imgbuild.image.program import PYTHON, program_for
from imgbuild.oci.model import Image
from imgbuild.oci.reference import Reference
from imgbuild.probe.images import Site
from imgbuild.probe.model import ProbeOptions

# Linux allows 128 kB for one argument.
_LARGEST_ARGUMENT = 100_000
# Kubernetes stores 1.5 MB for one object.
_MOST_ARGUMENTS = 10
# Runs on the image's Python. It has no dollar sign or backslash, which Kubernetes or a shell would read.
_LAUNCHER = """\
import base64, json, os, subprocess, sys, tempfile, zlib
def unpack(text): return zlib.decompress(base64.b64decode(text))
mark, limit, arguments, *parts = sys.argv[1:]
writable = next(filter(lambda path: os.access(path, os.W_OK), ["/tmp", "/dev/shm"]), None)
with tempfile.TemporaryDirectory(dir=writable) as folder:
    with open(folder + "/imgbuild-check", "wb") as stream:
        stream.write(unpack("".join(parts) or sys.stdin.read()))
    command = [sys.executable, stream.name, *json.loads(arguments)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=float(limit))
        result = [done.returncode, done.stdout, done.stderr[-20000:], False]
    except subprocess.TimeoutExpired:
        result = [1, "", "", True]
print()
print(mark, base64.b64encode(zlib.compress(json.dumps(result).encode())).decode(), flush=True)
"""


@dataclass(frozen=True)
class BackendOptions:
    probing: ProbeOptions = field(default_factory=ProbeOptions)
    require_gpu: bool = False
    wait: float | None = None
    """Seconds for a job to get its GPU and its image. They are waited in full, however hopeless it looks."""
    context: str | None = None
    namespace: str | None = None
    patch: Path | None = None
    srun: tuple[str, ...] = ()
    engine: str | None = None
    remove: bool = False
    """These two are for the engine of an SSH host."""
    insecure: tuple[str, ...] = ()
    """The registries that the user allows without TLS."""

    @property
    def start_limit(self) -> float:
        return self.wait or 1800


@dataclass(frozen=True)
class ImageToProbe:
    """One image in a registry."""

    reference: Reference
    """By the digest of its platform's manifest, with no tag."""
    image: Image
    drivers: Mapping[str, str]
    """The oldest driver for each architecture that it serves."""
    is_named_by: Callable[[str], bool]
    """Tells whether a digest, as a runtime reports it, is this image's."""
    parcel: bytes = b""

    @cached_property
    def program(self) -> str:
        """The probe for it, packed as text."""
        program = program_for(self.parcel, self.image.settings.get("config") or {})
        return base64.b64encode(zlib.compress(program, 9)).decode()

    @property
    def program_parts(self) -> list[str]:
        """The same as arguments, unless it is too large for those."""
        parts = [
            self.program[at : at + _LARGEST_ARGUMENT] for at in range(0, len(self.program), _LARGEST_ARGUMENT)
        ]
        return parts if len(parts) <= _MOST_ARGUMENTS else []

    def setting(self, name: str) -> str:
        """Return a text of the image's config, such as User."""
        return (self.image.settings.get("config") or {}).get(name) or ""


class Backend(Protocol):
    kind: str

    def sites(self, target: ImageToProbe, architectures: Sequence[str]) -> list[Site]:
        """Return a site for each run that those architectures call for. With none, any GPU will do."""


@dataclass(frozen=True)
class Launch:
    """One run of this machine's copy of the program. Only that run knows the mark of its result."""

    arguments: Sequence[str]
    time_limit: float
    name: str = field(default_factory=lambda: f"imgbuild-probe-{secrets.token_hex(6)}")
    """For its job or its container."""

    @property
    def command(self) -> list[str]:
        """It reads the packed program from its standard input, unless that follows as arguments."""
        return [PYTHON, "-I", "-c", _LAUNCHER, self.name, str(self.time_limit), json.dumps(self.arguments)]

    def outcome(self, log: str) -> Outcome | None:
        """Find the result in what was printed. None if it is not there whole, which its checksum shows."""
        try:
            line = log.rpartition(f"\n{self.name} ")[2].split()[0]
            return Outcome(*json.loads(zlib.decompress(base64.b64decode(line))))
        except (IndexError, ValueError, TypeError, zlib.error):
            return None


def cluster_launch(arguments: Sequence[str], target: ImageToProbe, options: BackendOptions) -> Launch:
    """A cluster may run the image as another user than its own, which the checks must allow for."""
    return Launch([*arguments, f"--image-user={target.setting('User')}"], options.probing.time_limit)


def find_client(name: str, remedy: str) -> str:
    if found := shutil.which(name):
        return found
    raise SurroundingsError(f"there is no `{name}` on PATH", remedy)


def run_client(
    command: Sequence[str], given: str = "", *, limit: float, is_clean_up: bool = False
) -> Outcome:
    """Run kubectl, srun or ssh. It ends early if the calling task is stopped, unless it cleans up."""
    stop = Event() if is_clean_up else tasks.stop_event()
    done = process.run(command, given, timeout=limit, stop=stop)
    if not done.timed_out:
        return done
    tasks.check_stopped(stop)
    return Outcome(1, "", f"no answer in {limit:.0f} s", timed_out=True)


def quoted(output: str) -> str:
    """Return the end of a client's output, for an error's message."""
    lines = [line[:400] for line in redact(output).splitlines() if line.strip()][-8:]
    return "".join(f"\n  {printable(line)}" for line in lines)


def cut_log(where: str, log: str) -> SurroundingsError:
    return SurroundingsError(
        f"the output of {where} holds no whole result{quoted(log)}",
        "If it was cut short, run the command again. Otherwise see whether the image's Python starts there.",
    )


def out_of_time(where: str) -> SurroundingsError:
    return SurroundingsError(
        f"{where} ran out of time", "Raise --wait for the queue and the pull, or --timeout for the checks."
    )
