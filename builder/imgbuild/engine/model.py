"""What imgbuild asks of a container engine."""

import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import Protocol

from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.gpus import ALL, Devices
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.oci.model import Image, Layer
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


# What Docker's and Podman's descriptions of an image have in common.


_OWN = "localhost/imgbuild"


def handle_of(found: Json) -> str:
    return "sha256:" + str(found["Id"]).removeprefix("sha256:")


def is_image(found: Json | None, handle: str) -> bool:
    return found is not None and handle_of(found) == handle


def diff_ids_of(found: Json) -> tuple[str, ...]:
    return tuple(found["RootFS"].get("Layers") or ())


def platform_of(found: Json) -> str:
    return f"{found['Os']}/{found['Architecture']}"


def image_info(found: Json, image_id: str) -> ImageInfo:
    return ImageInfo(
        image_id, handle_of(found), platform_of(found), found["Config"] or {}, diff_ids_of(found)
    )


def check_reference(reference: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", reference) or ".." in reference.split("/"):
        raise BadInput(
            f"{reference!r} is not the name of an image", "Write it as REPOSITORY:TAG, or give its ID."
        )


def absent(reference: str) -> SurroundingsError:
    return SurroundingsError(f"the engine has no image {reference}", "Build or pull it first.")


def beyond_chains(image: Image, chains: Iterable[Sequence[str]]) -> Sequence[Layer]:
    """Return the layers after the longest prefix that `image` shares with one of these lists of diff IDs."""
    wanted = [layer.diff_id for layer in image.layers]
    matches = (map(operator.eq, wanted, chain) for chain in chains)
    shared = max((sum(takewhile(bool, match)) for match in matches), default=0)
    return image.layers[shared:]


def unpacking(
    engine: str, layers: Sequence[Layer], *, counted: bool
) -> AbstractContextManager[progress.Advance]:
    """Show the progress of a load, which is `counted` if the bytes pass through this process."""
    if not layers:
        return nullcontext(lambda _: None)
    size = sum(blob.size for blob in {layer.blob for layer in layers})
    what = f"{len(layers)} layer{'s' if len(layers) > 1 else ''} ({progress.format_size(size)})"
    return progress.step(f"Unpacking {what} in {engine}", size if counted else None)


def send_lacking(image: Image, lacking: Sequence[Layer], send: Callable[[Sequence[Layer]], None]) -> None:
    """Send those layers, and if that fails, all. Another process may have removed the others."""
    if len(lacking) < len(image.layers):
        try:
            return send(lacking)
        except SurroundingsError as error:
            progress.say(f"Trying again, since {error.message}")
    return send(image.layers)


@contextmanager
def replacing(tag: str, look: Callable[[str], Json | None], remove: Callable[[str], None]) -> Iterator[None]:
    """Drop the image that loses its last name when the block moves one of imgbuild's own tags.

    That comes last, so the new image has by then taken over the layers that the two share.
    """
    before = look(tag) if tag.startswith(_OWN) else None
    yield
    drop_replaced(tag, before, look, remove)


def drop_replaced(
    tag: str, before: Json | None, look: Callable[[str], Json | None], remove: Callable[[str], None]
) -> None:
    after = look(handle_of(before)) if before and tag.startswith(_OWN) else None
    if after and not after.get("RepoTags"):
        pinned = [name for name in after.get("RepoDigests") or () if not name.startswith((_OWN, "moby-"))]
        if not pinned:
            # The engine refuses while a container or another image needs it.
            with suppress(SurroundingsError):
                remove(handle_of(after))
