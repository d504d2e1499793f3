"""Runs imgbuild as a user does."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-P", "-m", "imgbuild"]
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")


def imgbuild(*args, cwd=None, env=None, status=0, stdin=None, fresh=False):
    """Run the CLI in a process of its own, and demand that exit status, with no traceback.

    Most of a short command's time goes on imports, so the process is forked from one that has done them.
    `fresh` starts a new Python instead, as does a variable that Python reads only at its start.
    """
    words, variables = list(map(str, args)), {**os.environ, **(env or {})}
    if fresh or any(name.startswith(_READ_AT_START) for name in env or ()):
        result = subprocess.run(
            [*COMMAND, *words], cwd=cwd, env=variables, input=stdin or "", capture_output=True, text=True
        )
    else:
        result = _forked(words, cwd or Path.cwd(), variables, stdin or "")
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    assert result.returncode == status, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


@cache
def _fork_server():
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["support.preloading"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT / "tests")):
        forkserver.ensure_running()
    return server


def _forked(words, cwd, variables, text):
    server = _fork_server()
    (stdin, feed), (out, stdout), (err, stderr) = (server.Pipe(duplex=False) for _ in range(3))
    with stdin, stdout, stderr:
        process = server.Process(target=_main, args=(words, cwd, variables, [stdin, stdout, stderr]))
        process.start()
    with ThreadPoolExecutor(3) as pool:
        pool.submit(_write, feed, text)
        outputs = pool.map(_read, (out, err))
        try:
            process.join()
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.exitcode, *outputs)


def _write(pipe, text):
    with pipe, open(pipe.fileno(), "w", closefd=False) as stream:
        stream.write(text)


def _read(pipe):
    with pipe, open(pipe.fileno(), closefd=False) as stream:
        return stream.read()


def _main(words, cwd, variables, pipes):
    # A collection would write to every page that the server shares.
    gc.freeze()
    for number, pipe in enumerate(pipes):
        with pipe:
            os.dup2(pipe.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv[1:] = words
    sys.stdin, sys.stdout = os.fdopen(0), os.fdopen(1, "w")
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace")
    runpy.run_module("imgbuild", run_name="__main__")
