"""Runs in the image, on its own Python (3.8 or newer): turns each zip of sources into a zip of bytecode.

What marshal writes depends on what the process has interned before. So every job runs in a fresh fork,
and its bytes do not depend on the other jobs or on the number of cores.
"""

import gc
import importlib.util
import marshal
import os
import struct
import sys
import traceback
import warnings
import zipfile


def compile_job(job: str, result: str, mtime: int) -> None:
    sources = zipfile.ZipFile(job)
    with sources, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as out:
        for name in sources.namelist():
            source = sources.read(name)
            try:
                code = marshal.dumps(compile(source, "/" + name, "exec", dont_inherit=True, optimize=0))
            except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
                # Templates and Python 2 leftovers. pip skips them too.
                continue
            header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, mtime, len(source) & 0xFFFFFFFF)
            folder, file = os.path.split(name)
            out.writestr(
                f"{folder}/__pycache__/{file[:-3]}.{sys.implementation.cache_tag}.pyc", header + code
            )


def reap() -> None:
    if status := os.wait()[1]:
        sys.exit(f"a compiler process ended with wait status {status}")


def main(jobs: str, results: str, mtime: int) -> None:
    warnings.simplefilter("ignore")
    # Each fork is short-lived, and collecting would take an eighth of its time.
    gc.disable()
    os.mkdir(results)
    cores = min(len(os.sched_getaffinity(0)), 16)
    names = sorted(os.listdir(jobs))
    for started, name in enumerate(names):
        if started >= cores:
            reap()
        if os.fork() == 0:
            try:
                compile_job(f"{jobs}/{name}", f"{results}/{name}", mtime)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    for _ in names[:cores]:
        reap()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
