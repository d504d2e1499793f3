"""A spec's base: its facts for the lock, and its image, which is pulled or bootstrapped.

The facts of Docker Hub's Debian and Ubuntu are known without pulling them. A company's base is read from its
layers, and refused if it cannot work.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from imgbuild.check.nvidia import CUDNN_LIBRARIES, identify
from imgbuild.context import Context
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.binaries import add_scans
from imgbuild.host import progress
from imgbuild.host.platforms import DISTRIBUTIONS, SUPPORT_ENDED
from imgbuild.host.settings import Settings
from imgbuild.image.bootstrap import apt_mirror, bootstrap
from imgbuild.image.remote_cache import Origins, origins_blob
from imgbuild.image.stacking import SOURCE_LABEL, checked_at, note_checked
from imgbuild.lock import Base
from imgbuild.oci.joining import note_joined
from imgbuild.oci.model import Image
from imgbuild.oci.reading import hidden_by, member_path, read_layer
from imgbuild.oci.reference import Reference
from imgbuild.oci.repository import Repository
from imgbuild.oci.session import NoAnswer, RateLimited
from imgbuild.oci.store import Store
from imgbuild.oci.transfer import offered_platforms, pull_image
from imgbuild.spec.model import DEFAULT_BASE, Pin

_OFFICIAL = re.compile(
    r"(?:docker\.io/)?(?:library/)?(?P<distro>debian|ubuntu):(?P<tag>[\w.]+)(?:-slim)?(?:@(?P<digest>.+))?"
)
_READ = re.compile(r"(etc|usr/lib)/os-release|(usr/)?lib(64|/[\w-]+-linux-gnu)?/libc(\.so\.6|-2\.\d+\.so)")
_GLIBC = re.compile(rb"GNU C Library [^\n]*? version (\d+\.\d+)")
_CUDA_NAME = re.compile(r"(.*/)?nvidia/cuda([:@].*)?")
_MUSL_NAME = re.compile(r"(docker\.io/)?(library/)?alpine([:@].*)?")
_SOURCES = ("auto", "pull", "bootstrap")


def check_support(base: Base, settings: Settings) -> None:
    """Refuse a Debian release on which apt can only fail. A company's base or mirror may still serve it."""
    if base.distro != "debian" or base.suite not in SUPPORT_ENDED or not base.apt:
        return
    reason = f"support for Debian {base.suite} ended on {SUPPORT_ENDED[base.suite]}"
    if _OFFICIAL.fullmatch(base.reference) and not apt_mirror(base, settings, from_host=False):
        raise Refused(
            f"cannot build on {base.reference}: {reason}, and its security archive is gone",
            f"Use `base: {DEFAULT_BASE}`, or name an archive that still serves it in IMGBUILD_APT_MIRROR.",
        )
    progress.warn(f"{reason}, so {base.reference} needs package sources of your own")


def resolve_base(reference: str, platforms: Sequence[str], context: Context) -> Base:
    """Return the base's facts for a lock, with its digest whenever a registry answers."""
    _refuse_by_name(reference)
    settings = context.settings
    official = official_base(reference)
    if official is None:
        with _registry_of(context, reference) as (repository, location):
            digest = repository.find_digest(location.target)
        found = [
            _examine(reference, digest, context.store, _pull(context, reference, digest, platform))
            for platform in platforms
        ]
        check_support(found[0], settings)
        return found[0]
    check_support(official, settings)
    if official.digest or (_can_bootstrap(reference) and _source(settings) == "bootstrap"):
        return official
    try:
        return official.model_copy(update={"digest": _pin(context, reference, platforms)})
    except NoAnswer:
        if not _can_bootstrap(reference) or _source(settings) == "pull":
            raise
        progress.say(f"No registry answered for {reference}, so the lock pins no digest for it.")
        return official


