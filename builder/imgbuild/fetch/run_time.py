"""Reads from a wheel or a source archive what it needs of the OS when it runs, and keeps that by its hash."""

import configparser
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from email import message_from_bytes
from pathlib import Path

from pydantic import BaseModel, ValidationError

from imgbuild.check.conventions import is_ffmpeg, is_optional_file, is_optional_library
from imgbuild.check.debian import owner_of, unversioned
from imgbuild.check.uses import INTERFACES, Use, advice_in, find_uses, is_advised, is_code
from imgbuild.fetch.archives import read_archive
from imgbuild.fetch.binaries import Binary, BinaryReader, is_library
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import write_atomic

_FORMAT = 2
_MB = 1 << 20
_CHEAP, _BUDGET = 8 * _MB, 96 * _MB
"""In compressed bytes of a wheel's binaries. patchelf moves the names to a file's end, so all is read."""
_ANY_LIBRARY = re.compile(rb"lib[\w+.-]*?\.so(?:\.\d+)+(?=\0)")
BUNDLES_MEDIA = re.compile(r"lib(Qt|xcb|X[a-z1]|avcodec|SDL|glfw|E?GL|OpenCL|vulkan|vtk)|ffmpeg")
_IS_FOR_MEDIA = re.compile(r"(?i)\b(gpus?|opencl|opengl|vulkan|egl|render\w*|video|audio|3d|vision|mpi)\b")
_OWN_OPENCL_LOADER = b"/etc/OpenCL/vendors"
_DESCRIPTIONS = re.compile(r"(?i)PKG-INFO|readme(\.\w+)?")


class RunTime(BaseModel):
    """Empty for a wheel that cannot be read in parts."""

    links: list[str] = []
    """The sonames that its binaries link to, that it does not bundle, and that Debian has."""
    uses: list[Use] = []
    advice: str = ""
    """What its description tells its users to install."""
    lacks_gpu_code: bool = False
    """Whether it has binaries, and speaks of GPUs or deep learning, though none of them uses CUDA."""
    mentions: list[str] = []
    """The names of packages for GPUs in its description."""
    maker: str = ""


def cache_path(sha256: str) -> Path:
    return Folder.SCANS.path() / f"{sha256}-run-time-{_FORMAT}.json"


def cached(sha256: str, read: Callable[[], RunTime]) -> RunTime:
    with suppress(ValidationError):
        return RunTime.model_validate(read_sealed(cache_path(sha256)))
    found = read()
    write_atomic(cache_path(sha256), sealed(found.model_dump(mode="json", exclude_defaults=True)))
    return found


def read_wheel(name: str, wheel: zipfile.ZipFile) -> RunTime:
    names = wheel.namelist()

    def info(file: str) -> bytes:
        return b"".join(wheel.read(it) for it in names if re.fullmatch(rf"[^/]+\.dist-info/{file}", it))

    metadata = message_from_bytes(info("METADATA"))
    body = info("METADATA").partition(b"\n\n")[2].decode(errors="replace")
    about = f"{metadata['Summary'] or ''}\n{metadata['Description'] or ''}\n{body}"
    libraries = [it for it in wheel.infolist() if is_library(it.filename)]
    is_cheap = sum(it.compress_size for it in libraries) <= _CHEAP
    is_hinted = _IS_FOR_MEDIA.search(f"{name} {about}") or any(
        BUNDLES_MEDIA.search(it.filename) for it in libraries
    )
    binaries = _read_binaries(wheel, libraries) if is_cheap or is_hinted else []

    own = {it.filename.rpartition("/")[2] for it in libraries}

    def is_for_plug_ins(link: str) -> bool:
        library = unversioned(link)
        is_wanted = is_ffmpeg(link) or library in INTERFACES or is_advised(library, name, about)
        return is_optional_library(link) and not is_wanted

    outside = ({*binary.links} - own for binary in binaries)
    links = {link for each in outside if not any(map(is_for_plug_ins, each)) for link in each}
    opened = [(it, binary.path) for binary in binaries if ".libs/" not in binary.path for it in binary.opens]
    opened += [(it, name) for it in links if unversioned(it) in INTERFACES]
    opened += [("libOpenCL.so", it) for it in own if it.startswith("libOpenCL")]
    modules = {it: wheel.read(it) for it in names if is_code(it)}
    found = _from_code(name, about, modules, [*names, *_scripts(info("entry_points.txt"))], opened)

    found.links = sorted(filter(owner_of, links))
    uses_cuda = any(
        re.match("lib(cu|nv)", it) for binary in binaries for it in (*binary.links, *binary.opens)
    )
    speaks_of_gpus = re.search(r"(?i)\b(gpus?|cuda|deep learning)\b", about) or name.endswith("-cpu")
    found.lacks_gpu_code = bool(libraries and speaks_of_gpus and not uses_cuda)
    found.mentions = sorted({it.lower() for it in re.findall(r"(?i)\b[a-z][\w-]*-(?:gpu|cu)[\w-]*", about)})
    found.maker = str(metadata["Author-email"] or "")
    return found


def read_source(name: str, path: Path, subdirectory: str) -> RunTime:
    archive = read_archive(
        path, subdirectory, lambda it: it.endswith(".py") or bool(_DESCRIPTIONS.fullmatch(it))
    )
    about = b"\n".join(text for it, text in archive.texts.items() if _DESCRIPTIONS.fullmatch(it))
    modules = {it: text for it, text in archive.texts.items() if is_code(it)}
    return _from_code(name, "\n" + about.decode(errors="replace"), modules, archive.files, ())


def _from_code(
    name: str,
    about: str,
    modules: Mapping[str, bytes],
    files: Collection[str],
    opened: Iterable[tuple[str, str]],
) -> RunTime:
    texts = {path: text.decode(errors="replace") for path, text in modules.items()}
    return RunTime(uses=find_uses(name, about, texts, files, opened), advice=advice_in(about))


def _scripts(entry_points: bytes) -> list[str]:
    parser = configparser.ConfigParser(delimiters="=", strict=False, interpolation=None)
    with suppress(configparser.Error):
        parser.read_string(entry_points.decode(errors="replace"))
    return list(parser["console_scripts"]) if "console_scripts" in parser else []


def _read_binaries(wheel: zipfile.ZipFile, libraries: list[zipfile.ZipInfo]) -> list[Binary]:
    """Read the smallest first. Of those beyond the budget, only the start is read."""
    binaries, left = [], _BUDGET
    for member in sorted(libraries, key=lambda it: it.compress_size):
        if is_optional_file(member.filename):
            continue
        reader, has_loader = BinaryReader(_ANY_LIBRARY), False
        left -= member.compress_size
        with wheel.open(member) as stream:
            while chunk := stream.read(2 * _MB):
                reader.feed(chunk)
                has_loader |= _OWN_OPENCL_LOADER in chunk
                if left < 0:
                    break
        binary = reader.binary(member.filename)
        if left < 0:
            # What precedes the code is the dynamic string table.
            binary = Binary(path=binary.path, links=binary.links or binary.opens)
        binary.opens += ["libOpenCL.so"] * has_loader
        binaries.append(binary)
    return binaries
