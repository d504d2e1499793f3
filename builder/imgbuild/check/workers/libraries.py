"""Loads NVIDIA's libraries as programs do, makes them open their lazy parts, and compiles with NVRTC."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from importlib import import_module
from typing import Sequence

from imgbuild.check.elf import Damaged, read_elf
from imgbuild.check.loader import files_in, resolve
from imgbuild.check.nvidia import identify
from imgbuild.check.workers import Fault, mapped_files
from imgbuild.check.workers.api import KERNEL_SOURCE, Api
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
    # The parts of cuDNN 8.5 try the driver by both names as they load, and its dispatcher takes a failure
    # of that for its own, and aborts. NVIDIA's container toolkit supplies both.
    if path := find_mapped("libcudnn.so.8"):
        with suppress(Damaged):
            part = os.path.join(os.path.dirname(path), "libcudnn_cnn_infer.so.8")
            offer_driver(part, ("libcuda.so.1", "libcuda.so"))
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
        # Its version call works without its builtins; only a compile opens those.
        compile_kernel(library, 75)
    return version_of(library, identity.library.version_call)


def open_all(paths: Sequence[str], with_torch: bool) -> None:
    if with_torch:
        import_module("torch")
    for path in paths:
        open_library(path)


def compile_kernel(library: ctypes.CDLL, gpu: int) -> bytes:
    """Compile a cubin if this NVRTC knows that GPU, since an older driver refuses its PTX; otherwise PTX."""
    nvrtc = Api(library)
    known = [gpu]
    has_cubins = hasattr(library, "nvrtcGetSupportedArchs")
    if has_cubins:
        architectures = (c_int * nvrtc.integer("nvrtcGetNumSupportedArchs"))()
        nvrtc("nvrtcGetSupportedArchs", architectures)
        known = [sm for sm in architectures if sm <= gpu]
    if not known:
        raise Fault(f"this NVRTC no longer compiles for sm_{gpu}", "Use an image with an older CUDA.")
    native = has_cubins and max(known) == gpu
    option = f"--gpu-architecture={'sm' if native else 'compute'}_{max(known)}"
    return _compiled(nvrtc, option, "CUBIN" if native else "PTX")


def refused_targets(library: str, gpus: list[int]) -> list[int]:
    """List the architectures for which this NVRTC makes no machine code."""
    nvrtc, refused = Api(open_library(library)), []
    for gpu in gpus:
        try:
            _compiled(nvrtc, f"--gpu-architecture=sm_{gpu}", "CUBIN")
        except Fault:
            refused.append(gpu)
    return refused


def _compiled(nvrtc: Api, option: str, what: str) -> bytes:
    program = nvrtc.create("nvrtcCreateProgram", KERNEL_SOURCE, b"probe.cu", 0, None, None)
    try:
        nvrtc("nvrtcCompileProgram", program, 1, (c_char_p * 1)(option.encode()))
    except Fault as fault:
        log = _fetch(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise Fault(f"NVRTC cannot compile: {' '.join(log.split())} ({fault})") from None
    return _fetch(nvrtc, program, what)


def _fetch(nvrtc: Api, program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    nvrtc(f"nvrtcGet{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc(f"nvrtcGet{what}", program, buffer)
    return buffer.raw
