"""What a part of an image is, and what it may ask of a build."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from imgbuild.files import Json
from imgbuild.lock.model import CondaPackage, Wheel
from imgbuild.oci.model import Image, Layer
from imgbuild.recipe.folders import Files
from imgbuild.recipe.placement import Member
from imgbuild.recipe.sources import SourceBuild


class Step(NamedTuple):
    history: str
    layer: Layer


@dataclass
class Draft:
    """An image while its parts are being added."""

    start: Image | None = None
    """The base, and then the os stage."""
    steps: list[Step] = field(default_factory=list)
    config: Json | None = None
    """The engine's, where a fork's template may have changed it."""

    def add(self, history: str, layers: Iterable[Layer]) -> None:
        self.steps += [Step(history, layer) for layer in layers]


class Job(Protocol):
    """A build, as its parts see it. Each method takes its result from the cache, or else makes it."""

    def fetch_wheels(self, wheels: Sequence[Wheel]) -> None:
        """Turn the wheels into layers, and check what their binaries need."""

    def fetch_archives(self, builds: Sequence[SourceBuild]) -> None:
        """Fetch the sources whose wheels are not in the cache."""

    def equip_builders(self, builds: Sequence[SourceBuild]) -> None:
        """Get all else that building those needs from the network."""

    def built_wheels(self, builds: Sequence[SourceBuild]) -> list[Wheel]:
        """Build wheels, turn them into layers, and check what their binaries need."""

    def base(self) -> Image: ...

    def conda(self, role: str, packages: Sequence[CondaPackage]) -> Layer: ...

    def stage(self, name: str, title: str, below: Draft) -> Image:
        """Have the engine run the Dockerfile lines of the part with that name."""

    def compile_bytecode(self, wheels: Sequence[Wheel], below: Draft) -> None: ...

    def wheel_layers(self, wheel: Wheel) -> Iterator[Layer]:
        """Yield the wheel's layer, then that of its bytecode if it has any."""

    def merged(self, members: Sequence[Layer]) -> Layer: ...

    def script(self, title: str, files: Files, arguments: Sequence[str], below: Draft) -> Layer:
        """Run a Python script that writes a layer, to the file that is named after its arguments."""

    def preparation(self, files: Files, arguments: Sequence[str], below: Draft) -> tuple[list[Layer], Json]:
        """Run such a script, and return its layer unless that is empty, and the JSON that it prints."""

    def copy(self, members: Sequence[Member], below: Draft) -> Layer: ...

    def steps(self, name: str, below: Draft) -> tuple[list[Layer], Json]:
        """Run that part's Dockerfile lines on the whole image, and return their layers and the config."""

    def dockerfile(self, name: str) -> str:
        """Return that part's rendered lines."""


class Part:
    """A piece of an image. Its Dockerfile lines are the block `part_NAME` of the stock template."""

    name: str
    downloads = False
    """Whether `add_to` may need the network, so that `imgbuild fetch` must call it."""

    def variables(self) -> dict[str, object]:
        """Return what its block needs."""
        return {}

    def context_files(self) -> Files:
        """Return the files that its Dockerfile lines read."""
        return {}

    def carried_files(self) -> Files:
        """Return more of them, which take work to get and which `imgbuild build` does without."""
        return {}

    def fetch(self, job: Job) -> None:
        """Fetch and check what must be right before the engine builds anything."""

    def add_to(self, draft: Draft, job: Job) -> None:
        """Add its layers, as `imgbuild build` makes them."""
