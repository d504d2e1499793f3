"""The lock: every file of an image by name, size and hash, and no address."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LockedFile(_Value):
    name: str
    version: str
    filename: str
    size: int
    sha256: str


class Wheel(LockedFile):
    role: Literal["cuda", "cudnn", "framework", "other"] = "other"
    source: Literal["index", "local", "placeholder"] = "index"
    """A local wheel is found through the spec; a placeholder is metadata that imgbuild writes."""


class CondaPackage(LockedFile):
    role: Literal["python", "nvcc"]
    build: str
    subdir: str
    license: str = ""


class Base(_Value):
    reference: str
    """As the spec names it, never a mirror's name for it."""
    digest: str | None = None
    """Of the manifest or index. None when no registry answered at lock time."""
    distro: str
    """`ID` in os-release."""
    suite: str = ""
    """`VERSION_CODENAME` in os-release."""
    glibc: str
    apt: bool
    python: str | None = None
    """The minor version that the base's own packages offer."""


class Stack(_Value):
    """What one platform's image holds."""

    cuda: str
    cudnn: str | None
    python: str
    """The minor version. It is the base's own unless `conda` has packages in the python role."""
    wheels: tuple[Wheel, ...]
    """In layer order: the parent's first, then CUDA, cuDNN, frameworks, and the rest by falling size."""
    conda: tuple[CondaPackage, ...] = ()
    system: tuple[str, ...] = ()
    """Debian packages that the stack needs beyond the `os` stage, such as a compiler."""
    constraints: tuple[str, ...] = ()
    """The lines of the constraints file that guards a child image's installs."""
    driver: str
    """The oldest host driver that runs this stack."""
    ptx_driver: str | None = None
    """The oldest that can also compile its PTX."""
    gpus: tuple[str, ...] = ()
    """The architectures served, such as sm_86."""


class Lock(_Value):
    format: int = FORMAT
    spec_digest: str
    base: Base
    platforms: dict[str, Stack]
