"""Each wheel's bytecode as a layer apart, since it depends on the Python version and the wheel's does not."""

import io
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from threading import Event

from imgbuild.engine.model import Run, Sandbox
from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.deflate import zip_content
from imgbuild.host.tasks import run_tasks, stop_event
from imgbuild.image import splice
from imgbuild.image.splice import PYTHON
from imgbuild.lock import Wheel
from imgbuild.oci.model import Layer
from imgbuild.oci.reading import member_content, read_layer
from imgbuild.oci.store import Store, require_whole

_WORK = "/.imgbuild-bytecode"
_JOB_BYTES = 1 << 20
_FIRST_BATCH = 6
_LINE_OF_CODE = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)


def cached_bytecode(
    store: Store, python_key: str, layers: Mapping[Wheel, Layer]
) -> dict[Wheel, Layer] | None:
    """Return what `bytecode_layers` would return, or None if that needs the engine."""
    found = {wheel: _recall(store, python_key, layer) for wheel, layer in layers.items()}
    if None in found.values():
        return None
    return {wheel: layer for wheel, layer in found.items() if layer and layer.diff_id != splice.EMPTY_DIFF_ID}


def bytecode_layers(
    store: Store,
    engine: Sandbox,
    python_image: str,
    python_key: str,
    layers: Mapping[Wheel, Layer],
    stop: Event | None = None,
) -> dict[Wheel, Layer]:
    """Compile each spliced wheel that has Python code, with the Python in `python_image`.

    `python_key` names that Python's version. Each file is valid for its source's time and size, so editing
    the source retires it. Setting `stop` ends the container, and so the call.
    """
    missing = [layer for layer in dict.fromkeys(layers.values()) if not _recall(store, python_key, layer)]

    def compile_batch(batch: Sequence[Layer]) -> None:
        require_whole(store, batch)
        with scratch_dir() as scratch:
            jobs = _write_jobs(store, batch, scratch / "jobs.tar")
            _compile(engine, python_image, scratch / "jobs.tar", scratch / "results.tar", stop_event())
            _store_results(store, python_key, jobs, scratch / "results.tar")

    if missing:
        # Two at a time: one is compiled on every core while the other is packed, which takes one.
        with progress.step("Compiling bytecode"):
            run_tasks(compile_batch, _batches(missing), 2, cancel=stop, patience=None)
    compiled = cached_bytecode(store, python_key, layers)
    if compiled is None:
        raise SurroundingsError("bytecode vanished from the cache during the build", "Build again.")
    return compiled


def _batches(layers: Sequence[Layer]) -> Iterator[Sequence[Layer]]:
    """Cut the layers into batches that grow, since the large wheels come first and are awaited first."""
    start, count = 0, _FIRST_BATCH
    while start < len(layers):
        yield layers[start : start + count]
        start, count = start + count, 2 * count


def bytecode_key(python_key: str, layer: Layer) -> splice.Key:
    return splice.Key("bytecode", f"{python_key} {layer.diff_id}")


def _recall(store: Store, python_key: str, layer: Layer) -> Layer | None:
    """Find a layer's bytecode in the cache. A wheel with nothing to compile has the empty layer."""
    key = bytecode_key(python_key, layer)
    if cached := splice.recall_spliced(store, key):
        return cached
    if any(_LINE_OF_CODE.search(source) for _, source in _sources(store, layer)):
        return None
    return splice.write_spliced(store, key, [])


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
    with tarfile.open(path, "w") as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(f"{_WORK[1:]}/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

        add("compile_jobs.py", resources.files(__package__).joinpath("compile_jobs.py").read_bytes())
        for index, layer in enumerate(layers):
            for part, job in enumerate(_jobs(store, layer)):
                names[layer].append(f"{index}-{part}.zip")
                add(f"jobs/{names[layer][-1]}", job)
    return names


def _compile(engine: Sandbox, python_image: str, jobs: Path, results: Path, stop: Event | None) -> None:
    program = [PYTHON, "-S", "-B", f"{_WORK}/compile_jobs.py"]
    run = Run(
        [*program, f"{_WORK}/jobs", f"{_WORK}/results", str(splice.MTIME)],
        env={"PYTHONHASHSEED": "0"},
        user="0",
        send=jobs,
        receive=(f"{_WORK}/results", results),
        stop=stop,
    )
    outcome = engine.run(python_image, run)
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
