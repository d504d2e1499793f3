"""OCI images on disk: the cache's store, reading from layers, and exports."""

from imgbuild.cache.usage import cache_in_use, cache_to_itself, require_free_space
from imgbuild.oci.export import export_layout
from imgbuild.oci.model import Descriptor, Image, Layer
from imgbuild.oci.reading import WHITEOUT, member_content, member_path, note_confined, read_files, read_layer
from imgbuild.oci.store import Store

__all__ = [
    "WHITEOUT",
    "Descriptor",
    "Image",
    "Layer",
    "Store",
    "cache_in_use",
    "cache_to_itself",
    "export_layout",
    "member_content",
    "member_path",
    "note_confined",
    "read_files",
    "read_layer",
    "require_free_space",
]
