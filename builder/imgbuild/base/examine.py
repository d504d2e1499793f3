"""Reads the facts of a company's base from its layers, and refuses the ones that cannot work."""

import posixpath
import re

from imgbuild.base.official import suite_python
from imgbuild.errors import Refused
from imgbuild.lock.model import Base
from imgbuild.nvidia.libraries import CUDNN_LIBRARIES, identify
from imgbuild.oci import read_layer
from imgbuild.oci.model import Image
from imgbuild.oci.reading import hidden_by, member_path
from imgbuild.oci.store import Store
from imgbuild.spec.model import DEFAULT_BASE

_READ = re.compile(r"(etc|usr/lib)/os-release|(usr/)?lib(64|/[\w-]+-linux-gnu)?/libc(\.so\.6|-2\.\d+\.so)")
_GLIBC = re.compile(rb"GNU C Library [^\n]*? version (\d+\.\d+)")
_CUDA_NAME = re.compile(r"(.*/)?nvidia/cuda([:@].*)?")
_MUSL_NAME = re.compile(r"(docker\.io/)?(library/)?alpine([:@].*)?")


def refuse_by_name(reference: str) -> None:
    """Spare the download where the name already tells."""
    if _CUDA_NAME.fullmatch(reference):
        raise _holds_cuda(reference, "it is one of NVIDIA's CUDA images", DEFAULT_BASE)
    if _MUSL_NAME.fullmatch(reference):
        raise _not_glibc(reference, "uses musl")


def examine(reference: str, digest: str, store: Store, image: Image) -> Base:
    files = _final_files(store, image)
    release = (files.get("etc/os-release") or files.get("usr/lib/os-release") or b"").decode(errors="replace")
    fields = {key: value.strip("\"'") for key, value in re.findall(r"^(\w+)=(.*)$", release, re.MULTILINE)}
    distro, suite = fields.get("ID", "linux"), fields.get("VERSION_CODENAME", "")

    if library := next(filter(_is_cuda, files), None):
        plain = f"{distro}:{suite}" if suite_python(suite) else DEFAULT_BASE
        raise _holds_cuda(reference, f"/{library}", plain)
    glibc = next(filter(None, map(_GLIBC.search, files.values())), None)
    if glibc is None:
        musl = any("/ld-musl-" in path for path in files)
        raise _not_glibc(reference, "uses musl" if musl else "has no glibc")
    if not files.keys() & {"bin/sh", "usr/bin/sh"}:
        raise Refused(
            f"the base {reference} has no /bin/sh, which the Dockerfile's steps need",
            f"Use its variant with a shell, or {DEFAULT_BASE}.",
        )

    apt = "usr/bin/apt-get" in files
    return Base(
        reference=reference,
        digest=digest,
        distro=distro,
        suite=suite,
        glibc=glibc[1].decode(),
        apt=apt,
        python=suite_python(suite) if apt else None,
        user=image.settings.get("config", {}).get("User") or "",
    )


def _is_cuda(path: str) -> bool:
    found = identify(path)
    return bool(found and found.is_main and found.library.name in ("cudart", "cudnn", *CUDNN_LIBRARIES))


def _final_files(store: Store, image: Image) -> dict[str, bytes]:
    """List every path but the folders, with content for the few that `examine` reads."""
    files: dict[str, bytes] = {}
    for layer in image.layers:
        added: dict[str, bytes] = {}
        removed: list[str] = []
        with read_layer(store, layer) as archive:
            for member in archive:
                path = member_path(member.name).lstrip("/")
                if hidden := hidden_by(f"/{path}"):
                    removed.append(posixpath.join(hidden, "").lstrip("/"))
                elif not member.isdir():
                    stream = (
                        archive.extractfile(member) if member.isfile() and _READ.fullmatch(path) else None
                    )
                    added[path] = stream.read() if stream else b""
        gone = tuple(removed)
        files = {path: data for path, data in files.items() if not f"{path}/".startswith(gone)} | added
    return files


def _holds_cuda(reference: str, evidence: str, instead: str) -> Refused:
    return Refused(
        f"the base {reference} already holds CUDA ({evidence}), which would leave two copies in reach",
        f"Use a base without CUDA, such as {instead}. To build on an imgbuild image, use `extends`.",
    )


def _not_glibc(reference: str, reason: str) -> Refused:
    return Refused(
        f"the base {reference} {reason}, and NVIDIA's libraries load only with glibc",
        f"Use a glibc base, such as {DEFAULT_BASE}.",
    )
