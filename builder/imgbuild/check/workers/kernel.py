"""The probe's own kernel, y = x * x + y with one element a thread."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

from imgbuild.check.workers import Fault
from imgbuild.check.workers.api import Api
from imgbuild.check.workers.libraries import open_library

NAME = b"square_add"
SOURCE = b"""
extern "C" __global__ void square_add(const float *x, float *y) {
    y[threadIdx.x] += x[threadIdx.x] * x[threadIdx.x];
}
"""
PTX = b"""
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
    program = nvrtc.create("nvrtcCreateProgram", SOURCE, b"probe.cu", 0, None, None)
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
