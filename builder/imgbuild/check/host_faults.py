"""Tells the errors that are the host's from those that are the image's. The first say nothing about it."""

from __future__ import annotations

import re
import signal

from imgbuild.check.results import HOST, IMAGE
from imgbuild.check.workers.api import DRIVER_ERRORS, UPGRADE_DRIVER

HOSTS_LIBRARY = (
    r"required by \S*/\.singularity\.d/libs/|/\.singularity\.d/libs/lib[^\s:]+: ",
    "Apptainer's --nv puts this host's library ahead of the image's, and it does not load there. "
    "Take it out of Apptainer's nvliblist.conf, or use another node.",
)
NEEDS_A_DRIVER = re.compile(
    r"lib(cuda|nvidia-[\w-]+|nvcuvid|nvoptix)\.so|(nvidia|cuda|gpu) driver|active drivers|nvidia-smi"
    r"|NVMLError|CudaSupportError"
    r"|cudaError(InsufficientDriver|NoDevice|StubLibrary)|CUDA_ERROR_(NO_DEVICE|STUB_LIBRARY)"
    r"|\bno (cuda|nvidia|gpu)[\w -]*(gpu|device)|\bno gpus?\b|cuInit|cuda(\.| )is.(not )?available",
    re.IGNORECASE,
)
NOT_PERMITTED = re.compile("Permission denied|Operation not permitted|Read-only file system")
AS_ITS_USER = (
    "Here the image runs as another user, or on a read-only root. Use an engine, or --on ssh://HOST."
)
THE_IMAGES = re.compile(
    # What no state of the host brings about, whatever else the message says. In XLA's words, a kernel that
    # needs more registers or shared memory than the GPU was made with has exhausted a resource too.
    r"wrong result|no kernel image|NO_BINARY_FOR_GPU|invalid device function|named symbol not found"
    r"|illegal (memory access|instruction)|ILLEGAL_(ADDRESS|INSTRUCTION)|misaligned address"
    r"|MISALIGNED_ADDRESS|undefined symbol"
    r"|[Ss]hared memory size limit|too much shared|[Rr]egister allocation failed"
)
_MORE_MEMORY = "Give the container more memory, unless something stopped it."
_ENDINGS: dict[int | None, str] = {
    None: "If the host is only slow, raise the limit with --timeout SECONDS.",
    **dict.fromkeys((-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL), _MORE_MEMORY),
}
"""By the status of a process."""
_FAULTS = (
    (
        r"[Oo]ut of memory|OUT_OF_MEMORY|ALLOC(ATION)?_FAILED|RESOURCE_EXHAUSTED|OutOfMemory"
        r"|ResourceExhausted|cudaErrorMemoryAllocation|OOM when allocating|Failed to allocate memory"
        r"|Available memory of \d+ is smaller|Dst tensor is not initialized",
        DRIVER_ERRORS[2][1],
    ),
    # The CUDA runtime, and so each framework, has its own words for these errors of the driver.
    *(
        (f"{DRIVER_ERRORS[status][0]}|{words}", DRIVER_ERRORS[status][1])
        for status, words in {
            46: "busy or unavailable",
            102: "valid Grid license",
            214: "uncorrectable ECC",
            220: "uncorrectable NVLink",
            221: "JIT compiler library not found",
            802: "system not yet initialized",
            803: "unsupported display driver",
            999: "cudaErrorUnknown|CUDA (error: |failure 999: |failed with error )?unknown error",
        }.items()
    ),
    (r"CUDA_ERROR_MPS_|cudaErrorMps|MPS (client|server)", DRIVER_ERRORS[805][1]),
    (r"GPU is lost|fallen off the bus|GPU requires reset", "Reset this GPU; `dmesg` shows its Xid."),
    (r"\bMemoryError|std::bad_alloc|Cannot allocate memory", _MORE_MEMORY),
    (r"No space left on device|Disk quota exceeded", "Give the container more room in /tmp and /dev/shm."),
    (r"Too many open files|can't start new thread", "Raise the container's limits on files and processes."),
    (r"ncclSystemError", "Give the container more shared memory, and a loopback interface."),
    (
        r"libcuda\.so cannot found|cannot find -lcuda\b",
        "The host hands over libcuda.so.1 without the name libcuda.so, as CDI does on WSL 2. Mount that too.",
    ),
)
_NEWER_PTX = r"UNSUPPORTED_PTX_VERSION|UnsupportedPtxVersion|unsupported toolchain"


def host_remedy(text: str, status: int | None = 0, *, only_ptx: bool = False) -> str | None:
    """Return what the host must do, if that error is the host's. Pass the error, and not the log around it.

    `status` is how its process ended. With `only_ptx` the image has no machine code for the GPU,
    and so claims it only with a newer driver.
    """
    if re.search(HOSTS_LIBRARY[0], text):
        return HOSTS_LIBRARY[1]
    if THE_IMAGES.search(text):
        return None
    faults = (*_FAULTS, *[(_NEWER_PTX, UPGRADE_DRIVER)] * only_ptx)
    return next((remedy for pattern, remedy in faults if re.search(pattern, text)), _ENDINGS.get(status))


def origin_of(text: str, status: int | None = 0) -> str:
    return HOST if host_remedy(text, status) else IMAGE
