"""PyTorch finds NVIDIA's wheels through its RPATH, but their own parts follow LD_LIBRARY_PATH."""

from __future__ import annotations

import os
import re
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import exercise_cudnn, find_mapped, open_as, open_library

_BACK_ENDS = {
    "math": "MATH",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
}


def load() -> str:
    torch = import_module("torch")
    if not torch.version.cuda:
        raise Fault(
            f"{torch.__file__} is a CPU-only build",
            "Install a CUDA build of torch, from an index that has one; its version does not end in +cpu.",
        )
    cuda = int(torch.version.cuda.split(".")[0])
    if find_spec("numpy"):
        # A torch that was built for NumPy 1 imports under NumPy 2, and fails here.
        torch.zeros(1).numpy()
    number, cudnn = torch.backends.cudnn.version(), ""
    if dispatcher := find_mapped("libcudnn.so"):
        cudnn = f", cuDNN {exercise_cudnn(open_library(dispatcher), cuda)}"
    elif number and number < 9000:
        # Most builds of torch 1 have it linked in.
        cudnn = f", cuDNN {number // 1000}.{number % 1000 // 100}.{number % 100}"
    library = find_mapped("libtorch_cuda.so")
    if library and find_mapped("libcublas.so"):
        # The first call of torch.linalg opens it, and it brings in cuSOLVER.
        linalg = library.replace("libtorch_cuda.so", "libtorch_cuda_linalg.so")
        if os.path.exists(linalg):
            open_as(library, linalg)
    return f"CUDA {torch.version.cuda}{cudnn}"


def compile_graph() -> str:
    """Run a function through torch.compile on the CPU. Return torch's reason, if it declines."""
    torch = import_module("torch")
    values = torch.tensor(numbers.random_values(64))
    try:
        compiled = torch.compile(lambda x: (x * 2).relu() + 1)
    except RuntimeError as error:
        if re.search(r"Python 3\.\d+", str(error)):
            return str(error)
        raise
    got = compiled(values).tolist()
    numbers.verify(numbers.Trial(got, [max(2 * it, 0) + 1 for it in values.tolist()], None), None)
    return ""


def compute(device: int | None) -> numbers.Trial:
    torch = import_module("torch")
    image, filters, expected = numbers.convolution()
    place = "cpu" if device is None else f"cuda:{device}"
    result = torch.nn.functional.conv2d(
        torch.tensor(image, device=place).reshape(numbers.IMAGE),
        torch.tensor(filters, device=place).reshape(numbers.FILTERS),
    )
    # cuDNN does the convolution; negating twice also runs kernels of torch's own.
    result = result.neg().neg()
    return trial_of(result, expected)


def trial_of(result: Any, expected: list[float]) -> numbers.Trial:
    return numbers.Trial(result.flatten().tolist(), expected, result.device.index if result.is_cuda else None)


def attention(device: int | None) -> dict[str, numbers.Trial]:
    """Try each back end alone. torch refuses one that it does not offer on this device."""
    torch = import_module("torch")
    if not hasattr(torch.nn.functional, "scaled_dot_product_attention"):
        return {}
    has_half = device is None or torch.cuda.get_device_capability(device) >= (7, 0)
    inputs, expected = numbers.attention()
    place, kind = "cpu" if device is None else f"cuda:{device}", torch.float16 if has_half else torch.float32
    operands = [torch.tensor([[rows]], dtype=kind, device=place) for rows in inputs]
    trials = {}
    for name in _BACK_ENDS:
        try:
            with warnings.catch_warnings(), _only(torch, name):
                warnings.simplefilter("ignore")
                trials[name] = trial_of(torch.nn.functional.scaled_dot_product_attention(*operands), expected)
        except RuntimeError as error:
            if name == "math" or not re.search("No available kernel|No viable backend", str(error)):
                raise
    return trials


def _only(torch: Any, name: str) -> Any:
    chooser = import_module("torch.nn.attention") if find_spec("torch.nn.attention") else None
    if chooser and hasattr(chooser, "sdpa_kernel"):
        return chooser.sdpa_kernel(getattr(chooser.SDPBackend, _BACK_ENDS[name]))
    # Before 2.3, which is also before cuDNN's.
    return torch.backends.cuda.sdp_kernel(name == "flash", name == "math", name == "efficient")
