"""Docker and Podman behind one interface."""

from imgbuild.engine.discovery import embedded_podman, find_engine
from imgbuild.engine.model import Build, Engine, ImageInfo, Outcome, Run, StepFailed

__all__ = ["Build", "Engine", "ImageInfo", "Outcome", "Run", "StepFailed", "embedded_podman", "find_engine"]
