"""The repositories, references and tags that a release goes by."""

import re
from collections.abc import Mapping

from imgbuild.errors import BadInput
from imgbuild.host.settings import read_settings
from imgbuild.lock import Stack
from imgbuild.oci.reference import MAX_TAG, Reference

REPOSITORY_VARIABLE = "IMGBUILD_REPOSITORY"
_SHORT_DIGEST = 12


def find_repository(text: str | None) -> Reference:
    text = (text or read_settings().repository).rstrip("/")
    if not text:
        raise BadInput("no repository is named", f"Pass --to REGISTRY/REPO, or set {REPOSITORY_VARIABLE}.")
    # Docker would read a bare host as one of Docker Hub's own images.
    if "/" not in text:
        raise BadInput(f"{text!r} is not REGISTRY/REPO", "Name both, such as ghcr.io/acme/gpu.")
    repository = Reference.parse(text)
    if repository.tag or repository.digest:
        raise BadInput(
            f"{text} names an image", f"Name its repository, {repository.name}: the spec gives the tags."
        )
    return repository


def find_reference(text: str) -> Reference:
    """Parse a reference, or a bare name in the default repository."""
    if "/" in text:
        return Reference.parse(text)
    if not read_settings().repository:
        raise BadInput(
            f"{text!r} names no repository",
            f"Write REGISTRY/REPO:NAME, or set {REPOSITORY_VARIABLE} to use bare names.",
        )
    return find_repository(None).with_tag(text)


def find_digest(text: str, repository: Reference) -> str:
    """Parse a digest in `repository`, bare or in a reference."""
    reference = Reference.parse(text if "/" in text else f"{repository}@{text}")
    if reference.name != repository.name or not reference.digest:
        raise BadInput(f"{text} is not a digest in {repository}", "Pass what `publish --stage` printed.")
    return reference.digest


def frameworks(stack: Stack) -> dict[str, str]:
    """Return `stack.frameworks`. This is kept for programs that import it."""
    return stack.frameworks


def immutable_tag(name: str, versions: Mapping[str, str | None], digest: str) -> str:
    """Name a release by its versions and digest.

    Versions that a tag has no room for are left out. The digest keeps it unique.
    """
    ending = "-" + digest.partition(":")[2][:_SHORT_DIGEST]
    room = MAX_TAG - len(ending)
    tag = name[:room]
    for package, version in versions.items():
        # `ctranslate2` and `4.4.0` must not run together.
        joint = "_" if package[-1].isdigit() else ""
        part = re.sub(r"[^A-Za-z0-9_.-]", "_", f"-{package}{joint}{version}")
        if version and len(tag + part) <= room:
            tag += part
    return tag + ending
