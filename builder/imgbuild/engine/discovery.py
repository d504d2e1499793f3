"""Chooses the engine."""

from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.model import Engine

__all__ = ["embedded_podman", "find_engine"]


def find_engine(name: str | None = None) -> Engine:
    return embedded_podman()
