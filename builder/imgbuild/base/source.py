"""Chooses between pulling a base and bootstrapping it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from imgbuild import progress
from imgbuild.base.bootstrap import bootstrap
from imgbuild.base.dates import checked_at, note_checked
from imgbuild.base.examine import examine, refuse_by_name
from imgbuild.base.official import can_bootstrap, check_support, official_base
from imgbuild.engine.model import Engine
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.lock.model import Base
from imgbuild.oci.model import Image
from imgbuild.oci.store import Store
from imgbuild.registry import NoAnswer, Reference, pull_image, resolve_digest
from imgbuild.registry.images import offered_platforms
from imgbuild.registry.session import RateLimited
from imgbuild.settings import Settings, read_settings

SOURCE_LABEL = "imgbuild.base.source"
_SOURCES = ("auto", "pull", "bootstrap")


def resolve_base(reference: str, platforms: Sequence[str]) -> Base:
    """Return the base's facts for a lock, with its digest whenever a registry answers."""
    refuse_by_name(reference)
    settings = read_settings()
    official = official_base(reference)
    if official is None:
        store = Store()
        with _explaining_limits(reference):
            digest = resolve_digest(_location(settings, reference, None))
        found = [
            examine(reference, digest, store, _pull(settings, reference, digest, platform, store))
            for platform in platforms
        ]
        check_support(found[0], settings)
        return found[0]
    check_support(official, settings)
    if official.digest or (can_bootstrap(reference) and _source(settings) == "bootstrap"):
        return official
    try:
        return official.model_copy(update={"digest": _pin(settings, reference, platforms)})
    except NoAnswer:
        if not can_bootstrap(reference) or _source(settings) == "pull":
            raise
        progress.say(f"No registry answered for {reference}, so the lock pins no digest for it.")
        return official


def base_image(
    base: Base,
    platform: str,
    store: Store,
    engine: Engine,
    *,
    offline: bool = False,
    settings: Settings | None = None,
    newer_than: float = 0,
) -> Image:
    """Return the base in the cache, pulled or bootstrapped if it is not there yet.

    One that was bootstrapped before `newer_than` does not count.
    """
    settings = settings or read_settings()
    if cached := cached_base(base, platform, store, settings, newer_than):
        return cached
    source = _source_for(base, settings)
    if offline:
        raise SurroundingsError(
            f"the base {base.reference} is not in the cache", "Run `imgbuild fetch` with the network first."
        )

    check_support(base, settings)
    if source == "bootstrap":
        why = "IMGBUILD_BASE_SOURCE is bootstrap" + (
            ", so the lock's digest is not used" if base.digest else ""
        )
    else:
        try:
            return _pull(settings, base.reference, base.digest, platform, store)
        except NoAnswer as error:
            if source == "pull":
                raise _not_substituted(base, error) from error
        why = f"No registry answered for {base.reference}"
    progress.say(
        f"{why}: making the base from Debian's {base.suite} packages, labelled {SOURCE_LABEL}=bootstrap."
    )
    image = bootstrap(base, platform, store, engine, {SOURCE_LABEL: "bootstrap"}, settings)
    store.tag(_bootstrapped_tag(base, platform), image)
    note_checked(store, image)
    return image


def cached_base(
    base: Base, platform: str, store: Store, settings: Settings, newer_than: float = 0
) -> Image | None:
    image = next(filter(None, map(store.get, base_tags(base, platform, settings))), None)
    return None if image and is_bootstrapped(image) and checked_at(store, image) < newer_than else image


def is_bootstrapped(image: Image) -> bool:
    return image.labels.get(SOURCE_LABEL) == "bootstrap"


def base_tag(base: Base, image: Image, platform: str) -> str:
    if is_bootstrapped(image):
        return _bootstrapped_tag(base, platform)
    return _pulled_tag(base.reference, base.digest, platform)


def base_tags(base: Base, platform: str, settings: Settings) -> list[str]:
    """List the cache's tags for the images that may serve as this base, the best first."""
    source, tags = _source_for(base, settings), []
    if source != "bootstrap" or base.digest:
        tags.append(_pulled_tag(base.reference, base.digest, platform))
    if source != "pull":
        tags.append(_bootstrapped_tag(base, platform))
    return tags


def _source_for(base: Base, settings: Settings) -> str:
    source = _source(settings) if can_bootstrap(base.reference) else "pull"
    return "pull" if base.digest and source == "auto" else source


def _bootstrapped_tag(base: Base, platform: str) -> str:
    return f"base/bootstrap/{base.suite}/{platform}"


def _pin(settings: Settings, reference: str, platforms: Sequence[str]) -> str:
    """Return the digest of an official tag, once that has every platform."""
    with _explaining_limits(reference):
        digest = resolve_digest(_location(settings, reference, None))
        offered = offered_platforms(_location(settings, reference, digest), Store())
    if lacking := [platform for platform in platforms if platform not in offered]:
        raise SurroundingsError(
            f"{reference} has no image for {' or '.join(lacking)} at the moment, so it was not pinned",
            "Docker Hub fills an updated tag in one platform at a time. Try again in a few hours.",
        )
    return digest


@contextmanager
def _explaining_limits(reference: str) -> Iterator[None]:
    try:
        yield
    except RateLimited as error:
        mirror = " Or name a mirror of Docker Hub in IMGBUILD_BASE_MIRROR."
        from_hub = Reference.parse(reference).registry == "docker.io"
        raise RateLimited(error.message, error.remedy + (mirror if from_hub else "")) from None


def _pull(settings: Settings, reference: str, digest: str | None, platform: str, store: Store) -> Image:
    tag = _pulled_tag(reference, digest, platform)
    with _explaining_limits(reference):
        image = (store.get(tag) if digest else None) or pull_image(
            _location(settings, reference, digest), platform, store
        )
    store.tag(tag, image)
    return image


def _pulled_tag(reference: str, digest: str | None, platform: str) -> str:
    return f"base/{digest or reference}/{platform}"


def _not_substituted(base: Base, error: NoAnswer) -> SurroundingsError:
    reason = "The lock pins it, so nothing stands in for it. " if base.digest else ""
    return SurroundingsError(
        f"cannot pull the base {base.reference}: {error.message}",
        f"{reason}Check the network. IMGBUILD_BASE_MIRROR names a registry to use for Docker Hub.",
    )


def _source(settings: Settings) -> str:
    source = settings.base_source or "auto"
    if source not in _SOURCES:
        raise BadInput(f"IMGBUILD_BASE_SOURCE is {source!r}", f"Set it to one of {', '.join(_SOURCES)}.")
    return source


def _location(settings: Settings, reference: str, digest: str | None) -> Reference:
    """Return where to ask for the base: at its digest if pinned, and on the mirror in place of Docker Hub."""
    parsed = Reference.parse(f"{reference.partition('@')[0]}@{digest}" if digest else reference)
    mirror = settings.base_mirror.split("://")[-1].rstrip("/")
    if mirror and parsed.registry == "docker.io":
        return Reference.parse(mirror + str(parsed).removeprefix("docker.io"))
    return parsed
