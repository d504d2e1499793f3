"""The gpu tier's workers: the survey of the driver, and the trials of NVIDIA's libraries."""

from __future__ import annotations

import ctypes
import os
import re
import stat
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Sequence

from imgbuild.check.loader import files_in
from imgbuild.check.workers import Fault, api, numbers, trials
from imgbuild.check.workers.api import Api
from imgbuild.check.workers.device import Device
from imgbuild.check.workers.libraries import find_mapped

ROOM = 1 << 30
"""The free memory that a GPU needs for the frameworks to start."""
_TRIALS: dict[str, Callable[[Device, Any], numbers.Trial]] = {
    "kernel": trials.own_kernel,
    "cublas": trials.gemm,
    "fp16": partial(trials.gemm, kind=api.CUDA_R_16F),
    "bf16": partial(trials.gemm, kind=api.CUDA_R_16BF),
    "cudnn": trials.convolution,
    "cufft": trials.fourier,
    "curand": trials.random_numbers,
    "cusolver": trials.cholesky,
    "cusparse": trials.sparse_product,
}
# NVIDIA's kernel driver on Linux, under WSL 2, and on Jetson.
_DEVICE_NODE = re.compile(r"/dev/(nvidia(ctl|\d+)|dxg|nvmap|nvgpu/.*)")


def survey() -> dict[str, Any]:
    """Describe the driver and its GPUs. `absent` says why there are none, where that is no fault."""
    try:
        driver = Api(ctypes.CDLL("libcuda.so.1"))
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open"):
            return {"absent": "no NVIDIA driver is present"}
        raise Fault(str(error), "Remove this libcuda from the image; the host supplies the driver.") from None
    status = driver.status("cuInit", 0)
    if status != api.CUDA_ERROR_NO_DEVICE:
        api.raise_for("cuInit", status)
    count = 0 if status else driver.integer("cuDeviceGetCount")
    if not count:
        return {"absent": "the driver sees no GPU"}
    devices = [Device(driver, ordinal) for ordinal in range(count)]
    path = find_mapped("libcuda.so") or "libcuda.so.1"
    return {
        "path": path,
        "version": _driver_version(path),
        "cuda": driver.integer("cuDriverGetVersion"),
        "gpus": [{"name": device.name(), "architecture": f"sm_{device.sm()}"} for device in devices],
        "has_hardware": holds_device_node(),
    }


def _driver_version(path: str) -> str | None:
    text = os.path.basename(path)
    with suppress(OSError), open("/proc/driver/nvidia/version") as stream:
        text = f"{stream.readline()} {text}"
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return match[0] if match else None


def holds_device_node() -> bool:
    """Tell whether this process has opened the kernel's GPU driver, which no imitation of libcuda does."""
    for link in files_in("/proc/self/fd"):
        with suppress(OSError):
            if _DEVICE_NODE.fullmatch(os.readlink(link)) and stat.S_ISCHR(os.stat(link).st_mode):
                return True
    return False


def reserve(ordinal: int) -> None:
    """Fail if the GPU is taken or nearly full. Only the host's driver has a part in this."""
    Device.open(ordinal).allocate(ROOM)


def run(work: str, library: str, ordinal: int) -> None:
    numbers.verify(_TRIALS[work](Device.open(ordinal), library), ordinal)


def all_reduce(library: str, ordinals: Sequence[int]) -> None:
    for trial, ordinal in zip(trials.all_reduce(list(map(Device.open, ordinals)), library), ordinals):
        numbers.verify(trial, ordinal)
