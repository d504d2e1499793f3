"""From a spec to a probed image."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import imgbuild
from imgbuild import probe, progress
from imgbuild.build.assemble import Parts, assemble
from imgbuild.build.built import note_built
from imgbuild.build.conda import conda_layer
from imgbuild.build.config import source_date_epoch
from imgbuild.build.head_start import HeadStart
from imgbuild.build.repeats import without_repeats
from imgbuild.build.stages import Job, cached_base, cached_os_image, os_image, packages_image
from imgbuild.build.wheels import check_room, wheel_layers
from imgbuild.engine import Engine
from imgbuild.engine.jobs import DamagedLayer, load_checked, loaded
from imgbuild.errors import ImgbuildError, Refused
from imgbuild.layers.pruning import keep_with
from imgbuild.oci import Image, Store, cache_in_use
from imgbuild.render import Recipe, render
from imgbuild.render.copies import copied_files
from imgbuild.render.folders import entries_digest, read_entries, write_files
from imgbuild.render.model import choose_platform
from imgbuild.scratch import scratch_dir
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


def build_image(spec: Spec, engine: Engine, options: Options | None = None) -> Built:
    """Lock if needed, build, tag the image in `engine` and in the cache, and probe it."""
    options = options or Options()
    epoch = source_date_epoch()
    with ExitStack() as probing:
        with _job(spec, engine, options) as job:
            try:
                image = _build(job, options, epoch)
            except DamagedLayer as error:
                progress.warn(f"{error.message}; making it again")
                image = _build(job, options, epoch)
            receipt = probe.reusable_receipt(image.id, engine) if options.probe else None
            if receipt or not options.probe:
                return Built(job.recipe, image, receipt)
            # Another build may move the image's own tag at any moment.
            reference = probing.enter_context(loaded(engine, job.store, image))
        return Built(job.recipe, image, probe.probe_image(engine, reference, name=job.recipe.tag))


def build_images(
    specs: Sequence[Spec], engine: Engine, options: Options | None = None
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


def fetch_inputs(spec: Spec, engine: Engine, options: Options | None = None) -> Recipe:
    """Put all that an offline build needs into the cache. The engine installs the OS packages."""
    options = options or Options()
    with _job(spec, engine, options) as job:
        _parts(job, options)
    return job.recipe


@contextmanager
def _job(spec: Spec, engine: Engine, options: Options) -> Iterator[Job]:
    platform = choose_platform(spec, options.platform)
    recipe = Recipe(spec, ensure_lock(spec, locked=options.locked, offline=options.offline), platform)
    with cache_in_use(), ExitStack() as held:
        yield Job(recipe, render(recipe), Store(), engine, options.offline, held)


def _build(job: Job, options: Options, epoch: int | None) -> Image:
    # The engine builds nothing, not even the os stage, before the wheels' binaries have been checked.
    os_stage = cached_os_image(job, options.os_newer_than)
    head_start = HeadStart(job, without_repeats(job.store, os_stage)) if os_stage else None
    parts = _parts(job, options, head_start)
    return _image(job, parts, epoch, head_start or HeadStart(job, parts.os))


def _parts(job: Job, options: Options, head_start: HeadStart | None = None) -> Parts:
    recipe, store = job.recipe, job.store
    check_room(store, recipe.stack.wheels, job.engine)
    wheels = wheel_layers(store, recipe, offline=job.offline, meanwhile=head_start)
    conda = {role: conda_layer(store, recipe, role, offline=job.offline) for role in recipe.conda}
    os_stage = os_image(job, options.os_newer_than)
    packages = packages_image(job, os_stage)
    cached = [blob for image in (cached_base(job), os_stage, packages) for blob in image.blobs]
    cached += [layer.blob for layer in (*wheels.values(), *conda.values())]
    added = packages.layers[len(os_stage.layers) :]
    return Parts(without_repeats(store, os_stage), wheels, conda.get("nvcc"), added, tuple(cached))


def _image(job: Job, parts: Parts, epoch: int | None, head_start: HeadStart) -> Image:
    store, tag = job.store, job.recipe.tag
    image, note = store.get(tag), store.read_note(_key(job, parts, epoch))
    if image and note and note["id"] == image.id:
        progress.say(f"{job.recipe.spec.name} is up to date.")
    else:
        job = _with_snapshot(job)
        image = assemble(job, parts, epoch, head_start)
        # Held under a name of this build's own, lest a build that moves the tag next remove it.
        job.load(image)
        store.write_note(_key(job, parts, epoch), image.manifest, {"id": image.id})
    load_checked(job.engine, store, image, tag)
    keep_with(store, image, parts.cached)
    note_built(store, job.recipe.spec, image)
    store.tag(tag, image)
    return image


def _with_snapshot(job: Job) -> Job:
    """The job on a private copy of the copied files, so that its record and key are of the image's bytes."""
    if not job.recipe.spec.copy:
        return job
    folder = job.held.enter_context(scratch_dir())
    write_files(copied_files(job.recipe.spec), folder)
    recipe = replace(job.recipe, snapshot=folder)
    return replace(job, recipe=recipe, context=render(recipe))


def _key(job: Job, parts: Parts, epoch: int | None) -> str:
    rendered = {name: content for name, content in job.context.files.items() if not name.startswith("copy/")}
    inputs = [imgbuild.__version__, epoch, parts.os.id, *(layer.diff_id for layer in parts.packages)]
    return f"build {entries_digest(read_entries(rendered) | job.recipe.copied)} {inputs}"
