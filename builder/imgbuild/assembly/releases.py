"""The images in a repository from which a build may take layers."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from threading import RLock

from imgbuild import progress
from imgbuild.assembly.origins import Origins, origins_blob
from imgbuild.errors import BadInput, ImgbuildError, SurroundingsError
from imgbuild.oci import Image
from imgbuild.oci.tags import candidate_tag
from imgbuild.registry import Reference, Repository, read_images
from imgbuild.spec.model import Spec

_MOST_IMAGES = 64
# Attachments, signatures, and the immutable tags of past releases.
_NOT_A_NAME = re.compile(r"sha256-.*|.*-[0-9a-f]{12}")

Check = Callable[[Repository, str], str | None]
"""Says why the manifest with this digest is not to be trusted, if it is not."""


@dataclass(frozen=True)
class Release:
    reference: Reference
    """With its tag, and the digest that the tag named."""
    image: Image
    origins: Origins


class Releases:
    """Reads a repository only as far as a build needs. Nothing that goes wrong there fails the build."""

    def __init__(self, repository: Repository, spec: Spec, platform: str, check: Check) -> None:
        self.repository = repository
        self._spec, self._platform, self._check = spec, platform, check
        self._read: dict[str, Release | None] = {}
        self._trusted: dict[str, bool] = {}
        self._others: list[str] | None = None
        self._answers = True
        self._lock = RLock()

    def own(self, wanted: Callable[[Release], object]) -> Iterator[Release]:
        """Yield the spec's release, then its staged candidate, if they are wanted and trusted."""
        return self._among([self._spec.name, candidate_tag(self._spec.name)], wanted)

    def all(self, wanted: Callable[[Release], object]) -> Iterator[Release]:
        """Yield those, then the other images'. The spec's own come first, since its hosts have them."""
        yield from self.own(wanted)
        yield from self._among(self._other_tags(), wanted)

    def _among(self, tags: list[str], wanted: Callable[[Release], object]) -> Iterator[Release]:
        for tag in tags:
            with self._lock:
                if tag not in self._read:
                    self._read[tag] = self._release(tag)
                release = self._read[tag]
                usable = release and wanted(release) and self._is_trusted(release)
            if release and usable:
                yield release

    def _other_tags(self) -> list[str]:
        with self._lock:
            if self._others is None:
                names = []
                with suppress(SurroundingsError):
                    names = self.repository.list_tags() if self._answers else []
                ancestors = [it.name for it in self._spec.ancestors]
                names = [it for it in names if it not in self._read and not _NOT_A_NAME.fullmatch(it)]
                names.sort(key=lambda name: (name not in ancestors, name.startswith("_"), name))
                self._others = names[:_MOST_IMAGES]
                found = self.repository.in_parallel(self._release, self._others)
                self._read.update(zip(self._others, found, strict=True))
            return self._others

    def _release(self, tag: str) -> Release | None:
        repository = self.repository
        try:
            top = repository.get_manifest(tag) if self._answers else None
        except SurroundingsError as error:
            self._answers = False
            progress.warn(f"taking nothing more from {repository.reference}: {error}")
            return None
        try:
            image = read_images(repository, top, self._platform)[0].image if top else None
            if not (top and image and (blob := origins_blob(image))):
                return None
            origins = Origins.model_validate_json(repository.read_blob(blob))
        except BadInput:
            return None  # Another platform's image, or no image at all.
        except (ImgbuildError, ValueError) as error:
            reason = (
                error.message if isinstance(error, ImgbuildError) else "its record of layers is malformed"
            )
            progress.warn(f"taking nothing from {repository.reference}:{tag}: {reason}")
            return None
        place = repository.reference
        return Release(Reference(place.registry, place.repository, tag, top.digest), image, origins)

    def _is_trusted(self, release: Release) -> bool:
        digest, tag = str(release.reference.digest), release.reference.tag
        if digest not in self._trusted:
            if objection := self._check(self.repository, digest):
                progress.warn(f"taking nothing from {self.repository.reference}:{tag}: {objection}")
            self._trusted[digest] = not objection
        return self._trusted[digest]
