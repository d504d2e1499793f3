"""What imgbuild asks of a container engine."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Protocol

from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.gpus import ALL, Devices
from imgbuild.host.files import Json
from imgbuild.host.process import Outcome
from imgbuild.oci.model import Image
from imgbuild.oci.store import Store
from imgbuild.oci.unpacked import Unpacked


@dataclass(frozen=True)
class Build:
    context: Path
    """A folder with a Dockerfile. Every FROM names an image that the engine has; nothing is pulled."""
    tag: str
    platform: str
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
    """A command for a container that has no network, and is removed afterwards whatever happens."""

    command: Sequence[str]
    """Replaces the image's entrypoint and command."""
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """None is the image's own."""
    send: Path | None = None
    """A tar that is unpacked at / before the start, with its own owners and modes. It needs nothing of the
    image."""
    receive: tuple[str, Path] | None = None
    """A path in the container, and the host file that gets it as a tar after a successful run."""
    gpu: bool = False
    timeout: float | None = None
    stop: Event | None = None
    """Another thread sets this to end the command as a timeout would."""
    on_line: Callable[[str], None] | None = None
    """Is called now and then with the last line of the command's stdout."""
    devices: Devices = ALL
    """Which GPUs `gpu` asks for."""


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


class Sandbox(Protocol):
    """Runs commands in an image: an engine, or Podman on a folder."""

    def describe(self) -> str:
        """Name the engine, such as "Podman 5.8.0 (embedded)"."""

    def cli(self) -> list[str]:
        """Return the command that a user types to reach this engine."""

    def inspect(self, reference: str) -> ImageInfo | None:
        """Describe an image, or return None if there is none of that name."""

    def run(self, reference: str, run: Run) -> Outcome:
        """The status is 127 if the image lacks the command, and 126 if it cannot be run."""

    def native_platform(self) -> str:
        """Name the platform whose images it runs without emulation."""

    def has_gpu(self) -> bool:
        """Tell whether this can give a container a GPU."""


class Engine(Sandbox, Protocol):
    """Docker or Podman."""

    name: str
    """docker or podman."""
    reads_zstd: bool

    def load(self, store: Store, image: Image, tag: str, unpacked: Unpacked | None = None) -> None:
        """Import `image` as `tag`, sending only the layers that the engine lacks.

        The embedded Podman takes their files from `unpacked`.
        When this, `build` or `tag` moves a tag under localhost/imgbuild, and so leaves an image with no name
        and no container, that image is removed.
        """

    def export(self, reference: str, store: Store) -> Image:
        """Copy an image into `store` with its ID intact, keeping only layers whose diff ID it lacks."""

    def pull(self, reference: str, insecure: Collection[str] = (), known: Image | None = None) -> None:
        """`insecure` are the registries that the user allows without TLS. Docker has a list of its own.

        `known` is the image, if the caller has read its manifest.
        """

    def tag(self, reference: str, tag: str) -> None: ...

    def remove(self, reference: str) -> None:
        """Drop a tag or an image. One that does not exist is no error."""

    def build(self, build: Build) -> None:
        """Build a context.

        Raise StepFailed if the Dockerfile is at fault, and otherwise SurroundingsError.
        """

    def remove_work(self, work: Work) -> None:
        """Remove the containers and the half-built images that bear these names."""

    def attach(self, reference: str, command: Sequence[str], *, gpu: bool, options: RunOptions) -> int:
        """Run with this process's standard streams and the image's entrypoint; return the exit status."""
