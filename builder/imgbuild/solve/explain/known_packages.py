"""The packages of a refused spec that the tables know, and the releases that each could be."""

from collections.abc import Iterator
from dataclasses import dataclass

from packaging.version import Version

from imgbuild.frameworks.tables import PROJECTS
from imgbuild.nvidia.libraries import named_major
from imgbuild.solve.index.uv import Request, Resolution, Unsolvable, resolve
from imgbuild.solve.search.problem import Problem
from imgbuild.spec.model import Origin


@dataclass(frozen=True)
class KnownPackage:
    """A package that the tables know, which the spec names or which one of its packages brings."""

    name: str
    versions: list[Version]
    root: str
    origin: Origin

    def title(self, first: Version, last: Version) -> str:
        through = f" (for {self.root})" if self.root != self.name else ""
        return f"{self.name} {first}" + (f" to {last}" if last != first else "") + through


def known_packages(problem: Problem, free: Resolution) -> Iterator[KnownPackage]:
    origins = {package.name: package.origin for package in problem.packages}
    for name in dict.fromkeys([*origins, *free.versions]):
        if name in origins:
            if problem.has_rules(name) or named_major(name):
                versions = problem.wanted_versions(name)
                if versions := [each for each in versions if not _too_old(name, each)] or versions:
                    yield KnownPackage(name, versions, name, origins[name])
        elif problem.has_rules(name) and PROJECTS[name].framework:
            root = next(each for each in origins if each in free.roots(name))
            # Any release may do unless the package that brings it pins it, and then this is the one.
            yield KnownPackage(name, _versions_left_by(problem, root, name, free), root, origins[root])


def _versions_left_by(problem: Problem, root: str, name: str, free: Resolution) -> list[Version]:
    narrowed = Request(
        (str(problem.requirements[root]), f"{root}=={free.versions[root]}"),
        (f"{name}!={free.versions[name]}",),
        {root: problem.local[root]} if root in problem.local else {},
        archives=problem.archives,
    )
    try:
        resolve(narrowed, problem.target, problem.index)
    except Unsolvable:
        return [free.versions[name]]
    return [
        each for each in problem.versions(name) if not _too_old(name, each) and each <= free.versions[name]
    ]


def _too_old(name: str, version: Version) -> bool:
    return name in PROJECTS and version < Version(PROJECTS[name].oldest)
