"""Gives a recipe's parts their layers: from the cache alone, or by making what it lacks."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Semaphore
from typing import NoReturn, TypeVar

from filelock import FileLock

from imgbuild.engine.jobs import require_emulator
from imgbuild.engine.podman import Podman
from imgbuild.errors import SurroundingsError
from imgbuild.fetch import download
from imgbuild.fetch.binaries import Scanner, check_binaries, is_scanned
from imgbuild.fetch.conda import conda_downloads
from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.transfer import discard
from imgbuild.host import progress
from imgbuild.host.cache import Folder, require_free_space, scratch_dir
from imgbuild.host.files import read_chunks, shipped
from imgbuild.host.tasks import run_tasks, stop_event
from imgbuild.image import wheels as wheels_module
from imgbuild.image.base import base_image, base_tag, base_tags, cached_base
from imgbuild.image.builders import SourceBuild
from imgbuild.image.bytecode import bytecode_key, bytecode_layers, cached_bytecode
from imgbuild.image.copies import Member, copy_key, copy_layer
from imgbuild.image.folders import Files, entries_digest, files_digest
from imgbuild.image.normalising import normalise_layer
from imgbuild.image.parts import Draft, Steps, Wiring
from imgbuild.image.remote_cache import OnTop, Origins
from imgbuild.image.source_builds import build_wheel, cached_wheel, libraries_digest, recorded_key, take_wheel
from imgbuild.image.splice import group_key, group_layers, recall_spliced
from imgbuild.image.stacking import lasting
from imgbuild.image.stages import (
    Made,
    Top,
    build_section,
    build_stage,
    cached_stage,
    is_clean,
    run_script,
    stage_tag,
)
from imgbuild.image.wheels import splice_wheel, spliced, wheel_key
from imgbuild.image.workspace import Workspace
from imgbuild.lock import CondaPackage, Wheel
from imgbuild.oci.model import Descriptor, Image, Layer, digest_of
from imgbuild.oci.store import DamagedLayer, Store

# A layer for each set of locked conda-forge packages: another Python, or nvcc.


# Later than any zero time, which tools take for "unknown", and the same on every machine.
_MTIME = 315532800


def cached_conda_layer(store: Store, role: str, packages: Sequence[CondaPackage]) -> Layer | None:
    return store.recall(conda_key(role, packages))


def conda_layer(work: Workspace, role: str, packages: Sequence[CondaPackage]) -> Layer:
    """Make a layer of the files that the Dockerfile's conda stage puts in /opt/ROLE, with the same script."""
    with conda_downloads():
        return cached_conda_layer(work.store, role, packages) or _make_layer(work, role, packages)


def _make_layer(work: Workspace, role: str, packages: Sequence[CondaPackage]) -> Layer:
    store = work.store
    paths = fetch_files(
        packages, work.recipe.spec, offline=work.context.offline, settings=work.context.indexes
    )
    with progress.step(f"Unpacking {role} from conda-forge"), scratch_dir() as folder:
        listing = [{**package.model_dump(), "path": str(paths[package.sha256])} for package in packages]
        (folder / "packages.json").write_text(json.dumps(listing))
        command = [sys.executable, "-PB", str(_script()), "packages.json", f"/opt/{role}", str(folder / role)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise SurroundingsError(
                f"cannot unpack {role}: {reason}", "Check the cache's disk, and build again."
            )
        raw = _pack(store, folder / role, f"opt/{role}", folder / "layer.tar")
    layer = normalise_layer(store, raw, _MTIME)
    store.remember(conda_key(role, packages), layer)
    if raw.blob != layer.blob:
        store.evict(raw.blob.digest)
    for package in packages:
        discard(package)
    return layer


def _script() -> Path:
    return shipped("templates") / "tools/conda/install.py"


def conda_key(role: str, packages: Sequence[CondaPackage]) -> str:
    hashes = " ".join(package.sha256 for package in packages)
    return f"conda {role} {digest_of(_script().read_bytes())} {hashes}"


def _pack(store: Store, folder: Path, name: str, scratch: Path) -> Layer:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        return member

    with tarfile.open(scratch, "w") as archive:
        archive.add(folder, name, filter=plain)
    with scratch.open("rb") as stream:
        return store.put_tar(read_chunks(stream))


# Takes each locked wheel from the index to a layer, and reads what its binaries need.


# A runner may be given only some of its host's cores.
_CORES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 16)
_WORKERS = max(4, _CORES)
_UNPACKED = 1.8
_ROOM_FOR_THE_REST = 500_000_000


