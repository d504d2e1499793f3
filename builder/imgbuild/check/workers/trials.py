"""Work for each of NVIDIA's libraries, through ctypes alone."""

from __future__ import annotations

import cmath
import ctypes
import os
import struct
from ctypes import byref, c_float, c_int, c_size_t, c_ulonglong, c_void_p
from itertools import accumulate, product
from typing import Sequence

from imgbuild.check.workers import Fault, api, kernel, numbers
from imgbuild.check.workers.api import Api
from imgbuild.check.workers.device import Device
from imgbuild.check.workers.libraries import open_library
from imgbuild.check.workers.numbers import Trial

_ONE, _ZERO = c_float(1), c_float(0)


def own_kernel(device: Device, nvrtc: str | None) -> Trial:
    code = kernel.compile_kernel(open_library(nvrtc), device.sm()) if nvrtc else kernel.PTX
    module = device.driver.create("cuModuleLoadData", code)
    function = device.driver.create("cuModuleGetFunction", module, kernel.NAME)
    x, y, expected = numbers.square_add()
    addresses = [c_ulonglong(device.upload(values)) for values in (x, y)]
    parameters = (c_void_p * 2)(*map(ctypes.addressof, addresses))
    device.driver("cuLaunchKernel", function, 1, 1, 1, len(x), 1, 1, 0, None, parameters, None)
    return device.result(addresses[1].value, expected)


def gemm(device: Device, library: str, kind: int = api.CUDA_R_32F) -> Trial:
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
        raise Fault(f"cuDNN gives the result the shape {shape}, not {numbers.RESULT}")
    cudnn("cudnnSetTensor4dDescriptor", y, layout, kind, *shape)
    return x, w, operation, y


def convolution(device: Device, library: str) -> Trial:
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


def fourier(device: Device, library: str) -> Trial:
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


def random_numbers(device: Device, library: str) -> Trial:
    """cuRAND promises the same sequence from a generator on the CPU."""
    curand, n, seed = Api(open_library(library)), 256, int.from_bytes(os.urandom(8), "little")
    on_cpu, on_gpu = (c_float * n)(), device.upload([2.0] * n)
    for create, target in (("curandCreateGeneratorHost", on_cpu), ("curandCreateGenerator", on_gpu)):
        generator = curand.create(create, api.CURAND_RNG_PSEUDO_XORWOW)
        curand("curandSetPseudoRandomGeneratorSeed", generator, seed)
        curand("curandGenerateUniform", generator, target, n)
    return device.result(on_gpu, list(on_cpu))


def cholesky(device: Device, library: str) -> Trial:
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


def sparse_product(device: Device, library: str) -> Trial:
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


def all_reduce(devices: Sequence[Device], library: str) -> list[Trial]:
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
