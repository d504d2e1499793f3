"""Downloads locked packages and turns them into layers: each wheel, and each prefix from conda-forge."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from threading import Semaphore

from filelock import FileLock

from imgbuild.check.packages import CONDA_PREFIX
from imgbuild.context import Context
from imgbuild.engine.podman import Podman
from imgbuild.errors import ImgbuildError, SurroundingsError
from imgbuild.fetch.binaries import BinaryScanner, is_scanned
from imgbuild.fetch.conda import conda_downloads
from imgbuild.fetch.download import fetch_file, fetch_files
from imgbuild.fetch.transfer import discard
from imgbuild.host import process, progress
from imgbuild.host.cache import Folder, require_free_space, scratch_dir
from imgbuild.host.files import shipped
from imgbuild.host.tasks import CORES, run_tasks, stop_event
from imgbuild.image.normalising import normalise_layer
from imgbuild.image.parts import conda_plan
from imgbuild.image.recipe import Recipe, is_nvidia
from imgbuild.image.wheels import splice_wheel, spliced
from imgbuild.image.workspace import Workspace
from imgbuild.lock import CondaPackage, Wheel, existing_lock
from imgbuild.oci.model import Image, Layer, digest_of
from imgbuild.oci.store import Store
from imgbuild.oci.tars import tar_chunks, tree_entries
from imgbuild.spec.model import Spec

_WORKERS = max(4, CORES)
_UNPACKED = 1.8
_ROOM_FOR_THE_REST = 500_000_000
# Later than any zero time, which tools take for "unknown", and the same on every machine.
_MTIME = 315532800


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
    is_embedded = (work.root and work.root.unpacked) or (
        isinstance(work.engine, Podman) and work.engine.embedded
    )
    check_room(store, missing, embedded=bool(is_embedded))
    unpacked = work.unpacked
    # An engine that unpacks meanwhile needs the image's order. Otherwise those with Python code come first,
    # to be compiled beside NVIDIA's, and no large wheel runs alone at the end.
    if in_order := bool(while_waiting and not unpacked):
        places = {wheel: place for place, wheel in enumerate(work.recipe.plan.own)}
        missing.sort(key=lambda wheel: places.get(wheel, len(places)))
    else:
        missing.sort(key=lambda wheel: (bool(while_waiting) and is_nvidia(wheel), -wheel.size))

    # More workers download than splice. The largest wheel, and an engine that unpacks, each need a whole
    # core, or they are left to run alone at the end.
    cores = Semaphore(max(1, CORES - 1) if in_order else CORES)

    def splice(wheel: Wheel) -> None:
        is_own = wheel in work.recipe.plan.own
        with _splicing(wheel):
            is_missing = missing_wheels(store, [wheel])
            if is_missing and work.remote and work.remote.take_wheel(wheel):
                advance(wheel.size)
            elif is_missing:
                path = fetch_file(wheel, work.recipe.spec, work.context.indexes, advance)
                scanner = BinaryScanner(wheel)
                with cores:
                    splice_wheel(store, wheel, path, scanner.watch, unpacked if is_own else None)
                scanner.finish(path)
                discard(wheel)
        if is_own and (layer := spliced(store, wheel)):
            work.on_layer(layer)

    title = f"Fetching and splicing {len(missing)} wheel{'s' * (len(missing) > 1)}"
    with progress.step(title, sum(wheel.size for wheel in missing)) as advance:
        run_tasks(splice, missing, _WORKERS, while_waiting=while_waiting, patience=None)


def splice_again(spec: Spec, image: Image, context: Context) -> None:
    """Splice the image's wheels that were taken as zstd, since only a wheel gives the gzip that all share.

    One that is out of reach is left as it is, and can still be compressed anew.
    """
    store, lock = context.store, existing_lock(spec)
    stack = lock.platforms.get(image.platform) if lock else None
    taken = {layer for layer in image.layers if layer.is_zstd}
    wheels = [it for it in (stack.wheels if stack else ()) if spliced(store, it) in taken]

    def splice(wheel: Wheel) -> None:
        with _splicing(wheel), suppress(ImgbuildError):
            splice_wheel(store, wheel, fetch_file(wheel, spec, context.indexes, advance))
            discard(wheel)

    if wheels:
        with progress.step("Fetching wheels for their gzip layers", sum(it.size for it in wheels)) as advance:
            run_tasks(splice, wheels, _WORKERS, patience=None)


def _splicing(wheel: Wheel) -> AbstractContextManager[object]:
    """Another process may be at the same wheel, and would drop the download under this one."""
    lock = FileLock(Folder.LOCKS.path() / f"splice-{wheel.sha256[:16]}")
    return lock.acquire(cancel_check=stop_event().is_set)


def conda_key(recipe: Recipe, packages: Sequence[CondaPackage]) -> str:
    role, hashes = packages[0].role, " ".join(package.sha256 for package in packages)
    made_by = [digest_of(_conda_script("install.py").read_bytes())]
    if role == "env":
        made_by += [digest_of(_conda_script("layers.py").read_bytes()), recipe.stack.python]
    return f"conda {role} {' '.join(made_by)} {hashes}"


def conda_layer(work: Workspace, packages: Sequence[CondaPackage]) -> Layer:
    """Make a layer of packages of one role, with the script that the Dockerfile's conda stage runs."""
    store, key = work.store, conda_key(work.recipe, packages)
    with conda_downloads():
        # Another process may have made it while this one waited.
        if layer := store.recall(key):
            return layer
        raw = _unpack_conda(work, packages)
        layer = normalise_layer(store, raw, _MTIME)
        store.remember(key, layer)
        if raw.blob != layer.blob:
            store.evict(raw.blob.digest)
        for package in packages:
            discard(package)
    return layer


def _unpack_conda(work: Workspace, packages: Sequence[CondaPackage]) -> Layer:
    role, paths = packages[0].role, fetch_files(packages, work.recipe.spec, work.context.indexes)
    listing = [{**package.model_dump(), "path": str(paths[package.sha256])} for package in packages]
    plan: object
    if role == "env":
        what = packages[0].name + (f" and {len(packages) - 1} more" if packages[1:] else "")
        script, plan, prefix, places = "layers.py", conda_plan(work.recipe, [listing]), CONDA_PREFIX, ["."]
    else:
        what, prefix = f"{role} from conda-forge", f"/opt/{role}"
        script, plan, places = "install.py", listing, [prefix, "0"]
    with progress.step(f"Unpacking {what}"), scratch_dir() as folder:
        (folder / "plan.json").write_text(json.dumps(plan))
        command: list[str | Path] = [sys.executable, "-B", _conda_script(script), "plan.json"]
        command += (folder / place for place in places)
        # One script imports the other.
        outcome = process.run(command, cwd=folder, env={**os.environ, "PYTHONSAFEPATH": ""})
        if outcome.status:
            reason = outcome.stderr.strip().rpartition("\n")[2]
            raise SurroundingsError(
                f"cannot unpack {what}: {reason}", "Check the cache's disk, and build again."
            )
        return work.store.put_tar(tar_chunks(tree_entries(folder / "0", prefix.lstrip("/"))))


def _conda_script(name: str) -> Path:
    return shipped("templates") / "tools/conda" / name
