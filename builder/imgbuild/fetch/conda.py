"""Asking conda's channels, and installing conda-forge's programs into the cache."""

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch.download import fetch_files
from imgbuild.fetch.transfer import DiskFull
from imgbuild.fetch.user_config import CONDA_FORGE, ToolPackage, channel_index, index_settings
from imgbuild.host import progress
from imgbuild.host.cache import Folder, not_ours, read_sealed, scratch_dir, sealed
from imgbuild.host.credentials import origin, redact
from imgbuild.host.files import Json, sha256_of, write_atomic
from imgbuild.host.process import run
from imgbuild.lock import CondaPackage
from imgbuild.spec.conda import match_spec

_JOB = Path(__file__).with_name("rattler_job.py")


def conda_solve(specs: Sequence[str], channels: Sequence[str] = (CONDA_FORGE,), **options: Any) -> list[Json]:
    """Solve with the user's channel and network settings, for this host unless `options` name another.

    `rattler_job.solve` has the options, and `rattler_job.Channels` the fields of each package.
    """
    answer = _ask("solve", channels, specs=list(map(_with_address, specs)), **options)
    if answer.get("unsolvable"):
        reason = answer["error"].rstrip()
        for name in channels:
            reason = reason.replace(channel_index(name).url, name)
        have = f"{' and '.join(channels)} {'has' if len(channels) == 1 else 'have'}"
        raise Refused(
            redact(f"{have} no set of packages for {', '.join(specs)}\n{reason}"),
            "If you use a mirror of conda-forge, check that it is complete.",
        )
    return sorted(answer["result"], key=lambda package: package["name"])


def _with_address(spec: str) -> str:
    """rattler would look for a named channel at its default address."""
    channel = match_spec(spec).channel if "::" in spec else None
    return f"{channel_index(str(channel.name)).url}::{spec.partition('::')[2]}" if channel else spec


def conda_search(names: Sequence[str], channels: Sequence[str], subdir: str) -> dict[str, Json]:
    """Look packages up, as `rattler_job.search` describes."""
    return dict(_ask("search", channels, platforms=[subdir, "noarch"], names=names)["result"])


def conda_contents(packages: Sequence[CondaPackage]) -> list[Json]:
    """Look into packages, as `rattler_job.inspect` describes. Each is fetched and unpacked only once."""
    notes = {it: Folder.SCANS.path() / f"conda-{it.sha256}.json" for it in packages}
    if new := [package for package, note in notes.items() if not read_sealed(note)]:
        with conda_downloads(), scratch_dir() as folder:
            paths = fetch_files(new, None, index_settings())
            answer = _rattler("inspect", archives=[paths[it.sha256] for it in new], folder=folder)
        if "error" in answer:
            raise SurroundingsError(
                f"cannot unpack {', '.join(it.filename for it in new)}: {answer['error']}",
                "Check the cache's disk, then run the command again.",
            )
        for package, contents in zip(new, answer["result"], strict=True):
            write_atomic(notes[package], sealed(contents))
    return [read_sealed(note) or {} for note in notes.values()]


def _ask(call: str, names: Sequence[str], /, platforms: Sequence[str] | None = None, **request: Any) -> Json:
    """Make a call that reads channels. Its answer is a result, or that there is no solution."""
    settings, indexes = index_settings(), {name: channel_index(name) for name in names}
    logins = {origin(it.url)[1]: it.login or settings.login_for(it.url) for it in indexes.values()}
    channels = {
        "urls": {name: index.url.rstrip("/") for name, index in indexes.items()},
        "cache": Folder.CONDA_INDEX.path(),
        "logins": {host: login.basic() for host, login in logins.items() if login},
        "retries": min(settings.retries, 2),
        # rattler's limit is on a whole request, not on a silence, and a channel's index may be large.
        "timeout": max(1, round(4 * settings.timeout)),
        "platforms": platforms,
    }
    answer = _rattler(call, settings.network_environment(), channels=channels, **request)
    if "error" in answer and not answer.get("unsolvable"):
        others = ", and the channels in ~/.condarc" * (len(names) > 1)
        places = " or ".join(index.url.rstrip("/") for index in indexes.values())
        raise SurroundingsError(
            redact(f"cannot read the conda channel {places} ({answer['error']})"),
            f"Check the network{others}, or name a mirror of conda-forge in IMGBUILD_CONDA_CHANNEL.",
        )
    return answer