def base_image(base: Base, platform: str, context: Context, newer_than: float = 0) -> Image:
    """Return the base in the cache, pulled or bootstrapped if it is not there yet.

    One that was bootstrapped before `newer_than` does not count.
    """
    settings = context.settings
    if cached := cached_base(base, platform, context, newer_than):
        return cached
    source = _source_for(base, settings)
    if context.offline:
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
            return _pull(context, base.reference, base.digest, platform)
        except NoAnswer as error:
            if source == "pull":
                raise _not_substituted(base, error) from error
        why = f"No registry answered for {base.reference}"
    progress.say(
        f"{why}: making the base from Debian's {base.suite} packages, labelled {SOURCE_LABEL}=bootstrap."
    )
    image = bootstrap(base, platform, context, {SOURCE_LABEL: "bootstrap"})
    context.store.tag(_bootstrapped_tag(base, platform), image)
    note_checked(context.store, image)
    return image


def parent_tag(pin: Pin, platform: str) -> str:
    return f"parent/{pin.digest}/{platform}"


def pull_parent(pin: Pin, platform: str, context: Context) -> Image:
    """Copy a published parent into the cache with the very blobs that it has, so that they can be mounted."""
    if context.offline:
        raise SurroundingsError(
            f"the parent {pin.reference} is not in the cache", "Run `imgbuild fetch` with the network first."
        )
    store, reference = context.store, Reference.parse(pin.reference).with_digest(pin.digest)
    with context.repository(reference) as repository:
        image = pull_image(repository, reference, platform, store, exactly=True)
        if blob := origins_blob(image):
            with suppress(SurroundingsError, ValueError):
                add_scans(Origins.model_validate_json(repository.read_blob(blob)).scans)
    for layer in image.layers:
        note_joined(store, layer)
    store.tag(parent_tag(pin, platform), image)
    return image


def cached_base(base: Base, platform: str, context: Context, newer_than: float) -> Image | None:
    store = context.store
    image = next(filter(None, map(store.get, base_tags(base, platform, context.settings))), None)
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
    source = _source(settings) if _can_bootstrap(base.reference) else "pull"
    return "pull" if base.digest and source == "auto" else source


def _bootstrapped_tag(base: Base, platform: str) -> str:
    return f"base/bootstrap/{base.suite}/{platform}"


def _pin(context: Context, reference: str, platforms: Sequence[str]) -> str:
    """Return the digest of an official tag, once that has every platform."""
    with _registry_of(context, reference) as (repository, location):
        digest = repository.find_digest(location.target)
        offered = offered_platforms(repository, digest, context.store)
    if lacking := [platform for platform in platforms if platform not in offered]:
        raise SurroundingsError(
            f"{reference} has no image for {' or '.join(lacking)} at the moment, so it was not pinned",
            "Docker Hub fills an updated tag in one platform at a time. Try again in a few hours.",
        )
    return digest


@contextmanager
def _registry_of(
    context: Context, reference: str, digest: str | None = None
) -> Iterator[tuple[Repository, Reference]]:
    """Open the base's repository, or its mirror's, and say what the base is called there."""
    location = _location(context.settings, reference, digest)
    try:
        with context.repository(location) as repository:
            yield repository, location
    except RateLimited as error:
        mirror = " Or name a mirror of Docker Hub in IMGBUILD_BASE_MIRROR."
        from_hub = Reference.parse(reference).registry == "docker.io"
        raise RateLimited(error.message, error.remedy + (mirror if from_hub else "")) from None


def _pull(context: Context, reference: str, digest: str | None, platform: str) -> Image:
    store, tag = context.store, _pulled_tag(reference, digest, platform)
    if not (digest and (image := store.get(tag))):
        with _registry_of(context, reference, digest) as (repository, location):
            image = pull_image(repository, location, platform, store)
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


def official_base(reference: str) -> Base | None:
    match = _OFFICIAL.fullmatch(reference)
    for release in DISTRIBUTIONS.values():
        if match and match["distro"] == release.distro and match["tag"] in (release.suite, release.version):
            return Base(
                reference=reference,
                digest=match["digest"],
                distro=release.distro,
                suite=release.suite,
                glibc=release.glibc,
                apt=True,
                python=release.python,
            )
    return None


