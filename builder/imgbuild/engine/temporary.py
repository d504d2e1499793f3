"""Tags that last for one build. Each has a note in the cache, locked while its process lives."""

import fcntl
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from imgbuild import progress
from imgbuild.engine.model import Engine
from imgbuild.errors import ImgbuildError
from imgbuild.paths import cache_dir


@contextmanager
def temporary_tag(engine: Engine) -> Iterator[str]:
    """A tag that no other process uses, removed afterwards with the layers that only it holds."""
    note = cache_dir("stages") / f"{engine.name}-{secrets.token_hex(6)}"
    with note.open("xb") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        try:
            yield _tag(note)
        finally:
            # A failure here must not hide the one that brought us here.
            with suppress(ImgbuildError):
                _remove(engine, note)


def remove_abandoned_tags(get_engine: Callable[[], Engine | None]) -> None:
    """Remove what killed builds left in the engine, which is looked for only if there is any."""
    engine = None
    for note in cache_dir("stages").iterdir():
        try:
            with suppress(FileNotFoundError, BlockingIOError), note.open("r+b") as guard:
                fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
                engine = engine or get_engine()
                if engine and note.name.startswith(engine.name):
                    _remove(engine, note)
        except ImgbuildError as error:
            progress.warn(f"an earlier build's image {_tag(note)} stays in the engine: {error.message}")


def _tag(note: Path) -> str:
    return f"localhost/imgbuild-stage/{note.name}:latest"


def _remove(engine: Engine, note: Path) -> None:
    engine.remove(_tag(note))
    note.unlink(missing_ok=True)
