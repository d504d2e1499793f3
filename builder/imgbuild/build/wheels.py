"""Takes each locked wheel from the index to a layer, and checks what its binaries need."""

import shutil
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Event

from filelock import FileLock

from imgbuild import fetch, layers, progress, solve
from imgbuild.build.background import WORKERS, Meanwhile, in_background
from imgbuild.engine import Engine
from imgbuild.lock.model import ROLES, Wheel
from imgbuild.oci import Layer, Store, require_free_space
from imgbuild.paths import cache_dir
from imgbuild.render import Recipe

_UNPACKED = 1.8
_ROOM_FOR_THE_REST = 500_000_000


def missing_wheels(store: Store, wheels: Sequence[Wheel]) -> list[Wheel]:
    return [wheel for wheel in wheels if not (layers.spliced(store, wheel) and solve.is_scanned(wheel))]


def check_room(store: Store, wheels: Sequence[Wheel], engine: Engine) -> None:
    """Refuse a build that cannot fit. Only the embedded Podman is sure to share the cache's disk."""
    sizes = sorted(wheel.size for wheel in missing_wheels(store, wheels))
    if not sizes:
        return
    # A wheel and its layer both exist while it is being spliced.
    in_cache = sum(sizes) + sum(sizes[-WORKERS:]) + _ROOM_FOR_THE_REST
    with_engine = max(in_cache, int(sum(sizes) * (1 + _UNPACKED)) + _ROOM_FOR_THE_REST)
    embedded = Path(engine.cli()[0]).is_relative_to(cache_dir().resolve())
    require_free_space(store.root, with_engine if embedded else in_cache)
    if shutil.disk_usage(store.root).free < with_engine:
        needed = progress.format_size(with_engine)
        progress.warn(f"this build needs about {needed} if the engine uses the cache's disk, which has less")


def wheel_layers(
    store: Store, recipe: Recipe, *, offline: bool, meanwhile: Meanwhile | None = None
) -> dict[Wheel, Layer]:
    """Each wheel is spliced as soon as it arrives, and then dropped: the layer holds the same bytes.

    `meanwhile` gets the layers in the image's order.
    """
    missing = missing_wheels(store, recipe.stack.wheels)
    if not meanwhile:
        # So that no large one is left to run alone at the end.
        missing.sort(key=lambda wheel: -wheel.size)

    def splice(wheel: Wheel, advance: progress.Advance, stop: Event) -> None:
        # Another process may be at the same wheel, and would drop the download under this one.
        with FileLock(cache_dir("locks") / f"splice-{wheel.sha256[:16]}").acquire(cancel_check=stop.is_set):
            if missing_wheels(store, [wheel]):
                path = fetch.fetch_file(wheel, recipe.spec, offline=offline, advance=advance, stop=stop)
                scanner = solve.Scanner(wheel)
                layers.splice_wheel(store, wheel, path, stop, scanner.watch)
                scanner.finish(path)
                fetch.discard(wheel)

    if missing:
        title = f"Fetching and splicing {len(missing)} wheel{'s' * (len(missing) > 1)}"
        with progress.step(title, sum(wheel.size for wheel in missing)) as advance:
            in_background([partial(splice, wheel, advance) for wheel in missing], meanwhile)
    solve.check_binaries(recipe.spec, recipe.stack)
    return {wheel: layer for wheel in recipe.stack.wheels if (layer := layers.spliced(store, wheel))}


def layer_plan(wheels: Sequence[Wheel]) -> layers.LayerPlan:
    return layers.plan_layers(wheels, generations(wheels))


def generations(wheels: Sequence[Wheel]) -> list[int]:
    """Where each ancestor's wheels end: there the lock's order starts over.

    Reading this from the lock, and not from the ancestors' own, keeps the image a function of its lock.
    """

    def rank(wheel: Wheel) -> tuple[int, int]:
        return ROLES.index(wheel.role), -wheel.size if wheel.role == "other" else 0

    return [n for n, (before, after) in enumerate(pairwise(wheels), 1) if rank(after) < rank(before)]
