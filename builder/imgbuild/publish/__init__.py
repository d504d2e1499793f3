"""Publishes what was proven, and checks what was published."""

from imgbuild.publish.building import RegistryCache
from imgbuild.publish.names import find_repository
from imgbuild.publish.releasing import Options, Publication, publish_specs

__all__ = ["Options", "Publication", "RegistryCache", "find_repository", "publish_specs"]
