"""Fetches what a spec names by its place: a URL, a git repository, a folder or an archive."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from imgbuild import progress
from imgbuild.cache.scratch import scratch_dir
from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.cache import claim
from imgbuild.fetch.transfer import Transfer, WrongHash
from imgbuild.files import sha256_of
from imgbuild.lock.model import LockedFile, Source
from imgbuild.net.credentials import redact
from imgbuild.sources.checkout import Commit, GitFailed, TagMoved, check_out
from imgbuild.sources.folders import pack_folder
from imgbuild.spec.addresses import url_filename
from imgbuild.spec.model import Address, Spec


class Packed(NamedTuple):
    size: int
    sha256: str
    commit: Commit | None


def address_of(file: LockedFile, spec: Spec | None) -> Address:
    """Find a locked file's place in the spec."""
    for package in spec.packages if spec else ():
        if (address := package.address) and (
            address.digest == file.address
            if isinstance(file, Source)
            else url_filename(address.location) == file.filename
        ):
            return address
    raise Refused(
        f"the lock takes {file.name} from a place that the spec does not name",
        "Run `imgbuild lock` to bring the lock up to date.",
    )


def archive_name(address: Address) -> str:
    if address.kind in ("git", "folder"):
        return f"{address.kind}.tar"
    return re.sub(r"^\W|[^\w.+!-]", "_", url_filename(address.location), flags=re.ASCII)[-200:] or "archive"


def take(transfer: Transfer, address: Address) -> None:
    """Put a locked file into the cache, from its place."""
    file = transfer.file
    if address.kind in ("url", "file"):
        transfer.run(address.path.as_uri() if address.kind == "file" else address.location)
        return
    assert isinstance(file, Source)
    with scratch_dir() as folder:
        packed = _pack(address, file.name, file.commit, folder)
        if packed.sha256 != file.sha256:
            raise WrongHash(file, str(address), packed.sha256)
        shutil.move(folder / "tar", transfer.path)


def pack_unlocked(address: Address, file: LockedFile) -> Packed:
    """Put what a repository or a local path holds now into the cache. Only the names of `file` count."""
    with scratch_dir() as folder:
        packed = _pack(address, file.name, "", folder)
        with claim(file.model_copy(update={"sha256": packed.sha256})) as path:
            shutil.move(folder / "tar", path)
    return packed


def _pack(address: Address, name: str, locked: str, folder: Path) -> Packed:
    tar, commit = folder / "tar", None
    if address.kind == "git":
        (folder / "tree").mkdir()
        commit = _check_out(address, name, locked, folder / "tree", tar)
    elif address.kind == "file":
        shutil.copyfile(address.path, tar)
    else:
        with tar.open("wb") as stream:
            pack_folder(address, stream)
    return Packed(tar.stat().st_size, sha256_of(tar), commit)


def _check_out(address: Address, name: str, locked: str, folder: Path, tar: Path) -> Commit:
    if not shutil.which("git"):
        raise SurroundingsError(f"{address} needs git, which is not on PATH", "Install git.")
    upgrade = f"`imgbuild lock --upgrade-package {name}`"
    try:
        with progress.step(f"Fetching {address}"):
            return check_out(address.location, address.ref, locked, folder, tar)
    except TagMoved as moved:
        raise Refused(
            f"{address}: {moved}",
            f"If you trust the new commit, run {upgrade}. To keep the old one, write @{locked} in the spec.",
        ) from None
    except GitFailed as failure:
        remedy = "Check the address and the ref, and that `git clone` can read it without asking for a login."
        raise SurroundingsError(
            redact(f"cannot fetch {address}: {failure}"),
            remedy + (f" If its history was rewritten, run {upgrade}." if locked else ""),
        ) from None
