"""Tells the errors that are the host's from those that are the image's. The first say nothing about it."""

from __future__ import annotations

import re

from .workers.api import DRIVER_ERRORS, UPGRADE_DRIVER

_FAULTS = (
    (
        r"out of memory|OUT_OF_MEMORY|ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED|OutOfMemory"
        r"|ResourceExhausted|cudaErrorMemoryAllocation",
        DRIVER_ERRORS[2][1],
    ),
    (r"DEVICE_UNAVAILABLE|busy or unavailable", DRIVER_ERRORS[46][1]),
    (r"ECC_UNCORRECTABLE|uncorrectable ECC", DRIVER_ERRORS[214][1]),
    (r"JIT_COMPILER_NOT_FOUND|JIT compiler library not found", DRIVER_ERRORS[221][1]),
    (r"SYSTEM_NOT_READY|system not yet initialized", DRIVER_ERRORS[802][1]),
    (r"did not finish in time", "If the host is only slow, raise the limit with --timeout SECONDS."),
    (r"crashed with SIGKILL", "Give the container more memory."),
    (r"ncclSystemError", "Give the container more shared memory, and a loopback interface."),
    (
        r"libcuda\.so cannot found|cannot find -lcuda\b",
        "The host hands over libcuda.so.1 without the name libcuda.so, as CDI does on WSL 2. Mount that too.",
    ),
)
_NEWER_PTX = r"UNSUPPORTED_PTX_VERSION|UnsupportedPtxVersion|unsupported toolchain"


def host_remedy(text: str, *, only_ptx: bool = False) -> str | None:
    """Return what the host must do, if that error is the host's.

    With `only_ptx` the image has no machine code for the GPU, and so claims it only with a newer driver.
    """
    if "wrong result" in text:
        return None
    faults = (*_FAULTS, *([(_NEWER_PTX, UPGRADE_DRIVER)] if only_ptx else []))
    return next((remedy for pattern, remedy in faults if re.search(pattern, text)), None)
