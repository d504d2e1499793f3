"""Fetching locked files, one or many at a time."""

import os
import shutil
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import progress
from imgbuild.cache.scratch import scratch_dir
from imgbuild.fetch.cache import cached_path, claim, is_cached
from imgbuild.fetch.channel import ToolPackage, channel_index
from imgbuild.fetch.network import http_client
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.sources import obtain
from imgbuild.fetch.transfer import Transfer
from imgbuild.fetch.user_config import index_settings
from imgbuild.files import sha256_of
from imgbuild.lock.model import CondaPackage, LockedFile
from imgbuild.progress import Advance
from imgbuild.spec.model import Spec
from imgbuild.tasks import run_tasks

_THREADS = 6


def fetch_file(
    file: LockedFile,
    spec: Spec | None,
    *,
    offline: bool = False,
    advance: Advance | None = None,
    stop: threading.Event | None = None,
    settings: IndexSettings | None = None,
) -> Path:
    """Fetch a file, check its hash, and return its path in the cache. Any thread may call this.

    `advance` counts each of the file's bytes once, cached or not. Setting `stop` ends the call at once, with
    KeyboardInterrupt, even while the server is silent.
    """
    _fetch([file], spec, offline, settings or index_settings(), advance or (lambda count: None), stop)
    return cached_path(file)


def fetch_files(
    files: Iterable[LockedFile],
    spec: Spec | None,
    *,
    offline: bool = False,
    settings: IndexSettings | None = None,
) -> dict[str, Path]:
    """Fetch files, and return each one's path by its sha256. The first failure stops the others."""
    settings = settings or index_settings()
    # The largest start first, so that none is left to run alone at the end.
    wanted = sorted({file.sha256: file for file in files}.values(), key=lambda file: -file.size)
    missing = [file for file in wanted if not is_cached(file)]
    _fetch([file for file in wanted if file not in missing], spec, offline, settings, lambda count: None)
    if missing:
        title = f"Fetching {missing[0].filename if len(missing) == 1 else f'{len(missing)} files'}"
        with progress.step(title, sum(file.size for file in missing)) as advance:
            _fetch(missing, spec, offline, settings, advance)
    return {file.sha256: cached_path(file) for file in wanted}


def fetch_unhashed(file: LockedFile, url: str, settings: IndexSettings) -> tuple[int, str]:
    """Download a file whose index states no hash, and return its size and hash. The cache keeps it.

    Only the name of `file` counts, and its size if that is known.
    """
    title = f"Fetching {file.filename}, for which its index gives no hash"
    with scratch_dir() as folder, http_client(settings) as client:
        with progress.step(title, file.size or None) as advance:
            transfer = Transfer(file, folder / file.filename, client, settings, advance)
            sha256 = transfer.run_unchecked(url)
        size = transfer.partial.stat().st_size
        with claim(file.model_copy(update={"sha256": sha256})) as path:
            shutil.move(transfer.partial, path)
    return size, sha256


def _fetch(
    files: Sequence[LockedFile],
    spec: Spec | None,
    offline: bool,
    settings: IndexSettings,
    advance: Advance,
    cancelled: threading.Event | None = None,
) -> None:
    settings = settings.for_spec(spec)
    if any(isinstance(file, CondaPackage | ToolPackage) for file in files):
        settings = replace(settings, others=(*settings.others, channel_index()))
    with http_client(settings) as client:

        def fetch(file: LockedFile) -> None:
            with claim(file) as path:
                transfer = Transfer(file, path, client, settings, advance)
                # A cache may have been carried from elsewhere, so even what is in it is checked.
                if not path.is_file() or sha256_of(path) != file.sha256:
                    path.unlink(missing_ok=True)
                    obtain(transfer, spec, offline)
                os.utime(path)  # `prune` goes by the time of last use.
                advance(max(0, file.size - transfer.reported))

        run_tasks(fetch, files, _THREADS, cancel=cancelled)
