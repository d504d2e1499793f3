"""Links NVIDIA's wheels, and conda's nvcc if there is one, into a conventional /usr/local/cuda."""

from __future__ import annotations

import json
import platform
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from changes import Changes

CUDA = Path("/usr/local/cuda")
CONDA_NVCC = Path("/opt/nvcc")
TARGET = "sbsa-linux" if platform.machine() == "aarch64" else "x86_64-linux"
SHARED_LIBRARY = re.compile(r"(lib.+\.so)(\.\d+)+")

# nvcc looks for this beside the name that it was called by, so the whole toolkit is the tree of links.
_NVCC_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
CUDAFE_FLAGS +=
PTXAS_FLAGS +=
"""
# CUDA 13 has this folder. CMake fails if nvcc names one that does not exist.
_CCCL = 'SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)\n'


def link_tree(changes: Changes, wheel_files: Iterable[Path], cuda: str, compiler: str | None) -> None:
    """`wheel_files` are absolute. They come first, so a file that conda also has is taken from the wheel."""
    for path in wheel_files:
        _link(changes, path, path.parts[path.parts.index("site-packages") + 1 :])
    for path in sorted(CONDA_NVCC.rglob("*")):
        parts = path.relative_to(CONDA_NVCC).parts
        if path.is_file() and (parts[0] in ("bin", "nvvm") or parts[:2] == ("targets", TARGET)):
            _link(changes, path, parts)

    changes.write(CUDA / "version.json", json.dumps({"cuda": {"name": "CUDA SDK", "version": cuda}}) + "\n")
    changes.link(CUDA / "targets" / TARGET / "include", "../../include")
    changes.link(CUDA / "targets" / TARGET / "lib", "../../lib64")
    if (CUDA / "bin/nvcc").exists():
        changes.write(CUDA / "bin/nvcc.profile", _NVCC_PROFILE + _CCCL * (CUDA / "include/cccl").exists())
    if compiler:
        _name_compiler(changes, compiler)


def _link(changes: Changes, path: Path, parts: tuple[str, ...]) -> None:
    start = next((n for n, part in enumerate(parts[:-1]) if part in ("bin", "include", "lib", "nvvm")), None)
    if start is None or path.suffix in (".py", ".pyc"):
        return
    folder = CUDA.joinpath("lib64" if parts[start] == "lib" else parts[start], *parts[start + 1 : -1])
    changes.link(folder / path.name, path)
    if match := SHARED_LIBRARY.fullmatch(path.name):
        changes.link(folder / match[1], path.name)


def _name_compiler(changes: Changes, version: str) -> None:
    """Give the compiler that nvcc accepts the plain names, ahead of the base's default one on PATH."""
    for name, program in (("gcc", "gcc"), ("cc", "gcc"), ("g++", "g++"), ("c++", "g++")):
        if found := shutil.which(f"{program}-{version}"):
            changes.link(CUDA / "bin" / name, found)
