"""Which GPUs a binary has code for, read from the headers in its `.nv_fatbin` section."""

from __future__ import annotations

from collections import Counter
from typing import BinaryIO, FrozenSet

from imgbuild.nvidia.gpus import Code

from .elf import Damaged, Elf, unpack

NATIVE, PTX, UNSUPPORTED = "native", "ptx", "unsupported"
VERDICTS = (NATIVE, PTX, UNSUPPORTED)
"""From best to worst."""

_MAGIC = 0xBA55ED50
_PTX_KIND, _CUBIN_KIND = 1, 2
_EXACT_FLAG, _FAMILY_FLAG = 1 << 20, 1 << 21

Container = FrozenSet[Code]
"""One source file's kernels, as built for each architecture."""


def read_containers(elf: Elf) -> Counter[Container]:
    containers: Counter[Container] = Counter()
    for section in elf.sections:
        if section.name == ".nv_fatbin":
            if section.offset + section.size > elf.size:
                raise Damaged("its fat binary lies past the end of the file")
            with open(elf.path, "rb", buffering=0) as stream:
                containers += parse(stream, section.offset, section.offset + section.size)
    return containers


def parse(stream: BinaryIO, at: int, end: int) -> Counter[Container]:
    def read(layout: str, offset: int, limit: int) -> tuple[int, ...]:
        stream.seek(offset)
        return unpack(layout, stream.read(min(48, limit - offset)))

    containers: Counter[Container] = Counter()
    while at < end:
        # The linker may pad between the containers of different objects.
        if end - at < 16 or read("<Q", at, end) == (0,):
            at += 8
            continue
        magic, header, size = read("<I2xHQ", at, end)
        stop = at + header + size
        if magic != _MAGIC or header < 16 or stop > end:
            raise Damaged(f"its fat binary has a bad container at byte {at}")
        at += header
        codes = set()
        while at < stop:
            kind, header, size, sm, flags = read("<H2xIQ12xI8xQ", at, stop)
            if header < 48 or at + header + size > stop:
                raise Damaged(f"its fat binary has a bad entry at byte {at}")
            if kind in (_PTX_KIND, _CUBIN_KIND):
                suffix = "a" if flags & _EXACT_FLAG else "f" if flags & _FAMILY_FLAG else ""
                codes.add(Code(kind == _PTX_KIND, sm, suffix))
            at += header + size
        if codes:
            containers[frozenset(codes)] += 1
    return containers


def verdict(containers: Counter[Container], gpu: int) -> str:
    """Return what most of a library's general kernels offer this GPU.

    Libraries mix kernels built for every architecture with ones tuned for a single generation. The latter are
    neither needed elsewhere nor enough by themselves, so only containers that span generations vote.
    """

    def span(container: Container) -> int:
        return len({code.sm // 10 for code in container})

    def offer(container: Container) -> str:
        usable = [code for code in container if code.runs_on(gpu)]
        return UNSUPPORTED if not usable else PTX if all(code.is_ptx for code in usable) else NATIVE

    # The widest span that is not just a stray file's.
    total = sum(containers.values())
    widest = max(
        width
        for width in set(map(span, containers))
        if sum(count for container, count in containers.items() if span(container) >= width) * 200 >= total
    )
    if widest == 1:
        return min(map(offer, containers), key=VERDICTS.index)
    votes: Counter[str] = Counter()
    for container, count in containers.items():
        if span(container) >= widest:
            votes[offer(container)] += count
    return max(VERDICTS, key=lambda kind: votes[kind])
