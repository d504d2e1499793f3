"""Every function and constant of NVIDIA's that the probe uses. A test compares them with the headers."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from imgbuild.check.workers import Fault

_INT, _SIZE, _FLOAT, _HANDLE = POINTER(c_int), POINTER(c_size_t), POINTER(c_float), POINTER(c_void_p)
_TEXTS = POINTER(c_char_p)
_TYPED = [c_void_p, c_int, c_int]
"""A matrix, the type of its elements, and its leading dimension."""
_SPMV = [c_void_p, c_int, *[c_void_p] * 5, c_int, c_int]

PROTOTYPES: dict[str, list[Any]] = {
    # Each returns a status, which is 0 for success.
    "cuInit": [c_uint],
    "cuDriverGetVersion": [_INT],
    "cuDeviceGetCount": [_INT],
    "cuDeviceGet": [_INT, c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [_INT, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuMemAlloc_v2": [POINTER(c_ulonglong), c_size_t],
    "cuMemcpyHtoD_v2": [c_ulonglong, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_ulonglong, c_size_t],
    "cuModuleLoadData": [_HANDLE, c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
    "nvrtcGetNumSupportedArchs": [_INT],
    "nvrtcGetSupportedArchs": [_INT],
    "nvrtcCreateProgram": [_HANDLE, c_char_p, c_char_p, c_int, _TEXTS, _TEXTS],
    "nvrtcCompileProgram": [c_void_p, c_int, _TEXTS],
    "nvrtcGetProgramLogSize": [c_void_p, _SIZE],
    "nvrtcGetProgramLog": [c_void_p, c_char_p],
    "nvrtcGetCUBINSize": [c_void_p, _SIZE],
    "nvrtcGetCUBIN": [c_void_p, c_char_p],
    "nvrtcGetPTXSize": [c_void_p, _SIZE],
    "nvrtcGetPTX": [c_void_p, c_char_p],
    "cublasCreate_v2": [_HANDLE],
    "cublasSgemm_v2": [c_void_p, *[c_int] * 5, _FLOAT, *[c_void_p, c_int] * 2, _FLOAT, c_void_p, c_int],
    "cublasGemmEx": [c_void_p, *[c_int] * 5, c_void_p, *_TYPED, *_TYPED, c_void_p, *_TYPED, c_int, c_int],
    "cufftPlan1d": [_INT, c_int, c_int, c_int],
    "cufftExecC2C": [c_int, c_void_p, c_void_p, c_int],
    "curandCreateGenerator": [_HANDLE, c_int],
    "curandCreateGeneratorHost": [_HANDLE, c_int],
    "curandSetPseudoRandomGeneratorSeed": [c_void_p, c_ulonglong],
    "curandGenerateUniform": [c_void_p, c_void_p, c_size_t],
    "cusolverDnCreate": [_HANDLE],
    "cusolverDnSpotrf_bufferSize": [c_void_p, c_int, c_int, c_void_p, c_int, _INT],
    "cusolverDnSpotrf": [c_void_p, c_int, c_int, *[c_void_p, c_int] * 2, c_void_p],
    "cusparseCreate": [_HANDLE],
    "cusparseCreateCsr": [_HANDLE, *[c_int64] * 3, *[c_void_p] * 3, *[c_int] * 4],
    "cusparseCreateDnVec": [_HANDLE, c_int64, c_void_p, c_int],
    "cusparseSpMV_bufferSize": [*_SPMV, _SIZE],
    "cusparseSpMV": [*_SPMV, c_void_p],
    "ncclCommInitAll": [_HANDLE, c_int, _INT],
    "ncclGroupStart": [],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclGroupEnd": [],
    "cudnnCreate": [_HANDLE],
    "cudnnCreateTensorDescriptor": [_HANDLE],
    "cudnnSetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnCreateFilterDescriptor": [_HANDLE],
    "cudnnSetFilter4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnCreateConvolutionDescriptor": [_HANDLE],
    "cudnnSetConvolution2dDescriptor": [c_void_p, *[c_int] * 8],
    "cudnnGetConvolution2dForwardOutputDim": [*[c_void_p] * 3, *[_INT] * 4],
    "cudnnGetConvolutionForwardWorkspaceSize": [*[c_void_p] * 5, c_int, _SIZE],
    "cudnnConvolutionForward": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3],
}

CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CUDA_R_32F = 0
CUDA_R_16F = 2
CUDA_R_16BF = 14
CUBLAS_OP_N = 0
CUBLAS_COMPUTE_32F = 68
CUBLAS_GEMM_DEFAULT = -1
CUBLAS_FILL_MODE_LOWER = 0
CUFFT_C2C = 0x29
CUFFT_FORWARD = -1
CURAND_RNG_PSEUDO_XORWOW = 101
CUSPARSE_INDEX_32I = 2
CUSPARSE_INDEX_BASE_ZERO = 0
CUSPARSE_OPERATION_NON_TRANSPOSE = 0
CUSPARSE_SPMV_ALG_DEFAULT = 0
NCCL_CONSTANTS = {"ncclFloat": 7, "ncclSum": 0}
CUDNN_TENSOR_NCHW = 0
CUDNN_DATA_FLOAT = 0
CUDNN_CROSS_CORRELATION = 1
CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM = 0
CUDA_ERROR_NO_DEVICE = 100

BROKEN_DRIVER = "libcuda does not load"
"""The cause of that Fault. For an error that the driver returns, the cause is its name."""
UPGRADE_DRIVER = "Upgrade the host's driver, or use an image with an older CUDA."
_OTHER_BUILD = "Use builds that have code for this GPU; files.architectures says which GPUs these serve."
_FAULTY_KERNEL = "A kernel went wrong. Use another release of the library that launched it."
DRIVER_ERRORS = {
    2: ("CUDA_ERROR_OUT_OF_MEMORY", "Free some of the GPU's memory; `nvidia-smi` shows who holds it."),
    34: ("CUDA_ERROR_STUB_LIBRARY", "A stub libcuda hides the driver. Take it off the loader's path."),
    46: (
        "CUDA_ERROR_DEVICE_UNAVAILABLE",
        "Another process holds this GPU in exclusive mode. Wait, or end it.",
    ),
    100: ("CUDA_ERROR_NO_DEVICE", "Give the container a GPU, and check CUDA_VISIBLE_DEVICES."),
    102: ("CUDA_ERROR_DEVICE_NOT_LICENSED", "Give this virtual GPU its licence."),
    209: ("CUDA_ERROR_NO_BINARY_FOR_GPU", _OTHER_BUILD),
    214: ("CUDA_ERROR_ECC_UNCORRECTABLE", "Reset this GPU, or use another. Its memory is faulty."),
    220: ("CUDA_ERROR_NVLINK_UNCORRECTABLE", "Reset this GPU, or use another. Its NVLink is faulty."),
    221: ("CUDA_ERROR_JIT_COMPILER_NOT_FOUND", "Put compute in NVIDIA_DRIVER_CAPABILITIES."),
    222: ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", UPGRADE_DRIVER),
    **{
        status: (f"CUDA_ERROR_{name}", _FAULTY_KERNEL)
        for status, name in {
            700: "ILLEGAL_ADDRESS",
            715: "ILLEGAL_INSTRUCTION",
            716: "MISALIGNED_ADDRESS",
        }.items()
    },
    802: ("CUDA_ERROR_SYSTEM_NOT_READY", "Start nvidia-fabricmanager on the host."),
    803: (
        "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "libcuda and the kernel module differ. Remove any libcuda from the image, or reboot the host.",
    ),
    804: (
        "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
        "Remove cuda-compat from the image, which this GPU cannot use, and upgrade the host's driver.",
    ),
    **{
        status: (f"CUDA_ERROR_MPS_{name}", "Check the host's Multi-Process Service, which shares this GPU.")
        for status, name in {
            805: "CONNECTION_FAILED",
            806: "RPC_FAILURE",
            807: "SERVER_NOT_READY",
            808: "MAX_CLIENTS_REACHED",
            809: "MAX_CONNECTIONS_REACHED",
            810: "CLIENT_TERMINATED",
        }.items()
    },
    999: ("CUDA_ERROR_UNKNOWN", "Reload the host's nvidia_uvm module, or reboot it."),
}

SHORTAGES = {
    # Each library's own status for what the host denies it.
    "cublas": (3, "CUBLAS_STATUS_ALLOC_FAILED"),
    "cufft": (2, "CUFFT_ALLOC_FAILED"),
    "curand": (102, "CURAND_STATUS_ALLOCATION_FAILED"),
    "cusolver": (2, "CUSOLVER_STATUS_ALLOC_FAILED"),
    "cusparse": (2, "CUSPARSE_STATUS_ALLOC_FAILED"),
    "nccl": (2, "ncclSystemError"),
    "nvrtc": (1, "NVRTC_ERROR_OUT_OF_MEMORY"),
}
SHORTAGES_OF_CUDNN = {
    # By its major version. Neither uses the other's numbers.
    8: {2: "CUDNN_STATUS_ALLOC_FAILED"},
    9: {
        4003: "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        4004: "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    },
}

RUNTIME_MESSAGES = {
    # How the CUDA runtime, and so every framework, words the same errors.
    "driver version is insufficient": UPGRADE_DRIVER,
    "driver on your system is too old": UPGRADE_DRIVER,
    "not supported in the installed CUDA driver": UPGRADE_DRIVER,
    "unsupported toolchain": UPGRADE_DRIVER,
    "no kernel image is available": _OTHER_BUILD,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _OTHER_BUILD,
    "stub library": DRIVER_ERRORS[34][1],
    "out of memory": DRIVER_ERRORS[2][1],
}

# The probe's own kernel, y = x * x + y with one element a thread.
KERNEL_NAME = b"square_add"
KERNEL_SOURCE = b"""
extern "C" __global__ void square_add(const float *x, float *y) {
    y[threadIdx.x] += x[threadIdx.x] * x[threadIdx.x];
}
"""
KERNEL_PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry square_add(.param .u64 x, .param .u64 y)
{
    .reg .b32 %r<2>;
    .reg .f32 %f<4>;
    .reg .b64 %rd<8>;
    ld.param.u64 %rd1, [x];
    ld.param.u64 %rd2, [y];
    cvta.to.global.u64 %rd3, %rd1;
    cvta.to.global.u64 %rd4, %rd2;
    mov.u32 %r1, %tid.x;
    mul.wide.u32 %rd5, %r1, 4;
    add.s64 %rd6, %rd3, %rd5;
    add.s64 %rd7, %rd4, %rd5;
    ld.global.f32 %f1, [%rd6];
    ld.global.f32 %f2, [%rd7];
    fma.rn.f32 %f3, %f1, %f1, %f2;
    st.global.f32 [%rd7], %f3;
    ret;
}
"""
"""The same kernel for an image without NVRTC; the driver compiles it."""


