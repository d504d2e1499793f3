"""The gpu tier's workers: the survey of the driver, and work for NVIDIA's libraries through ctypes alone."""

from __future__ import annotations

import cmath
import ctypes
import os
import re
import stat
import struct
from contextlib import suppress
from ctypes import byref, c_float, c_int, c_size_t, c_ulonglong, c_void_p
from functools import partial
from itertools import accumulate, product
from typing import Any, Callable, Sequence

from imgbuild.check.loader import files_in
from imgbuild.check.results import WRONG_NUMBERS
from imgbuild.check.workers import Fault, api, numbers
from imgbuild.check.workers.api import Api
from imgbuild.check.workers.libraries import compile_kernel, find_mapped, open_library
from imgbuild.check.workers.numbers import Trial

_ROOM = 1 << 30
"""The free memory that a GPU needs for the frameworks to start."""
_ONE, _ZERO = c_float(1), c_float(0)
# NVIDIA's kernel driver on Linux, under WSL 2, and on Jetson.
_DEVICE_NODE = re.compile(r"/dev/(nvidia(ctl|\d+)|dxg|nvmap|nvgpu/.*)")


class Device:
    """One GPU, through the driver. The process ends after one trial, and that frees everything."""

    def __init__(self, driver: Api, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self._handle = driver.integer("cuDeviceGet", ordinal)

    @classmethod
    def open(cls, ordinal: int) -> Device:
        driver = Api(ctypes.CDLL("libcuda.so.1"))
        driver("cuInit", 0)
        device = cls(driver, ordinal)
        device.select()
        return device

    def select(self) -> None:
        """Make its primary context current, which is the one that NVIDIA's libraries then use."""
        self.driver("cuCtxSetCurrent", self.driver.create("cuDevicePrimaryCtxRetain", self._handle))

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

    def upload(self, values: Sequence[float], kind: str = "f") -> int:
        """`kind` is a format character of `struct`."""
        data = struct.pack(f"{len(values)}{kind}", *values)
        address = self.allocate(len(data))
        self.driver("cuMemcpyHtoD_v2", address, data, len(data))
        return address

    def result(self, address: int, expected: Sequence[float]) -> Trial:
        data = (c_float * len(expected))()
        self.driver("cuCtxSynchronize")
        self.driver("cuMemcpyDtoH_v2", data, address, ctypes.sizeof(data))
        return Trial(list(data), expected, self.ordinal)


def survey() -> dict[str, Any]:
    """Describe the driver and its GPUs. `absent` says why there are none, where that is no fault."""
    try:
        driver = Api(ctypes.CDLL("libcuda.so.1"))
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open"):
            return {"absent": "no NVIDIA driver is present"}
        remedy = "Remove this libcuda from the image; the host supplies the driver."
        raise Fault(str(error), remedy, api.BROKEN_DRIVER) from None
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
        "has_hardware": _holds_device_node(),
    }


def _driver_version(path: str) -> str | None:
    text = os.path.basename(path)
    with suppress(OSError), open("/proc/driver/nvidia/version") as stream:
        text = f"{stream.readline()} {text}"
    match = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return match[0] if match else None


def _holds_device_node() -> bool:
    """Tell whether this process has opened the kernel's GPU driver, which no imitation of libcuda does."""
    for link in files_in("/proc/self/fd"):
        with suppress(OSError):
            if _DEVICE_NODE.fullmatch(os.readlink(link)) and stat.S_ISCHR(os.stat(link).st_mode):
                return True
    return False


def reserve(ordinal: int) -> None:
    """Fail if the GPU is taken or nearly full. Only the host's driver has a part in this."""
    Device.open(ordinal).allocate(_ROOM)


def run(work: str, library: str, ordinal: int) -> None:
    numbers.verify(_TRIALS[work](Device.open(ordinal), library), ordinal)


def all_reduce(library: str, ordinals: Sequence[int]) -> None:
    for trial, ordinal in zip(_all_reduce(list(map(Device.open, ordinals)), library), ordinals):
        numbers.verify(trial, ordinal)


