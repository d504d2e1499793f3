"""Has the engine run a part's Dockerfile lines or a script, and keeps the os and packages stages."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from imgbuild.engine.failures import StepFailed
from imgbuild.engine.jobs import layer_and_output, load_checked, temporary_build
from imgbuild.engine.model import Build, Run, Work
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.image.apt_names import check_apt
from imgbuild.image.base import check_support
from imgbuild.image.folders import FileEntry, Files, entries_digest, read_entries, write_files
from imgbuild.image.normalising import normalise_layer
from imgbuild.image.secrets import Leak, build_secrets, refuse_leaks, require_secrets
from imgbuild.image.splice import MTIME, PYTHON
from imgbuild.image.stacking import (
    Step,
    as_built,
    checked_at,
    created_at,
    has_docker_settings,
    newest_package,
    note_checked,
    stage_on,
)
from imgbuild.image.workspace import Workspace
from imgbuild.migrations import migrate_stage
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.tars import write_parcel

_OS_TOOLS = "tools/os/"
_FOLDER = ".imgbuild-wiring"


def stage_tag(work: Workspace, parent: Image, section: str, script: str = "") -> str:
    """Name a stage by its inputs. `script` is a SHA-256 to take in place of build.sh's."""
    inputs = {"text": work.rendered.sections[section].encode(), "parent": parent.id.encode()}
    if has_docker_settings(parent, work.rendered.sections[section]):
        inputs["format"] = b"docker"
    entries = read_entries({**work.rendered.under(_OS_TOOLS), **inputs})
    if script:
        entries[f"{_OS_TOOLS}build.sh"] = FileEntry(0, script)
    return f"stage/{section}/{entries_digest(entries)}"


def cached_stage(work: Workspace, parent: Image, section: str) -> Image | None:
    store, tag = work.store, partial(stage_tag, work, parent, section)
    cached = store.get(tag()) or migrate_stage(store, tag(), tag, partial(is_clean, work, parent))
    return cached if cached and checked_at(store, cached) >= work.os_newer_than else None


def is_clean(work: Workspace, parent: Image, stage: Image) -> bool:
    """Search a stage that was built elsewhere for this build's passwords. What holds one is evicted."""
    try:
        _refuse_leaks(work, stage, parent, None)
    except Leak:
        return False
    return True


def build_stage(work: Workspace, parent: Image, section: str, title: str) -> Image:
    if work.context.offline and work.recipe.lock.base.apt:
        raise SurroundingsError(
            f"the OS packages for {work.recipe.spec.name} are not in the cache",
            f"Run `imgbuild fetch {work.recipe.spec.typed}` with the network first.",
        )
    check_support(work.recipe.lock.base, work.context.settings)
    try:
        with progress.step(title):
            image = _reproducible(
                work, build_section(work, parent, work.rendered.sections[section], None), parent, section
            )
    except StepFailed:
        # An edit of `apt` leaves the lock current, so its names may not have been checked.
        check_apt(work.recipe.spec, work.context)
        raise
    note_checked(work.store, image)
    work.store.tag(stage_tag(work, parent, section), image)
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


def build_section(work: Workspace, parent: Image, lines: str, os_stage: Image | None) -> Image:
    """Have the engine run a Dockerfile's lines on `parent`. `os_stage` is given for the spec's own steps."""
    require_secrets(work.recipe.spec, lines)
    names = work.held.enter_context(temporary_build(work.engine))
    load_checked(work.engine, work.store, parent, names.start, work.trees)
    dockerfile = f"FROM {names.start}\nLABEL {Work.LABEL}={names.name}\n{lines}"
    tools = work.rendered.under(_OS_TOOLS, "tools/image/", "setup/")
    secrets = build_secrets(work, parent)
    # A snapshot of the copied files is already laid out as a context.
    snapshot = work.recipe.snapshot
    with nullcontext(snapshot) if snapshot else scratch_dir() as folder, secrets.files() as files:
        write_files({**tools, "Dockerfile": dockerfile.encode()}, folder)
        # The store is the cache. The engine's own would serve stale OS packages, and pin gigabytes.
        build = Build(
            folder,
            names.tag,
            work.recipe.platform,
            secrets=files,
            network=not work.context.offline,
            cache=False,
            confidential=bool(secrets.logins),
            docker_format=has_docker_settings(parent, dockerfile),
        )
        work.engine.build(build)
    image = work.engine.export(names.tag, work.store)
    _refuse_leaks(work, image, parent, os_stage)
    return as_built(work.store, image, parent, dockerfile, Work.LABEL)


def refuse_copied_leaks(work: Workspace, image: Image, copies: int, os_stage: Image) -> None:
    """Search the settings and the last layers, which were made on the host, as a step's would be."""
    _refuse_leaks(work, image, replace(image, layers=image.layers[: len(image.layers) - copies]), os_stage)


def _refuse_leaks(work: Workspace, image: Image, parent: Image, os_stage: Image | None) -> None:
    # With no template, a stage is nothing but the OS's own files.
    os_files = os_stage or (parent if work.recipe.spec.template else image)
    refuse_leaks(work.store, image, parent, os_files, build_secrets(work, parent).logins)


def run_script(
    work: Workspace, image: Image, title: str, files: Files, arguments: Sequence[str]
) -> tuple[Layer, str]:
    """Run a script that packs what it wrote as a layer, since engines export only whole images.

    `arguments` are paths among `files`, the script's first. Its output is returned too.
    """
    sandbox, reference = work.sandbox(image)
    with progress.step(title), scratch_dir() as folder:
        write_parcel(folder / "files.tar", _FOLDER, files)
        result = f"/{_FOLDER}/layer.tar"
        command = [PYTHON, "-BE", *(f"/{_FOLDER}/{path}" for path in arguments), result]
        run = Run(command, send=folder / "files.tar")
        return layer_and_output(sandbox, work.store, reference, run, result, title.lower())
