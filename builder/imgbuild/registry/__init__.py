"""A client for OCI registries."""

from imgbuild.oci.reference import MAX_TAG, Reference
from imgbuild.registry.connection import is_plain_allowed, tool_environment
from imgbuild.registry.images import pull_image, push_image, resolve_digest
from imgbuild.registry.manifests import RemoteImage, read_images
from imgbuild.registry.referrers import Artifact, attach, list_referrers, read_artifact
from imgbuild.registry.repository import Manifest, Repository
from imgbuild.registry.session import NoAnswer
from imgbuild.registry.tokens import LoginNeeded
from imgbuild.registry.uploads import missing_blobs, upload_blobs

__all__ = [
    "MAX_TAG",
    "Artifact",
    "LoginNeeded",
    "Manifest",
    "NoAnswer",
    "Reference",
    "RemoteImage",
    "Repository",
    "attach",
    "is_plain_allowed",
    "list_referrers",
    "missing_blobs",
    "pull_image",
    "push_image",
    "read_artifact",
    "read_images",
    "resolve_digest",
    "tool_environment",
    "upload_blobs",
]