def _own_kernel(device: Device, nvrtc: str | None) -> Trial:
    code = compile_kernel(open_library(nvrtc), device.sm()) if nvrtc else api.KERNEL_PTX
    module = device.driver.create("cuModuleLoadData", code)
    function = device.driver.create("cuModuleGetFunction", module, api.KERNEL_NAME)
    x, y, expected = numbers.square_add()
    addresses = [c_ulonglong(device.upload(values)) for values in (x, y)]
    parameters = (c_void_p * 2)(*map(ctypes.addressof, addresses))
    device.driver("cuLaunchKernel", function, 1, 1, 1, len(x), 1, 1, 0, None, parameters, None)
    return device.result(addresses[1].value, expected)


def _gemm(device: Device, library: str, kind: int = api.CUDA_R_32F) -> Trial:
    cublas = Api(open_library(library))
    m, n, k = 24, 16, 32
    a, b = numbers.random_values(m, k), numbers.random_values(k, n)
    # cuBLAS keeps matrices by column.
    expected = [sum(a[i + p * m] * b[p + j * k] for p in range(k)) for j, i in product(range(n), range(m))]
    x, y, c = _matrix(device, a, kind), _matrix(device, b, kind), device.upload([0.5] * (m * n))
    first = (cublas.create("cublasCreate_v2"), api.CUBLAS_OP_N, api.CUBLAS_OP_N, m, n, k, byref(_ONE))
    if kind == api.CUDA_R_32F:
        cublas("cublasSgemm_v2", *first, x, m, y, k, byref(_ZERO), c, m)
    else:
        result = (byref(_ZERO), c, api.CUDA_R_32F, m, api.CUBLAS_COMPUTE_32F, api.CUBLAS_GEMM_DEFAULT)
        cublas("cublasGemmEx", *first, x, kind, m, y, kind, k, *result)
    return device.result(c, expected)


def _matrix(device: Device, values: Sequence[float], kind: int) -> int:
    if kind == api.CUDA_R_16BF:
        # The upper half of each float.
        return device.upload([struct.unpack("<xxH", struct.pack("<f", it))[0] for it in values], "H")
    return device.upload(values, "e" if kind == api.CUDA_R_16F else "f")


def _describe_convolution(cudnn: Api) -> tuple[c_void_p, c_void_p, c_void_p, c_void_p]:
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
        raise Fault(f"cuDNN gives the result the shape {shape}, not {numbers.RESULT}", "", WRONG_NUMBERS)
    cudnn("cudnnSetTensor4dDescriptor", y, layout, kind, *shape)
    return x, w, operation, y


def _convolution(device: Device, library: str) -> Trial:
    cudnn = Api(open_library(library))
    handle = cudnn.create("cudnnCreate")
    x, w, operation, y = _describe_convolution(cudnn)
    algorithm, size = api.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM, c_size_t()
    cudnn("cudnnGetConvolutionForwardWorkspaceSize", handle, x, w, operation, y, algorithm, byref(size))
    image, filters, expected = numbers.convolution()
    result = device.upload([0.5] * len(expected))
    inputs = (byref(c_float(1)), x, device.upload(image), w, device.upload(filters))
    method = (operation, algorithm, device.allocate(size.value), size.value)
    cudnn("cudnnConvolutionForward", handle, *inputs, *method, byref(c_float(0)), y, result)
    return device.result(result, expected)


def _fourier(device: Device, library: str) -> Trial:
    cufft, n = Api(open_library(library)), 32
    parts = numbers.random_values(n, 2)
    signal = list(map(complex, parts[::2], parts[1::2]))
    spectrum = [
        sum(value * cmath.exp(-2j * cmath.pi * k * t / n) for t, value in enumerate(signal)) for k in range(n)
    ]
    result = device.upload([0.5] * (2 * n))
    plan = cufft.integer("cufftPlan1d", n, api.CUFFT_C2C, 1)
    cufft("cufftExecC2C", plan, device.upload(parts), result, api.CUFFT_FORWARD)
    return device.result(result, [part for value in spectrum for part in (value.real, value.imag)])


def _random_numbers(device: Device, library: str) -> Trial:
    """cuRAND promises the same sequence from a generator on the CPU."""
    curand, n, seed = Api(open_library(library)), 256, int.from_bytes(os.urandom(8), "little")
    on_cpu, on_gpu = (c_float * n)(), device.upload([2.0] * n)
    for create, target in (("curandCreateGeneratorHost", on_cpu), ("curandCreateGenerator", on_gpu)):
        generator = curand.create(create, api.CURAND_RNG_PSEUDO_XORWOW)
        curand("curandSetPseudoRandomGeneratorSeed", generator, seed)
        curand("curandGenerateUniform", generator, target, n)
    return device.result(on_gpu, list(on_cpu))


