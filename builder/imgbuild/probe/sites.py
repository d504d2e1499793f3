"""Places where the probe can run. The program is always the host's copy: an image's could say anything."""

import io
import subprocess
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

from imgbuild import progress
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.emulation import no_emulator
from imgbuild.engine.failures import NoNetwork
from imgbuild.engine.gpus import HIDDEN, Devices
from imgbuild.engine.model import ImageInfo, Outcome, Run, Sandbox
from imgbuild.errors import SurroundingsError
from imgbuild.probe.interpreter import add_interpreter
from imgbuild.probe.options import ProbeOptions
from imgbuild.probe_program import PYTHON, program

T = TypeVar("T")

_FOLDER = ".imgbuild-probe"
_PROGRAM = f"/{_FOLDER}/imgbuild-check"


class SiteRun(NamedTuple):
    outcome: Outcome
    image_id: str | None
    """The image that the site really ran."""
    no_hand_over: SurroundingsError | None = None
    """Why it ran without the GPUs that were asked for."""
    emulated: bool = False


class Site(Protocol):
    def run(self, arguments: Sequence[str]) -> SiteRun:
        """Run imgbuild-check with these arguments."""


@dataclass(frozen=True)
class Container:
    engine: Sandbox
    image: ImageInfo
    python: str | None = PYTHON
    """None brings one along."""
    options: ProbeOptions = field(default_factory=ProbeOptions)
    require_gpu: bool = False

    def run(self, arguments: Sequence[str]) -> SiteRun:
        with scratch_dir() as scratch:
            with tarfile.open(scratch / "probe.tar", "w") as tar:
                _add_program(tar)
                if self.python:
                    command = [self.python, _PROGRAM, *arguments]
                else:
                    guest = add_interpreter(tar, f"{_FOLDER}/python", self.image.platform)
                    command = [guest, "-E", "-s", _PROGRAM, *arguments, "--guest"]

            def start(devices: Devices) -> Outcome:
                run = Run(command, send=scratch / "probe.tar", timeout=self.options.time_limit)
                run = replace(run, gpu=True, devices=devices) if devices else replace(run, env=HIDDEN)
                return self.engine.run(self.image.handle, run)

            outcome, error = with_gpus_if_possible(
                start, self.options.devices_of(self.engine), self.require_gpu
            )
            emulated = self.image.platform != self.engine.native_platform()
            if (
                emulated
                and outcome.status
                and not outcome.stdout
                and "exec format error" in outcome.stderr.lower()
            ):
                raise no_emulator(self.image.platform, self.engine.describe())
            return SiteRun(outcome, self.image.id, error, emulated)


def with_gpus_if_possible(
    start: Callable[[Devices], T], devices: Devices, require_gpu: bool
) -> tuple[T, SurroundingsError | None]:
    """Start a container, and if that fails with GPUs, again without them."""
    try:
        return start(devices), None
    except SurroundingsError as error:
        if require_gpu or not devices or isinstance(error, NoNetwork):
            raise
        progress.warn(f"{error}\nGoing on without a GPU. `--gpus none` skips the attempt.")
        return start(()), error


@dataclass(frozen=True)
class LocalPython:
    python: str

    def run(self, arguments: Sequence[str]) -> SiteRun:
        with scratch_dir() as scratch:
            (scratch / "imgbuild-check").write_bytes(program())
            command, pipe = [self.python, str(scratch / "imgbuild-check"), *arguments], subprocess.PIPE
            with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, errors="replace") as process:
                try:
                    stdout, stderr = process.communicate()
                except BaseException:
                    # Not kill: the program must get to end the processes of its checks.
                    process.terminate()
                    process.wait()
                    raise
        return SiteRun(Outcome(process.returncode, stdout, stderr), None)


def _add_program(tar: tarfile.TarFile) -> None:
    folder, file = tarfile.TarInfo(_FOLDER), tarfile.TarInfo(_PROGRAM.lstrip("/"))
    folder.type, folder.mode = tarfile.DIRTYPE, 0o755
    file.size, file.mode = len(program()), 0o644
    tar.addfile(folder)
    tar.addfile(file, io.BytesIO(program()))