def missing_wheels(store: Store, wheels: Sequence[Wheel]) -> list[Wheel]:
    return [wheel for wheel in wheels if not (spliced(store, wheel) and is_scanned(wheel))]


def check_room(store: Store, missing: Sequence[Wheel], *, embedded: bool) -> None:
    """Refuse a build that cannot fit. Only the embedded Podman is sure to share the cache's disk."""
    sizes = sorted(wheel.size for wheel in missing)
    # A wheel and its layer both exist while it is being spliced.
    in_cache = sum(sizes) + sum(sizes[-_WORKERS:]) + _ROOM_FOR_THE_REST
    with_engine = max(in_cache, int(sum(sizes) * (1 + _UNPACKED)) + _ROOM_FOR_THE_REST)
    require_free_space(store.root, with_engine if embedded else in_cache)
    if shutil.disk_usage(store.root).free < with_engine:
        needed = progress.format_size(with_engine)
        progress.warn(f"this build needs about {needed} if the engine uses the cache's disk, which has less")


def splice_wheels(work: Workspace, wheels: Sequence[Wheel], while_waiting: Callable[[], bool] | None) -> None:
    """Splice each missing wheel as soon as it arrives, and then drop it: the layer holds the same bytes."""
    store, missing = work.store, missing_wheels(work.store, wheels)
    if not missing:
        return
    unpacked = work.unpacked
    is_embedded = unpacked is not None or (isinstance(work.engine, Podman) and work.engine.embedded)
    check_room(store, missing, embedded=is_embedded)
    # Early unpacking needs the image's order. Otherwise, no large wheel should run alone at the end.
    if not while_waiting:
        missing.sort(key=lambda wheel: -wheel.size)
    fetch_file = partial(
        download.fetch_file,
        spec=work.recipe.spec,
        offline=work.context.offline,
        settings=work.context.indexes,
    )

    # More workers download than splice. The largest wheel, and an engine that unpacks, each need a whole
    # core, or they are left to run alone at the end.
    cores = Semaphore(max(1, _CORES - 1) if while_waiting else _CORES)

    def splice(wheel: Wheel) -> None:
        stop, is_own = stop_event(), wheel in work.recipe.plan.own
        # Another process may be at the same wheel, and would drop the download under this one.
        with FileLock(Folder.LOCKS.path() / f"splice-{wheel.sha256[:16]}").acquire(cancel_check=stop.is_set):
            if missing_wheels(store, [wheel]) and not (work.taker and work.taker.wheel(wheel, advance)):
                path = fetch_file(wheel, advance=advance)
                scanner = Scanner(wheel)
                with cores:
                    splice_wheel(store, wheel, path, stop, scanner.watch, unpacked if is_own else None)
                scanner.finish(path)
                discard(wheel)
        if is_own and (layer := spliced(store, wheel)):
            work.on_layer(layer)

    title = f"Fetching and splicing {len(missing)} wheel{'s' * (len(missing) > 1)}"
    with progress.step(title, sum(wheel.size for wheel in missing)) as advance:
        run_tasks(splice, missing, _WORKERS, while_waiting=while_waiting, patience=None)


T = TypeVar("T")


class NotCached(Exception):
    """A job that may make nothing has come to something that must be made."""


class NeedsSnapshot(Exception):
    """The engine must be given the copied files, and they could change while it reads them."""


