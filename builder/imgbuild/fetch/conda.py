"""Solving against conda-forge, and installing its programs into the cache."""

import asyncio
import errno
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from imgbuild import progress
from imgbuild.cache.folders import Folder
from imgbuild.cache.scratch import scratch_dir
from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.channel import ToolPackage, channel_index
from imgbuild.fetch.fetching import fetch_files
from imgbuild.fetch.transfer import DiskFull
from imgbuild.fetch.user_config import index_settings
from imgbuild.files import sha256_of, write_atomic
from imgbuild.net.credentials import origin, redact

if TYPE_CHECKING:
    from rattler import Client, RepoDataRecord

_environment_lock = threading.Lock()


def conda_channel() -> str:
    """Return conda-forge's address, without credentials or a final slash."""
    return channel_index().url.rstrip("/")


def conda_solve(specs: Sequence[str], **options: Any) -> "list[RepoDataRecord]":
    """Call `rattler.solve` with the user's channel and network settings, and explain its errors."""
    from rattler import Gateway, exceptions, solve

    channel = conda_channel()
    try:
        gateway = Gateway(Folder.CONDA_INDEX.path(), client=_client())
        return asyncio.run(solve([channel], specs, gateway=gateway, **options))
    except exceptions.SolverError as error:
        raise Refused(
            redact(f"conda-forge has no set of packages for {', '.join(specs)}\n{error}".rstrip()),
            "If you use a mirror of conda-forge, check that it is complete.",
        ) from None
    except (exceptions.GatewayError, exceptions.FetchRepoDataError) as error:
        _raise_if_disk_full(error)
        raise SurroundingsError(
            redact(f"cannot read the conda channel {channel} ({error})"),
            "Check the network, or name a mirror of conda-forge in IMGBUILD_CONDA_CHANNEL.",
        ) from None


def _raise_if_disk_full(error: Exception) -> None:
    """Raise DiskFull if that is the cause. rattler's errors carry the system's only as text."""
    if f"(os error {errno.ENOSPC})" in str(error):
        raise DiskFull("conda-forge's files") from None


def _client() -> "Client":
    from rattler import Client
    from rattler.networking import AddHeadersMiddleware, RetryMiddleware

    settings = index_settings()
    channel = channel_index()
    login = channel.login or settings.login_for(channel.url)

    def sign(host: str, path: str) -> dict[str, str] | None:
        return (
            {"Authorization": f"Basic {login.basic()}"} if login and host == origin(channel.url)[1] else None
        )

    with _variables(settings.network_environment()):
        # rattler's limit is on a whole request, not on a silence, and a channel's index may be large.
        return Client(
            [RetryMiddleware(min(settings.retries, 2)), AddHeadersMiddleware(sign)],
            timeout=max(1, round(4 * settings.timeout)),
        )


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the block.

    rattler takes its proxy and its CA bundle from the environment, when a client is made.
    """
    with _environment_lock:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values:
                del os.environ[name]
            os.environ.update(before)


def conda_environment(name: str, specs: Sequence[str], *, offline: bool = False) -> Path:
    """Return a prefix with those packages, installed on first use.

    conda writes the prefix's own path into its files. So the archives stay beside it, and a cache that has
    moved is installed again from them, with no network.
    """
    from rattler import Subdir

    folder = Folder.TOOLS.path(name)
    prefix, stamp = folder / "prefix", folder / "installed.json"
    request = {"specs": sorted(specs), "subdir": str(Subdir.current())}
    installed = {**request, "prefix": str(prefix)}
    with FileLock(folder / "lock"):
        if _read(stamp) == {**installed, "programs": _fingerprint(prefix)}:
            return prefix
        kept = _read(folder / "packages.json")
        archives = folder / "packages"
        if kept.get("request") != request or not _are_whole(archives, kept):
            if offline:
                raise SurroundingsError(
                    f"{name} is not in the cache, and --offline forbids fetching it",
                    "Run `imgbuild fetch SPEC` where there is a network.",
                )
            with conda_downloads():
                kept = {"request": request, "records": _download(name, specs, archives)}
            write_atomic(folder / "packages.json", json.dumps(kept))
        stamp.unlink(missing_ok=True)
        shutil.rmtree(prefix, ignore_errors=True)
        with progress.step(f"Installing {name}"):
            _install(kept["records"], archives, prefix)
        write_atomic(stamp, json.dumps({**installed, "programs": _fingerprint(prefix)}))
    return prefix


def conda_downloads() -> FileLock:
    """Hold this from fetching conda packages to their last use: whoever has unpacked one discards it."""
    return FileLock(Folder.LOCKS.path() / "conda-downloads")


def _fingerprint(prefix: Path) -> str:
    """Hash the names and sizes of the programs and libraries.

    Hashing their bytes would slow every command.
    """
    paths = sorted(path for folder in ("bin", "lib", "libexec") for path in prefix.glob(f"{folder}/*"))
    sizes = (f"{path.name} {path.lstat().st_size}" for path in paths if path.is_file())
    return hashlib.sha256(os.fsencode("\n".join(sizes))).hexdigest()


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _are_whole(archives: Path, kept: dict[str, Any]) -> bool:
    try:
        return all(sha256_of(archives / entry["filename"]) == entry["sha256"] for entry in kept["records"])
    except (FileNotFoundError, KeyError):
        return False


def _download(name: str, specs: Sequence[str], archives: Path) -> list[dict[str, Any]]:
    from rattler import VirtualPackage

    with progress.step(f"Solving {name} from conda-forge"):
        records = conda_solve(specs, virtual_packages=VirtualPackage.detect())
    files = [
        ToolPackage(
            name=record.name.normalized,
            version=str(record.version),
            filename=record.file_name,
            size=record.size or 0,
            sha256=(record.sha256 or b"").hex(),
            subdir=record.subdir,
        )
        for record in records
    ]
    paths = fetch_files(files, None)
    shutil.rmtree(archives, ignore_errors=True)
    archives.mkdir()
    for file in files:
        # A second name, so that pruning the downloads leaves these.
        try:
            os.link(paths[file.sha256], archives / file.filename)
        except OSError:
            shutil.copyfile(paths[file.sha256], archives / file.filename)
    return [{"filename": file.filename, "sha256": file.sha256} for file in files]


def _install(entries: list[dict[str, Any]], archives: Path, prefix: Path) -> None:
    from rattler import RepoDataRecord, exceptions, install

    async def run(unpacked: Path) -> None:
        records = [
            await RepoDataRecord.from_package_archive(archives / entry["filename"]) for entry in entries
        ]
        await install(records, prefix, cache_dir=unpacked, show_progress=False)

    try:
        with scratch_dir() as unpacked:
            asyncio.run(run(unpacked))
    except (exceptions.InstallerError, exceptions.IoError) as error:
        shutil.rmtree(prefix, ignore_errors=True)
        _raise_if_disk_full(error)
        raise SurroundingsError(
            f"cannot install into {prefix}: {error}",
            "Check that its disk has room, then run the command again.",
        ) from None
