"""A local folder as a source: which of its files count, and their hash."""

import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from pathspec import GitIgnoreSpec

from imgbuild.errors import BadInput
from imgbuild.files import sha256_of
from imgbuild.sources.checkout import pack
from imgbuild.spec.finding import SUFFIXES, project_of
from imgbuild.spec.ignoring import CONTEXT_MARK
from imgbuild.spec.model import Address

_LEFT_OUT = """
.git .hg .env __pycache__/ *.egg-info/ .DS_Store .tox/ .nox/ .*_cache/ node_modules/ /build/ /dist/
/bake.hcl /docker-bake.hcl
""".split()  # noqa: SIM905
# A folder with one of these is a virtual environment, a cache, or what imgbuild rendered.
_MARKS = {"pyvenv.cfg", "CACHEDIR.TAG", "conda-meta", CONTEXT_MARK}


def pack_folder(address: Address, stream: IO[bytes]) -> None:
    pack(_files(address), stream)


def local_sha256(address: Address) -> str:
    """Hash a local archive, or the tar that a folder would give."""
    if address.kind == "file":
        return sha256_of(address.path)
    hasher = _Hasher()
    pack_folder(address, cast(IO[bytes], hasher))
    return hasher.digest.hexdigest()


class _Hasher(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return len(data)


def _files(address: Address) -> Iterator[tuple[str, Path]]:
    top = address.path
    own = top / ".gitignore"
    ignored = GitIgnoreSpec.from_lines(
        [*_LEFT_OUT, *(own.read_text("utf-8-sig", "replace").splitlines() if own.is_file() else [])]
    )
    for parent, folders, names in os.walk(top):
        here = Path(parent)
        if here != top and _MARKS.intersection([*names, *folders]):
            folders.clear()
            continue
        links = [name for name in folders if (here / name).is_symlink()]
        folders[:] = [name for name in folders if not ignored.match_file(f"{here.relative_to(top) / name}/")]
        for path in (here / name for name in (*names, *links)):
            name = path.relative_to(top).as_posix()
            is_wanted = not (ignored.match_file(name + "/" * path.is_dir()) or _is_imgbuilds(path))
            if is_wanted and (path.is_symlink() or path.is_file()):
                yield name, _content(path, address)


def _is_imgbuilds(path: Path) -> bool:
    """Tell whether a file is a lock or its spec. A lock cannot hold its own hash."""
    if path.suffix == ".lock":
        return any(path.with_suffix(suffix).exists() for suffix in SUFFIXES)
    return path.suffix in SUFFIXES and path.parent.name == "images"


def _content(path: Path, address: Address) -> Path:
    """Keep a link that stays in the folder. One to another file of the project gives that file."""
    assert address.start
    if not path.is_symlink():
        return path
    real = Path(os.path.realpath(path))
    if real.is_relative_to(address.path) and not os.path.isabs(os.readlink(path)):
        return path
    if real.is_file() and any(map(real.is_relative_to, (address.path, project_of(address.start)))):
        return real
    raise BadInput(
        f"{path} is a link that leads out of the package {address}",
        f"Put the files themselves there, or list the link in {address.path / '.gitignore'}.",
    )
