"""Fetching locked files, one or many at a time."""

import os
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from imgbuild import progress
from imgbuild.fetch.cache import cached_path, claim, is_cached
from imgbuild.fetch.channel import ToolPackage, channel_index
from imgbuild.fetch.network import Stopped, http_client
from imgbuild.fetch.sources import obtain
from imgbuild.fetch.transfer import Transfer
from imgbuild.fetch.user_config import index_settings
from imgbuild.files import sha256_of
from imgbuild.lock.model import CondaPackage, LockedFile
from imgbuild.progress import Advance
from imgbuild.scratch import scratch_dir
from imgbuild.spec.model import Spec

_THREADS = 6
_GRACE = 0.3


def fetch_file(
    file: LockedFile,
    spec: Spec | None,
    *,
    offline: bool = False,
    advance: Advance | None = None,
    stop: threading.Event | None = None,
) -> Path:
    """The file's path in the cache, with its hash checked. Any thread may call this.

    `advance` counts each of the file's bytes once, cached or not. Setting `stop` ends the call at once,
    with KeyboardInterrupt, even while the server is silent.
    """
    _fetch([file], spec, offline, advance or (lambda count: None), stop)
    return cached_path(file)


def fetch_files(files: Iterable[LockedFile], spec: Spec | None, *, offline: bool = False) -> dict[str, Path]:
    """Each file's path by its sha256. The first failure stops the others."""
    # The largest start first, so that none is left to run alone at the end.
    wanted = sorted({file.sha256: file for file in files}.values(), key=lambda file: -file.size)
    missing = [file for file in wanted if not is_cached(file)]
    _fetch([file for file in wanted if file not in missing], spec, offline, lambda count: None)
    if missing:
        title = f"Fetching {missing[0].filename if len(missing) == 1 else f'{len(missing)} files'}"
        with progress.step(title, sum(file.size for file in missing)) as advance:
            _fetch(missing, spec, offline, advance)
    return {file.sha256: cached_path(file) for file in wanted}


def fetch_unhashed(file: LockedFile, url: str) -> tuple[int, str]:
    """Download a file whose index states no hash, and return its size and hash. The cache keeps it.

    Only the name of `file` counts, and its size if that is known.
    """
    settings, stop = index_settings(), threading.Event()
    title = f"Fetching {file.filename}, for which its index gives no hash"
    with scratch_dir() as folder, http_client(settings) as client:
        with progress.step(title, file.size or None) as advance:
            transfer = Transfer(file, folder / file.filename, client, settings, advance, stop)
            sha256 = transfer.run_unchecked(url)
        size = transfer.partial.stat().st_size
        with claim(file.model_copy(update={"sha256": sha256}), stop) as path:
            shutil.move(transfer.partial, path)
    return size, sha256


def _fetch(
    files: Sequence[LockedFile],
    spec: Spec | None,
    offline: bool,
    advance: Advance,
    cancelled: threading.Event | None = None,
) -> None:
    settings = index_settings()
    if any(isinstance(file, CondaPackage | ToolPackage) for file in files):
        settings = replace(settings, others=(*settings.others, channel_index()))
    stop = threading.Event()
    with http_client(settings) as client:

        def fetch(file: LockedFile) -> None:
            with claim(file, stop) as path:
                transfer = Transfer(file, path, client, settings, advance, stop)
                # A cache may have been carried from elsewhere, so even what is in it is checked.
                if not path.is_file() or sha256_of(path) != file.sha256:
                    path.unlink(missing_ok=True)
                    obtain(transfer, spec, offline)
                os.utime(path)  # `prune` goes by the time of last use.
                advance(max(0, file.size - transfer.reported))

        _in_parallel(fetch, files, stop, cancelled or threading.Event())


def _in_parallel(
    work: Callable[[LockedFile], None],
    files: Sequence[LockedFile],
    stop: threading.Event,
    cancelled: threading.Event,
) -> None:
    """Daemon threads, since Python would wait at exit for an executor's, which may be stuck in a read."""
    pending = list(reversed(files))
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def worker() -> None:
        while not stop.is_set():
            try:
                file = pending.pop()
            except IndexError:
                return
            try:
                work(file)
                outcomes.put(None)
            except (Exception, KeyboardInterrupt, Stopped) as error:
                outcomes.put(error)

    threads = [threading.Thread(target=worker, daemon=True) for _ in files[:_THREADS]]
    for thread in threads:
        thread.start()
    try:
        left = len(files)
        while left:
            if cancelled.is_set():
                raise KeyboardInterrupt
            try:
                error = outcomes.get(timeout=0.1)
            except queue.Empty:
                continue
            if error:
                raise error
            left -= 1
    finally:
        stop.set()
        deadline = time.monotonic() + _GRACE
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
