"""bitsandbytes, which ships a library for each CUDA minor release."""

from __future__ import annotations

import re


def needs_exact_build(package: str, version: str) -> bool:
    """Tell whether it falls back to the CPU when it has no library for the very CUDA release."""
    return package == "bitsandbytes" and tuple(map(int, re.findall(r"\d+", version)[:2])) < (0, 50)
