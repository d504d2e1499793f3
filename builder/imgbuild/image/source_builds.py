"""Runs a source's own code in its builder, and keeps the wheel as a layer."""

import json
import re
import shutil
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from packaging.utils import parse_wheel_filename

from imgbuild.engine.model import Run
from imgbuild.errors import Refused
from imgbuild.fetch.binaries import BinaryScanner, is_scanned
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.recipes import advice, telling_lines
from imgbuild.fetch.transfer import discard
from imgbuild.host import progress
from imgbuild.host.cache import Folder, read_sealed, scratch_dir, sealed
from imgbuild.host.files import Json, sha256_of, write_atomic
from imgbuild.host.process import Outcome
from imgbuild.host.tasks import check_stopped, stop_event
from imgbuild.image.builders import SourceBuild, build_tools
from imgbuild.image.folders import json_file
from imgbuild.image.remote_cache import Published
from imgbuild.image.splice import PYTHON
from imgbuild.image.wheels import splice_wheel, spliced
from imgbuild.image.workspace import Workspace
from imgbuild.lock import Wheel
from imgbuild.oci.model import Image, digest_of
from imgbuild.oci.reading import member_content, read_files
from imgbuild.oci.tars import write_parcel

_FOLDER = ".imgbuild-source"
_DPKG_STATUS = "/var/lib/dpkg/status"
_RESULTS = ("warning: ", "has code for ")
"""How the script's last line starts, if it has read the wheel's kernels."""
_GRACE = 60
"""The container keeps the time limit itself. The host steps in this much later."""

Builder = Callable[[], str]
"""Makes the builder's image, and returns its name in the engine."""


class BuildFailed(Refused):
    """The source is at fault, or what its build was given."""


def _build_key(work: Workspace, build: SourceBuild) -> str:
    return digest_of(f"{build.digest} {work.rendered.sections['os']}".encode()).removeprefix("sha256:")


def recorded_key(work: Workspace, build: SourceBuild) -> str:
    """Name a cached wheel for other machines: by its build, and the OS libraries that this had."""
    return f"{_build_key(work, build)} {_note(work, build).get('libraries', '')}"


def libraries_digest(work: Workspace, build: SourceBuild, builder: Image) -> str:
    """Hash the versions of the builder's libraries and headers, and of the packages that the source names.

    The kernel's headers change every week, and stay compatible.
    """
    status = read_files(work.store, builder, [_DPKG_STATUS]).get(_DPKG_STATUS, b"").decode(errors="replace")
    named = {re.split("[:=/]", it)[0] for it in build.spec.apt}
    versions = [
        f"{name} {version}"
        for name, version in re.findall(r"(?ms)^Package: (\S+)$.*?^Version: (\S+)$", status)
        if name in named or ((name.startswith("lib") or name.endswith("-dev")) and name != "linux-libc-dev")
    ]
    return digest_of(" ".join(sorted(versions)).encode())[-16:]


def cached_wheel(work: Workspace, build: SourceBuild) -> Wheel | None:
    """Return the wheel, unless `--refresh-os` has yet to compare the libraries that it was compiled with."""
    note = _note(work, build)
    is_due = build.source.compiler != "none" and note.get("checked", 0) < work.os_newer_than
    return None if is_due else _noted_wheel(work, note)


def take_wheel(work: Workspace, build: SourceBuild, libraries: str = "") -> None:
    """Take the wheel from a published image. Given the builder's libraries, only one that had the same."""
    start = f"{_build_key(work, build)} {libraries}"
    if not work.remote or (work.os_newer_than and build.source.compiler != "none" and not libraries):
        return

    def offered(release: Published) -> str | None:
        return next((key for key in release.origins.built if key.startswith(start)), None)

    for release in work.remote.releases.all(offered):
        if (key := offered(release)) and work.remote.take_wheel(wheel := release.origins.built[key]):
            _note_built(work, build, wheel, key.partition(" ")[2])
            return


def _note(work: Workspace, build: SourceBuild) -> Json:
    return work.store.read_note(f"built {_build_key(work, build)}") or {}


def _noted_wheel(work: Workspace, note: Json) -> Wheel | None:
    wheel = Wheel.model_validate(note["wheel"]) if note else None
    return wheel if wheel and spliced(work.store, wheel) and is_scanned(wheel) else None


def _note_built(work: Workspace, build: SourceBuild, wheel: Wheel, libraries: str) -> None:
    if layer := spliced(work.store, wheel):
        note = {"wheel": wheel.model_dump(), "libraries": libraries, "checked": work.os_newer_than}
        work.store.write_note(f"built {_build_key(work, build)}", layer.blob, note)