class BuildJob:
    """Carries out `recipe.part.Job` with the cache and an engine."""

    def __init__(
        self,
        work: Workspace,
        *,
        may_make: bool = True,
        may_take: bool = True,
        while_waiting: Callable[[], bool] | None = None,
    ) -> None:
        self._work, self._store = work, work.store
        self._may_make, self._while_waiting = may_make, while_waiting
        self._taker, self._top = work.taker if may_take else None, Top(work)
        self._is_builder = work.recipe.builds is not None
        """A builder runs once, and so goes without bytecode. What it lacks is no fault of the image's."""
        self.copies = 0
        """How many of the last layers are copied files that were packed on the host."""
        self.used: set[Descriptor] = set()
        """The blobs without which the next build would have to make something again."""
        self.origins = Origins()
        self.wheels: list[Wheel] = []

    def dockerfile(self, name: str) -> str:
        return self._work.rendered.sections[name]

    def fetch_wheels(self, wheels: Sequence[Wheel]) -> None:
        splice_wheels(self._work, wheels, self._while_waiting)
        if not self._is_builder:
            check_binaries(self._work.recipe.spec, self._work.recipe.stack)

    def fetch_archives(self, builds: Sequence[SourceBuild]) -> None:
        work = self._work
        for build in self._unbuilt(builds):
            take_wheel(work, build)
        if sources := [build.source for build in self._unbuilt(builds)]:
            fetch_files(
                sources, work.recipe.spec, offline=work.context.offline, settings=work.context.indexes
            )

    def equip_builders(self, builds: Sequence[SourceBuild]) -> None:
        for build in self._unbuilt(builds) if self._may_make else ():
            fetch_parts(self._work.for_builder(build))

    def built_wheels(self, builds: Sequence[SourceBuild]) -> list[Wheel]:
        work, recipe = self._work, self._work.recipe
        wheels = [cached_wheel(work, it) or self._make(partial(_built_wheel, work, it)) for it in builds]
        self.origins.built |= {
            recorded_key(work, it): wheel for it, wheel in zip(builds, wheels, strict=True)
        }
        if wheels and not self._is_builder:
            whole = recipe.stack.model_copy(update={"wheels": (*recipe.stack.wheels, *wheels)})
            if all(map(is_scanned, whole.wheels)):
                check_binaries(recipe.spec, whole)
            else:
                self._make(_vanished)
        return wheels

    def _unbuilt(self, builds: Sequence[SourceBuild]) -> list[SourceBuild]:
        return [build for build in builds if not cached_wheel(self._work, build)]

    def base(self) -> Image:
        work, base, platform = self._work, self._work.recipe.lock.base, self._work.recipe.platform
        newer_than = 0 if work.context.offline else work.os_newer_than

        def make() -> Image:
            return base_image(base, platform, work.context, newer_than)

        def find() -> Image | None:
            return cached_base(base, platform, work.context, newer_than)

        image = (
            find()
            or self._taken_stage(base_tags(base, platform, work.context.settings), find)
            or self._make(make)
        )
        return self._stage(base_tag(base, image, platform), image)

    def conda(self, role: str, packages: Sequence[CondaPackage]) -> Layer:
        key = conda_key(role, packages)
        found = self._store.recall(key) or (self._taker.layer(key) if self._taker else None)
        return self._layer(found or self._make(lambda: conda_layer(self._work, role, packages)), key)

    def stage(self, name: str, title: str, below: Draft) -> Image:
        work, parent = self._work, self._work.stacked(below)
        tag, find = stage_tag(work, parent, name), partial(cached_stage, work, parent, name)
        found = find()
        if not found and (taken := self._taken_stage([tag], find)) and is_clean(work, parent, taken):
            found = taken
        return self._stage(tag, found or self._make(lambda: build_stage(work, parent, name, title)))

    def _taken_stage(self, tags: list[str], find: Callable[[], Image | None]) -> Image | None:
        if self._taker and not self._work.os_newer_than and any(map(self._taker.stage, tags)):
            return find()
        return None

    def compile_bytecode(self, wheels: Sequence[Wheel], below: Draft) -> None:
        if not self._may_make or self._is_builder:
            return
        work, store, python = self._work, self._store, self._python
        spliced = {wheel: layer for wheel in wheels if (layer := wheels_module.spliced(store, wheel))}
        if taker := self._taker:
            lacking = [
                layer for it, layer in spliced.items() if cached_bytecode(store, python, {it: layer}) is None
            ]
            taker.releases.repository.in_parallel(partial(taker.bytecode, python), lacking)
        if cached_bytecode(store, python, spliced) is None:
            sandbox, reference = work.sandbox(work.image_of(below))

            def compile_all(_: None) -> None:
                bytecode_layers(store, sandbox, reference, python, spliced, stop_event())

            run_tasks(compile_all, [None], 1, while_waiting=self._while_waiting, patience=None)

    def wheel_layers(self, wheel: Wheel) -> Iterator[Layer]:
        layer = wheels_module.spliced(self._store, wheel) or self._make(_vanished)
        yield self._layer(layer, wheel_key(wheel).text())
        if self._is_builder:
            return
        self.wheels.append(wheel)
        bytecode = cached_bytecode(self._store, self._python, {wheel: layer})
        for compiled in (self._make(_vanished) if bytecode is None else bytecode).values():
            yield self._layer(compiled, bytecode_key(self._python, layer).text())

    def merged(self, members: Sequence[Layer]) -> Layer:
        def make() -> Layer:
            merge = partial(group_layers, self._store, unpacked=self._work.unpacked)
            return run_tasks(merge, [members], 1, while_waiting=self._while_waiting)[0]

        group = recall_spliced(self._store, group_key(it.diff_id for it in members)) or self._make(make)
        self.origins.groups[group.diff_id] = [member.diff_id for member in members]
        return self._layer(group)

    def script(self, title: str, files: Files, arguments: Sequence[str], below: Draft) -> Layer:
        def make() -> Made:
            return [run_script(self._work, self._work.image_of(below), title, files, arguments)[0]], {}

        return self._on_top(below, [files_digest(files), *arguments], make)[0][0]

    def preparation(self, files: Files, arguments: Sequence[str], below: Draft) -> Made:
        def make() -> Made:
            title = "Preparing the user and the folders"
            layer, output = run_script(self._work, self._work.image_of(below), title, files, arguments)
            return [layer], json.loads(output)

        layers, facts = self._on_top(below, [files_digest(files), *arguments], make, is_a_step=False)
        return list(map(self._layer, layers)), facts

    def copy(self, members: Sequence[Member], below: Draft) -> Layer:
        mtime, self.copies = self._work.file_time(below), self.copies + 1
        cached = self._store.recall(copy_key(members, mtime))
        return cached or self._make(lambda: copy_layer(self._store, members, mtime))

    def steps(self, name: str, below: Draft) -> Made:
        work, spec = self._work, self._work.recipe.spec

        def make() -> Made:
            if spec.copy and not work.recipe.snapshot:
                raise NeedsSnapshot
            parent = work.image_of(below)
            with progress.step("Running the spec's own steps"):
                built = build_section(work, parent, name, below.start)
            config = lasting(built.settings["config"]) if spec.template else {}
            return list(built.layers[len(parent.layers) :]), config

        inputs = [
            self.dockerfile(name),
            files_digest(work.rendered.under("tools/")),
            entries_digest(work.recipe.copied),
        ]
        # They may install OS packages too.
        return self._on_top(below, inputs, make, newer_than=work.os_newer_than if spec.runs_steps else 0)

    def _on_top(
        self,
        below: Draft,
        inputs: list[str],
        make: Callable[[], Made],
        *,
        is_a_step: bool = True,
        newer_than: float = 0,
    ) -> Made:
        key = self._top.key(below, inputs)
        cached = self._top.cached(key, is_a_step=is_a_step, newer_than=newer_than)
        made, config = cached or self._make(lambda: self._top.make(key, below, make, may_take=not newer_than))
        self.origins.on_top[key] = OnTop(layers=[layer.diff_id for layer in made], config=config)
        return made, config

    @property
    def _python(self) -> str:
        """Bytecode is the same across a minor version's patch releases, and across bases."""
        return f"cpython {self._work.recipe.stack.python}"

    def _make(self, make: Callable[[], T]) -> T:
        if not self._may_make:
            raise NotCached
        return make()

    def _stage(self, tag: str, image: Image) -> Image:
        self.origins.stages[tag] = self._store.read(image.config).decode()
        self.used.update(image.blobs)
        return image

    def _layer(self, layer: Layer, key: str | None = None) -> Layer:
        if key:
            self.origins.layers[key] = layer.diff_id
        self.used.add(layer.blob)
        return layer


