"""From a spec to a probed image."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

from imgbuild.build.built import note_built
from imgbuild.build.provenance import note_provenance
from imgbuild.build.unchanged import CacheSource, borrow, take_receipts, unchanged_release
from imgbuild.context import Context
from imgbuild.engine.jobs import load_checked
from imgbuild.engine.model import Engine, Sandbox
from imgbuild.errors import BadInput, ImgbuildError, Refused
from imgbuild.host import progress
from imgbuild.host.cache import cache_in_use
from imgbuild.image.assembler import DOWNLOADING, fetch_and_add
from imgbuild.image.assembly import make_image
from imgbuild.image.recipe import Recipe, choose_platform
from imgbuild.image.remote_cache import Releases, RemoteCache
from imgbuild.image.root_folder import RootFolder, podman_aside
from imgbuild.image.stacking import source_date_epoch
from imgbuild.image.workspace import Workspace
from imgbuild.lock import Lock
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import DamagedLayer
from imgbuild.oci.unpacked import Unpacked
from imgbuild.probe.gate import reusable_receipt
from imgbuild.probe.images import probe_image
from imgbuild.probe.model import ProbeOptions, Receipt
from imgbuild.solve.update import ensure_lock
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
    load: bool | None = None
    """Whether the image goes into the engine. With None it does, unless it is the one in `cache_from`."""
    cache_from: CacheSource | None = None
    on_layer: Callable[[Layer], None] = lambda layer: None
    """See `Workspace.on_layer`."""


@dataclass(frozen=True)
class Built:
    recipe: Recipe
    image: Image
    receipt: Receipt | None
    """None if probing was turned off. A failed probe is a receipt, not an exception."""
    loaded: bool = True
    """Whether the engine has it."""
    published: str | None = None
    """Where `cache_from` has this very image, if it does."""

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
            "loaded": self.loaded,
            "published": self.published,
            **(self.receipt.to_json() if self.receipt else unprobed),
        }


def build_image(spec: Spec, engine: Engine | Context, options: Options | None = None) -> Built:
    """Lock if needed, build, tag the image in the cache and in the engine, and probe it.

    Given a Context, an image that is up to date needs no engine unless it must be probed.
    """
    options = options or Options()
    context = Context.of(engine, offline=options.offline)
    with ExitStack() as probing:
        with _workspace(spec, context, options, probing) as work:
            if unchanged := _unchanged(work, options):
                return unchanged
            try:
                outcome = _build(work, options, probing)
            except DamagedLayer as error:
                progress.warn(f"{error.message}; making it again")
                outcome = _build(replace(work, made={}), options, probing)
        built, site = outcome
        if site is None:
            return built
        return replace(built, receipt=probe_image(*site, name=built.recipe.tag, options=options.probing))


def build_trial(spec: Spec, lock: Lock, context: Context, options: Options) -> Built:
    """Build and probe with a lock that is not on disk, and move no tag."""
    with ExitStack() as held, _workspace(spec, context, options, held, lock) as work:
        image = make_image(work)
        receipt = probe_image(*work.sandbox(image), name=spec.name, options=options.probing)
        return Built(work.recipe, image, receipt)


def build_images(
    specs: Sequence[Spec], context: Context, options: Options
) -> dict[str, Built | ImgbuildError]:
    """Build each spec in turn, carrying on past a failure."""
    specs = one_for_each_name(specs)
    outcomes: dict[str, Built | ImgbuildError] = {}
    for number, spec in enumerate(specs, 1):
        progress.say(f"[{number}/{len(specs)}] {spec.name}")
        try:
            outcomes[spec.name] = build_image(spec, context, options)
        except ImgbuildError as error:
            progress.say(f"error: {error}")
            outcomes[spec.name] = error
    return outcomes


def fetch_inputs(spec: Spec, context: Context, options: Options) -> Recipe:
    """Put all that an offline build needs into the cache. The engine installs the OS packages."""
    with ExitStack() as held, _workspace(spec, context, options, held) as work:
        # A parent's steps must have run before OS packages can be installed on top of them.
        make_image(work) if work.parent else fetch_and_add(work, DOWNLOADING)
    return work.recipe


@contextmanager
def _workspace(
    spec: Spec, context: Context, options: Options, outer: ExitStack, lock: Lock | None = None
) -> Iterator[Workspace]:
    """`outer` gets what must last through the probes."""
    if options.offline and options.cache_from:
        raise BadInput("--cache-from needs the network, which --offline forbids", "Pass one of the two.")
    epoch, platform = source_date_epoch(), choose_platform(spec, options.platform)
    lock = lock or ensure_lock(spec, locked=options.locked, offline=options.offline, context=context)
    recipe, store, remote, root = Recipe(spec, lock, platform), context.store, None, None
    if source := options.cache_from:
        repository = outer.enter_context(context.repository(source.reference))
        remote = RemoteCache(store, Releases(repository, spec, platform, source.objection))
    gpus = options.probing.devices != ()
    if options.load is False and not spec.runs_steps:
        root = RootFolder(context, outer, gpus=gpus)

    @cache
    def aside() -> Engine | None:
        # A template may name images that only the user's engine has.
        is_wanted = options.load is False and spec.runs_steps and not spec.template
        return podman_aside(context, gpus=gpus, builds=True) if is_wanted else None

    with cache_in_use(), ExitStack() as held:
        newer_than = options.started if options.refresh_os else 0
        yield Workspace(
            recipe, context, held, newer_than, epoch, remote, root, options.on_layer, Unpacked(held), aside
        )


def _unchanged(work: Workspace, options: Options) -> Built | None:
    """Answer with the published image, if that needs none of its layers."""
    store, tag = work.store, work.recipe.tag
    release = None if options.load else unchanged_release(work)
    if not (release and work.remote and options.cache_from):
        return None
    image, repository = release.image, work.remote.releases.repository
    if (last := store.get(tag)) and last.id == image.id:
        return None
    take_receipts(options.cache_from, repository, image)
    receipt = _reusable_receipt(work, image, options)
    if options.probe and not receipt:
        return None
    _tag(work, borrow(store, repository, release), is_loaded=False)
    progress.say(f"{work.recipe.spec.name} is up to date: nothing has changed since {release.reference}.")
    return Built(work.recipe, image, receipt, loaded=False, published=str(release.reference))


def _build(work: Workspace, options: Options, probing: ExitStack) -> tuple[Built, tuple[Sandbox, str] | None]:
    """Make the image, load it if there is an engine, and tag it. Also return where to probe it, if need be.

    The cache's tag moves last, since unpacking is what finds a damaged layer.
    """
    store, tag = work.store, work.recipe.tag
    last, image = store.get(tag), make_image(work)
    if last and last.id == image.id:
        progress.say(f"{work.recipe.spec.name} is up to date.")
    release = (
        next(work.remote.releases.own(lambda it: it.image.id == image.id), None) if work.remote else None
    )
    if release and work.remote and options.cache_from:
        progress.say(f"This is the image that is published as {release.reference}.")
        take_receipts(options.cache_from, work.remote.releases.repository, release.image)
    engine = work.context.engine_if_present()
    receipt, site = _reusable_receipt(work, image, options), None
    if options.probe and not receipt:
        # A name of this build's own, since another build may move the image's tag at any moment.
        site = replace(work, held=probing).sandbox(image)
        engine = work.context.found_engine
    is_loaded = engine is not None and options.load is not False
    if engine and is_loaded:
        load_checked(engine, store, image, tag, work.trees)
    _tag(work, image, is_loaded=is_loaded)
    source = options.cache_from.reference.name if options.cache_from else None
    note_provenance(store, work.recipe.spec, image, {"refreshOs": options.refresh_os, "cacheFrom": source})
    return Built(work.recipe, image, receipt, is_loaded, str(release.reference) if release else None), site


def _reusable_receipt(work: Workspace, image: Image, options: Options) -> Receipt | None:
    if not options.probe:
        return None
    return reusable_receipt(image.id, work.context.engine_if_present(), options.probing.devices)


def _tag(work: Workspace, image: Image, *, is_loaded: bool) -> None:
    engine = None if is_loaded else work.context.engine_if_present()
    in_engine = engine.inspect(work.recipe.tag) if engine else None
    note_built(work.store, work.recipe.spec, image, is_loaded, in_engine.id if in_engine else None)
    work.store.tag(work.recipe.tag, image)
