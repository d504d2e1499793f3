"""Work on a GPU through ctypes alone. The process ends after one trial, and that frees everything."""

from __future__ import annotations

import ctypes
import os
import re
import stat
from contextlib import suppress
from ctypes import byref, c_float, c_int, c_size_t, c_ulonglong, c_void_p
from itertools import product
from typing import Any, Sequence

from ..loader import files_in
from . import Fault, api, kernel, numbers
from .api import Api
from .libraries import find_mapped, open_library
from .numbers import Trial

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


class Device:
    def __init__(self, driver: Api, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self._handle = driver.integer("cuDeviceGet", ordinal)

    @classmethod
    def open(cls, ordinal: int) -> Device:
        """Make its primary context current, which is the one that cuBLAS and cuDNN then use."""
        driver = Api(ctypes.CDLL("libcuda.so.1"))
        driver("cuInit", 0)
        device = cls(driver, ordinal)
        driver("cuCtxSetCurrent", driver.create("cuDevicePrimaryCtxRetain", device._handle))
        return device

    def name(self) -> str:
        buffer = ctypes.create_string_buffer(256)
        self.driver("cuDeviceGetName", buffer, len(buffer), self._handle)
        return buffer.value.decode(errors="replace")

    def sm(self) -> int:
        major, minor = (
            self.driver.integer("cuDeviceGetAttribute", attribute, self._handle)
            for attribute in (
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                api.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        return major * 10 + minor

    def allocate(self, size: int) -> int:
        address = c_ulonglong()
        self.driver("cuMemAlloc_v2", byref(address), max(size, 1))
        return address.value

    def upload(self, values: Sequence[float]) -> int:
        data = (c_float * len(values))(*values)
        address = self.allocate(ctypes.sizeof(data))
        self.driver("cuMemcpyHtoD_v2", address, data, ctypes.sizeof(data))
        return address

    def result(self, address: int, expected: Sequence[float]) -> Trial:
        data = (c_float * len(expected))()
        self.driver("cuCtxSynchronize")
        self.driver("cuMemcpyDtoH_v2", data, address, ctypes.sizeof(data))
        return Trial(list(data), expected, self.ordinal)


def _kernel(device: Device, nvrtc: str | None) -> Trial:
    code = kernel.compile_kernel(open_library(nvrtc), device.sm()) if nvrtc else kernel.PTX
    module = device.driver.create("cuModuleLoadData", code)
    function = device.driver.create("cuModuleGetFunction", module, kernel.NAME)
    x, y = numbers.random_values(128), numbers.random_values(128)
    addresses = [c_ulonglong(device.upload(values)) for values in (x, y)]
    parameters = (c_void_p * 2)(*map(ctypes.addressof, addresses))
    device.driver("cuLaunchKernel", function, 1, 1, 1, len(x), 1, 1, 0, None, parameters, None)
    return device.result(addresses[1].value, [a * a + b for a, b in zip(x, y)])


def _cublas(device: Device, library: str) -> Trial:
    cublas = Api(open_library(library))
    m, n, k = 24, 16, 32
    a, b = numbers.random_values(m, k), numbers.random_values(k, n)
    # cuBLAS keeps matrices by column.
    expected = [sum(a[i + p * m] * b[p + j * k] for p in range(k)) for j, i in product(range(n), range(m))]
    c = device.upload([0.5] * (m * n))
    operands = (byref(c_float(1)), device.upload(a), m, device.upload(b), k, byref(c_float(0)), c, m)
    cublas(
        "cublasSgemm_v2",
        cublas.create("cublasCreate_v2"),
        api.CUBLAS_OP_N,
        api.CUBLAS_OP_N,
        m,
        n,
        k,
        *operands,
    )
    return device.result(c, expected)


def describe_convolution(cudnn: Api) -> tuple[c_void_p, c_void_p, c_void_p, c_void_p]:
    """Return the descriptors of the image, the filters, the operation and the result. This needs no GPU."""
    layout, kind = api.CUDNN_TENSOR_NCHW, api.CUDNN_DATA_FLOAT
    x, y = cudnn.create("cudnnCreateTensorDescriptor"), cudnn.create("cudnnCreateTensorDescriptor")
    w, operation = (
        cudnn.create("cudnnCreateFilterDescriptor"),
        cudnn.create("cudnnCreateConvolutionDescriptor"),
    )
    cudnn("cudnnSetTensor4dDescriptor", x, layout, kind, *numbers.IMAGE)
    cudnn("cudnnSetFilter4dDescriptor", w, kind, layout, *numbers.FILTERS)
    cudnn("cudnnSetConvolution2dDescriptor", operation, 0, 0, 1, 1, 1, 1, api.CUDNN_CROSS_CORRELATION, kind)
    sizes = [c_int() for _ in numbers.RESULT]
    cudnn("cudnnGetConvolution2dForwardOutputDim", operation, x, w, *map(byref, sizes))
    shape = tuple(size.value for size in sizes)
    if shape != numbers.RESULT:
        raise Fault(f"cuDNN gives the result the shape {shape}, not {numbers.RESULT}")
    cudnn("cudnnSetTensor4dDescriptor", y, layout, kind, *shape)
    return x, w, operation, y


def _cudnn(device: Device, library: str) -> Trial:
    cudnn = Api(open_library(library))
    handle = cudnn.create("cudnnCreate")
    x, w, operation, y = describe_convolution(cudnn)
    algorithm, size = api.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, c_size_t()
    cudnn("cudnnGetConvolutionForwardWorkspaceSize", handle, x, w, operation, y, algorithm, byref(size))
    image, filters, expected = numbers.convolution()
    result = device.upload([0.5] * len(expected))
    inputs = (byref(c_float(1)), x, device.upload(image), w, device.upload(filters))
    method = (operation, algorithm, device.allocate(size.value), size.value)
    cudnn("cudnnConvolutionForward", handle, *inputs, *method, byref(c_float(0)), y, result)
    return device.result(result, expected)


def run(work: str, library: str, ordinal: int) -> None:
    trial = {"kernel": _kernel, "cublas": _cublas, "cudnn": _cudnn}[work]
    numbers.verify(trial(Device.open(ordinal), library), ordinal)
