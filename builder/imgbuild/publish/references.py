"""From a repository, reference or digest as a user types it, to the images that it names."""

from collections.abc import Sequence

from packageurl import PackageURL

from imgbuild.context import Context
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host.settings import read_settings
from imgbuild.lock import Model
from imgbuild.oci.model import Image
from imgbuild.oci.reference import Reference, candidate_tag
from imgbuild.oci.repository import BROKEN, Manifest, Repository, read_images


def find_repository(text: str | None) -> Reference:
    text = (text or read_settings().repository).rstrip("/")
    if not text:
        raise BadInput("no repository is named", "Pass --to REGISTRY/REPO, or set IMGBUILD_REPOSITORY.")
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
    if not (default := read_settings().repository):
        raise BadInput(
            f"{text!r} names no repository",
            "Write REGISTRY/REPO:NAME, or set IMGBUILD_REPOSITORY to use bare names.",
        )
    return find_repository(default).with_tag(text)


def find_digest(text: str, repository: Reference, context: Context) -> str:
    """Find the digest that a tag or a digest in `repository` names. Either may be bare or in a reference."""
    bare = f"{repository}{'@' if ':' in text else ':'}{text}" if text else repository.name
    reference = Reference.parse(text if "/" in text else bare)
    if reference.name != repository.name or not (reference.digest or reference.tag):
        raise BadInput(
            f"{text!r} is not a tag or a digest in {repository}",
            "Pass what `publish --stage` printed, or one that `imgbuild history` lists.",
        )
    if reference.digest:
        return reference.digest
    with context.repository(repository) as opened:
        return opened.find_digest(reference.target)


def find_images(repository: Repository, reference: Reference) -> tuple[Manifest, list[Image]]:
    top = repository.get_manifest(reference.target)
    if top is None:
        staged = candidate_tag(reference.tag or "")
        if reference.tag and repository.get_digest(staged):
            raise SurroundingsError(
                f"{reference} is staged, but not released", f"The candidate is {reference.with_tag(staged)}."
            )
        top = repository.require_manifest(reference.target)
    return top, read_images(repository, top)


def choose_image(images: Sequence[Image], platform: str) -> Image:
    return next((image for image in images if image.is_for(platform)), images[0])


def find_image(repository: Repository, reference: Reference, platform: str | None, default: str) -> Image:
    image = choose_image(find_images(repository, reference)[1], platform or default)
    if platform and not image.is_for(platform):
        raise BadInput(f"{reference} has no image for {platform}", "`imgbuild verify` lists its platforms.")
    return image


def readable_images(repository: Repository, top: Manifest) -> list[Image]:
    """Return none for a broken release, which must not block the one that replaces it."""
    try:
        return read_images(repository, top)
    except BROKEN:
        return []


def model_purl(model: Model) -> PackageURL:
    owner, _, name = model.name.rpartition("/")
    if model.commit:
        return PackageURL("huggingface", owner or None, name, model.commit)
    return PackageURL("generic", None, name, None, {"checksum": f"sha256:{model.version}"})
