"""Has the engine run one part's Dockerfile lines, and keeps the os and packages stages in the cache."""

from contextlib import nullcontext
from dataclasses import replace

from imgbuild import progress
from imgbuild.assembly.config import as_built, has_docker_settings, stage_on
from imgbuild.assembly.leaks import Leak, refuse_leaks
from imgbuild.assembly.secrets import Secrets, build_secrets
from imgbuild.assembly.workspace import Workspace
from imgbuild.base.dates import checked_at, created_at, newest_package, note_checked
from imgbuild.base.official import check_support
from imgbuild.base.source import is_bootstrapped
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine import Build
from imgbuild.engine.jobs import load_checked
from imgbuild.engine.model import Work
from imgbuild.engine.temporary import temporary_build
from imgbuild.errors import SurroundingsError
from imgbuild.layers.splice import MTIME
from imgbuild.layers.tars import normalise_layer
from imgbuild.oci import Image
from imgbuild.recipe.folders import FileEntry, entries_digest, read_entries, write_files
from imgbuild.recipe.part import Step

_OS_TOOLS = "tools/os/"
# The SHA-256 of each earlier build.sh that gives the same stages. An offline cache may hold only those.
_EQUIVALENT_SCRIPTS = (
    "edb458cf2c1da124995c8eb931948d376203f9aa6a11b7274f916c318514238f",
    "c131875250d6de50909e70bd22f7297664d110a05c2bd767c013d3ef68c9e4b6",
)


def _stage_tags(work: Workspace, parent: Image, section: str) -> list[str]:
    """Return the stage's tag, then those that it has in caches from earlier releases."""
    inputs = {"text": work.context.sections[section].encode(), "parent": parent.id.encode()}
    if has_docker_settings(parent, work.context.sections[section]):
        # An earlier release's stage may lack them.
        inputs["format"] = b"docker"
    entries = read_entries({**work.context.under(_OS_TOOLS), **inputs})
    earlier = ({**entries, f"{_OS_TOOLS}build.sh": FileEntry(0, digest)} for digest in _EQUIVALENT_SCRIPTS)
    return [f"stage/{section}/{entries_digest(each)}" for each in (entries, *earlier)]


def stage_tag(work: Workspace, parent: Image, section: str) -> str:
    return _stage_tags(work, parent, section)[0]


def cached_stage(work: Workspace, parent: Image, section: str) -> Image | None:
    cached = next(filter(None, map(work.store.get, _stage_tags(work, parent, section))), None)
    if cached is None or checked_at(work.store, cached) < work.os_newer_than:
        return None
    # An earlier release did not search its stages for passwords.
    if not work.store.read_note(f"searched {cached.id}"):
        try:
            _refuse_leaks(work, cached, parent, None)
        except Leak:
            return None
        work.store.write_note(f"searched {cached.id}", cached.config, {})
    return cached


def build_stage(work: Workspace, parent: Image, section: str, title: str) -> Image:
    if work.offline and work.recipe.lock.base.apt:
        raise SurroundingsError(
            f"the OS packages for {work.recipe.spec.name} are not in the cache",
            f"Run `imgbuild fetch {work.recipe.spec.name}` with the network first.",
        )
    check_support(work.recipe.lock.base, work.settings)
    with progress.step(title):
        image = _reproducible(work, build_section(work, parent, section, None), parent, section)
    note_checked(work.store, image)
    work.store.tag(stage_tag(work, parent, section), image)
    work.store.write_note(f"searched {image.id}", image.config, {})
    return image


def _reproducible(work: Workspace, built: Image, parent: Image, section: str) -> Image:
    """Date a stage by its newest package, and clamp its files' times to that."""
    store, added = work.store, built.layers[len(parent.layers) :]
    epoch = max(MTIME, created_at(parent.settings), newest_package(store, added))
    steps: list[Step] = []
    for layer in added:
        below = [*parent.layers, *(step.layer for step in steps)]
        steps.append(Step(f"the {section} stage", normalise_layer(store, layer, epoch, below)))
    return stage_on(store, parent, steps, built.settings["config"], epoch)


def build_section(work: Workspace, parent: Image, section: str, os_stage: Image | None) -> Image:
    """Have the engine run one section on `parent`. `os_stage` is given for the spec's own steps."""
    names = work.held.enter_context(temporary_build(work.engine))
    load_checked(work.engine, work.store, parent, names.start)
    dockerfile = f"FROM {names.start}\nLABEL {Work.LABEL}={names.name}\n{work.context.sections[section]}"
    tools = work.context.under(_OS_TOOLS, "tools/image/")
    secrets = _secrets(work, parent)
    # A snapshot of the copied files is already laid out as a context.
    snapshot = work.recipe.snapshot
    with nullcontext(snapshot) if snapshot else scratch_dir() as folder, secrets.files() as files:
        write_files({**tools, "Dockerfile": dockerfile.encode()}, folder)
        # The store is the cache. The engine's own would serve stale OS packages, and pin gigabytes.
        build = Build(
            folder, names.tag, work.recipe.platform, secrets=files, network=not work.offline, cache=False
        )
        work.engine.build(
            replace(
                build,
                confidential=bool(secrets.logins),
                docker_format=has_docker_settings(parent, dockerfile),
            )
        )
    image = work.engine.export(names.tag, work.store)
    _refuse_leaks(work, image, parent, os_stage)
    return as_built(work.store, image, parent, dockerfile, Work.LABEL)


def refuse_copied_leaks(work: Workspace, image: Image, copies: int, os_stage: Image) -> None:
    """Search the settings and the last layers, which were made on the host, as a step's would be."""
    _refuse_leaks(work, image, replace(image, layers=image.layers[: len(image.layers) - copies]), os_stage)


def _refuse_leaks(work: Workspace, image: Image, parent: Image, os_stage: Image | None) -> None:
    # With no template, a stage is nothing but the OS's own files.
    os_files = os_stage or (parent if work.recipe.spec.template else image)
    refuse_leaks(work.store, image, parent, os_files, _secrets(work, parent).logins)


def _secrets(work: Workspace, parent: Image) -> Secrets:
    return build_secrets(work, bootstrapped=is_bootstrapped(parent))