def _cholesky(device: Device, library: str) -> Trial:
    """Multiply a lower triangle by its transpose, and ask for the triangle back."""
    cusolver, n = Api(open_library(library)), 8
    cells = [(row, column) for column, row in product(range(n), repeat=2)]
    lower = {
        (row, column): value if row > column else (16 + value) * (row == column)
        for (row, column), value in zip(cells, numbers.random_values(n, n))
    }
    a = device.upload([sum(lower[row, p] * lower[column, p] for p in range(n)) for row, column in cells])
    matrix, size = (cusolver.create("cusolverDnCreate"), api.CUBLAS_FILL_MODE_LOWER, n, a, n), c_int()
    cusolver("cusolverDnSpotrf_bufferSize", *matrix, byref(size))
    cusolver("cusolverDnSpotrf", *matrix, device.allocate(4 * size.value), size.value, device.allocate(4))
    trial = device.result(a, [lower[cell] for cell in cells])
    # What lies above the diagonal is unspecified.
    return trial._replace(got=[it if row >= column else 0 for it, (row, column) in zip(trial.got, cells)])


def _sparse_product(device: Device, library: str) -> Trial:
    cusparse, n = Api(open_library(library)), 16
    rows = [[column for column in range(n) if (row + column) % 3 == 0] for row in range(n)]
    offsets, columns = [0, *accumulate(map(len, rows))], [column for row in rows for column in row]
    values, x = numbers.random_values(len(columns)), numbers.random_values(n)
    expected = [sum(values[at] * x[columns[at]] for at in range(*span)) for span in zip(offsets, offsets[1:])]
    handle, result, kind = cusparse.create("cusparseCreate"), device.upload([0.5] * n), api.CUDA_R_32F
    arrays = (device.upload(offsets, "i"), device.upload(columns, "i"), device.upload(values))
    indices = (api.CUSPARSE_INDEX_32I, api.CUSPARSE_INDEX_32I, api.CUSPARSE_INDEX_BASE_ZERO)
    matrix = cusparse.create("cusparseCreateCsr", n, n, len(values), *arrays, *indices, kind)
    given, wanted = (cusparse.create("cusparseCreateDnVec", n, it, kind) for it in (device.upload(x), result))
    operands = (byref(_ONE), matrix, given, byref(_ZERO), wanted, kind, api.CUSPARSE_SPMV_ALG_DEFAULT)
    call, size = (handle, api.CUSPARSE_OPERATION_NON_TRANSPOSE, *operands), c_size_t()
    cusparse("cusparseSpMV_bufferSize", *call, byref(size))
    cusparse("cusparseSpMV", *call, device.allocate(size.value))
    return device.result(result, expected)


def _all_reduce(devices: Sequence[Device], library: str) -> list[Trial]:
    nccl, n = Api(open_library(library)), 256
    inputs, buffers = [numbers.random_values(n) for _ in devices], []
    for device, values in zip(devices, inputs):
        device.select()
        buffers.append((device.upload(values), device.upload([0.5] * n)))
    ranks, ordinals = (c_void_p * len(devices))(), (c_int * len(devices))(*(it.ordinal for it in devices))
    nccl("ncclCommInitAll", ranks, len(devices), ordinals)
    kind, operation = api.NCCL_CONSTANTS["ncclFloat"], api.NCCL_CONSTANTS["ncclSum"]
    nccl("ncclGroupStart")
    for rank, (given, result) in zip(ranks, buffers):
        nccl("ncclAllReduce", given, result, n, kind, operation, rank, None)
    nccl("ncclGroupEnd")
    trials = []
    for device, (_, result) in zip(devices, buffers):
        device.select()
        trials.append(device.result(result, [sum(column) for column in zip(*inputs)]))
    return trials


_TRIALS: dict[str, Callable[[Device, Any], Trial]] = {
    "kernel": _own_kernel,
    "cublas": _gemm,
    "fp16": partial(_gemm, kind=api.CUDA_R_16F),
    "bf16": partial(_gemm, kind=api.CUDA_R_16BF),
    "cudnn": _convolution,
    "cufft": _fourier,
    "curand": _random_numbers,
    "cusolver": _cholesky,
    "cusparse": _sparse_product,
}
