"""From a spec to a probed image."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from imgbuild import probe, progress
from imgbuild.assembly.config import source_date_epoch
from imgbuild.assembly.image import make_image
from imgbuild.assembly.jobs import fetch_parts
from imgbuild.assembly.workspace import Workspace
from imgbuild.build.built import note_built
from imgbuild.cache.usage import cache_in_use
from imgbuild.engine import Engine
from imgbuild.engine.discovery import EngineSource
from imgbuild.engine.jobs import DamagedLayer, load_checked, loaded
from imgbuild.errors import ImgbuildError, Refused
from imgbuild.lock.model import Lock
from imgbuild.oci import Image, Store
from imgbuild.probe.options import ProbeOptions
from imgbuild.recipe.model import Recipe, choose_platform
from imgbuild.settings import read_settings
from imgbuild.solve import ensure_lock
from imgbuild.spec.loading import one_for_each_name
from imgbuild.spec.model import Spec


@dataclass(frozen=True)
class Options:
    locked: bool = False
    """Refuse a missing or stale lock, and do not write one."""
    offline: bool = False
    refresh_os: bool = False
    probe: bool = True
    platform: str | None = None
    started: float = field(default_factory=time.time)
    """Images built with one Options share one refreshed os stage: any made since then counts as fresh."""
    probing: ProbeOptions = field(default_factory=ProbeOptions)

    @property
    def os_newer_than(self) -> int | None:
        return int(self.started) if self.refresh_os else None


@dataclass(frozen=True)
class Built:
    recipe: Recipe
    image: Image
    receipt: probe.Receipt | None
    """None if probing was turned off. A failed probe is a receipt, not an exception."""

    @property
    def size(self) -> int:
        """Compressed: what a registry stores and a host downloads."""
        return sum(layer.blob.size for layer in self.image.layers)

    @property
    def exit_code(self) -> int:
        return Refused.exit_code if self.receipt and self.receipt.status == "failed" else 0

    def to_json(self) -> dict[str, object]:
        unprobed = {"status": "not-run", "gpu": "not-run", "checks": []}
        return {
            "name": self.recipe.spec.name,
            "image": self.recipe.tag,
            "image_id": self.image.id,
            "size": self.size,
            **(self.receipt.to_json() if self.receipt else unprobed),
        }


def build_image(spec: Spec, engine: Engine | EngineSource, options: Options | None = None) -> Built:
    """Lock if needed, build, tag the image in the cache and in the engine, and probe it.

    Given an EngineSource, an image that is up to date needs no engine unless it must be probed.
    """
    options = options or Options()
    with ExitStack() as probing:
        with _workspace(spec, engine, options) as work:
            try:
                image = _build_and_load(work, options.probe)
            except DamagedLayer as error:
                progress.warn(f"{error.message}; making it again")
                image = _build_and_load(work, options.probe)
            found, devices = work.engines.found, options.probing.devices
            receipt = probe.reusable_receipt(image.id, found, devices) if options.probe else None
            if receipt or not options.probe:
                return Built(work.recipe, image, receipt)
            # Another build may move the image's own tag at any moment.
            reference = probing.enter_context(loaded(work.engine, work.store, image))
        receipt = probe.probe_image(work.engine, reference, name=work.recipe.tag, options=options.probing)
        return Built(work.recipe, image, receipt)


def build_trial(spec: Spec, lock: Lock, engine: Engine | EngineSource, options: Options) -> Built:
    """Build and probe with a lock that is not on disk, and move no tag."""
    with _workspace(spec, engine, options, lock) as work:
        image = make_image(work)
        with loaded(work.engine, work.store, image) as reference:
            receipt = probe.probe_image(work.engine, reference, name=spec.name, options=options.probing)
            return Built(work.recipe, image, receipt)


def build_images(
    specs: Sequence[Spec], engine: Engine | EngineSource, options: Options | None = None
) -> dict[str, Built | ImgbuildError]:
    """Build each spec in turn, carrying on past a failure."""
    specs = one_for_each_name(specs)
    outcomes: dict[str, Built | ImgbuildError] = {}
    for number, spec in enumerate(specs, 1):
        progress.say(f"[{number}/{len(specs)}] {spec.name}")
        try:
            outcomes[spec.name] = build_image(spec, engine, options)
        except ImgbuildError as error:
            progress.say(f"error: {error}")
            outcomes[spec.name] = error
    return outcomes


def fetch_inputs(spec: Spec, engine: Engine | EngineSource, options: Options | None = None) -> Recipe:
    """Put all that an offline build needs into the cache. The engine installs the OS packages."""
    with _workspace(spec, engine, options or Options()) as work:
        fetch_parts(work)
    return work.recipe


@contextmanager
def _workspace(
    spec: Spec, engine: Engine | EngineSource, options: Options, lock: Lock | None = None
) -> Iterator[Workspace]:
    epoch, platform = source_date_epoch(), choose_platform(spec, options.platform)
    engines = engine if isinstance(engine, EngineSource) else EngineSource(engine=engine)
    lock = lock or ensure_lock(spec, locked=options.locked, offline=options.offline, engines=engines)
    recipe = Recipe(spec, lock, platform)
    with cache_in_use(), ExitStack() as held:
        newer_than = options.os_newer_than or 0
        yield Workspace(recipe, Store(), engines, held, read_settings(), options.offline, newer_than, epoch)


def _build_and_load(work: Workspace, will_probe: bool) -> Image:
    """Make the image, load it if there is an engine, and tag it.

    The cache's tag moves last, since an engine is what finds a damaged layer.
    """
    store, tag = work.store, work.recipe.tag
    last, image = store.get(tag), make_image(work)
    is_new = last is None or last.id != image.id
    if not is_new:
        progress.say(f"{work.recipe.spec.name} is up to date.")
    if engine := work.engines.if_present():
        if is_new and will_probe:
            # Held under a name of this build's own, lest a build that moves the tag next remove it.
            work.load(image)
        load_checked(engine, store, image, tag)
    note_built(store, work.recipe.spec, image)
    store.tag(tag, image)
    return image