def _can_bootstrap(reference: str) -> bool:
    """Tell whether the base may be bootstrapped.

    Only an unpinned Debian suite may be made from Debian's packages in place of the real image.
    """
    base = official_base(reference)
    return base is not None and base.distro == "debian" and base.digest is None


def _suite_python(suite: str) -> str | None:
    return next((release.python for release in DISTRIBUTIONS.values() if release.suite == suite), None)


def _refuse_by_name(reference: str) -> None:
    """Spare the download where the name already tells."""
    if _CUDA_NAME.fullmatch(reference):
        raise _holds_cuda(reference, "it is one of NVIDIA's CUDA images", DEFAULT_BASE)
    if _MUSL_NAME.fullmatch(reference):
        raise _not_glibc(reference, "uses musl")


def _examine(reference: str, digest: str, store: Store, image: Image) -> Base:
    files = _final_files(store, image)
    release = (files.get("etc/os-release") or files.get("usr/lib/os-release") or b"").decode(errors="replace")
    fields = {key: value.strip("\"'") for key, value in re.findall(r"^(\w+)=(.*)$", release, re.MULTILINE)}
    distro, suite = fields.get("ID", "linux"), fields.get("VERSION_CODENAME", "")

    if library := next(filter(_is_cuda, files), None):
        plain = f"{distro}:{suite}" if _suite_python(suite) else DEFAULT_BASE
        raise _holds_cuda(reference, f"/{library}", plain)
    glibc = next(filter(None, map(_GLIBC.search, files.values())), None)
    if glibc is None:
        musl = any("/ld-musl-" in path for path in files)
        raise _not_glibc(reference, "uses musl" if musl else "has no glibc")
    if not files.keys() & {"bin/sh", "usr/bin/sh"}:
        raise Refused(
            f"the base {reference} has no /bin/sh, which the Dockerfile's steps need",
            f"Use its variant with a shell, or {DEFAULT_BASE}.",
        )

    apt = "usr/bin/apt-get" in files
    return Base(
        reference=reference,
        digest=digest,
        distro=distro,
        suite=suite,
        glibc=glibc[1].decode(),
        apt=apt,
        python=_suite_python(suite) if apt else None,
        user=image.settings.get("config", {}).get("User") or "",
    )


def _is_cuda(path: str) -> bool:
    found = identify(path)
    return bool(found and found.is_main and found.library.name in ("cudart", "cudnn", *CUDNN_LIBRARIES))


def _final_files(store: Store, image: Image) -> dict[str, bytes]:
    """List every path but the folders, with content for the few that `_examine` reads."""
    files: dict[str, bytes] = {}
    for layer in image.layers:
        added: dict[str, bytes] = {}
        removed: list[str] = []
        with read_layer(store, layer) as archive:
            for member in archive:
                path = member_path(member.name).lstrip("/")
                if hidden := hidden_by(f"/{path}"):
                    removed.append(posixpath.join(hidden, "").lstrip("/"))
                elif not member.isdir():
                    stream = (
                        archive.extractfile(member) if member.isfile() and _READ.fullmatch(path) else None
                    )
                    added[path] = stream.read() if stream else b""
        gone = tuple(removed)
        files = {path: data for path, data in files.items() if not f"{path}/".startswith(gone)} | added
    return files


def _holds_cuda(reference: str, evidence: str, instead: str) -> Refused:
    return Refused(
        f"the base {reference} already holds CUDA ({evidence}), which would leave two copies in reach",
        f"Use a base without CUDA, such as {instead}. To build on an imgbuild image, name it in `extends`.",
    )


def _not_glibc(reference: str, reason: str) -> Refused:
    return Refused(
        f"the base {reference} {reason}, and NVIDIA's libraries load only with glibc",
        f"Use a glibc base, such as {DEFAULT_BASE}.",
    )
