"""The options of `imgbuild run`, which Docker's and Podman's command lines take alike."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from imgbuild.engine.gpus import Devices
from imgbuild.errors import BadInput

SHARED_MEMORY = "16g"
"""A limit, and no reservation. With an engine's own 64 MB, a DataLoader's workers die of a bus error."""


@dataclass(frozen=True)
class RunOptions:
    volumes: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    env_files: tuple[Path, ...] = ()
    ports: tuple[str, ...] = ()
    user: str | None = None
    workdir: str | None = None
    shm_size: str | None = None
    devices: Devices | None = None
    """The GPUs to use. None means all that the engine has."""
    network: str | None = None
    """None is a network of the container's own."""

    def __post_init__(self) -> None:
        if self.shm_size and not re.fullmatch(r"(?i)\d+(\.\d+)? ?([kmgt]i?)?b?", self.shm_size):
            raise BadInput(f"--shm-size is {self.shm_size!r}", "Give a size such as 512m or 8g.")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise BadInput(f"--workdir is {self.workdir!r}", "Give an absolute path in the image.")
        for path in self.env_files:
            if not path.is_file():
                raise BadInput(f"there is no file {path}", "--env-file names a file of NAME=VALUE lines.")
        for volume in self.volumes:
            if not re.fullmatch(r"([^:]+:)?/[^:]*(:[\w,=-]+)?", volume):
                raise BadInput(
                    f"-v is {volume!r}", "Write HOST_PATH:/PATH_IN_THE_IMAGE, then :ro if you like."
                )

    def arguments(self, *, make_folders: bool) -> list[str]:
        """Return all but the user, the GPUs and the network, which depend on the engine."""
        arguments = [f"--shm-size={self.shm_size or SHARED_MEMORY}"]
        arguments += [f"--volume={_volume(volume, make_folders)}" for volume in self.volumes]
        arguments += [f"--env-file={path}" for path in self.env_files]
        arguments += [f"--env={variable}" for variable in self.env]
        return arguments + ([f"--workdir={self.workdir}"] if self.workdir else [])


def _volume(text: str, make_folder: bool) -> str:
    """Do as a recent Docker does, on every engine: take a relative path, and make a missing folder."""
    source, colon, rest = text.partition(":")
    if not colon or not source.startswith((".", "/", "~")):
        return text
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if make_folder and not os.path.lexists(path):
        path.mkdir(parents=True)
    return f"{path}:{rest}"
