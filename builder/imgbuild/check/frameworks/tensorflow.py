"""TensorFlow opens every CUDA library lazily, and quietly skips the GPU if one is missing."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import requires
from pathlib import Path
from typing import Any, Iterator

from imgbuild.check.nvidia import SONAMES
from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import exercise_cudnn, find_mapped, open_as, require_cudnn


def load() -> str:
    tensorflow = import_module("tensorflow")
    build = tensorflow.sysconfig.get_build_info()
    if not build.get("is_cuda_build"):
        raise Fault(f"{tensorflow.__file__} is a CPU-only build", "Install tensorflow[and-cuda] instead.")
    cuda_version, cudnn_version = built_with(build, Path(tensorflow.sysconfig.get_include()))
    cuda = int(cuda_version.split(".")[0])
    library = find_mapped("libtensorflow_framework.so") or ""
    for soname in SONAMES.get(cuda, ()):
        open_as(library, soname)
    cudnn = exercise_cudnn(open_as(library, f"libcudnn.so.{cudnn_version.split('.')[0]}"), cuda)
    # Its build information has only cuDNN's major version. Its and-cuda extra has the rest.
    floor = re.search(
        r"nvidia-cudnn-cu\d+\S*? ?\(?[>=]=(\d+)\.(\d+)", "\n".join(requires("tensorflow") or ())
    )
    if floor:
        require_cudnn(cudnn, int(floor[1]), int(floor[2]))
    return f"CUDA {cuda_version}, cuDNN {cudnn}"


def built_with(build: dict[str, str], include: Path) -> tuple[str, str]:
    """Return the versions of CUDA and cuDNN.

    2.22 leaves them out of its build information, but ships the header.
    """
    if "cuda_version" in build:
        return build["cuda_version"], build["cudnn_version"]
    for header in include.rglob("cuda_config.h"):
        defined = dict(re.findall(r'#define TF_(CUDA|CUDNN)_VERSION "([\d.]+)"', header.read_text()))
        if len(defined) == 2:
            return defined["CUDA"], defined["CUDNN"]
    raise Fault(
        f"neither its build information nor a cuda_config.h under {include} names its CUDA",
        "Reinstall tensorflow, with its include folder.",
    )


@contextmanager
def _on(device: int | None) -> Iterator[Any]:
    # Otherwise it takes all the memory of every GPU.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    tensorflow = import_module("tensorflow")
    tensorflow.config.set_soft_device_placement(False)
    with tensorflow.device("/CPU:0" if device is None else f"/GPU:{device}"):
        yield tensorflow


def compute(device: int | None) -> numbers.Trial:
    image, filters, expected = numbers.convolution()
    with _on(device) as tensorflow:
        x = tensorflow.transpose(tensorflow.reshape(image, numbers.IMAGE), (0, 2, 3, 1))
        w = tensorflow.transpose(tensorflow.reshape(filters, numbers.FILTERS), (2, 3, 1, 0))
        result = tensorflow.nn.conv2d(x, w, strides=1, padding="VALID")
        # Casts and element-wise operations are generated kernels, which can fail where cuDNN's work.
        wide = tensorflow.cast(tensorflow.transpose(result, (0, 3, 1, 2)), tensorflow.float64)
        return _trial(tensorflow, tensorflow.multiply(wide, 2.0), [2 * value for value in expected])


def xla(device: int | None) -> numbers.Trial:
    x, y, expected = numbers.square_add()
    with _on(device) as tensorflow:
        compiled = tensorflow.function(lambda a, b: a * a + b, jit_compile=True, autograph=False)
        return _trial(tensorflow, compiled(tensorflow.constant(x), tensorflow.constant(y)), expected)


def _trial(tensorflow: Any, result: Any, expected: list[float]) -> numbers.Trial:
    place, got = tensorflow.DeviceSpec.from_string(result.backing_device), result.numpy().ravel().tolist()
    return numbers.Trial(got, expected, place.device_index if place.device_type == "GPU" else None)
