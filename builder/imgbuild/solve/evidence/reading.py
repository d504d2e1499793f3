"""Reads the telling parts of a wheel by range requests, and keeps the answer by the wheel's hash."""

import re
import zipfile
import zlib
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import IO, cast

import httpx
from pydantic import BaseModel, ValidationError

from imgbuild import fetch
from imgbuild.binaries.scan import Binary, BinaryReader, is_library
from imgbuild.cache.folders import Folder
from imgbuild.cache.sealed import read_sealed, sealed
from imgbuild.fetch.listing import local_path
from imgbuild.fetch.ranges import NoRanges, RemoteFile
from imgbuild.files import write_atomic
from imgbuild.frameworks.plugins import cuda_in_name, is_optional_file

_FORMAT = 1
_MB = 1 << 20
_HEAD = 2 * _MB
"""A linker puts the names of libraries and symbols this near the start, unless patchelf has moved them."""
_BUDGET = 32 * _MB
_ALWAYS_CHEAP = _MB // 4
_GPU_WORDS = re.compile(r"cuda|cudnn|nvidia|\bgpu|[-_]gpu|cu1\d|torch\b", re.IGNORECASE)
_BUILD_NOTES = re.compile(r"[^/]+/(_?version(/__init__)?\.py|cpp_lib\.json)")
_NOTED_CUDA = re.compile(rb"""(?m)^\s*"?cuda(?:_version)?"?\s*[:=]\s*['"]?(1\d)\.?\d""")


class Contents(BaseModel):
    """Empty for a wheel that cannot be read in parts."""

    requires: list[str] = []
    modules: list[str] = []
    """The top-level folders that hold code."""
    libraries: list[str] = []
    has_cuda_sources: bool = False
    is_for_gpus: bool = False
    """Whether its name, summary, classifiers or file names say so."""
    binaries: list[Binary] = []
    links_torch: bool = False
    """Whether a binary uses torch's C++ interface, which changes with each minor release."""
    noted_cuda: int | None = None
    """The CUDA family in a file such as version.py."""


def cache_path(sha256: str, thorough: bool) -> Path:
    return Folder.SCANS.path() / f"{sha256}-{'binaries' if thorough else 'outline'}-{_FORMAT}.json"


def read_contents(
    file: fetch.IndexFile, thorough: bool, client: httpx.Client, settings: fetch.IndexSettings
) -> Contents:
    """Read a wheel. Without `thorough`, large binaries are read only if something hints at a GPU."""
    path = cache_path(file.sha256, thorough) if file.sha256 else None
    try:
        return Contents.model_validate(path and read_sealed(path))
    except ValidationError:
        pass
    try:
        local = file.url.startswith("file:")
        with local_path(file.url).open("rb") if local else RemoteFile(file, client, settings) as stream:
            contents = _read(zipfile.ZipFile(cast(IO[bytes], stream)), thorough)
    except (NoRanges, FileNotFoundError, zipfile.BadZipFile, zlib.error, EOFError):
        return Contents()  # The build reads every wheel whole, and reports any damage.
    if path:
        write_atomic(path, sealed(contents.model_dump(exclude_defaults=True)))
    return contents


def _read(archive: zipfile.ZipFile, thorough: bool) -> Contents:
    names = archive.namelist()
    texts = (archive.read(name) for name in names if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
    metadata = BytesHeaderParser().parsebytes(next(texts, b""))
    requires = [" ".join(str(line).split()) for line in metadata.get_all("Requires-Dist", [])]
    libraries = list(filter(is_library, names))
    about = [str(it) for key in ("Name", "Summary", "Classifier") for it in metadata.get_all(key, [])]
    contents = Contents(
        requires=requires,
        modules=sorted({name.partition("/")[0] for name in names if name.endswith("/__init__.py")}),
        libraries=libraries,
        has_cuda_sources=any(name.endswith(".cu") for name in names),
        is_for_gpus=bool(libraries and re.search(r"(?i)cuda|[-_ ]gpu", " ".join([*about, *libraries]))),
    )
    members = [
        archive.getinfo(name)
        for name in libraries
        # A bundled library is not what the package calls first, and a name with a CUDA release tells enough.
        if ".libs/" not in name and not is_optional_file(name) and not cuda_in_name(name)
    ]
    hinted = contents.is_for_gpus or _GPU_WORDS.search(" ".join([*about, *requires, *libraries]))
    if members and (thorough or hinted or sum(it.compress_size for it in members) <= _ALWAYS_CHEAP):
        _read_binaries(archive, members, contents)
    return contents


def _read_binaries(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], contents: Contents) -> None:
    left, all_read = _BUDGET, True
    # In a package with hundreds of binaries, the GPU's have telling names or are large.
    for member in sorted(members, key=lambda it: (not re.search("cu|gpu|_C", it.filename), -it.file_size))[
        :24
    ]:
        reader = BinaryReader()
        with archive.open(member) as stream:
            head = stream.read(_HEAD)
            reader.feed(head)
            left -= min(member.compress_size, _HEAD // 2)
            whole = member.file_size <= _HEAD or (
                b"\0libc.so.6\0" not in head and member.compress_size < left
            )
            left -= member.compress_size if whole else 0
            while whole and (chunk := stream.read(4 * _MB)):
                reader.feed(chunk)
                head += b"_ZN3c10" * (b"\0_ZN3c10" in chunk)
        all_read &= whole or b"\0libc.so.6\0" in head
        binary = reader.binary(member.filename)
        # What precedes the code is the dynamic string table.
        links = binary.links or ([] if whole else binary.opens)
        opens = binary.opens if whole else []
        contents.binaries += (
            [Binary(path=member.filename, links=links, opens=opens)] if links or opens else []
        )
        contents.links_torch |= b"_ZN3c10" in head
    notes = [] if all_read else filter(_BUILD_NOTES.fullmatch, archive.namelist())
    found = (_NOTED_CUDA.search(archive.read(name)) for name in notes)
    contents.noted_cuda = next((int(match[1]) for match in found if match), None)
