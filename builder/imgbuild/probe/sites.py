"""Places where the probe can run. The program is always the host's copy: an image's could say anything."""

import io
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.model import ImageInfo, Outcome, Run, Runner
from imgbuild.probe.interpreter import add_interpreter
from imgbuild.probe_program import PYTHON, program

_FOLDER = ".imgbuild-probe"
_PROGRAM = f"/{_FOLDER}/imgbuild-check"
_TIME_LIMIT = 3600
"""For the whole run; each check has a much shorter limit of its own."""


class SiteRun(NamedTuple):
    outcome: Outcome
    image_id: str | None
    """The image that the site really ran."""


class Site(Protocol):
    def run(self, arguments: Sequence[str]) -> SiteRun:
        """Run imgbuild-check with these arguments."""


@dataclass(frozen=True)
class Container:
    engine: Runner
    image: ImageInfo
    python: str | None = PYTHON
    """None brings one along."""

    def run(self, arguments: Sequence[str]) -> SiteRun:
        with scratch_dir() as scratch:
            with tarfile.open(scratch / "probe.tar", "w") as tar:
                _add_program(tar)
                if self.python:
                    command = [self.python, _PROGRAM, *arguments]
                else:
                    guest = add_interpreter(tar, f"{_FOLDER}/python", self.image.platform)
                    command = [guest, "-E", "-s", _PROGRAM, *arguments, "--guest"]
            run = Run(command, send=scratch / "probe.tar", gpu=self.engine.has_gpu(), timeout=_TIME_LIMIT)
            return SiteRun(self.engine.run(self.image.handle, run), self.image.id)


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
