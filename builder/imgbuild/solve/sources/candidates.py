"""A source that a solve may take, as far as it is known without running it."""

from dataclasses import dataclass
from datetime import date

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import ValidationError

from imgbuild import fetch
from imgbuild.cache.folders import Folder
from imgbuild.cache.sealed import read_sealed, sealed
from imgbuild.errors import Refused
from imgbuild.files import write_atomic
from imgbuild.lock.model import Source
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.sources.archives import BadArchive
from imgbuild.sources.metadata import Metadata
from imgbuild.sources.outline import FORMAT, Outline, read_outline
from imgbuild.sources.recipes import BuildRecipe
from imgbuild.spec.model import Address


@dataclass(frozen=True)
class Candidate:
    source: Source
    """With nothing yet of how it is built."""
    outline: Outline
    recipe: BuildRecipe
    day: date | None
    metadata: Metadata | None = None
    asked: tuple[str, ...] = ()
    """The build's requirements that its back end named."""

    @property
    def has_kernels(self) -> bool:
        if self.recipe.cuda is None:
            return self.outline.has_kernels
        return self.recipe.cuda and (self.outline.has_kernels or not self.outline.uses_cuda)

    @property
    def needs_nvcc(self) -> bool:
        return (
            self.outline.has_kernels or self.outline.uses_cuda
            if self.recipe.cuda is None
            else self.recipe.cuda
        )

    @property
    def needs_torch(self) -> bool:
        """Whether it is built against torch, and so needs the same one when it runs."""
        listed = map(Requirement, (*self.outline.build_requires, *self.recipe.requires, *self.asked))
        is_optional = "torch" in self.outline.may_import and self.outline.has_kernels
        return (
            "torch" in (*self.outline.imports, *(canonicalize_name(it.name) for it in listed)) or is_optional
        )

    @property
    def needs_stack(self) -> bool:
        return self.needs_torch or self.needs_nvcc


def outline_of(source: Source, address: Address | None, index: PackageIndex) -> Outline:
    """Read a source's files, and keep the answer by its hash. A faulty archive does not stay in the cache."""
    subdirectory = address.subdirectory if address else ""
    place = f"-{address.digest}" if address and subdirectory else ""
    path = Folder.SCANS.path() / f"{source.sha256}{place}-source-{FORMAT}.json"
    try:
        return Outline.model_validate(read_sealed(path))
    except ValidationError:
        pass
    try:
        outline = read_outline(fetch.fetch_file(source, index.spec, settings=index.settings), subdirectory)
    except BadArchive as fault:
        fetch.discard(source)
        raise Refused(
            f"{address or source.filename} {fault}",
            "Nothing of it was unpacked or kept. Take another release, or list a mended copy's folder.",
        ) from None
    write_atomic(path, sealed(outline.model_dump(mode="json", exclude_defaults=True)))
    return outline