class Api:
    """Calls into one library, with the prototypes above. A status other than success is a Fault."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def status(self, name: str, *arguments: object) -> int:
        function = self._library[name]
        function.argtypes, function.restype = PROTOTYPES[name], c_int
        return int(function(*arguments))

    def __call__(self, name: str, *arguments: object) -> None:
        raise_for(name, self.status(name, *arguments))

    def create(self, name: str, *arguments: object) -> c_void_p:
        """Call a function whose first parameter receives a handle."""
        handle = c_void_p()
        self(name, ctypes.byref(handle), *arguments)
        return handle

    def integer(self, name: str, *arguments: object) -> int:
        """Call a function whose first parameter receives an int."""
        value = c_int()
        self(name, ctypes.byref(value), *arguments)
        return value.value


def raise_for(name: str, status: int) -> None:
    is_driver_call = name[2].isupper()
    if is_driver_call and status in DRIVER_ERRORS:
        error, remedy = DRIVER_ERRORS[status]
        raise Fault(f"{name} failed with {error} ({status})", remedy, error)
    of_cudnn = (("cudnn", row) for table in SHORTAGES_OF_CUDNN.values() for row in table.items())
    for prefix, (shortage, error) in (*SHORTAGES.items(), *of_cudnn):
        if name.startswith(prefix) and status == shortage:
            raise Fault(f"{name} failed with {error} ({status})")
    if status:
        raise Fault(f"{name} failed with status {status}")
