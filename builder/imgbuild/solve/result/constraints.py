"""The constraints file that keeps a child image's `pip install` from breaking the stack."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from imgbuild.frameworks.tables import PROJECTS
from imgbuild.lock.model import Wheel
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.pairings import pairing_constraints, version_range
from imgbuild.solve.search.problem import Problem


def child_constraints(problem: Problem, solution: Solution, wheels: Sequence[Wheel]) -> tuple[str, ...]:
    """List the GPU stack's pins, the ranges of frameworks that would fit, and bans on other families."""
    pairing = replace(solution.pairing, cudnns=(solution.cudnn,)) if solution.cudnn else solution.pairing
    ranges = pairing_constraints(problem, pairing)
    if not solution.cudnn:
        # The child may bring a cuDNN, but only through a package that declares it.
        without = pairing_constraints(problem, replace(pairing, cudnns=()))
        ranges |= {name: without[name] for name in without if name in PROJECTS and PROJECTS[name].libraries}
        ranges.pop(pairing.cudnn_wheel, None)

    for name, project in PROJECTS.items():
        if ranges.get(name) == "<0" and not project.libraries:
            # A build from the project's own index may fit, and the default one declares why it does not.
            versions = problem.versions(name)
            built = [
                each
                for each in versions
                if any(r.has_build(pairing.minors[0]) for r in project.matching(each))
            ]
            ranges[name] = version_range(built, versions)

    for wheel in wheels:
        rules = PROJECTS[wheel.name].matching(Version(wheel.version)) if wheel.name in PROJECTS else []
        for need in (Requirement(text) for rule in rules for text in rule.requires):
            ranges[need.name] = str(need.specifier)
    for package in problem.applicable(problem.spec.constraints):
        own = sorted(map(_plain, Requirement(package.requirement).specifier))
        ranges[package.name] = ",".join(filter(None, [ranges.get(package.name), *own]))
    pinned = [wheel for wheel in wheels if wheel.role != "other" or wheel.source == "placeholder"]
    ranges |= {wheel.name: f"=={wheel.version}" for wheel in pinned}
    # Pins, then ranges, then bans.
    order = sorted(ranges, key=lambda name: (ranges[name] == "<0", not ranges[name].startswith("=="), name))
    return tuple(name + ranges[name] for name in order if ranges[name])


def _plain(specifier: Specifier) -> str:
    """Spell a limit as a lock can hold it: with a normalised version, and without ~=."""
    if specifier.operator == "===":
        return ""
    version, star = Version(specifier.version.removesuffix(".*")), ".*" * specifier.version.endswith(".*")
    if specifier.operator == "~=":
        return f">={version},=={'.'.join(map(str, version.release[:-1]))}.*"
    return f"{specifier.operator}{version}{star}"
