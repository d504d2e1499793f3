"""What the steps of one build share."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from imgbuild.context import Context
from imgbuild.engine.jobs import loaded
from imgbuild.engine.model import Engine, Sandbox
from imgbuild.engine.podman import Podman
from imgbuild.host.files import Json
from imgbuild.image.builders import SourceBuild
from imgbuild.image.recipe import Recipe
from imgbuild.image.remote_cache import RemoteCache
from imgbuild.image.render import Rendered, render
from imgbuild.image.root_folder import RootFolder
from imgbuild.image.stacking import Step, created_at, stacked, without_repeats
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import Store
from imgbuild.oci.unpacked import Unpacked


@dataclass(frozen=True)
class Draft:
    """An image while its parts are being added."""

    start: Image
    """The base, and then the os stage."""
    steps: list[Step] = field(default_factory=list)

    def add(self, history: str, *layers: Layer) -> None:
        self.steps.extend(Step(history, layer) for layer in layers)


@dataclass(frozen=True)
class Workspace:
    recipe: Recipe
    context: Context
    held: ExitStack
    """Temporary tags, kept to the end because the engine drops their layers with them."""
    os_newer_than: float = 0
    epoch: int | None = None
    """SOURCE_DATE_EPOCH."""
    remote: RemoteCache | None = None
    root: RootFolder | None = None
    """Set if the image is to be kept out of the engine."""
    on_layer: Callable[[Layer], None] = lambda layer: None
    """Is told, on any thread and perhaps twice, of each finished layer that holds no copied file."""
    trees: Unpacked | None = None
    """For the embedded Podman, if that turns out to be the engine."""
    aside: Callable[[], Engine | None] = lambda: None
    """Gives the engine to work in, if the image has steps and is to be kept out of the user's."""
    made: dict[str, tuple[list[Layer], Json]] = field(default_factory=dict)
    """What this build's steps have written, by its key, so that a second pass repeats none."""

    @cached_property
    def rendered(self) -> Rendered:
        return render(self.recipe)

    @property
    def store(self) -> Store:
        return self.context.store

    @property
    def engine(self) -> Engine:
        return self.aside() or self.context.engine

    def for_builder(self, build: SourceBuild) -> "Workspace":
        """Return the workspace of the image that a source is built in. Its os stage is this one's."""
        steps: dict[str, Any] = dict.fromkeys(("setup", "setup_files", "copy", "run", "probe_files"), ())
        spec = replace(
            build.owner, apt=build.spec.apt, parent=None, published=None, user=None, healthcheck=None, **steps
        )
        return replace(
            self,
            recipe=Recipe(spec, build.lock, build.platform, builds=build),
            root=None,
            on_layer=lambda layer: None,
        )

    @cached_property
    def parent(self) -> "Workspace | None":
        """The workspace of the local parent, if this image is built on that one."""
        return replace(self, recipe=self.recipe.parent) if self.recipe.parent else None

    @property
    def unpacked(self) -> Unpacked | None:
        """Where splicing should leave a layer's files, if anything will take them from there."""
        if self.root and self.root.unpacked:
            return self.root.unpacked
        engine = self.aside() or self.context.found_engine
        return self.trees if isinstance(engine, Podman) and engine.embedded else None

    def sandbox(self, image: Image) -> tuple[Sandbox, str]:
        """Return what can run an image until the next call, and its name there."""
        if self.root and (shown := self.root.showing(image)):
            return shown, image.id
        return self.engine, self.load(image)

    def load(self, image: Image) -> str:
        """Put an image into the engine until the build ends, and return its temporary tag."""
        return self.held.enter_context(loaded(self.engine, self.store, image, self.trees))

    def stacked(self, draft: Draft) -> Image:
        return stacked(self.store, draft.start, draft.steps) if draft.steps else draft.start

    def image_of(self, draft: Draft) -> Image:
        """Return the draft with the layers that the finished image will start with."""
        return without_repeats(self.store, self.stacked(draft))

    def created(self, draft: Draft) -> int:
        return created_at(draft.start.settings) if self.epoch is None else self.epoch

    def file_time(self, draft: Draft) -> int:
        """Return the time to which files are clamped that are written after the os stage."""
        return min(self.created(draft), created_at(draft.start.settings))
