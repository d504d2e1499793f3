"""What one build keeps in the engine for a while: tags, containers and half-built images.

Each has a note in the cache that is locked while its process lives, so `prune` can tell what was abandoned.
"""

import fcntl
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgbuild.engine.model import Builder, Engine, ImageHost, Work
from imgbuild.engine.process import uninterrupted
from imgbuild.errors import ImgbuildError
from imgbuild.host import progress
from imgbuild.host.cache import Folder

_WORK = ".work"
_NOTE = re.compile(r"(docker|podman)-[0-9a-f]{12}(\.work)?")
_PUSHED = re.compile(rb"127\.0\.0\.1:\d+/imgbuild-[0-9a-f]{32}:latest")


@contextmanager
def temporary_tag(engine: ImageHost, port: int | None = None) -> Iterator[str]:
    """Lend a tag that no other process uses, and remove it afterwards with the layers that only it holds.

    With a `port`, the tag is in a registry on loopback, under a name that other users cannot guess.
    """
    with _note(engine.name, "", lambda note: _untag(engine, note)) as note:
        if port:
            note.write_text(f"127.0.0.1:{port}/imgbuild-{secrets.token_hex(16)}:latest")
        yield _tag(note)


@contextmanager
def temporary_build(engine: Builder) -> Iterator[Work]:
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


def _remove(engine: Builder, note: Path) -> None:
    work = Work(note.stem)
    if note.suffix == _WORK:
        engine.remove_work(work)
        engine.remove(work.start)
    _untag(engine, note)


def _tag(note: Path) -> str:
    pushed = _PUSHED.fullmatch(note.read_bytes())
    return pushed[0].decode() if pushed else Work(note.stem).tag


def _untag(engine: ImageHost, note: Path) -> None:
    engine.remove(_tag(note))
    note.unlink(missing_ok=True)
