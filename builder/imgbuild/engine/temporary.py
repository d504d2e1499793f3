"""What one build keeps in the engine for a while: tags, containers and half-built images.

Each has a note in the cache that is locked while its process lives, so `prune` can tell what was abandoned.
"""

import fcntl
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgbuild import progress
from imgbuild.cache.folders import Folder
from imgbuild.engine.model import Builder, Engine, ImageHost, Work
from imgbuild.engine.process import uninterrupted
from imgbuild.errors import ImgbuildError

_WORK = ".work"


@contextmanager
def temporary_tag(engine: ImageHost) -> Iterator[str]:
    """Lend a tag that no other process uses, and remove it afterwards with the layers that only it holds."""
    with _note(engine.name, "", lambda note: _untag(engine, note)) as note:
        yield Work(note.stem).tag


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


def remove_abandoned_tags(get_engine: Callable[[], Engine | None]) -> None:
    """Remove what killed builds left in the engine, which is looked for only if there is any."""
    engine = None
    # Containers go first, since they hold on to images.
    for note in sorted(Folder.STAGES.path().iterdir(), key=lambda note: note.suffix != _WORK):
        try:
            with suppress(FileNotFoundError, BlockingIOError), note.open("r+b") as guard:
                fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
                engine = engine or get_engine()
                if engine and note.name.startswith(engine.name):
                    _remove(engine, note)
        except ImgbuildError as error:
            tag = Work(note.stem).tag
            progress.warn(f"an earlier build's image {tag} stays in the engine: {error.message}")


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


def _untag(engine: ImageHost, note: Path) -> None:
    engine.remove(Work(note.stem).tag)
    note.unlink(missing_ok=True)
