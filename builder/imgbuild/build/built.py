"""Finds a spec's built image, whether imgbuild made it or `docker build` did."""

from collections.abc import Callable, Sequence
from pathlib import Path

from imgbuild import progress
from imgbuild.engine import Engine
from imgbuild.engine.jobs import load_checked
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.oci import Image, Store, cache_in_use, export_layout
from imgbuild.render import image_tag
from imgbuild.render.model import choose_platform
from imgbuild.spec.model import Spec


class NotBuilt(BadInput):
    def __init__(self, spec: Spec) -> None:
        super().__init__(f"{spec.name} has not been built", f"Run `imgbuild build {spec.name}` first.")


def built_image(spec: Spec, get_engine: Callable[[], Engine], platform: str | None = None) -> Image:
    """The image in the cache. The engine's wins if they differ, since that is the one that `probe` sees."""
    tag = image_tag(spec.name, choose_platform(spec, platform))
    store = Store()
    image = store.get(tag)
    try:
        engine = get_engine()
        found = engine.inspect(tag)
    except SurroundingsError:
        if image is None:
            raise
        return image
    if found and (image is None or image.id != found.id):
        with cache_in_use(), progress.step(f"Reading {tag} from {engine.describe()}"):
            image = engine.export(found.handle, store)
            store.tag(tag, image)
    if image is None:
        raise NotBuilt(spec)
    return image


def runnable_image(spec: Spec, engine: Engine, platform: str | None = None) -> str:
    """The image's tag in `engine`, which gets it from the cache if it lacks it."""
    tag = image_tag(spec.name, choose_platform(spec, platform))
    if engine.inspect(tag) is None:
        store = Store()
        with cache_in_use():
            image = store.get(tag)
            if image is None:
                raise NotBuilt(spec)
            load_checked(engine, store, image, tag)
    return tag


def run_image(spec: Spec, engine: Engine, command: Sequence[str], platform: str | None = None) -> int:
    """Run `command` on this process's streams, with the GPU if there is one; return its exit status."""
    return engine.attach(runnable_image(spec, engine, platform), command, gpu=engine.has_gpu())


def export_image(
    spec: Spec, get_engine: Callable[[], Engine], folder: Path, platform: str | None = None
) -> Image:
    with cache_in_use():
        image = built_image(spec, get_engine, platform)
        export_layout(Store(), image, image_tag(spec.name, image.platform), folder)
    return image


def drop_image(name: str, engine: Engine) -> None:
    """Untag a built image everywhere, so that the engine and `prune` may free its layers."""
    store = Store()
    tags = {image_tag(name), *(tag for tag in store.tags() if tag.startswith(image_tag(name)))}
    if not (tags & store.tags().keys() or engine.inspect(image_tag(name))):
        raise BadInput(f"there is no built image called {name}", "`imgbuild list` shows the names.")
    for tag in tags:
        engine.remove(tag)
        store.untag(tag)
