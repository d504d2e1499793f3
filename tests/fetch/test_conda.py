import asyncio
import io
import json
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import rattler.index

from imgbuild.errors import Refused, SurroundingsError
from imgbuild.fetch import conda
from imgbuild.fetch.conda import conda_environment, conda_solve
from support.indexes import serve_index

BUILT_AT = "/opt/where-it-was-built"


def make_package(channel, name, depends=()):
    """A package whose program prints the prefix that conda wrote into it."""
    program = f"bin/{name}"
    about = {
        "name": name,
        "version": "1",
        "build": "0",
        "build_number": 0,
        "subdir": "noarch",
        "noarch": "generic",
    }
    paths = [{"_path": program, "path_type": "hardlink", "prefix_placeholder": BUILT_AT, "file_mode": "text"}]
    members = {
        program: f"#!/bin/sh\necho {BUILT_AT}\n",
        "info/index.json": json.dumps({**about, "depends": depends}),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": paths}),
    }
    (channel / "noarch").mkdir(exist_ok=True)
    with tarfile.open(channel / "noarch" / f"{name}-1-0.tar.bz2", "w:bz2") as archive:
        for path, text in members.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))


@pytest.fixture
def channel(tmp_path, configure):
    """A mirror with a password and a private CA."""
    with serve_index(tmp_path / "channel", tls=True, password="channel-secret") as server:
        make_package(server.folder, "helper")
        make_package(server.folder, "tool", ["helper"])
        asyncio.run(rattler.index.index_fs(server.folder))
        configure(IMGBUILD_CONDA_CHANNEL=server.login_url.replace("/simple", "/files"), PIP_CERT=server.ca)
        yield server


def prefix_seen_by(prefix, program="tool"):
    return subprocess.check_output([prefix / "bin" / program], text=True).strip()


def test_concurrent_callers_get_one_installation(channel):
    with ThreadPoolExecutor(3) as pool:
        (prefix,) = set(pool.map(lambda _: conda_environment("tool", ["tool"]), range(3)))
    assert prefix_seen_by(prefix, "helper") == str(prefix)
    assert sum(path.endswith("tool-1-0.tar.bz2") for path, _ in channel.requests) == 1


def test_a_moved_cache_works_without_a_network(channel, configure, empty_cache, tmp_path):
    conda_environment("tool", ["tool"])
    shutil.rmtree(empty_cache / "downloads")
    configure(IMGBUILD_CACHE=empty_cache.rename(tmp_path / "moved"))
    channel.requests.clear()
    assert prefix_seen_by(conda_environment("tool", ["tool"])) == str(tmp_path / "moved/tools/tool/prefix")
    assert not channel.requests


def test_an_interrupted_installation_is_done_again(channel, monkeypatch):
    def interrupted(entries, archives, prefix):
        (prefix / "bin").mkdir(parents=True)
        (prefix / "bin/tool").write_text("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(conda, "_install", interrupted)
        conda_environment("tool", ["tool"])
    prefix = conda_environment("tool", ["tool"], offline=True)
    assert prefix_seen_by(prefix) == str(prefix)


def test_a_folder_of_the_users_is_not_replaced(channel, empty_cache):
    (empty_cache / "tools/tool/prefix/mine").mkdir(parents=True)
    with pytest.raises(SurroundingsError, match="did not write"):
        conda_environment("tool", ["tool"])
    assert (empty_cache / "tools/tool/prefix/mine").exists()


def test_no_thread_of_rattlers_is_alive_at_exit(channel):
    """Such a thread aborts the process if it calls into Python while that shuts down."""
    program = """
import os, threading
from imgbuild.fetch.conda import conda_environment
conda_environment("tool", ["tool"])
known = {str(it.native_id) for it in threading.enumerate()}
print(*{open(f"/proc/self/task/{it}/comm").read() for it in set(os.listdir("/proc/self/task")) - known})
"""
    assert "tokio" not in subprocess.check_output([sys.executable, "-Pc", program], text=True)


def test_other_specs_replace_the_environment(channel):
    conda_environment("tool", ["tool"])
    assert [path.name for path in (conda_environment("tool", ["helper"]) / "bin").iterdir()] == ["helper"]


def test_offline_asks_no_server(channel):
    with pytest.raises(SurroundingsError, match="imgbuild fetch"):
        conda_environment("tool", ["tool"], offline=True)
    assert not channel.requests


def test_a_missing_package_is_refused(channel):
    with pytest.raises(Refused, match="absent"):
        conda_solve(["absent"])


def test_a_refused_password_is_not_shown(channel):
    channel.password = "changed"
    with pytest.raises(SurroundingsError, match="IMGBUILD_CONDA_CHANNEL") as caught:
        conda_solve(["tool"])
    assert "channel-secret" not in str(caught.value)


def test_a_silent_channel_is_given_up_on(channel, configure):
    configure(PIP_TIMEOUT=0.1, PIP_RETRIES=0)
    ended = threading.Event()
    channel.intercept = lambda request: ended.wait()
    try:
        with pytest.raises(SurroundingsError, match="cannot read the conda channel"):
            conda_solve(["tool"])
    finally:
        ended.set()
