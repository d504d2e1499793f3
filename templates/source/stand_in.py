"""Passes for torch while a setup.py is asked for its metadata, which then needs none of the stack.

It has what such scripts use to declare extensions. A script that uses more fails, and gets the real one.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from setuptools import Extension  # type: ignore[import-untyped]
from setuptools.command.build_ext import build_ext  # type: ignore[import-untyped]


class BuildExtension(build_ext):  # type: ignore[misc]
    @classmethod
    def with_options(cls, **_: object) -> type:
        return cls


class TorchVersion(str):
    """As torch's own, it compares with text and with tuples by its numbers."""

    def _difference(self, other: Any) -> int:
        parts = other if isinstance(other, tuple) else str(other).partition("+")[0].split(".")
        own, others = [*map(int, self.partition("+")[0].split("."))], [*map(int, parts), 0, 0][:3]
        return (own > others) - (own < others)

    def __lt__(self, other: Any) -> bool:
        return self._difference(other) < 0

    def __le__(self, other: Any) -> bool:
        return self._difference(other) <= 0

    def __gt__(self, other: Any) -> bool:
        return self._difference(other) > 0

    def __ge__(self, other: Any) -> bool:
        return self._difference(other) >= 0


def _extension(name: str, sources: list[str], *_: object, **__: object) -> Extension:
    return Extension(name, list(map(str, sources)))


def _add_module(name: str, **members: object) -> None:
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(members, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


_version, _cuda = TorchVersion(os.environ["IMGBUILD_TORCH"]), os.environ["IMGBUILD_CUDA"]
_threads = "ATen parallel backend: OpenMP\n"
_add_module("torch", __version__=_version, compiled_with_cxx11_abi=lambda: _version >= "2.7")
_add_module("torch.version", __version__=_version, cuda=_cuda, hip=None, debug=False)
_add_module("torch.__config__", parallel_info=lambda: _threads)
_add_module("torch._C", _GLIBCXX_USE_CXX11_ABI=_version >= "2.7", _parallel_info=lambda: _threads)
_add_module(
    "torch.cuda",
    is_available=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_capability=lambda *_: (8, 0),
    get_arch_list=lambda: ["sm_80"],
)
_add_module("torch.backends")
_add_module("torch.backends.mps", is_available=lambda: False)
_add_module("torch.utils")
_add_module(
    "torch.utils.cpp_extension",
    BuildExtension=BuildExtension,
    CppExtension=_extension,
    CUDAExtension=_extension,
    CUDA_HOME="/usr/local/cuda",
    ROCM_HOME=None,
    IS_HIP_EXTENSION=False,
    COMMON_NVCC_FLAGS=[],
    include_paths=lambda *_, **__: [],
    library_paths=lambda *_, **__: [],
)
