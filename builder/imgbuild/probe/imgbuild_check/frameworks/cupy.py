"""CuPy imports with no CUDA library at all, and compiles nearly every kernel with NVRTC when first used."""

from __future__ import annotations

from contextlib import nullcontext
from importlib import import_module
from itertools import product

from ..workers import Fault, numbers

_SOURCE = '#include <cuda_fp16.h>\nextern "C" __global__ void copy(__half *x) { x[0] = x[1]; }\n'


def load() -> str:
    cupy = import_module("cupy")
    for library in ("cublas", "curand", "cusolver", "cusparse", "cufft"):
        getattr(cupy.cuda, library)
    compiler = import_module("cupy.cuda.compiler")
    nvrtc = cupy.cuda.nvrtc
    version = "{}.{}".format(*nvrtc.getVersion())
    if hasattr(compiler, "_get_extra_include_dir_opts"):
        try:
            program = nvrtc.createProgram(_SOURCE, "probe.cu", [], [])
            nvrtc.compileProgram(program, ["-arch=sm_75", *compiler._get_extra_include_dir_opts()])
        except RuntimeError as error:
            raise Fault(f"cupy cannot compile a kernel that includes CUDA's headers: {error}", "x") from None
    return f"NVRTC {version} compiles with CUDA's headers"


def compute(device: int | None) -> numbers.Trial:
    """CuPy has no CPU mode. There NumPy, whose interface it copies, runs the same lines."""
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
