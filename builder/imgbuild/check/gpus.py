"""GPU architectures and cards, and which compiled code runs on which."""

from __future__ import annotations

import re
from typing import Iterable, NamedTuple

from imgbuild.check.nvidia import numbers


class Architecture(NamedTuple):
    name: str
    cards: str
    first_cuda: str | None = None
    last_cuda: str | None = None

    @property
    def number(self) -> int:
        return gpu_number(self.name)

    def is_in(self, cuda: str) -> bool:
        """Tell whether that CUDA minor release supports it."""
        return numbers(self.first_cuda or "0") <= numbers(cuda) <= numbers(self.last_cuda or "999")


# Cards: developer.nvidia.com/cuda-gpus. CUDA releases: JuliaGPU/CUDA.jl, CUDACore/src/compatibility.jl.
ARCHITECTURES = (
    Architecture("sm_35", "K40", last_cuda="11.8"),
    Architecture("sm_37", "K80", last_cuda="11.8"),
    Architecture("sm_50", "M10", last_cuda="12.9"),
    Architecture("sm_52", "M40, M60", last_cuda="12.9"),
    Architecture("sm_60", "P100", last_cuda="12.9"),
    Architecture("sm_61", "P4, P40, GTX 1050, GTX 1060, GTX 1070, GTX 1080", last_cuda="12.9"),
    Architecture("sm_70", "V100, V100S, Titan V", "9.0", "12.9"),
    Architecture(
        "sm_75", "T4, T4G, GTX 1650, GTX 1660, RTX 2060, RTX 2070, RTX 2080, RTX 8000, Titan RTX", "10.0"
    ),
    Architecture("sm_80", "A100, A30, A800", "11.0"),
    Architecture(
        "sm_86",
        "A10, A10G, A2, A16, A40, RTX A2000, RTX A4000, RTX A4500, RTX A5000, RTX A6000, "
        "RTX 3050, RTX 3060, RTX 3070, RTX 3080, RTX 3090",
        "11.1",
    ),
    Architecture(
        "sm_89",
        "L4, L20, L40, L40S, RTX 2000 Ada, RTX 4000 Ada, RTX 5000 Ada, RTX 6000 Ada, "
        "RTX 4050, RTX 4060, RTX 4070, RTX 4080, RTX 4090",
        "11.8",
    ),
    Architecture("sm_90", "H100, H200, H20, H800, GH200", "11.8"),
    Architecture("sm_100", "B100, B200, GB200", "12.8"),
    Architecture("sm_103", "B300, GB300", "12.9"),
    Architecture("sm_107", "Rubin", "13.4"),
    Architecture("sm_110", "Jetson Thor", "13.0"),
    Architecture("sm_120", "RTX 5090, RTX 5080, RTX 5070, RTX 5060, RTX 5050, RTX PRO 6000", "12.8"),
    Architecture("sm_121", "GB10, DGX Spark", "12.9"),
)

# Jetson parts run only their own machine code (torch/cuda/__init__.py).
JETSON = {53, 62, 72, 87}

_CODE = re.compile(r"(sm|compute)_(\d+)([af]?)")


class Code(NamedTuple):
    """One compiled form of a kernel."""

    is_ptx: bool
    sm: int
    suffix: str = ""

    def runs_on(self, gpu: int) -> bool:
        """Apply the rules of NVIDIA's Blackwell compatibility guide."""
        if self.suffix == "a":
            return gpu == self.sm
        if self.is_ptx and not self.suffix:
            return gpu >= self.sm
        if gpu in JETSON or self.sm in JETSON:
            return gpu == self.sm
        return gpu // 10 == self.sm // 10 and gpu >= self.sm


def gpu_number(architecture: str) -> int:
    """Return 90 for sm_90 or sm_90a."""
    return int(architecture[3:].rstrip("af"))


def runs_on(architectures: Iterable[str], gpu: str) -> bool:
    """Tell whether any of this code (sm_86, sm_90a, sm_100f, or compute_86 for PTX) runs on the GPU."""
    target = gpu_number(gpu)
    matches = filter(None, map(_CODE.fullmatch, architectures))
    return any(Code(match[1] == "compute", int(match[2]), match[3]).runs_on(target) for match in matches)


def toolkit_code(cuda: str) -> tuple[str, ...]:
    """List the architectures that this CUDA minor release supports."""
    return tuple(row.name for row in ARCHITECTURES if row.is_in(cuda))


def can_target(cuda: str, gpu: int) -> bool:
    """Tell whether that CUDA minor release compiles for this very GPU. One newer than the table it cannot."""
    row = next((row for row in ARCHITECTURES if row.number == gpu), None)
    return row.is_in(cuda) if row else gpu < ARCHITECTURES[-1].number


def code(machine: str, ptx: int | None = None) -> tuple[str, ...]:
    """Spell out a table's shorthand, such as `code("80 86", ptx=86)`."""
    return (*(f"sm_{number}" for number in machine.split()), *([f"compute_{ptx}"] if ptx else []))


def describe_gpus(architectures: Iterable[str]) -> str:
    examples = {row.name: row.cards.partition(",")[0] for row in ARCHITECTURES}
    return ", ".join(f"{name} ({examples[name]})" if name in examples else name for name in architectures)


# By the first release that has it. From NVIDIA's support matrices for 8.9.6, 9.0.0, 9.5.1, 9.10.2 and 9.17.0.
CUDNN_CODE = {
    "8.0": code("50 60 70 75 80 86 90"),
    "9.7": code("50 60 70 75 80 86 90 100 120"),
    "9.11": code("75 80 86 90 100 110 120"),
}


def cudnn_code(release: tuple[int, ...]) -> tuple[str, ...]:
    """List the architectures that this release of cuDNN has code for."""
    reached = [first for first in CUDNN_CODE if numbers(first) <= release]
    return CUDNN_CODE[reached[-1] if reached else "8.0"]
