"""Chooses the engine."""

import os
import shutil
from collections.abc import Callable

from imgbuild import progress
from imgbuild.engine.embedded import embedded_podman, is_set_up
from imgbuild.engine.failures import NotDocker
from imgbuild.engine.model import Engine
from imgbuild.engine.podman import Podman
from imgbuild.errors import BadInput, SurroundingsError


def find_engine(name: str | None = None) -> Engine:
    """The engine called `name` or IMGBUILD_ENGINE; otherwise the first that works."""
    name = name or os.environ.get("IMGBUILD_ENGINE")
    if name == "docker":
        return _docker()
    if name and name != "podman":
        raise BadInput(f"there is no engine called {name!r}", "Choose docker or podman.")

    # Each with the variables by which a user points at one daemon: then no other may stand in for it.
    installed: list[tuple[str, Callable[[], Engine], tuple[str, ...]]] = [
        ("docker", _docker, ("DOCKER_HOST", "DOCKER_CONTEXT")),
        ("podman", _podman, ("CONTAINER_HOST", "CONTAINER_CONNECTION")),
    ]
    failures = []
    for program, connect, variables in installed:
        if name in (None, "", program) and shutil.which(program):
            try:
                return connect()
            except NotDocker:
                continue
            except SurroundingsError as error:
                if any(map(os.environ.get, variables)):
                    raise
                failures.append(error)
    return _fall_back(failures)


def _fall_back(failures: list[SurroundingsError]) -> Engine:
    if not is_set_up():
        for failure in failures:
            progress.say(f"Falling back to the embedded Podman: {failure.message}")
    try:
        return embedded_podman()
    except SurroundingsError as error:
        # Starting what is installed is the shorter way out.
        if failures:
            raise SurroundingsError(f"{failures[0]}\nThere is no other engine: {error}") from error
        raise


def _docker() -> Engine:
    # The SDK takes a tenth of a second to import.
    from imgbuild.engine.docker import Docker
    from imgbuild.engine.docker_api import connect

    program = shutil.which("docker")
    if program is None:
        raise SurroundingsError(
            "there is no `docker` on PATH", "Install Docker with its buildx plug-in, or use --engine podman."
        )
    return Docker(connect(program))


def _podman() -> Engine:
    engine = Podman(str(shutil.which("podman")))
    engine.check()
    return engine
