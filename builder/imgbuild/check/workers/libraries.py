"""Loads NVIDIA's libraries as programs do, and makes them open their lazy parts."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_int, c_size_t
from importlib import import_module
from typing import Sequence

from imgbuild.check.elf import read_elf
from imgbuild.check.loader import files_in, resolve
from imgbuild.check.nvidia import identify
from imgbuild.check.workers import Fault, mapped_files
from imgbuild.check.workers.placeholder import offer_driver

# Each cudnn<Name>VersionCheck makes the dispatcher open that sub-library.
_CUDNN_CHECKS = {
    8: ("OpsInfer", "OpsTrain", "CnnInfer", "CnnTrain", "AdvInfer", "AdvTrain"),
    9: ("Graph", "Ops", "Cnn", "Adv"),
}
_CUDNN_ENGINES = ("engines_precompiled", "engines_runtime_compiled", "heuristic")
"""In cuDNN 9 only the first convolution opens these."""


def open_library(name: str) -> ctypes.CDLL:
    """Open a library by name or path, with every symbol bound, so that a missing one shows now."""
    path = resolve(name)
    if path and "libcuda.so.1" in read_elf(path).needed:
        offer_driver(path)
    try:
        return ctypes.CDLL(name, os.RTLD_NOW)
    except OSError as error:
        raise Fault(str(error)) from None


def open_as(requester: str, name: str) -> ctypes.CDLL:
    """Open what a dlopen inside `requester` would: a library that is loaded, else one on its search path."""
    with suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return open_library(resolve(name, read_elf(requester)) or name)


def find_mapped(prefix: str) -> str | None:
    return next((path for path in mapped_files() if os.path.basename(path).startswith(prefix)), None)


def version_of(library: ctypes.CDLL, call: str) -> str:
    """Ask a library for its version, which is empty if this release cannot say."""
    if not call or not hasattr(library, call):
        return ""

    def ask(*inputs: int, outputs: int = 1) -> list[int]:
        values = [c_int() for _ in range(outputs)]
        status = getattr(library, call)(*inputs, *map(byref, values))
        if status:
            raise Fault(f"{call} returned status {status}")
        return [value.value for value in values]

    if call.endswith("GetProperty"):
        parts = [ask(field)[0] for field in range(3)]
    elif call == "cudaRuntimeGetVersion":
        try:
            (number,) = ask()
        except Fault:
            return ""  # CUDA 11 answers only when it has a driver.
        parts = [number // 1000, number % 1000 // 10]
    elif call == "ncclGetVersion":
        (number,) = ask()
        scale = 10000 if number >= 10000 else 1000
        parts = [number // scale, number % scale // 100, number % 100]
    else:
        parts = ask(outputs=2)
    return ".".join(map(str, parts))


def exercise_cudnn(dispatcher: ctypes.CDLL, cuda_major: int | None = None) -> str:
    """Open all that a convolution will, through this dispatcher, and return the version that answers."""
    version = version_of(dispatcher, "cudnnGetProperty")
    major = int(version.split(".")[0])
    for part in _CUDNN_CHECKS.get(major, ()):
        status = getattr(dispatcher, f"cudnn{part}VersionCheck")()
        if status:
            raise Fault(f"cudnn{part}VersionCheck returned {status}: cuDNN's parts are of different releases")
    dispatcher.cudnnGetCudartVersion.restype = c_size_t
    built_for = dispatcher.cudnnGetCudartVersion() // 1000
    core = find_mapped(f"libcudnn_graph.so.{major}") or find_mapped(f"libcudnn_ops_infer.so.{major}")
    if cuda_major and built_for != cuda_major:
        raise Fault(
            f"{core} is cuDNN {version} for CUDA {built_for}, not for CUDA {cuda_major}",
            f"Replace it with nvidia-cudnn-cu{cuda_major}.",
        )
    if core:
        beside = filter(None, map(identify, files_in(os.path.dirname(core))))
        parts = [name.stem for name in beside if name.stem.startswith("libcudnn_") and name.major == major]
        engines = [f"libcudnn_{engine}" for engine in _CUDNN_ENGINES if major >= 9]
        for stem in dict.fromkeys(engines + parts):
            open_as(core, f"{stem}.so.{major}")
    return version


def require_cudnn(version: str, major: int, minor: int) -> None:
    """Apply XLA's rule for cuDNN's version, which XLA applies only at a GPU's first convolution."""
    if tuple(map(int, version.split(".")[:2])) < (major, minor):
        raise Fault(
            f"it was built with cuDNN {major}.{minor}, and {find_mapped('libcudnn.so')} is only {version}",
            f"Install cuDNN {major}.{minor} or a later {major}.x.",
        )


def load(name: str, cuda_major: int | None) -> str:
    """Open one component by its soname or path, and return the version that it reports."""
    identity = identify(name)
    assert identity is not None
    library = open_library(name)
    if identity.library.name == "cudnn":
        return exercise_cudnn(library, cuda_major)
    if identity.library.name == "nvrtc":
        from imgbuild.check.workers.kernel import compile_kernel

        # Its version call works without its builtins; only a compile opens those.
        compile_kernel(library, 75)
    return version_of(library, identity.library.version_call)


def open_all(paths: Sequence[str], with_torch: bool) -> None:
    if with_torch:
        import_module("torch")
    for path in paths:
        open_library(path)
