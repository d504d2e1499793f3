"""Publishes what was proven, and checks what was published."""

from imgbuild.publish.references import find_repository
from imgbuild.publish.releasing import Options, Publication, publish_specs
from imgbuild.publish.verifying import RegistryCache

__all__ = ["Options", "Publication", "RegistryCache", "find_repository", "publish_specs"]
