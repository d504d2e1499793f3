"""The parts of the Dockerfile that only an engine can run, each on the least that it needs."""

import time
from contextlib import ExitStack
from dataclasses import dataclass

from imgbuild import progress
from imgbuild.base import SOURCE_LABEL, base_image
from imgbuild.build.conda import cached_conda_layer, conda_layer
from imgbuild.build.config import age_in_days, created_at, dated, stacked
from imgbuild.build.secrets import build_secrets
from imgbuild.engine import Build, Engine
from imgbuild.engine.jobs import loaded
from imgbuild.engine.temporary import temporary_tag
from imgbuild.errors import SurroundingsError
from imgbuild.files import scratch_dir
from imgbuild.oci import Image, Store
from imgbuild.render import Context, Recipe, files_digest, write_context
from imgbuild.render.folders import Files

_OLD_AFTER_DAYS = 30
_OS_TOOLS = "tools/os/"


@dataclass(frozen=True)
class Job:
    """All that the steps of one build share."""

    recipe: Recipe
    context: Context
    store: Store
    engine: Engine
    offline: bool
    held: ExitStack
    """Temporary tags, kept to the end because the engine drops their layers with them."""

    def load(self, image: Image) -> str:
        return self.held.enter_context(loaded(self.engine, self.store, image))


def os_image(job: Job, newer_than: int | None) -> Image:
    """The cached os stage; or, if that was made before `newer_than`, a new one."""
    base = _base_with_python(job, offline=job.offline)
    image = _cached_section(job, base, "os", "Building the os stage", newer_than or 0)
    if (days := age_in_days(image)) > _OLD_AFTER_DAYS:
        progress.say(
            f"The os stage is {days} days old. `build --refresh-os` takes the current security updates."
        )
    return image


def cached_os_image(job: Job, newer_than: int | None) -> Image | None:
    """What `os_image` would return, or None if that needs the network or the engine."""
    if "python" in job.recipe.conda and not cached_conda_layer(job.store, job.recipe, "python"):
        return None
    try:
        base = _base_with_python(job, offline=True)
    except SurroundingsError:
        return None
    return _recall(job, _stage_tag(job, base, "os"), newer_than or 0)


def packages_image(job: Job, os_stage: Image) -> Image:
    """The extra OS packages, installed on the os stage alone.

    They touch none of the stack's files, so their layer fits on top of any stack, and outlives changes to it.
    """
    if not job.recipe.packages:
        return os_stage
    return _cached_section(job, os_stage, "packages", f"Installing {', '.join(job.recipe.packages)}")


def steps_image(job: Job, wired: Image) -> Image:
    with progress.step("Running the spec's own steps"):
        return _build_section(job, wired, "steps", job.context.under(_OS_TOOLS, "tools/image/", "copy/"))


def _base_with_python(job: Job, *, offline: bool) -> Image:
    recipe = job.recipe
    base = base_image(recipe.lock.base, recipe.platform, job.store, job.engine, offline=offline)
    if "python" not in recipe.conda:
        return base
    python = conda_layer(job.store, recipe, "python", offline=offline)
    return stacked(job.store, base, [(f"Python {recipe.stack.python} from conda-forge", python)])


def _stage_tag(job: Job, parent: Image, section: str) -> str:
    inputs = {"text": job.context.sections[section].encode(), "parent": parent.id.encode()}
    return f"stage/{section}/{files_digest({**job.context.under(_OS_TOOLS), **inputs})}"


def _recall(job: Job, tag: str, newer_than: int) -> Image | None:
    cached = job.store.get(tag)
    return cached if cached and created_at(cached.settings) >= newer_than else None


def _cached_section(job: Job, parent: Image, section: str, title: str, newer_than: int = 0) -> Image:
    tag = _stage_tag(job, parent, section)
    if cached := _recall(job, tag, newer_than):
        return cached
    if job.offline and job.recipe.lock.base.apt:
        raise SurroundingsError(
            f"the OS packages for {job.recipe.spec.name} are not in the cache",
            f"Run `imgbuild fetch {job.recipe.spec.name}` with the network first.",
        )
    with progress.step(title):
        image = _build_section(job, parent, section, job.context.under(_OS_TOOLS))
    # Engines date an image by SOURCE_DATE_EPOCH, but this date must tell the packages' age.
    image = dated(job.store, image, int(time.time()))
    job.store.tag(tag, image)
    return image


def _build_section(job: Job, parent: Image, section: str, files: Files) -> Image:
    bootstrapped = parent.labels.get(SOURCE_LABEL) == "bootstrap"
    start = job.load(parent)
    tag = job.held.enter_context(temporary_tag(job.engine))
    with (
        scratch_dir() as folder,
        build_secrets(job.recipe, bootstrapped=bootstrapped) as secrets,
    ):
        write_context(
            {**files, "Dockerfile": f"FROM {start}\n{job.context.sections[section]}".encode()}, folder
        )
        # The store is the cache. The engine's own would serve stale OS packages, and pin gigabytes.
        job.engine.build(
            Build(folder, tag, job.recipe.platform, secrets=secrets, network=not job.offline, cache=False)
        )
        return job.engine.export(tag, job.store)
