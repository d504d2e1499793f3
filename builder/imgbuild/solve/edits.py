"""A change to a spec, which `Solver.try_change` tries without writing it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imgbuild.lock import Lock
from imgbuild.solve.uv import Failure
from imgbuild.spec.model import Package, Spec


@dataclass(frozen=True)
class Edits:
    ranges: Mapping[str, str] = field(default_factory=dict)
    """Other ranges for entries of `packages`. One that names a file or an address stays as it is."""
    constraints: Sequence[str] = ()
    """More of them."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Other values for keys."""
    packages: Sequence[str] = ()
    """More of them."""
    without: Collection[str] = ()
    """The names of the packages to leave out."""
    raising: str = ""
    """A package that gets the newest release which fits. The others get uv's first answer."""

    def applied_to(self, spec: Spec) -> Spec:
        def edited(package: Package) -> Package:
            if package.name not in self.ranges or package.wheel or package.address:
                return package
            requirement = Requirement(package.requirement)
            requirement.specifier = SpecifierSet(self.ranges[package.name])
            return replace(package, requirement=str(requirement), hashes=())

        def entries(key: str, lines: Sequence[str]) -> list[Package]:
            return [Package(canonicalize_name(Requirement(it).name), it, spec.origin(key)) for it in lines]

        spec = replace(spec, **self.keys)
        kept = (edited(package) for package in spec.packages if package.name not in self.without)
        return replace(
            spec,
            packages=(*kept, *entries("packages", self.packages)),
            constraints=(*spec.constraints, *entries("constraints", self.constraints)),
        )


TryChange = Callable[[Edits], Lock | Failure]