def _rattler(call: str, environment: dict[str, str] | None = None, **request: object) -> Json:
    given, env = json.dumps(request, default=str), {**os.environ, **(environment or {})}
    done = run([sys.executable, "-P", _JOB, call], given, env=env)
    if done.status:
        last = done.stderr.strip().rpartition("\n")[2]
        return {"error": f"rattler ended with status {done.status} {last}".strip()}
    answer: Json = json.loads(done.stdout)
    # rattler's errors carry the system's only as text.
    if f"(os error {errno.ENOSPC})" in answer.get("error", ""):
        raise DiskFull("conda-forge's files")
    return answer


def conda_environment(name: str, specs: Sequence[str], *, offline: bool = False) -> Path:
    """Return a prefix with those packages, installed on first use.

    conda writes the prefix's own path into its files. So the archives stay beside it, and a cache that has
    moved is installed again from them, with no network.
    """
    from rattler import Subdir

    folder = Folder.TOOLS.path(name).resolve()
    prefix, stamp = folder / "prefix", folder / "installed.json"
    request = {"specs": sorted(specs), "subdir": str(Subdir.current())}
    installed = {**request, "prefix": str(prefix)}
    with FileLock(folder / "lock"):
        if _read(stamp) == {**installed, "programs": _fingerprint(prefix)}:
            return prefix
        listing, archives = folder / "packages.json", folder / "packages"
        if not listing.exists():
            if not stamp.exists() and (prefix.exists() or archives.exists()):
                raise not_ours(folder)
            write_atomic(listing, "{}")
        kept = _read(listing)
        if kept.get("request") != request or not _are_whole(archives, kept):
            if offline:
                raise SurroundingsError(
                    f"{name} is not in the cache, and --offline forbids fetching it",
                    "Run `imgbuild fetch SPEC` where there is a network.",
                )
            with conda_downloads():
                kept = {"request": request, "records": _download(name, specs, archives)}
            write_atomic(listing, json.dumps(kept))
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


def _read(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _are_whole(archives: Path, kept: Json) -> bool:
    try:
        return all(sha256_of(archives / entry["filename"]) == entry["sha256"] for entry in kept["records"])
    except (FileNotFoundError, KeyError):
        return False


def _download(name: str, specs: Sequence[str], archives: Path) -> list[Json]:
    with progress.step(f"Solving {name} from conda-forge"):
        files = [
            ToolPackage(**{key: it[key] for key in ToolPackage.model_fields}) for it in conda_solve(specs)
        ]
    paths = fetch_files(files, None, index_settings())
    shutil.rmtree(archives, ignore_errors=True)
    archives.mkdir()
    for file in files:
        # A second name, so that pruning the downloads leaves these.
        try:
            os.link(paths[file.sha256], archives / file.filename)
        except OSError:
            shutil.copyfile(paths[file.sha256], archives / file.filename)
    return [{"filename": file.filename, "sha256": file.sha256} for file in files]


def _install(entries: list[Json], archives: Path, prefix: Path) -> None:
    try:
        with scratch_dir() as unpacked:
            paths = [archives / entry["filename"] for entry in entries]
            answer = _rattler("install", archives=paths, prefix=prefix, cache=unpacked)
        if "error" in answer:
            raise SurroundingsError(
                f"cannot install into {prefix}: {answer['error']}",
                "Check that its disk has room, then run the command again.",
            )
    except SurroundingsError:
        shutil.rmtree(prefix, ignore_errors=True)
        raise
