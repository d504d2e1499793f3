"""Chooses the engine."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from imgbuild.engine.embedded import embedded_podman, is_set_up, wrapper_home
from imgbuild.engine.failures import NotDocker
from imgbuild.engine.model import Engine
from imgbuild.engine.podman import Podman
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.settings import read_settings


def find_engine(name: str | None = None, *, offline: bool = False) -> Engine:
    """Return the engine called `name` or IMGBUILD_ENGINE; otherwise the first that works.

    The last resort is the embedded Podman, which is installed on first use unless `offline`.
    """
    engine, failures = _installed(name, offline)
    if engine:
        return engine
    if not is_set_up():
        for failure in failures:
            progress.say(f"Falling back to the embedded Podman: {failure.message}")
    try:
        return embedded_podman(offline=offline)
    except SurroundingsError as error:
        # Starting what is installed is the shorter way out.
        if failures:
            raise SurroundingsError(f"{failures[0]}\nThere is no other engine: {error}") from error
        raise


def existing_engine(name: str | None, *, offline: bool = False) -> Engine | None:
    """Find an engine as `find_engine` does, but return None where that would have to install one."""
    engine, _ = _installed(name, offline)
    return engine or (embedded_podman(offline=offline) if is_set_up() else None)


def _installed(name: str | None, offline: bool) -> tuple[Engine | None, list[SurroundingsError]]:
    """Return the first of the user's engines that works, and why those before it do not."""
    name = name or read_settings().engine
    if name == "docker":
        return _docker(), []
    if name and name != "podman":
        raise BadInput(f"there is no engine called {name!r}", "Choose docker or podman.")

    # Each with the variables by which a user points at one daemon: then no other may stand in for it.
    candidates: list[tuple[str, Callable[[], Engine], tuple[str, ...]]] = [
        ("docker", _docker, ("DOCKER_HOST", "DOCKER_CONTEXT")),
        ("podman", lambda: _podman(offline), ("CONTAINER_HOST", "CONTAINER_CONNECTION")),
    ]
    failures: list[SurroundingsError] = []
    for program, connect, variables in candidates:
        if (not name or name == program) and shutil.which(program):
            try:
                return connect(), failures
            except NotDocker:
                continue
            except SurroundingsError as error:
                if any(map(os.environ.get, variables)):
                    raise
                failures.append(error)
    return None, failures


def _docker() -> Engine:
    # The SDK takes a tenth of a second to import.
    from imgbuild.engine.docker import Docker

    program = shutil.which("docker")
    if program is None:
        raise SurroundingsError(
            "there is no `docker` on PATH", "Install Docker with its buildx plug-in, or use --engine podman."
        )
    return Docker(program)


def _podman(offline: bool) -> Engine:
    program = Path(str(shutil.which("podman")))
    if home := wrapper_home(program):
        return embedded_podman(home, offline=offline)
    return Podman(program)
