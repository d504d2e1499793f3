"""CuPy imports with no CUDA library at all, and compiles nearly every kernel with NVRTC when first used."""

from __future__ import annotations

from contextlib import nullcontext
from importlib import import_module
from itertools import product

from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import open_library, version_of

_SOURCE = '#include <cuda_fp16.h>\nextern "C" __global__ void copy(__half *x) { x[0] = x[1]; }\n'


def load() -> str:
    cupy = import_module("cupy")
    for library in ("cublas", "curand", "cusolver", "cusparse", "cufft"):
        # Asking for the attribute is what loads it, except for cuFFT before version 14.
        if not hasattr(cupy.cuda, library):
            import_module(f"cupy.cuda.{library}")
    nvrtc, core = cupy.cuda.nvrtc, import_module("cupy._core.core")
    try:
        version = "{}.{}".format(*nvrtc.getVersion())
    except cupy.cuda.runtime.CUDARuntimeError:
        # To choose an NVRTC it asks the runtime for its version, which CUDA 11 tells only with a driver.
        version = version_of(open_library("libnvrtc.so.11.2"), "nvrtcVersion")
    if not hasattr(core, "add_runtime_include_dirs"):
        # Older releases ask the GPU before they look for headers.
        return f"NVRTC {version}"
    try:
        options = core.add_runtime_include_dirs(())
        nvrtc.compileProgram(nvrtc.createProgram(_SOURCE, "probe.cu", [], []), ["-arch=sm_75", *options])
    except RuntimeError as error:
        raise Fault(
            f"it cannot compile a kernel that includes CUDA's headers: {error}",
            "Install the wheels of the CUDA runtime and NVRTC, with their include folders.",
        ) from None
    return f"NVRTC {version} compiles a kernel for sm_75 with CUDA's headers"


def compute(device: int | None) -> numbers.Trial:
    """Run a convolution.

    CuPy has no CPU mode. There NumPy, whose interface it copies, runs the same lines.
    """
    arrays = import_module("numpy" if device is None else "cupy")
    image, filters, expected = numbers.convolution()
    _, outputs, height, _ = numbers.RESULT
    _, channels, rows, _ = numbers.FILTERS
    with nullcontext() if device is None else arrays.cuda.Device(device):
        x = arrays.array(image, "float32").reshape(numbers.IMAGE)
        w = arrays.array(filters, "float32").reshape(numbers.FILTERS)
        result = arrays.stack(
            [
                sum(
                    arrays.convolve(x[0, c, y + r], w[k, c, r, ::-1], "valid")
                    for c, r in product(range(channels), range(rows))
                )
                for k, y in product(range(outputs), range(height))
            ]
        )
        # Multiplying by the identity sends it through cuBLAS too.
        result = result @ arrays.eye(result.shape[1], dtype="float32")
        got = result.ravel().tolist()
    return numbers.Trial(got, expected, getattr(getattr(result, "device", None), "id", None))
