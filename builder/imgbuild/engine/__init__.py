"""Docker and Podman behind one interface."""

from imgbuild.engine.attaching import RunOptions
from imgbuild.engine.discovery import existing_engine, find_engine
from imgbuild.engine.embedded import embedded_podman
from imgbuild.engine.jobs import layer_from_container, loaded
from imgbuild.engine.model import Build, Engine, ImageInfo, Outcome, Run, StepFailed
from imgbuild.engine.temporary import remove_abandoned_tags, temporary_tag

__all__ = [
    "Build",
    "Engine",
    "ImageInfo",
    "Outcome",
    "Run",
    "RunOptions",
    "StepFailed",
    "embedded_podman",
    "existing_engine",
    "find_engine",
    "layer_from_container",
    "loaded",
    "remove_abandoned_tags",
    "temporary_tag",
]
