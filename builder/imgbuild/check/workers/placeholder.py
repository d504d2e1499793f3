"""A stand-in for the driver, for libraries that cannot even be loaded without one.

It lives in one worker's memory, and every function of it fails, so it can prove nothing about a GPU.
"""

from __future__ import annotations

import ctypes
import os
import struct
import tempfile
from contextlib import suppress
from typing import Sequence

from imgbuild.check.elf import host_machine, read_elf

_SONAME = "libcuda.so.1"
_MARK = "imgbuild_placeholder"
# "return 34", which is CUDA_ERROR_STUB_LIBRARY, for x86-64 and AArch64.
_FAIL = {62: bytes.fromhex("b822000000c3"), 183: bytes.fromhex("40048052c0035fd6")}
_PAGE = 0x10000


def offer_driver(user: str, sonames: Sequence[str] = (_SONAME,)) -> None:
    """Load a placeholder that has the `cu*` functions named in that file, unless there is a driver."""
    with suppress(OSError):
        if not hasattr(ctypes.CDLL(_SONAME), _MARK):
            return
    functions = [_MARK, *read_elf(user).strings(r"cu[A-Z]\w{2,60}")]
    for soname in sonames:
        _load(shared_object(functions, soname))


def _load(image: bytes) -> None:
    try:
        # No file is needed this way, so it works on a read-only root and where /tmp is mounted noexec.
        descriptor = os.memfd_create("placeholder")
    except (AttributeError, OSError):
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.write(descriptor, image)
    # Global, so that a second placeholder adds to the functions of the first.
    ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_GLOBAL)


def shared_object(functions: Sequence[str], soname: str = _SONAME) -> bytes:
    """Return the smallest ELF library that glibc accepts: a segment of data, then one with the code."""
    strings = b"\0" + soname.encode() + b"\0"
    symbols = bytes(24)
    for name in functions:
        symbols += struct.pack("<IBBHQQ", len(strings), 0x12, 0, 1, _PAGE * 16, 0)
        strings += name.encode() + b"\0"
    count = len(functions) + 1
    # One hash bucket, whose chain runs from the last symbol to the first.
    hashes = struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))
    dynamic_at, dynamic_size = 64 + 4 * 56, 7 * 16
    symbols_at = dynamic_at + dynamic_size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    end = strings_at + len(strings)
    code = _FAIL[host_machine()]

    def segment(kind: int, flags: int, at: int, size: int, alignment: int) -> bytes:
        return struct.pack("<IIQQQQQQ", kind, flags, at, at, at, size, size, alignment)

    header = struct.pack(
        "<16sHHIQQQIHHHHHH", b"\x7fELF\x02\x01\x01", 3, host_machine(), 1, 0, 64, 0, 0, 64, 56, 4, 64, 0, 0
    )
    segments = (
        segment(1, 6, 0, end, _PAGE)  # PT_LOAD, read and write
        + segment(1, 5, _PAGE * 16, len(code), _PAGE)  # PT_LOAD, read and execute
        + segment(2, 6, dynamic_at, dynamic_size, 8)  # PT_DYNAMIC
        + segment(0x6474E551, 6, 0, 0, 16)  # PT_GNU_STACK, not executable
    )
    # DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL.
    tags = (14, 1, 4, hashes_at, 5, strings_at, 6, symbols_at, 10, len(strings), 11, 24, 0, 0)
    data = header + segments + struct.pack("<14Q", *tags) + symbols + hashes + strings
    return data.ljust(_PAGE * 16, b"\0") + code
