"""The shape of what the tables say about a package's releases."""

from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import Version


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
    optional: tuple[str, ...] = ()
    """Libraries that only its optional modules link to."""
    follows: str | None = None
    """The package whose releases this one's are tied to."""
    index: str = ""
    """Where its other builds are, with {cuda} for digits such as 121 and {major} for 12."""
    framework: bool = True

    def matching(self, version: Version) -> list[Rule]:
        return [rule for rule in self.rules if admits(rule.versions, version)]

    def knows(self, version: Version) -> bool:
        return self.newest is None or version.release[:2] <= Version(self.newest).release


@cache
def admits(specifier: str, version: Version) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)
