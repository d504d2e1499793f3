"""The shape of a framework's `rules.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

METADATA = "the wheels' metadata"
BINARIES = "read from the wheels' binaries"
MATH = ("cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")


@dataclass(frozen=True)
class Rule:
    """What some releases need and their metadata does not say. Every rule that matches a release applies."""

    versions: str
    source: str

    # These describe the default index's build, and are set aside for a build from anywhere else.
    cuda: str = ""
    """The CUDA minor releases that it works with."""
    built: str | None = None
    """The one that it was compiled with: the default, and what decides the driver that its PTX needs."""
    cudnn: str = ""
    why_cudnn: str = ""
    code: tuple[str, ...] = ()
    """The architectures in its binaries. Empty if it compiles its kernels at run time."""
    executable_stack: bool = False
    cpu_on_arm: bool = False

    # These hold for every build.
    requires: tuple[str, ...] = ()
    """Ranges for other packages, if those are installed."""
    best_with_cudnn: str = ""
    other_builds: str = ""
    """The CUDA minor releases for which the project's own index has a build."""

    def has_build(self, minor: Version) -> bool:
        return any(admits(f"=={each}", minor) for each in self.other_builds.split())


@dataclass(frozen=True)
class Project:
    rules: tuple[Rule, ...]
    oldest: str = "0"
    """Older releases are never chosen, so that a conflict cannot end in one that bundles its own CUDA."""
    newest: str | None = None
    """The last series that the rules were checked against."""
    libraries: tuple[str, ...] = ()
    """The CUDA libraries that it loads without declaring them."""
    adds: tuple[str, ...] = ()
    """The packages that it imports without declaring them."""
    devel_adds: tuple[str, ...] = ()
    """Those that it needs to build extensions, in a devel image."""
    follows: str | None = None
    """The package whose releases this one's are tied to."""
    index: str = ""
    """Where its other builds are, with {cuda} for digits such as 121 and {major} for 12."""
    framework: bool = True
    apt: tuple[str, ...] = ()
    """The OS packages that it does not work without."""

    def matching(self, version: Version) -> list[Rule]:
        return [rule for rule in self.rules if admits(rule.versions, version)]

    def knows(self, version: Version) -> bool:
        return self.newest is None or version.release[:2] <= Version(self.newest).release


class Substitute(NamedTuple):
    """`winner` installs the same files as `loser`, which becomes a placeholder with a local version."""

    loser: str
    winner: str
    local: str
    always: bool = False
    """Even if nothing wants the loser yet, because a child image's `pip install` is likely to."""
    if_files_clash: bool = False
    """Only their names suggest it, so the wheels must be seen to have a module in common."""


@dataclass(frozen=True)
class Rules:
    projects: Mapping[str, Project] = field(default_factory=dict)
    companions: tuple[str, ...] = ()
    """Packages that are pinned with the frameworks, though they need no rule of their own."""
    gpu_parts: Mapping[str, Mapping[int, tuple[str, ...]]] = field(default_factory=dict)
    """Packages that run on the CPU unless more is asked for, and what to ask for in each CUDA family."""
    substitutes: tuple[Substitute, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Names that have no wheel, and the name that has."""


@cache
def admits(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)
