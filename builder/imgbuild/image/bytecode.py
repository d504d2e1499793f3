"""Each wheel's bytecode as a layer apart, since it depends on the Python version and the wheel's does not."""

import io
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path

from imgbuild.engine.model import Run, Sandbox
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.deflate import zip_content
from imgbuild.host.tasks import run_tasks, stop_event
from imgbuild.image import splice
from imgbuild.image.splice import PYTHON
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import member_content, read_layer
from imgbuild.oci.store import Store, require_whole
from imgbuild.oci.tars import TarEntry, file_entry, write_tar

_WORK = "/.imgbuild-bytecode"
_JOB_BYTES = 1 << 20
_FIRST_BATCH = 6
_LINE_OF_CODE = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)


def bytecode_key(python_key: str, layer: Layer) -> str:
    return f"bytecode {splice.FORMAT} {python_key} {layer.diff_id}"


def cached_bytecode(store: Store, python_key: str, layer: Layer) -> Layer | None:
    """Find a layer's bytecode in the cache. A wheel with nothing to compile has the empty layer."""
    key = bytecode_key(python_key, layer)
    if cached := splice.recall_spliced(store, key):
        return cached
    if any(_LINE_OF_CODE.search(source) for _, source in _sources(store, layer)):
        return None
    return splice.write_spliced(store, key, [])


def compile_bytecode(
    store: Store,
    sandbox: Sandbox,
    python_image: str,
    python_key: str,
    layers: Sequence[Layer],
    while_waiting: Callable[[], bool] | None = None,
    fresh: Container[Layer] = (),
) -> None:
    """Put the bytecode of spliced wheels into the cache, compiled by the Python in `python_image`.

    `python_key` names that Python's version. Each file is valid for its source's time and size, so editing
    the source retires it. The `fresh` layers have just been made, and are not hashed again.
    """

    def compile_batch(batch: Sequence[Layer]) -> None:
        require_whole(store, (layer for layer in batch if layer not in fresh))
        with scratch_dir() as scratch:
            jobs = _write_jobs(store, batch, scratch / "jobs.tar")
            _compile(sandbox, python_image, scratch / "jobs.tar", scratch / "results.tar")
            _store_results(store, python_key, jobs, scratch / "results.tar")

    missing = [layer for layer in layers if not cached_bytecode(store, python_key, layer)]
    # Two at a time: one is compiled on every core while the other is packed, which takes one.
    with progress.step("Compiling bytecode"):
        run_tasks(compile_batch, _batches(missing), 2, while_waiting=while_waiting, patience=None)


def _batches(layers: Sequence[Layer]) -> Iterator[Sequence[Layer]]:
    """Cut the layers into batches that grow, since the large wheels come first and are awaited first."""
    start, count = 0, _FIRST_BATCH
    while start < len(layers):
        yield layers[start : start + count]
        start, count = start + count, 2 * count


def _sources(store: Store, layer: Layer) -> Iterator[tuple[str, bytes]]:
    with read_layer(store, layer) as archive:
        for member in archive:
            if member.isreg():
                if not splice.is_source(f"/{member.name}"):
                    return
                yield member.name, member_content(archive, member).read()


def _jobs(store: Store, layer: Layer) -> Iterator[bytes]:
    """Pack the layer's sources as zips, small enough to keep every core busy."""
    sources = _sources(store, layer)
    while True:
        job = io.BytesIO()
        with zipfile.ZipFile(job, "w") as archive:
            while job.tell() < _JOB_BYTES and (source := next(sources, None)):
                archive.writestr(*source)
        if not archive.namelist():
            return
        yield job.getvalue()


def _write_jobs(store: Store, layers: Sequence[Layer], path: Path) -> dict[Layer, list[str]]:
    """Write the tar for the container, and return the names of each layer's jobs."""
    names: dict[Layer, list[str]] = {layer: [] for layer in layers}

    def entries() -> Iterator[TarEntry]:
        program = resources.files(__package__).joinpath("compile_jobs.py")
        yield file_entry(f"{_WORK}/compile_jobs.py", program.read_bytes())
        for index, layer in enumerate(layers):
            for part, job in enumerate(_jobs(store, layer)):
                names[layer].append(name := f"{index}-{part}.zip")
                yield file_entry(f"{_WORK}/jobs/{name}", job)

    write_tar(path, entries())
    return names


def _compile(sandbox: Sandbox, python_image: str, jobs: Path, results: Path) -> None:
    program = [PYTHON, "-S", "-B", f"{_WORK}/compile_jobs.py"]
    run = Run(
        [*program, f"{_WORK}/jobs", f"{_WORK}/results", str(splice.MTIME)],
        env={"PYTHONHASHSEED": "0"},
        user="0",
        send=jobs,
        receive=(f"{_WORK}/results", results),
        stop=stop_event(),
    )
    outcome = sandbox.run(python_image, run)
    if outcome.status != 0:
        raise SurroundingsError(
            f"the image's Python could not compile bytecode (exit {outcome.status})\n"
            + outcome.stderr[-2000:].strip(),
            "Check that the engine has memory and disk to spare, and can run this image's platform.",
        )


def _store_results(store: Store, python_key: str, jobs: Mapping[Layer, list[str]], path: Path) -> None:
    with tarfile.open(path) as archive:
        results = {posixpath.basename(member.name): member for member in archive}

        def files(name: str) -> Iterator[splice.File]:
            raw = member_content(archive, results[name])
            result = zipfile.ZipFile(raw)
            for member in result.infolist():
                yield splice.File(
                    f"/{member.filename}", member.file_size, partial(zip_content, result, raw, member)
                )

        for layer, names in jobs.items():
            splice.write_spliced(
                store, bytecode_key(python_key, layer), (file for name in names for file in files(name))
            )
