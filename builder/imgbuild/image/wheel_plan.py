"""Which wheels get a layer of their own, and which share one."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from imgbuild.lock import ROLES, Wheel

# With the groups that makes 84 at most. Docker allows 125, and the base and a child image need room too.
_OWN_LAYERS = 68
_TIERS = ((2_000_000, 4), (500_000, 8), (0, 4))
"""From which size, and in how many groups. A small package then shares its layer only with its like."""

# An engine pulls every layer after a changed one again, so the groups together must stay small. Where they
# would not, the size from which a wheel counts as large steps down. Steps keep that from happening often.
_GROUPED_BYTES = 36_000_000
_LARGE_FROM = (8_000_000, 4_000_000, 2_000_000, 1_000_000)


@dataclass(frozen=True)
class LayerPlan:
    own: tuple[Wheel, ...]
    """In lock order. Each may be followed by a layer of its bytecode."""
    groups: tuple[tuple[Wheel, ...], ...]


def plan_layers(wheels: Sequence[Wheel], inherited: Sequence[int] = ()) -> LayerPlan:
    """Decide which wheels get a layer of their own.

    For each `n` in `inherited`, `wheels[:n]` is the whole stack of one ancestor. Each generation is planned
    with no regard for later ones, so a parent's own layers start its child's.
    """
    own: list[Wheel] = []
    small: list[Wheel] = []
    shared: list[Wheel] = []
    for start, end in pairwise(sorted({0, *inherited, len(wheels)})):
        generation = wheels[start:end]
        large = _large(generation, _GROUPED_BYTES - sum(wheel.size for wheel in small))
        chosen = _largest_within(large, _OWN_LAYERS - sum(map(_layer_count, own)))
        own += [wheel for wheel in generation if wheel in chosen]
        shared += [wheel for wheel in generation if wheel not in chosen]
        small += [wheel for wheel in generation if wheel not in large]
    return LayerPlan(tuple(own), _grouped(shared))


def _is_nvidia(wheel: Wheel) -> bool:
    return wheel.role in ("cuda", "cudnn") and wheel.source != "placeholder"


def _layer_count(wheel: Wheel) -> int:
    """Count the layers that a wheel takes.

    NVIDIA's libraries come without Python code, and so without a layer of bytecode.
    """
    return 1 if _is_nvidia(wheel) else 2


def _large(wheels: Sequence[Wheel], room: int) -> set[Wheel]:
    for threshold in _LARGE_FROM:
        large = {wheel for wheel in wheels if _is_nvidia(wheel) or wheel.size >= threshold}
        if sum(wheel.size for wheel in wheels if wheel not in large) <= room:
            break
    return large


def _largest_within(wheels: Iterable[Wheel], layers: int) -> set[Wheel]:
    chosen = set()
    for wheel in sorted(wheels, key=lambda wheel: (not _is_nvidia(wheel), -wheel.size, wheel.name)):
        layers -= _layer_count(wheel)
        if layers >= 0:
            chosen.add(wheel)
    return chosen


def _grouped(wheels: Iterable[Wheel]) -> tuple[tuple[Wheel, ...], ...]:
    """Sort wheels into groups, the larger ones first.

    A wheel's group follows from its name and its size alone, so adding or upgrading one moves no other.
    """
    groups: dict[tuple[int, int], list[Wheel]] = {}
    for wheel in wheels:
        least, count = next(tier for tier in _TIERS if wheel.size >= tier[0])
        groups.setdefault((-least, hashlib.sha256(wheel.name.encode()).digest()[0] % count), []).append(wheel)
    return tuple(tuple(groups[place]) for place in sorted(groups))


def generations(wheels: Sequence[Wheel]) -> list[int]:
    """Find where each ancestor's wheels end: there the lock's order starts over.

    Reading this from the lock, and not from the ancestors' own, keeps the image a function of its lock.
    """

    def rank(wheel: Wheel) -> tuple[int, int]:
        return ROLES.index(wheel.role), -wheel.size if wheel.role == "other" else 0

    return [n for n, (before, after) in enumerate(pairwise(wheels), 1) if rank(after) < rank(before)]
