"""Dropped connections, silent servers, Ctrl-C and a full disk."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.transfer import is_cached
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.tasks import run_tasks
from support.indexes import serve_index

PIECE = 100_000


def ranges(index):
    return [headers["Range"] for path, headers in index.requests if "/files/" in path]


def cut_short(index, file, then=lambda: None):
    """An interceptor that sends one piece of what was asked for, and hangs up."""
    data = (index.folder / file.filename).read_bytes()

    def intercept(request):
        if "/files/" not in request.path:
            return False
        first = int(request.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"Content-Length": len(data) - first, "Content-Range": f"bytes {first}-{len(data) - 1}/*"}
        request.answer(206 if first else 200, data[first : first + PIECE], headers)
        request.close_connection = True
        then()
        return True

    return intercept


def leave_partial(cache, file, data):
    folder = cache / "downloads" / file.sha256
    folder.mkdir(parents=True)
    (folder / ".partial").write_bytes(data)


def test_a_connection_that_keeps_dropping_is_resumed_each_time(index, publish):
    file = publish(index.folder, size=8 * PIECE)
    index.intercept = cut_short(index, file)
    counted = []
    assert fetch_file(file, None, index_settings(), advance=counted.append).is_file()
    assert ranges(index) == [None, *(f"bytes={n * PIECE}-" for n in range(1, 9))]
    assert sum(counted) == file.size


def test_a_server_without_ranges_starts_over(index, publish, empty_cache):
    index.ranges = False
    file = publish(index.folder)
    leave_partial(empty_cache, file, b"PK")
    assert fetch_file(file, None, index_settings()).stat().st_size == file.size
    assert ranges(index) == ["bytes=2-"]


@pytest.mark.parametrize("size", [10, 10_000])
def test_a_damaged_partial_file_earns_a_fresh_start(index, publish, empty_cache, size):
    file = publish(index.folder)
    leave_partial(empty_cache, file, bytes(size))
    assert fetch_file(file, None, index_settings()).is_file()
    assert ranges(index) == [f"bytes={size}-", None]


def test_a_busy_server_is_asked_again(index, publish):
    statuses = [503, None, 429, 502]
    index.intercept = lambda request: statuses and (status := statuses.pop(0)) and request.answer(status)
    assert fetch_file(publish(index.folder), None, index_settings()).is_file()
    assert len(index.requests) == 5


def test_retries_end(index, publish, configure):
    configure(PIP_RETRIES=2)
    index.intercept = lambda request: request.answer(503)
    with pytest.raises(SurroundingsError, match="503 Service Unavailable"):
        fetch_file(publish(index.folder), None, index_settings())
    assert len(index.requests) == 3


def test_a_dead_network_names_the_file_and_the_address(publish, configure, tmp_path, empty_cache):
    with serve_index(tmp_path / "index") as index:
        configure(**index.env)
    with pytest.raises(SurroundingsError, match=f"(?s)tool-1.0.*cannot fetch {index.url}.*Check the network"):
        fetch_file(publish(index.folder), None, index_settings())
    assert not list((empty_cache / "downloads").iterdir())


def test_an_endless_answer_is_cut_off(index, publish):
    def endless(request):
        if "/files/" in request.path:
            request.answer(200, headers={"Content-Length": 10**12})
            while True:
                request.wfile.write(bytes(PIECE))

    index.intercept = endless
    with pytest.raises(SurroundingsError, match="larger than the locked"):
        fetch_file(publish(index.folder), None, index_settings())


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_explained_and_the_next_run_carries_on(index, publish, empty_cache):
    file = publish(index.folder)
    folder = empty_cache / "downloads" / file.sha256
    folder.mkdir(parents=True)
    (folder / ".partial").symlink_to("/dev/full")
    with pytest.raises(SurroundingsError, match=f"(?s)disk is full.*{file.filename}.*imgbuild prune"):
        fetch_file(file, None, index_settings())
    assert not folder.exists()
    assert fetch_file(file, None, index_settings()).is_file()


@pytest.fixture
def stall():
    """`stall.wait` blocks a server until the test has ended."""
    ended = threading.Event()
    yield ended
    ended.set()


def test_a_caller_can_stop_a_stalled_download(index, publish, stall):
    stop = threading.Event()
    index.intercept = lambda request: stop.set() or stall.wait()
    with pytest.raises(KeyboardInterrupt):
        run_tasks(
            lambda file: fetch_file(file, None, index_settings()), [publish(index.folder)], 1, cancel=stop
        )


CHILD = """
import signal, sys
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.user_config import index_settings
from imgbuild.lock import Wheel
signal.signal(signal.SIGINT, signal.default_int_handler)
wheel = Wheel.model_validate_json(sys.argv[1])
fetch_file(wheel, None, index_settings(), lambda count: print(count, flush=True))
"""


def test_ctrl_c_ends_a_stalled_download_and_the_next_run_resumes_it(index, publish, stall, configure):
    configure(PIP_TIMEOUT=600)
    file = publish(index.folder, size=3 * PIECE)
    index.intercept = cut_short(index, file, then=stall.wait)
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, file.model_dump_json()], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline()
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == -signal.SIGINT
        finally:
            child.kill()
    assert not is_cached(file)

    index.intercept = None
    assert fetch_file(file, None, index_settings()).stat().st_size == file.size
    assert ranges(index)[-1].startswith("bytes=")
