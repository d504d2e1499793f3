"""JAX gets CUDA from a plug-in, and falls back to the CPU when that cannot start."""

from __future__ import annotations

import os
import re
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from imgbuild.check.nvidia import SONAMES
from imgbuild.check.workers import Fault, numbers
from imgbuild.check.workers.libraries import exercise_cudnn, open_as, open_library, require_cudnn


def load() -> str:
    import_module("jax")
    cuda = next(
        (major for major in sorted(SONAMES, reverse=True) if find_spec(f"jax_cuda{major}_plugin")), None
    )
    if cuda is None:
        raise Fault("jax's CUDA plug-in is incomplete", "Install jax[cuda12] or jax[cuda13].")
    jaxlib, release = version("jaxlib"), version(f"jax-cuda{cuda}-plugin")
    if jaxlib != release:
        raise Fault(f"jaxlib is {jaxlib}, and its plug-in {release}", f"Install jax[cuda{cuda}]=={jaxlib}.")
    plugin = import_module(f"jax_plugins.xla_cuda{cuda}")
    # The steps of its initialize(), which stops early without a GPU. Older releases lack some.
    _call(plugin, "_load_nvidia_libraries")
    _call(plugin, "_import_extensions")
    versions = import_module(f"jax_cuda{cuda}_plugin._versions")
    for soname in SONAMES[cuda]:
        open_as(versions.__file__ or "", soname)
    built_with = versions.cudnn_build_version()
    major, minor = divmod(built_with // 100, 100 if built_with >= 90000 else 10)
    cudnn = exercise_cudnn(open_as(versions.__file__ or "", f"libcudnn.so.{major}"), cuda)
    require_cudnn(cudnn, major, minor)
    try:
        _call(plugin, "_check_cuda_versions", True)
    except (RuntimeError, SystemError) as error:
        # Once the versions have passed it counts the GPUs, which fails without a driver.
        if re.match("Outdated|Unable to load|cuDNN", str(error)):
            raise Fault(
                " ".join(str(error).split()), "Install the versions that this jax asks for."
            ) from None
    open_library(os.path.join(plugin.__path__[0], "xla_cuda_plugin.so"))
    return f"its plug-in for CUDA {cuda} loads, cuDNN {cudnn}"


def _call(plugin: ModuleType, name: str, *arguments: object) -> None:
    if hasattr(plugin, name):
        getattr(plugin, name)(*arguments)


def compute(device: int | None) -> numbers.Trial:
    image, filters, expected = numbers.convolution()
    x, w = _put(image, device).reshape(numbers.IMAGE), _put(filters, device).reshape(numbers.FILTERS)
    return _trial(import_module("jax").lax.conv(x, w, (1, 1), "VALID"), expected)


def xla(device: int | None) -> numbers.Trial:
    x, y, expected = numbers.square_add()
    operands = _put(x, device), _put(y, device)
    return _trial(import_module("jax").jit(lambda a, b: a * a + b)(*operands), expected)


def _put(values: list[float], device: int | None) -> Any:
    # Otherwise it takes most of the GPU's memory.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = import_module("jax")
    target = jax.devices("cpu" if device is None else "gpu")[device or 0]
    return jax.device_put(import_module("numpy").array(values, "float32"), target)


def _trial(result: Any, expected: list[float]) -> numbers.Trial:
    (place,) = result.devices()
    got = import_module("numpy").asarray(result).ravel().tolist()
    return numbers.Trial(got, expected, place.id if place.platform == "gpu" else None)
