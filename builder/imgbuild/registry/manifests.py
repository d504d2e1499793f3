"""Reads an image's description, without its layers."""

from dataclasses import dataclass
from functools import cache

from imgbuild.errors import BadInput
from imgbuild.files import MALFORMED
from imgbuild.oci.manifests import parse_descriptor, parse_image
from imgbuild.oci.model import Image, Json
from imgbuild.registry.repository import IMAGE_TYPES, INDEX_TYPES, Manifest, Repository

_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")


@dataclass(frozen=True)
class RemoteImage:
    image: Image
    config_data: bytes


def read_images(repository: Repository, top: Manifest, platform: str | None = None) -> list[RemoteImage]:
    """Return the images under a manifest or an index: all of them, or the best one for `platform`."""
    try:
        if top.media_type not in INDEX_TYPES:
            found = _read_image(repository, top)
            offered = [found.image.platform]
            if platform is None or found.image.platform.split("/") == platform.split("/")[:2]:
                return [found]
        else:
            # BuildKit files its attestations under the platform unknown/unknown.
            entries = [entry for entry in top.content["manifests"] if "unknown" not in _platform(entry)]
            offered = [_platform(entry) for entry in entries]
            if platform is not None:
                fitting = [entry for entry in entries if f"{_platform(entry)}/".startswith(f"{platform}/")]
                entries = sorted(fitting, key=_platform)[:1]  # the oldest variant runs everywhere
            if entries:
                digests = [parse_descriptor(entry).digest for entry in entries]
                return [_read_image(repository, repository.require_manifest(digest)) for digest in digests]
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed image") from None
    raise BadInput(
        f"{repository.reference} has no {platform or 'runnable'} image under {top.digest[:19]}",
        f"It offers: {', '.join(offered) or 'nothing'}.",
    )


def list_platforms(repository: Repository, top: Manifest) -> list[str]:
    """List a manifest's platforms, without their variants. Of an index, no image is read."""
    if top.media_type not in INDEX_TYPES:
        return [remote.image.platform for remote in read_images(repository, top)]
    try:
        return ["/".join(_platform(entry).split("/")[:2]) for entry in top.content["manifests"] or ()]
    except MALFORMED:
        raise repository.damaged(f"{top.digest} is not a well-formed index") from None


def _platform(entry: Json) -> str:
    platform = entry.get("platform") or {"os": "unknown"}
    return "/".join(filter(None, (platform.get(key) for key in ("os", "architecture", "variant"))))


def _read_image(repository: Repository, manifest: Manifest) -> RemoteImage:
    kind = manifest.content["config"]["mediaType"] if manifest.media_type in IMAGE_TYPES else None
    if kind not in _CONFIG_TYPES:
        raise BadInput(
            f"{repository.reference}@{manifest.digest} is a {kind or manifest.media_type}",
            "Name an OCI image, or a Docker image of schema 2.",
        )
    read = cache(repository.read_blob)
    image = parse_image(manifest.descriptor, manifest.content, read)
    if {"os", "architecture"} - set(image.settings):
        raise ValueError("not an image config")
    return RemoteImage(image, read(image.config))