def build_wheel(work: Workspace, build: SourceBuild, builder: Builder, libraries: str) -> Wheel:
    source, key = build.source, _build_key(work, build)
    lock = FileLock(Folder.LOCKS.path() / f"source-{key[:16]}")
    if _is_held(lock):
        progress.say(f"Waiting for another imgbuild, which is building {source.name} ...")
    with lock:
        if libraries and work.os_newer_than:
            note = _note(work, build)
            if note.get("libraries") == libraries and (same := _noted_wheel(work, note)):
                _note_built(work, build, same, libraries)
            else:
                take_wheel(work, build, libraries)
        if cached := cached_wheel(work, build):
            return cached
        gpus = f" for {', '.join(source.gpus)}" if source.gpus else ""
        with _run(work, build, builder, "wheel", f"Building {source.name} {source.version}{gpus}") as path:
            wheel = Wheel(
                name=source.name,
                version=str(parse_wheel_filename(path.name)[1]),
                filename=path.name,
                size=path.stat().st_size,
                sha256=sha256_of(path),
            )
            scanner = BinaryScanner(wheel)
            splice_wheel(work.store, wheel, path, watch=scanner.watch)
            scanner.finish(path)
        _note_built(work, build, wheel, libraries)
        if source.kind == "folder":
            discard(source)  # Each edit would leave another.
    return wheel


def describe(work: Workspace, build: SourceBuild, builder: Builder, is_last_try: bool) -> Json:
    """Ask a source's back end for its build's requirements, and for its metadata if it can give that yet.

    With stand-ins a failure is an empty answer. That is kept too, so the next solve goes straight on.
    """
    kept = Folder.SCANS.path() / f"{_build_key(work, build)}-description.json"
    may_fail = build.stand_ins is not None

    def is_an_answer(found: Json) -> bool:
        return bool(found["metadata"] or may_fail or (found["requires"] and not is_last_try))

    if (known := read_sealed(kept)) and is_an_answer(known):
        return known
    try:
        with _run(work, build, builder, "describe", f"Reading the metadata of {_title(build)}") as path:
            description: Json = json.loads(path.read_bytes())
    except BuildFailed:
        if not may_fail:
            raise
        description = {"requires": [], "metadata": ""}
    if not is_an_answer(description):
        raise _failure(build, "reading the metadata of")
    write_atomic(kept, sealed(description))
    return description


def _failure(build: SourceBuild, doing: str, status: int = 1) -> BuildFailed:
    """Word the failure that the build's log tells of."""
    source, spec, log = build.source, build.owner, _log_path(build)
    text, _, reason = log.read_text(errors="replace").rpartition("\nimgbuild: ")
    text, reason = (text, f": {reason.strip()}") if text and len(reason) < 500 else (text + reason, "")
    named = (
        it for it in spec.packages if it.name == source.name or (it.address and it.address == build.address)
    )
    origin = next((package.origin for package in named), spec.origin("packages"))
    lines = [f"{doing} {_title(build)} failed{reason}", *(f"  {it}" for it in telling_lines(text))]
    return BuildFailed(
        "\n".join([*lines, f"The whole log is {log}"]), advice(source.name, spec, text, status), origin=origin
    )


@contextmanager
def _run(work: Workspace, build: SourceBuild, builder: Builder, hook: str, title: str) -> Iterator[Path]:
    """Run one hook, and lend the file that it gives."""
    source = build.source
    archive = fetch_file(source, build.owner, work.context.indexes)
    with scratch_dir() as folder:
        files = {**build_tools(), "job.json": json_file(build.job), "archive": archive}
        write_parcel(folder / "files.tar", _FOLDER, files)
        reference = builder()
        script, *arguments = (f"/{_FOLDER}/{name}" for name in ("build.py", "job.json", "archive", "result"))
        with progress.step(title) as step:
            run = Run(
                [PYTHON, "-BE", script, hook, *arguments],
                user="0:0",
                send=folder / "files.tar",
                receive=(arguments[-1], folder / "result.tar"),
                timeout=build.job["timeout"] + _GRACE,
                stop=stop_event(),
                on_line=lambda line: None if line.startswith(_RESULTS) else step.tell(line),
            )
            outcome = work.engine.run(reference, run)
            check_stopped()
            write_atomic(_log_path(build), outcome.stderr)
            if outcome.status:
                # Offline, it could not be fetched again for the next try.
                if not work.context.offline and build.stand_ins is None:
                    discard(source)
                raise _failure(
                    build, "building" if hook == "wheel" else "reading the metadata of", outcome.status
                )
        _report(source.name, outcome)
        yield _received(folder / "result.tar")


def _received(tar: Path) -> Path:
    with tarfile.open(tar) as archive:
        member = next(member for member in archive if member.isreg())
        path = tar.with_name(Path(member.name).name)
        with path.open("xb") as stream:
            shutil.copyfileobj(member_content(archive, member), stream)
    return path


def _report(name: str, outcome: Outcome) -> None:
    last = progress.printable(outcome.stdout.strip().rpartition("\n")[2])
    if last.startswith(_RESULTS[0]):
        progress.warn(f"{name}: {last.removeprefix(_RESULTS[0])}")
    elif last.startswith(_RESULTS[1]):
        progress.say(f"{name} {last}.")


def _is_held(lock: FileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except TimeoutError:
        return True


def _title(build: SourceBuild) -> str:
    return str(build.address) if build.address else f"{build.source.name} {build.source.version}"


def _log_path(build: SourceBuild) -> Path:
    return Folder.LOGS.path() / f"{build.source.name}-{build.digest[:8]}.imgbuild.log"
