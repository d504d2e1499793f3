"""Fetches locked files into the cache. A lock holds no address, so each file's place is decided here."""

import base64
import hashlib
import io
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import httpx
from packaging.utils import canonicalize_name

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.checkout import Commit, GitFailed, TagMoved, check_out
from imgbuild.fetch.folders import pack_folder
from imgbuild.fetch.indexes import download_order, page_of, read_index
from imgbuild.fetch.listing import http_client, local_path
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.transfer import Transfer, WrongHash, cached_path, claim, is_cached
from imgbuild.fetch.user_config import CONDA_FORGE, ToolPackage, channel_index
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import sha256_of, write_atomic
from imgbuild.host.progress import Advance
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import CondaPackage, LockedFile, Source, Wheel
from imgbuild.spec.model import Address, MoreIndex, Spec
from imgbuild.spec.packages import url_filename

_THREADS = 6


class Packed(NamedTuple):
    size: int
    sha256: str
    commit: Commit | None


def fetch_file(
    file: LockedFile, spec: Spec | None, settings: IndexSettings, advance: Advance = lambda count: None
) -> Path:
    """Fetch a file, check its hash, and return its path in the cache. Any thread may call this.

    `advance` counts each of the file's bytes once, cached or not. If the calling task is stopped, the call
    ends at once, even while the server is silent.
    """
    _fetch([file], spec, settings, advance)
    return cached_path(file)


def fetch_files(files: Iterable[LockedFile], spec: Spec | None, settings: IndexSettings) -> dict[str, Path]:
    """Fetch files, and return each one's path by its sha256. The first failure stops the others."""
    # The largest start first, so that none is left to run alone at the end.
    wanted = sorted({file.sha256: file for file in files}.values(), key=lambda file: -file.size)
    missing = [file for file in wanted if not is_cached(file)]
    _fetch([file for file in wanted if file not in missing], spec, settings, lambda count: None)
    if missing:
        title = f"Fetching {missing[0].filename if len(missing) == 1 else f'{len(missing)} files'}"
        with progress.step(title, sum(file.size for file in missing)) as advance:
            _fetch(missing, spec, settings, advance)
    return {file.sha256: cached_path(file) for file in wanted}


def fetch_unhashed(file: LockedFile, url: str, settings: IndexSettings) -> tuple[int, str]:
    """Download a file whose index states no hash, and return its size and hash. The cache keeps it.

    Only the name of `file` counts, and its size if that is known.
    """
    title = f"Fetching {file.filename}, for which its index gives no hash"
    with http_client(settings) as client, progress.step(title, file.size or None) as advance:
        return keep_unhashed(file, url, client, settings, advance)


def keep_unhashed(
    file: LockedFile, url: str, client: httpx.Client, settings: IndexSettings, advance: Advance
) -> tuple[int, str]:
    with scratch_dir() as folder:
        transfer = Transfer(file, folder / file.filename, client, settings, advance)
        sha256 = transfer.run_unchecked(url)
        size = transfer.partial.stat().st_size
        with claim(file.model_copy(update={"sha256": sha256})) as path:
            shutil.move(transfer.partial, path)
    return size, sha256


def _fetch(files: Sequence[LockedFile], spec: Spec | None, settings: IndexSettings, advance: Advance) -> None:
    settings = settings.for_spec(spec) if spec else settings
    channels = {it.channel or CONDA_FORGE for it in files if isinstance(it, CondaPackage | ToolPackage)}
    settings = replace(settings, others=(*settings.others, *map(channel_index, sorted(channels))))
    with http_client(settings) as client:

        def fetch(file: LockedFile) -> None:
            with claim(file) as path:
                transfer = Transfer(file, path, client, settings, advance)
                # A cache may have been carried from elsewhere, so even what is in it is checked.
                if not path.is_file() or sha256_of(path) != file.sha256:
                    path.unlink(missing_ok=True)
                    _obtain(transfer, spec)
                os.utime(path)  # `prune` goes by the time of last use.
                advance(max(0, file.size - transfer.reported))

        run_tasks(fetch, files, _THREADS)


def _obtain(transfer: Transfer, spec: Spec | None) -> None:
    file, offline = transfer.file, transfer.settings.offline
    if isinstance(file, CondaPackage | ToolPackage):
        channel = channel_index(file.channel or CONDA_FORGE).url
        if offline and not channel.startswith("file:"):
            raise _not_offline(file, spec)
        transfer.run(f"{channel.rstrip('/')}/{file.subdir}/{file.filename}")
    elif isinstance(file, Wheel) and file.source == "placeholder":
        _write_placeholder(file, transfer.path)
    elif isinstance(file, Wheel) and file.source == "local":
        transfer.run(_local_wheel(file, spec).as_uri())
    elif (isinstance(file, Source) and file.address) or (isinstance(file, Wheel) and file.source == "url"):
        address = address_of(file, spec)
        if offline and not (address.start or address.location.startswith("file:")):
            raise _not_offline(file, spec)
        _take_from_place(transfer, address)
    else:
        _search_indexes(transfer, spec)


