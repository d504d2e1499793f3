"""CUDA's releases, and the drivers and compilers that each needs."""

from __future__ import annotations

from typing import NamedTuple


class Family(NamedTuple):
    driver: str
    """The floor for every minor release (docs.nvidia.com/deploy/cuda-compatibility)."""
    usual: str
    """The minor release taken when no package has an opinion: the catalog's, so that layers are shared."""


FAMILIES = {
    11: Family("450.80.02", "11.8"),
    12: Family("525.60.13", "12.8"),
    13: Family("580", "13.0"),
}
USUAL_FAMILY = 12
"""When no package has an opinion: it runs on more drivers and more GPUs than 13."""


class Minor(NamedTuple):
    driver: str | None
    """The toolkit's own driver, the first that compiles its PTX (CUDA toolkit release notes)."""
    gcc: int | None
    """The newest GCC that its nvcc accepts (crt/host_config.h in NVIDIA's wheels)."""


MINORS = {
    "11.8": Minor("520.61.05", None),
    "12.0": Minor("525.60.13", 12),
    "12.1": Minor("530.30.02", 12),
    "12.2": Minor("535.54.03", 12),
    "12.3": Minor("545.23.06", 12),
    "12.4": Minor("550.54.14", 13),
    "12.5": Minor("555.42.02", 13),
    "12.6": Minor("560.28.03", 13),
    "12.8": Minor("570.26", 14),
    "12.9": Minor("575.51.03", 14),
    "13.0": Minor("580", 15),
    "13.1": Minor("590.44.01", 15),
    "13.2": Minor("595.45.04", 15),
    "13.3": Minor("610.43.02", 15),
    "13.4": Minor(None, 16),
    "13.5": Minor(None, 16),
}


def numbers(version: str) -> tuple[int, ...]:
    """Split a plain version, such as 525.60.13, for comparison."""
    return tuple(map(int, version.split(".")))


def driver_suffices(driver: str, needed: str) -> bool:
    """Compare two drivers as far as the first is spelt out: `525` stands for that whole branch."""
    # Earlier locks name the first driver for x86-64 as the floor of CUDA 13. Jetson's is 580.00.
    have, needed = numbers(driver), FAMILIES[13].driver if needed == "580.65.06" else needed
    return have >= numbers(needed)[: len(have)]
