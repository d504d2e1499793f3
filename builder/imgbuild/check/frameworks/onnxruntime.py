"""ONNX Runtime lists its CUDA provider whether or not that can load, and then falls back to the CPU."""

from __future__ import annotations

import os
import re
from importlib import import_module
from typing import Sequence

from imgbuild.check.elf import read_elf
from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import exercise_cudnn, open_as, open_library
from imgbuild.check.workers.placeholder import offer_driver

_CUDA = "CUDAExecutionProvider"


def _provider() -> str:
    return os.path.join(import_module("onnxruntime").__path__[0], "capi", "libonnxruntime_providers_cuda.so")


def prepare() -> None:
    """Load a placeholder for the driver.

    Without a driver even a healthy provider crashes as it loads. It asks the first placeholder only.
    """
    if os.path.exists(_provider()):
        offer_driver(_provider())


def load() -> str:
    runtime = import_module("onnxruntime")
    if _CUDA not in runtime.get_available_providers():
        raise Fault(
            f"{os.path.dirname(runtime.__file__ or '')} holds a build without {_CUDA}",
            "Uninstall onnxruntime, which overwrites onnxruntime-gpu, and reinstall onnxruntime-gpu.",
        )
    provider = _provider()
    needed = " ".join(read_elf(provider).needed)
    cuda, cudnn = (re.search(rf"{name}\.so\.(\d+)", needed) for name in ("libcublas", "libcudnn"))
    major = int(cuda[1]) if cuda else None
    try:
        open_library(provider)
    except Fault as fault:
        # The loader names the first library that it misses; the provider's CUDA says why.
        raise Fault(f"{provider} is built for CUDA {major}: {fault}") from None
    if not cudnn and major:
        # From 1.28 it opens these at the first operator that needs them.
        open_as(provider, f"libcufft.so.{major - 1}")
    version = exercise_cudnn(open_as(provider, cudnn[0] if cudnn else "libcudnn.so.9"), major)
    return f"its provider for CUDA {major} loads, cuDNN {version}"


def compute(device: int | None) -> numbers.Trial:
    runtime, numpy = import_module("onnxruntime"), import_module("numpy")
    options = runtime.SessionOptions()
    if device is not None:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = "CPUExecutionProvider" if device is None else (_CUDA, {"device_id": device})
    session = runtime.InferenceSession(_model(), options, providers=[provider])
    session.disable_fallback()
    image, filters, expected = numbers.convolution()
    inputs = {
        "x": numpy.array(image, "float32").reshape(numbers.IMAGE),
        "w": numpy.array(filters, "float32").reshape(numbers.FILTERS),
    }
    (result,) = session.run(None, inputs)
    used = session.get_provider_options().get(_CUDA) if session.get_providers()[0] == _CUDA else None
    return numbers.Trial(result.ravel().tolist(), expected, int(used["device_id"]) if used else None)


def _model() -> bytes:
    """Encode y = Neg(Neg(Conv(x, w))) by onnx.proto's field numbers, since the onnx package is seldom there.

    cuDNN does the convolution, and Neg is a kernel of the provider's own.
    """

    def tensor(name: str, shape: Sequence[int]) -> bytes:
        dimensions = b"".join(_field(1, _field(1, size)) for size in shape)
        return _field(1, name) + _field(2, _field(1, _field(1, 1) + _field(2, dimensions)))

    def node(operator: str, inputs: str, output: str) -> bytes:
        return _field(
            1, b"".join(_field(1, name) for name in inputs) + _field(2, output) + _field(4, operator)
        )

    graph = (
        node("Conv", "xw", "a")
        + node("Neg", "a", "b")
        + node("Neg", "b", "y")
        + _field(2, "probe")
        + _field(11, tensor("x", numbers.IMAGE))
        + _field(11, tensor("w", numbers.FILTERS))
        + _field(12, tensor("y", numbers.RESULT))
    )
    ir_version, opset = 7, 13
    return _field(1, ir_version) + _field(7, graph) + _field(8, _field(2, opset))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