def _write_placeholder(file: Wheel, path: Path) -> None:
    _, content = placeholder_wheel(file.name, file.version)
    if (found := hashlib.sha256(content).hexdigest()) != file.sha256:
        raise WrongHash(file, "imgbuild's own placeholder", found)
    write_atomic(path, content)


def _local_wheel(file: Wheel, spec: Spec | None) -> Path:
    for package in spec.packages if spec else ():
        if package.wheel and package.wheel.name == file.filename:
            return package.wheel
    raise Refused(
        f"the lock has the local wheel {file.filename}, which the spec does not name",
        "Run `imgbuild lock` to bring the lock up to date.",
    )


def _search_indexes(transfer: Transfer, spec: Spec | None) -> None:
    """Fetch the file from the first source that has it. A server's fault ends the search.

    The hash says which build is meant, so any source that has that one will do.
    """
    file, searched = transfer.file, []
    other_builds: dict[str, WrongHash] = {}
    kind = file.kind if isinstance(file, Source) else file.source if isinstance(file, Wheel) else ""
    for index in download_order(file.name, spec, transfer.settings, is_flat=kind == "page"):
        searched.append(page := page_of(index, file.name))
        try:
            if _take_from(index, transfer):
                return
        except WrongHash as error:
            other_builds[page] = error
        except SurroundingsError as error:
            if file.filename in error.cause:
                raise
            raise SurroundingsError(f"{file.filename}: {error.cause}", error.remedy) from None

    if transfer.settings.offline:
        raise _not_offline(file, spec)
    if other_builds:
        # A folder's own build under the same name explains less than a server's.
        raise other_builds[min(other_builds, key=lambda page: page.startswith("file:"))]
    raise SurroundingsError(
        "\n  ".join([f"no index has {file.filename}; these were searched:", *map(redact, searched)]),
        "Name the index that has it under `indexes` or in your pip configuration, "
        f"or run `imgbuild lock --upgrade-package {file.name}`.",
    )


def _take_from(index: MoreIndex, transfer: Transfer) -> bool:
    file = transfer.file
    listed_files = [
        listed
        for listed in read_index(index, file.name, transfer.client, transfer.settings)
        if listed.sha256 == file.sha256 or listed.filename == file.filename
        if (
            local_path(listed.url).is_file()
            if listed.url.startswith("file:")
            else not transfer.settings.offline
        )
    ]
    if not listed_files:
        return False
    listed = min(listed_files, key=lambda listed: (listed.sha256 != file.sha256, listed.sha256 is not None))
    if listed.sha256 and listed.sha256 != file.sha256:
        raise WrongHash(file, listed.url, listed.sha256)
    transfer.run(listed.url)
    return True


def _not_offline(file: LockedFile, spec: Spec | None) -> SurroundingsError:
    return SurroundingsError(
        f"{file.filename} is not in the cache, and --offline forbids fetching it",
        f"Run `imgbuild fetch {spec.name if spec else 'SPEC'}` where there is a network.",
    )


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


def _take_from_place(transfer: Transfer, address: Address) -> None:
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
            redact("\n".join(map(progress.printable, f"cannot fetch {address}: {failure}".splitlines()))),
            remedy + (f" If its history was rewritten, run {upgrade}." if locked else ""),
        ) from None


def placeholder_wheel(name: str, version: str) -> tuple[str, bytes]:
    """Return a placeholder's file name and bytes. Locks pin these by hash, so they must never change."""
    summary = "Summary: Placeholder from imgbuild: another package in this image provides the files"
    return metadata_wheel(name, version, [summary])


def metadata_wheel(name: str, version: str, fields: Iterable[str]) -> tuple[str, bytes]:
    """Make a wheel that holds only metadata, so that pip sees a package as installed."""
    name = canonicalize_name(name)
    stem = f"{name.replace('-', '_')}-{version}"
    info = f"{stem}.dist-info"
    members = {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"{field}\n" for field in fields)
        ),
        f"{info}/WHEEL": (
            "Wheel-Version: 1.0\nGenerator: imgbuild\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        ),
    }
    record = "".join(f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in members.items())
    members[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n"

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in members.items():
            # Stored, since a compressor's output differs between versions of zlib.
            member = zipfile.ZipInfo(path)
            member.create_system = 3
            member.external_attr = 0o100644 << 16
            archive.writestr(member, text)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
