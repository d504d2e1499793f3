"""PyTorch."""

from __future__ import annotations

import re

from imgbuild.frameworks import Framework

FRAMEWORK = Framework("torch", "torch", rank=1, compiles=True, trials=(("attention", "its attention"),))

LIBRARY = re.compile(r"lib(c10(_cuda)?|torch(_cpu|_cuda|_python)?)\.so")
SYMBOL = re.compile(r"_Z(T[VIST])?N[KRO]*(3c10|2at|5torch|6caffe2|4c10d)|aoti_torch_|torch_|THP[A-Z]")
"""The names that torch's libraries export: C++ ones, which are tied to a release, and the stable ABI's."""

TORCHCODEC = {5: (1, 1), 6: (2, 2), 7: (3, 5), 8: (6, 7), 9: (8, 9), 10: (10, 10), 11: (11, 11)}
"""For torch 2.N, the first and last torchcodec 0.M (its README). Later ones take any torch from 2.11."""


def companion_release(name: str, torch_version: str) -> str | None:
    """Name the release of one of PyTorch's own libraries that goes with a torch 2."""
    numbers = re.match(r"2\.(\d+)\.(\d+)", torch_version)
    if not numbers:
        return None
    minor, patch = int(numbers[1]), int(numbers[2])
    in_step = 0 < minor <= 11
    return {
        "torchvision": f"0.{minor + 15}.{patch if in_step else '*'}",
        "torchaudio": f"2.{min(minor, 11)}.{patch if in_step else '*'}",
        "torchcodec": f"0.{TORCHCODEC[minor][1]}.*" if minor in TORCHCODEC else None,
    }.get(name)
