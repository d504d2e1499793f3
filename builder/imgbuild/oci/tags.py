"""The local tags of built images."""

import os
from pathlib import Path

from imgbuild.oci.reference import MAX_TAG
from imgbuild.platforms import AMD64, PLATFORMS


def image_tag(name: str, platform: str | None = None) -> str:
    """Name a spec's image. Without `localhost/`, a child's FROM could pull a stranger's image."""
    suffix = f"-{platform.split('/')[1]}" if platform and platform != AMD64.name else ""
    return f"localhost/imgbuild/{name}:latest{suffix}"


def image_tags(name: str) -> list[str]:
    """Return the image's tag for each platform."""
    return [image_tag(name, platform) for platform in PLATFORMS]


def is_image_tag(tag: str) -> bool:
    return tag in image_tags(tag.rpartition("/")[2].partition(":")[0])


def candidate_tag(name: str) -> str:
    """Name a staged image. No image's name starts with an underscore, so this is never a release's tag."""
    return f"_candidate-{name}"[:MAX_TAG]


def built_key(spec: Path, platform: str) -> str:
    """Name the note of the image that a spec file last gave. The tag is shared with its namesakes."""
    return f"image of {os.fsencode(spec).hex()} {platform}"
