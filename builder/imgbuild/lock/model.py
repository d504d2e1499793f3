"""The lock: every file of an image by name, size and hash, and no address."""

import operator
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 2
"""The newest. A lock that needs nothing of it is written in format 1, which older releases read."""

# These values reach Dockerfiles, shells and paths, and a lock may come from anyone's pull request.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]*$", max_length=200)]
Release = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+!-]*$", max_length=200)]
FileName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*\.(whl|conda|tar\.bz2)$", max_length=255)
]
Dotted = Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)*$", max_length=40)]
Minor = Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+$", max_length=10)]
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+-]*$", max_length=200)]
Constraint = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*[<>=!][A-Za-z0-9<>=!.,*+]+$")]
Platform = Annotated[str, Field(pattern=r"^linux/[a-z0-9]+$")]
Gpu = Annotated[str, Field(pattern=r"^sm_[0-9]+$")]


def _optional(empty: object, pattern: str | None = None) -> Any:
    """Declare a field that is written only if it has a value."""
    return Field(default=empty, pattern=pattern, exclude_if=operator.not_)


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LockedFile(_Value):
    name: Name
    version: Release
    filename: FileName
    size: int = Field(ge=0)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class Wheel(LockedFile):
    role: Literal["cuda", "cudnn", "framework", "other"] = "other"
    source: Literal["index", "local", "placeholder", "url", "page"] = "index"
    """A placeholder is metadata that imgbuild writes. The spec has the place of a local wheel, of one at a
    URL, and of a flat page of wheels."""


class Source(LockedFile):
    """A package to build. The file is its archive, or else the tar of its commit or folder."""

    filename: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+!-]*$", max_length=255)]
    kind: Literal["index", "page", "url", "git", "folder", "file"] = "index"
    address: str = _optional("", pattern=r"^([0-9a-f]{16})?$")
    """The digest of its address in the spec."""
    commit: str = _optional("", pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})?$")
    compiler: Literal["none", "c", "cuda"] = "none"
    gpus: tuple[Gpu, ...] = _optional(())
    """The architectures that it is compiled for, if it has kernels."""
    system: tuple[Name, ...] = _optional(())
    """The OS packages that its compilers come in."""
    shares: tuple[Name, ...] = _optional(())
    """The wheels of the stack that it is built against."""
    requires: tuple[Wheel, ...] = _optional(())
    """The wheels that only its build has."""
    built_requires: tuple["Source", ...] = _optional(())
    """The same, for those that are themselves built from source."""


class CondaPackage(LockedFile):
    role: Literal["python", "nvcc"]
    build: Name
    subdir: Name
    license: str = Field(default="", pattern=r"^[^\x00-\x1f]*$")


class Base(_Value):
    reference: str = Field(pattern=r"^[A-Za-z0-9\[][A-Za-z0-9_.:/@\[\]-]*$")
    """As the spec names it, never a mirror's name for it."""
    digest: str | None = Field(default=None, pattern=r"^sha256:[0-9a-f]{64}$")
    """Of the manifest or index. None when no registry answered at lock time."""
    distro: Word
    """`ID` in os-release."""
    suite: Word = ""
    """`VERSION_CODENAME` in os-release."""
    glibc: Dotted
    apt: bool
    python: Minor | None = None
    """The minor version that the base's own packages offer."""
    user: str = Field(default="", pattern=r"^[A-Za-z0-9_.:@-]*$")
    """The base's own USER, which the Dockerfile restores."""


ROLES = ("cuda", "cudnn", "framework", "other")
"""The order of a spec's own wheels in a lock."""


class Stack(_Value):
    """What one platform's image holds."""

    cuda: Dotted
    cudnn: Release | None
    python: Minor
    """The minor version. It is the base's own unless `conda` has packages in the python role."""
    wheels: tuple[Wheel, ...]
    """In layer order: the parent's first, then CUDA, cuDNN, frameworks, and the rest by falling size."""
    conda: tuple[CondaPackage, ...] = ()
    system: tuple[Name, ...] = ()
    """Debian packages that the stack needs beyond the `os` stage, such as a compiler."""
    constraints: tuple[Constraint, ...] = ()
    """The lines of the constraints file that guards a child image's installs."""
    driver: Dotted
    """The oldest host driver that runs this stack."""
    ptx_driver: Dotted | None = None
    """The oldest that can also compile its PTX."""
    gpus: tuple[Gpu, ...] = ()
    """The architectures served, such as sm_86."""
    sources: tuple[Source, ...] = _optional(())
    build_conda: tuple[CondaPackage, ...] = _optional(())
    """nvcc's parts, where the sources need them and the image has none."""

    @property
    def files(self) -> tuple[Wheel | Source | CondaPackage, ...]:
        return (*self.wheels, *self.sources, *self.conda)

    @property
    def packages(self) -> dict[str, str]:
        """Each Python package's version, by name."""
        return {file.name: file.version for file in (*self.wheels, *self.sources)}

    @property
    def frameworks(self) -> dict[str, str]:
        """The version of each wheel in the framework role, by name."""
        return {wheel.name: wheel.version for wheel in self.wheels if wheel.role == "framework"}

    @property
    def download_size(self) -> int:
        return sum(file.size for file in self.files)


class Parent(_Value):
    """What a fork must remember to tell, with no network, that its parent has moved since."""

    shipped_digest: str | None = None
    """The spec digest of the nearest ancestor that comes with imgbuild."""
    differs: tuple[Name, ...] = ()
    """The parent's pins that the fork did not take: package names, and `base`."""


class Lock(_Value):
    format: int = 1
    spec_digest: str
    parent: Parent | None = None
    base: Base
    platforms: dict[Platform, Stack] = Field(min_length=1)


def format_for(stacks: Iterable[Stack]) -> int:
    """Return the oldest format that can hold these."""
    is_new = (it.sources or any(wheel.source in ("url", "page") for wheel in it.wheels) for it in stacks)
    return FORMAT if any(is_new) else 1


def with_nested(sources: Iterable[Source]) -> Iterator[Source]:
    """Yield each source, after those that are built only for it."""
    for source in sources:
        yield from with_nested(source.built_requires)
        yield source
