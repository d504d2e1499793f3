"""Takes each locked wheel from the index to a layer, and reads what its binaries need."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from threading import Semaphore

from filelock import FileLock

from imgbuild import fetch, layers, progress
from imgbuild.assembly.workspace import Workspace
from imgbuild.binaries.scan import Scanner, is_scanned
from imgbuild.cache.folders import Folder
from imgbuild.cache.usage import require_free_space
from imgbuild.engine.podman import Podman
from imgbuild.lock.model import Wheel
from imgbuild.oci import Store
from imgbuild.tasks import run_tasks, stop_event

# A runner may be given only some of its host's cores.
_CORES = min(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1, 16)
_WORKERS = max(4, _CORES)
_UNPACKED = 1.8
_ROOM_FOR_THE_REST = 500_000_000


def missing_wheels(store: Store, wheels: Sequence[Wheel]) -> list[Wheel]:
    return [wheel for wheel in wheels if not (layers.spliced(store, wheel) and is_scanned(wheel))]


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
    fetch_file = partial(fetch.fetch_file, spec=work.recipe.spec, offline=work.offline, settings=work.indexes)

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
                    layers.splice_wheel(store, wheel, path, stop, scanner.watch, unpacked if is_own else None)
                scanner.finish(path)
                fetch.discard(wheel)
        if is_own and (layer := layers.spliced(store, wheel)):
            work.on_layer(layer)

    title = f"Fetching and splicing {len(missing)} wheel{'s' * (len(missing) > 1)}"
    with progress.step(title, sum(wheel.size for wheel in missing)) as advance:
        run_tasks(splice, missing, _WORKERS, while_waiting=while_waiting, patience=None)