def _vanished() -> NoReturn:
    raise DamagedLayer


def cached_prefix(work: Workspace, *, may_take: bool = False) -> tuple[Draft, BuildJob, list[str]]:
    """Add the recipe's parts for as long as the cache has them. The names are of the parts that are whole."""
    draft, job, whole = Draft(), BuildJob(work, may_make=False, may_take=may_take), []
    with suppress(NotCached):
        for part in work.recipe.parts:
            part.add_to(draft, job)
            whole.append(part.name)
    return draft, job, whole


def fetch_parts(work: Workspace) -> Draft:
    """Make the parts that need the network, and no others."""
    require_emulator(work.engine, work.recipe.platform)
    draft, job = Draft(), BuildJob(work)
    for part in work.recipe.parts:
        part.fetch(job)
    for part in work.recipe.parts:
        if part.downloads:
            part.add_to(draft, job)
    return draft


def _built_wheel(work: Workspace, build: SourceBuild) -> Wheel:
    libraries = ""
    if build.source.compiler != "none":
        libraries = libraries_digest(work, build, work.stacked(fetch_parts(work.for_builder(build))))
    return build_wheel(work, build, partial(load_builder, work, build), libraries)


def load_builder(work: Workspace, build: SourceBuild) -> str:
    """Make the image that a source is built in, and return its name in the engine."""
    work = work.for_builder(build)
    require_emulator(work.engine, work.recipe.platform)
    draft, job = Draft(), BuildJob(work)
    for part in work.recipe.parts:
        part.fetch(job)
    for part in work.recipe.parts:
        if not isinstance(part, Steps) and (build.is_wired or not isinstance(part, Wiring)):
            part.add_to(draft, job)
    return work.load(work.image_of(draft))
