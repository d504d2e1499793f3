"""Short jobs for any engine, and what they keep in it for a while: tags, containers and half-built images.

Each of those has a note in the cache that is locked while its process lives, so `prune` can tell what was
abandoned.
"""

import fcntl
import re
import secrets
import struct
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from imgbuild.engine.failures import FOREIGN_PROGRAM, EngineError
from imgbuild.engine.model import Engine, Run, Sandbox, Work
from imgbuild.errors import ImgbuildError, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import Folder, scratch_dir
from imgbuild.host.files import read_chunks
from imgbuild.host.platforms import AMD64, ARM64
from imgbuild.host.process import uninterrupted
from imgbuild.oci.model import Image, Layer
from imgbuild.oci.store import DamagedLayer, Store
from imgbuild.oci.tars import file_entry, tar_chunks
from imgbuild.oci.unpacked import Unpacked

_WORK = ".work"
_NOTE = re.compile(r"(docker|podman)-[0-9a-f]{12}(\.work)?")
_PUSHED = re.compile(rb"127\.0\.0\.1:\d+/imgbuild-[0-9a-f]{32}:latest")
# ELF's number for the machine, and its instructions for exit(0).
_PROGRAMS = {AMD64.name: (62, "31ffb83c0000000f05"), ARM64.name: (183, "000080d2a80b80d2010000d4")}
_START, _HEADERS = 0x400000, 120


@contextmanager
def temporary_tag(engine: Engine, pushed: str = "") -> Iterator[str]:
    """Lend a tag that no other process uses, and remove it afterwards with the layers that only it holds.

    `pushed` is the tag to use, if it must be in a registry on loopback.
    """
    with _note(engine.name, "", lambda note: _untag(engine, note)) as note:
        note.write_text(pushed)
        yield _tag(note)


@contextmanager
def temporary_build(engine: Engine) -> Iterator[Work]:
    """Lend names for one build, and remove all that bears them afterwards."""
    with _note(engine.name, _WORK, lambda note: _remove(engine, note)) as note:
        yield Work(note.stem)


@contextmanager
def temporary_container(engine_name: str) -> Iterator[str]:
    """Lend a name for a container that the caller removes, unless it is killed."""
    with _note(engine_name, _WORK, Path.unlink) as note:
        yield Work(note.stem).container


def remove_abandoned_tags(get_engine: Callable[[], Engine | None], dry_run: bool = False) -> list[str]:
    """Remove what killed commands left in the engine, which is looked for only if there is any; name it."""
    engine, names = None, []
    notes = [it for it in Folder.STAGES.path().iterdir() if _NOTE.fullmatch(it.name) and it.is_file()]
    # Containers go first, since they hold on to images.
    for note in sorted(notes, key=lambda note: note.suffix != _WORK):
        with suppress(FileNotFoundError, BlockingIOError), note.open("r+b") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            name = Work(note.stem).container if note.suffix else _tag(note)
            try:
                engine = engine or get_engine()
                if engine and note.name.startswith(engine.name):
                    if not dry_run:
                        _remove(engine, note)
                    names.append(name)
            except ImgbuildError as error:
                progress.warn(f"an earlier command's {name} stays in the engine: {error.message}")
    return names


@contextmanager
def _note(engine_name: str, suffix: str, clean_up: Callable[[Path], None]) -> Iterator[Path]:
    note = Folder.STAGES.path() / f"{engine_name}-{secrets.token_hex(6)}{suffix}"
    with note.open("xb") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        try:
            yield note
        finally:
            # A failure here must not hide the one that brought us here.
            with uninterrupted(), suppress(ImgbuildError, FileNotFoundError):
                clean_up(note)


def _remove(engine: Engine, note: Path) -> None:
    work = Work(note.stem)
    if note.suffix == _WORK:
        engine.remove_work(work)
        engine.remove(work.start)
    _untag(engine, note)


def _tag(note: Path) -> str:
    pushed = _PUSHED.fullmatch(note.read_bytes())
    return pushed[0].decode() if pushed else Work(note.stem).tag


def _untag(engine: Engine, note: Path) -> None:
    engine.remove(_tag(note))
    note.unlink(missing_ok=True)


def load_checked(
    engine: Engine, store: Store, image: Image, tag: str, unpacked: Unpacked | None = None
) -> None:
    """Load an image. Damage that left a blob's size and times alone shows only when an engine rejects it."""
    try:
        engine.load(store, image, tag, unpacked)
    except SurroundingsError as error:
        if store.verify(image):
            raise
        raise DamagedLayer from error


@contextmanager
def loaded(engine: Engine, store: Store, image: Image, unpacked: Unpacked | None = None) -> Iterator[str]:
    with temporary_tag(engine) as tag:
        load_checked(engine, store, image, tag, unpacked)
        yield tag


def layer_and_output(
    engine: Sandbox, store: Store, reference: str, run: Run, tar: str, what: str
) -> tuple[Layer, str]:
    """Run a command as root, and return the file `tar` that it writes as a layer, with what it printed."""
    with scratch_dir() as work:
        outcome = engine.run(reference, replace(run, user="0:0", receive=(tar, work / "received.tar")))
        if outcome.status:
            tail = "\n".join(f"  {line}" for line in (outcome.stdout + outcome.stderr).splitlines()[-15:])
            raise SurroundingsError(
                f"{what} failed in the container with status {outcome.status}\n{tail}",
                "Check the engine's free disk. Another platform's image also needs qemu-user-static.",
            )
        with tarfile.open(work / "received.tar") as received:
            stream = received.extractfile(received.getmembers()[0])
            assert stream is not None
            return store.put_tar(read_chunks(stream)), outcome.stdout


def no_emulator(platform: str, engine: str) -> SurroundingsError:
    return SurroundingsError(
        f"there is no emulator for {platform}, so {engine} cannot run that image's programs",
        "Install one (Debian and Ubuntu: `apt-get install qemu-user-static binfmt-support`; GitHub Actions: "
        f"docker/setup-qemu-action), or use a {platform} machine.",
    )


def require_emulator(engine: Engine, platform: str) -> None:
    """Find out whether an engine can run another architecture's programs, by running the smallest one.

    A list of binfmt handlers could not tell: it may be hidden, or be another machine's.
    """
    if platform == engine.native_platform() or platform not in _PROGRAMS:
        return
    program = file_entry("exit", _program(*_PROGRAMS[platform]), 0o755)
    settings = {"os": "linux", "architecture": platform.partition("/")[2], "config": {}}
    with scratch_dir() as folder:
        store = Store(folder)
        with loaded(engine, store, store.put_image(settings, [store.put_tar(tar_chunks([program]))])) as tag:
            try:
                failed = engine.run(tag, Run(["/exit"])).status != 0
            except EngineError as error:
                if not (failed := error.reason == FOREIGN_PROGRAM):
                    raise
    if failed:
        raise no_emulator(platform, engine.describe())


def _program(machine: int, instructions: str) -> bytes:
    code = bytes.fromhex(instructions)
    size = _HEADERS + len(code)
    header = struct.pack("<HHIQQQIHHHHHH", 2, machine, 1, _START + _HEADERS, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    segment = struct.pack("<IIQQQQQQ", 1, 5, 0, _START, _START, size, size, 0x10000)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + header + segment + code
