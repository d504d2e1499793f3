"""Which wheels get a layer of their own, and which share one."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from imgbuild.lock.model import ROLES, Wheel

# With the groups that makes 84 at most. Docker allows 125, and the base and a child image need room too.
_OWN_LAYERS = 76
_GROUPS = 4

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
    surplus: list[Wheel] = []
    for start, end in pairwise(sorted({0, *inherited, len(wheels)})):
        generation = wheels[start:end]
        large = _large(generation, _GROUPED_BYTES - sum(wheel.size for wheel in small))
        chosen = _largest_within(large, _OWN_LAYERS - sum(map(_layer_count, own)))
        for wheel in generation:
            (own if wheel in chosen else surplus if wheel in large else small).append(wheel)
    return LayerPlan(tuple(own), (*_by_name(surplus), *_by_name(small)))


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


def _by_name(wheels: Iterable[Wheel]) -> list[tuple[Wheel, ...]]:
    """Sort wheels into groups.

    A wheel's group follows from its name alone, so adding or upgrading one moves no other.
    """
    groups: list[list[Wheel]] = [[] for _ in range(_GROUPS)]
    for wheel in wheels:
        groups[hashlib.sha256(wheel.name.encode()).digest()[0] % _GROUPS].append(wheel)
    return [tuple(group) for group in groups if group]


def generations(wheels: Sequence[Wheel]) -> list[int]:
    """Find where each ancestor's wheels end: there the lock's order starts over.

    Reading this from the lock, and not from the ancestors' own, keeps the image a function of its lock.
    """

    def rank(wheel: Wheel) -> tuple[int, int]:
        return ROLES.index(wheel.role), -wheel.size if wheel.role == "other" else 0

    return [n for n, (before, after) in enumerate(pairwise(wheels), 1) if rank(after) < rank(before)]
