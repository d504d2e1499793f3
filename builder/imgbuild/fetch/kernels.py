"""Reads which GPUs a wheel has code for, from the fat binaries in its libraries."""

import io
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import httpx

from imgbuild.check.conventions import is_optional_file
from imgbuild.check.elf import NATIVE, UNSUPPORTED, Container, Damaged, parse, verdict
from imgbuild.check.gpus import ARCHITECTURES, Code
from imgbuild.fetch.binaries import is_library
from imgbuild.fetch.evidence import UNREADABLE, open_wheel
from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import write_atomic

_CHUNK = 4 << 20
_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_HEADER = 16
_LARGEST = 512 << 20


def read_code(file: IndexFile, client: httpx.Client, settings: IndexSettings) -> tuple[str, ...]:
    """Return what all of a wheel's kernels have, such as sm_86 or compute_90. Empty if that cannot be told.

    This reads its libraries whole, and keeps the answer by the wheel's hash.
    """
    path = Folder.SCANS.path() / f"{file.sha256}-code-1.json" if file.sha256 else None
    if path and (kept := read_sealed(path)):
        return tuple(kept["code"])
    containers: Counter[Container] = Counter()
    try:
        with open_wheel(file, client, settings) as archive:
            for name in _own_libraries(archive):
                with archive.open(name) as stream:
                    for found in containers_in(stream):
                        containers.update(found)
    except UNREADABLE:
        return ()
    held = sorted(it for it in frozenset[Code]().union(*containers) if _holds_throughout(it, containers))
    code = tuple(f"{'compute' if it.is_ptx else 'sm'}_{it.sm}{it.suffix}" for it in held)
    if path:
        write_atomic(path, sealed({"code": code}))
    return code


def _own_libraries(archive: zipfile.ZipFile) -> list[str]:
    libraries = filter(is_library, archive.namelist())
    return [name for name in libraries if ".libs/" not in name and not is_optional_file(name)]


def _holds_throughout(code: Code, containers: Counter[Container]) -> bool:
    """Tell it from the code of a few kernels that are tuned for one generation."""
    verdicts = {verdict(containers, row.number) for row in ARCHITECTURES if code.runs_on(row.number)}
    return UNSUPPORTED not in verdicts if code.is_ptx else verdicts == {NATIVE}


def containers_in(stream: IO[bytes]) -> Iterator[Counter[Container]]:
    """Find each container by its first bytes. A zip's member gives its table of sections only at the end."""
    data = bytearray()

    def has(size: int) -> bool:
        while len(data) < size and (chunk := stream.read(_CHUNK)):
            data.extend(chunk)
        return len(data) >= size

    while has(_HEADER):
        if (at := data.find(_START)) != 0:
            del data[: at if at > 0 else -len(_START)]
            continue
        size, used = _HEADER + struct.unpack_from("<Q", data, len(_START))[0], len(_START)
        # The same bytes also occur in the code that looks for containers.
        with suppress(Damaged):
            if size <= _LARGEST and has(size):
                yield parse(io.BytesIO(data[:size]), 0, size)
                used = size
        del data[:used]
