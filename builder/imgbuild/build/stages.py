"""The parts of the Dockerfile that only an engine can run, each on the least that it needs."""

import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

from imgbuild import progress
from imgbuild.base import SOURCE_LABEL, base_image
from imgbuild.base.official import check_support
from imgbuild.build.conda import cached_conda_layer, conda_layer
from imgbuild.build.config import age_in_days, created_at, dated, stacked, without_label
from imgbuild.build.leaks import Leak, refuse_leaks
from imgbuild.build.secrets import Secrets, build_secrets
from imgbuild.engine import Build, Engine
from imgbuild.engine.jobs import load_checked, loaded
from imgbuild.engine.model import Work
from imgbuild.engine.temporary import temporary_build
from imgbuild.errors import SurroundingsError
from imgbuild.oci import Image, Store
from imgbuild.render import Context, Recipe
from imgbuild.render.folders import Entry, entries_digest, read_entries, write_files
from imgbuild.scratch import scratch_dir

_OLD_AFTER_DAYS = 30
_OS_TOOLS = "tools/os/"
# The SHA-256 of each earlier build.sh that gives the same stages. An offline cache may hold only those.
_EQUIVALENT_SCRIPTS = ("edb458cf2c1da124995c8eb931948d376203f9aa6a11b7274f916c318514238f",)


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
    return _recall(job, base, "os", newer_than or 0)


def packages_image(job: Job, os_stage: Image) -> Image:
    """The extra OS packages, installed on the os stage alone.

    They touch none of the stack's files, so their layer fits on top of any stack, and outlives changes to it.
    """
    if not job.recipe.packages:
        return os_stage
    return _cached_section(job, os_stage, "packages", f"Installing {', '.join(job.recipe.packages)}")


def steps_image(job: Job, wired: Image, os_stage: Image) -> Image:
    with progress.step("Running the spec's own steps"):
        return _build_section(job, wired, "steps", os_stage)


def cached_base(job: Job) -> Image:
    """The base that `os_image` has put in the cache."""
    return base_image(job.recipe.lock.base, job.recipe.platform, job.store, job.engine, offline=True)


def _base_with_python(job: Job, *, offline: bool) -> Image:
    recipe = job.recipe
    base = base_image(recipe.lock.base, recipe.platform, job.store, job.engine, offline=offline)
    if "python" not in recipe.conda:
        return base
    python = conda_layer(job.store, recipe, "python", offline=offline)
    return stacked(job.store, base, [(f"Python {recipe.stack.python} from conda-forge", python)])


def _stage_tags(job: Job, parent: Image, section: str) -> list[str]:
    """The stage's tag, then those that it has in caches from earlier releases."""
    inputs = {"text": job.context.sections[section].encode(), "parent": parent.id.encode()}
    entries = read_entries({**job.context.under(_OS_TOOLS), **inputs})
    earlier = ({**entries, f"{_OS_TOOLS}build.sh": Entry(0, digest)} for digest in _EQUIVALENT_SCRIPTS)
    return [f"stage/{section}/{entries_digest(each)}" for each in (entries, *earlier)]


def _recall(job: Job, parent: Image, section: str, newer_than: int) -> Image | None:
    cached = next(filter(None, map(job.store.get, _stage_tags(job, parent, section))), None)
    if cached is None or created_at(cached.settings) < newer_than:
        return None
    if not job.store.read_note(f"searched {cached.id}"):
        try:
            _refuse_leaks(job, cached, parent, None)
        except Leak:
            return None
    return cached


def _cached_section(job: Job, parent: Image, section: str, title: str, newer_than: int = 0) -> Image:
    image = _recall(job, parent, section, newer_than) or _new_section(job, parent, section, title)
    job.store.write_note(f"searched {image.id}", image.config, {})
    return image


def _new_section(job: Job, parent: Image, section: str, title: str) -> Image:
    if job.offline and job.recipe.lock.base.apt:
        raise SurroundingsError(
            f"the OS packages for {job.recipe.spec.name} are not in the cache",
            f"Run `imgbuild fetch {job.recipe.spec.name}` with the network first.",
        )
    check_support(job.recipe.lock.base)
    with progress.step(title):
        image = _build_section(job, parent, section, None)
    # Engines date an image by SOURCE_DATE_EPOCH, but this date must tell the packages' age.
    image = dated(job.store, image, int(time.time()))
    job.store.tag(_stage_tags(job, parent, section)[0], image)
    return image


def _build_section(job: Job, parent: Image, section: str, os_stage: Image | None) -> Image:
    """Have the engine run one section on `parent`. `os_stage` is given for the spec's own steps."""
    work = job.held.enter_context(temporary_build(job.engine))
    load_checked(job.engine, job.store, parent, work.start)
    dockerfile = f"FROM {work.start}\nLABEL {Work.LABEL}={work.name}\n{job.context.sections[section]}"
    tools = job.context.under(_OS_TOOLS, "tools/image/")
    secrets = _secrets(job, parent)
    # A snapshot of the copied files is already laid out as a context.
    snapshot = job.recipe.snapshot
    with nullcontext(snapshot) if snapshot else scratch_dir() as folder, secrets.files() as files:
        write_files({**tools, "Dockerfile": dockerfile.encode()}, folder)
        # The store is the cache. The engine's own would serve stale OS packages, and pin gigabytes.
        build = Build(
            folder, work.tag, job.recipe.platform, secrets=files, network=not job.offline, cache=False
        )
        job.engine.build(replace(build, confidential=bool(secrets.logins)))
    image = job.engine.export(work.tag, job.store)
    _refuse_leaks(job, image, parent, os_stage)
    return without_label(job.store, image, Work.LABEL)


def _refuse_leaks(job: Job, image: Image, parent: Image, os_stage: Image | None) -> None:
    # With no template, a stage is nothing but the OS's own files.
    os_files = os_stage or (parent if job.recipe.spec.template else image)
    refuse_leaks(job.store, image, parent, os_files, _secrets(job, parent).logins)


def _secrets(job: Job, parent: Image) -> Secrets:
    return build_secrets(job.recipe, bootstrapped=parent.labels.get(SOURCE_LABEL) == "bootstrap")
