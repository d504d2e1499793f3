"""What imgbuild asks of a container engine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Protocol

from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.gpus import ALL, Devices
from imgbuild.errors import Refused
from imgbuild.oci.model import Image, Json
from imgbuild.oci.store import Store


class StepFailed(Refused):
    """A Dockerfile is at fault. A full disk, a dead network or a broken engine is a SurroundingsError."""


@dataclass(frozen=True)
class Build:
    context: Path
    """A folder with a Dockerfile. Every FROM names an image that the engine has; nothing is pulled."""
    tag: str
    platform: str
    target: str | None = None
    args: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, Path] = field(default_factory=dict)
    network: bool = True
    cache: bool = True
    confidential: bool = False
    """The secrets or the proxy variables hold a password, so no copy of them may be made in the cache."""
    docker_format: bool = False
    """The image has a HEALTHCHECK, SHELL or ONBUILD, which Podman otherwise drops. It is slower to export."""


@dataclass(frozen=True)
class Work:
    """The names for one build or container, by which all of it is found again."""

    name: str
    LABEL = "imgbuild.work"
    """A build's first instruction sets this to the name, so that each half-built image has it."""

    @property
    def tag(self) -> str:
        return f"localhost/imgbuild-stage/{self.name}:latest"

    @property
    def start(self) -> str:
        """For the image that a build starts from."""
        return f"localhost/imgbuild-stage/{self.name}:start"

    @property
    def container(self) -> str:
        return f"imgbuild-{self.name}"


@dataclass(frozen=True)
class Run:
    """A command for a container that is removed afterwards, whatever happens."""

    command: Sequence[str]
    """Replaces the image's entrypoint and command."""
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """None is the image's own."""
    send: Path | None = None
    """A tar that is unpacked at / before the start, with its own owners and modes. It needs nothing of the
    image, and works with `read_only` unless it goes to /tmp."""
    receive: tuple[str, Path] | None = None
    """A path in the container, and the host file that gets it as a tar after a successful run."""
    gpu: bool = False
    network: bool = False
    """The host's network; otherwise none."""
    read_only: bool = False
    """/tmp stays writable."""
    timeout: float | None = None
    stop: Event | None = None
    """Another thread sets this to end the command as a timeout would."""
    on_line: Callable[[str], None] | None = None
    """Is called now and then with the last line of the command's stdout."""
    devices: Devices = ALL
    """Which GPUs `gpu` asks for."""

    def is_overdue(self, started: float) -> bool:
        """Tell whether the run should end now. `started` is by `time.monotonic`."""
        late = self.timeout is not None and time.monotonic() - started >= self.timeout
        return late or bool(self.stop and self.stop.is_set())


@dataclass(frozen=True)
class Outcome:
    status: int
    """127 if the image lacks the command, and 126 if it cannot be run."""
    stdout: str
    stderr: str
    timed_out: bool = False


@dataclass(frozen=True)
class ImageInfo:
    id: str
    """The config digest, on every engine."""
    handle: str
    """Names exactly this image to this engine, even if its tags move."""
    platform: str
    config: Json
    """Env, Labels, User and so on."""
    diff_ids: tuple[str, ...]

    @property
    def labels(self) -> dict[str, str]:
        return self.config.get("Labels") or {}


class ImageHost(Protocol):
    """Keeps images."""

    name: str
    """docker or podman."""

    def describe(self) -> str:
        """Name the engine, such as "Podman 5.8.0 (embedded)"."""

    def cli(self) -> list[str]:
        """Return the command that a user types to reach this engine."""

    def load(self, store: Store, image: Image, tag: str) -> None:
        """Import `image` as `tag`, sending only the layers that the engine lacks.

        When this, `build` or `tag` moves a tag under localhost/imgbuild, and so leaves an image with no name
        and no container, that image is removed.
        """

    def export(self, reference: str, store: Store) -> Image:
        """Copy an image into `store` with its ID intact, keeping only layers whose diff ID it lacks."""

    def pull(self, reference: str) -> None: ...

    def inspect(self, reference: str) -> ImageInfo | None: ...

    def tag(self, reference: str, tag: str) -> None: ...

    def remove(self, reference: str) -> None:
        """Drop a tag or an image. One that does not exist is no error."""


class Builder(ImageHost, Protocol):
    """Builds Dockerfiles."""

    def build(self, build: Build) -> None:
        """Build a context.

        Raise StepFailed if the Dockerfile is at fault, and otherwise SurroundingsError.
        """

    def remove_work(self, work: Work) -> None:
        """Remove the containers and the half-built images that bear these names."""


class Sandbox(Protocol):
    """Runs commands in an image: an engine, or Podman on a folder."""

    def describe(self) -> str: ...

    def cli(self) -> list[str]: ...

    def inspect(self, reference: str) -> ImageInfo | None: ...

    def run(self, reference: str, run: Run) -> Outcome: ...

    def native_platform(self) -> str:
        """Name the platform whose images it runs without emulation."""

    def has_gpu(self) -> bool:
        """Tell whether this can give a container a GPU."""


class Runner(ImageHost, Sandbox, Protocol):
    """Runs containers."""

    def attach(
        self, reference: str, command: Sequence[str], *, gpu: bool, options: RunOptions | None = None
    ) -> int:
        """Run with this process's standard streams and the image's entrypoint; return the exit status."""


class Engine(Builder, Runner, Protocol):
    """Docker or Podman."""
