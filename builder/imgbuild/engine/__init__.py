"""Docker and Podman behind one interface."""

from imgbuild.engine.discovery import find_engine

__all__ = ["find_engine"]
