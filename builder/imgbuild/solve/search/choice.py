"""Finds the CUDA and cuDNN that a spec's packages can share, and resolves on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from packaging.version import Version

from imgbuild.frameworks.model import admits
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.nvidia.libraries import CUDART, family_wheels, foreign_wheels
from imgbuild.nvidia.releases import FAMILIES, USUAL_FAMILY
from imgbuild.solve.evidence.reading import Contents
from imgbuild.solve.index.toolkit import PACKAGE, Release
from imgbuild.solve.index.uv import Request, Resolution, Unsolvable, resolve
from imgbuild.solve.search.adjusting import adjust, first_request, resolve_adjusted
from imgbuild.solve.search.pairings import candidate_pairings, has_release, is_possible
from imgbuild.solve.search.problem import Pairing, Problem
from imgbuild.solve.versions import minor_of, starts_with


@dataclass(frozen=True)
class Solution:
    pairing: Pairing
    release: Release
    request: Request
    resolution: Resolution

    def contents(self, problem: Problem) -> dict[str, Contents]:
        """Return what the wheels hold, apart from placeholders and NVIDIA's libraries."""
        placeholders = self.request.local.keys() - problem.local.keys()
        real = {name: it for name, it in self.resolution.versions.items() if name not in placeholders}
        return problem.evidence.of_resolution(real, problem.local, problem.target)

    @property
    def cudnn(self) -> Version | None:
        return self.resolution.versions.get(self.pairing.cudnn_wheel)


def search(problem: Problem) -> Solution:
    """Find a solution, or raise Unsolvable, with no text if the tables alone rule every pairing out."""
    pairings = candidate_pairings(problem)
    unconstrained = cache(lambda: resolve(problem.request(), problem.target, problem.index))
    if len(pairings) > 1:
        pairings.sort(key=lambda pairing: _distance(problem, pairing, unconstrained()))

    solutions, failures = [], []
    for pairing in pairings:
        try:
            solutions.append(_with_extras(problem, _on_family(problem, pairing), unconstrained))
        except Unsolvable as failure:
            failures.append(failure)
            continue
        if len(pairings) == 1 or not _downgrades(problem, solutions[-1], unconstrained()):
            break
    if not solutions:
        raise failures[0] if failures else Unsolvable("")
    if len(solutions) == 1:
        return solutions[0]
    return min(solutions, key=lambda solution: _downgrades(problem, solution, unconstrained()))


def _distance(problem: Problem, pairing: Pairing, free: Resolution) -> tuple[int, int, bool]:
    """Measure how badly the pairing suits what uv would choose by itself."""
    known = {name: version for name, version in free.versions.items() if name in PROJECTS}
    impossible = sum(not has_release(problem, name, pairing) for name in known)
    misfits = sum(not all(map(pairing.suits, PROJECTS[name].matching(known[name]))) for name in known)
    misfits += len(foreign_wheels(pairing.major) & set(free.versions))
    if pairing.cudnn_wheel in free.versions:
        misfits += free.versions[pairing.cudnn_wheel] not in pairing.cudnns
    usual = problem.preferred_cuda.major if problem.preferred_cuda else USUAL_FAMILY
    return impossible, misfits, pairing.major != usual


def _downgrades(problem: Problem, solution: Solution, free: Resolution) -> int:
    """Count the named packages that uv took back, perhaps to a release from before they had GPU needs."""
    versions = solution.resolution.versions
    return sum(versions[name] < free.versions[name] for name in problem.requirements if name not in PROJECTS)


def _with_extras(problem: Problem, solution: Solution, free: Callable[[], Resolution]) -> Solution:
    """Reject a solution that lacks a requested extra, such as [gpu]. uv only warns."""
    found = solution.resolution
    for name, extra in sorted(found.missing_extras):
        if (
            name in problem.requirements
            and name not in PROJECTS
            and (name, extra) not in free().missing_extras
        ):
            raise Unsolvable(f"Only {name} {found.versions[name]} would fit, which has no extra [{extra}].")
    return solution


def _on_family(problem: Problem, pairing: Pairing) -> Solution:
    if len(pairing.minors) == 1:
        return _on_minor(problem, pairing, ())

    # uv starts from the usual release, so any other in its answer is one that a package asked for.
    runtime_wheel = CUDART.wheel_for(pairing.major)
    existing = [minor_of(it) for it in problem.versions(runtime_wheel) if problem.existed(runtime_wheel, it)]
    usual = min([Version(FAMILIES[pairing.major].usual), *existing[-1:]])
    kept = minor_of(problem.preferred_cuda) if problem.preferred_cuda else None
    start = next(minor for minor in (kept, usual, pairing.minors[-1]) if minor in pairing.minors)
    request = first_request(problem, pairing)
    release = _first_release(problem, start or usual)
    found = resolve_adjusted(
        problem, pairing, replace(request, preferred=_preferred(problem, release))
    ).resolution

    rules = [rule for name, version in found.versions.items() for rule in problem.rules(name, version)]
    runtime = found.versions.get(runtime_wheel)
    asked = minor_of(runtime) if runtime and minor_of(runtime) != start else None
    built = max((Version(rule.built) for rule in rules if rule.built), default=None)
    # Where no package brings a CUDA runtime, the release that the frameworks were built with is a good guess.
    guess = None if runtime else built
    order = dict.fromkeys([asked, kept, guess, start, *reversed(pairing.minors)])
    minors = [
        minor
        for minor in order
        if minor and minor in pairing.minors and all(admits(rule.cuda, minor) for rule in rules)
    ]

    held = tuple(f"{name}=={found.versions[name]}" for name in problem.requirements if name in PROJECTS)
    failures = []
    # Frameworks that each suit the family may have no minor release in common, and then one must give way.
    for minor, constraints in [(minor, held) for minor in minors] + [
        (each, ()) for each in pairing.minors[::-1]
    ]:
        narrow = replace(pairing, minors=(minor,))
        try:
            if is_possible(problem, narrow):
                return _on_minor(problem, narrow, constraints)
        except Unsolvable as failure:
            failures.append(failure)
    raise failures[0] if failures else Unsolvable("")


def _on_minor(problem: Problem, pairing: Pairing, held: tuple[str, ...]) -> Solution:
    """Solve on one CUDA minor release.

    The packages go first and alone, so that their pins win and the toolkit release supplies the rest.
    """
    request = first_request(problem, pairing)
    request = replace(request, constraints=request.constraints + held)
    release = _first_release(problem, pairing.minors[0])
    found = resolve_adjusted(problem, pairing, replace(request, preferred=_preferred(problem, release)))
    if (closer := _closest_release(problem, release, found.resolution)) is not release:
        release = closer
        found = resolve_adjusted(problem, pairing, replace(request, preferred=_preferred(problem, release)))
    found = adjust(problem, pairing, found, release)
    return Solution(pairing, release, found.request, found.resolution)


def _first_release(problem: Problem, minor: Version) -> Release:
    typed = problem.spec.cuda
    named = [each for each in problem.toolkit.within(minor) if not typed or starts_with(each, typed)]
    kept = problem.preferred_cuda
    return problem.toolkit.release(kept if kept is not None and kept in named else named[-1])


def _closest_release(problem: Problem, current: Release, found: Resolution) -> Release:
    def agreement(release: Release) -> tuple[bool, int, bool]:
        named = found.versions.get(PACKAGE, Version("0")).release[:3] == release.version.release
        equal = sum(found.versions.get(name) == Version(pin) for name, pin in release.pins.items())
        return named, equal, release is current

    others = problem.toolkit.within(minor_of(current.version))
    return max(map(problem.toolkit.release, reversed(others)), key=agreement)


def _preferred(problem: Problem, release: Release) -> dict[str, str]:
    own = {**release.pins, PACKAGE: str(release.version)}
    for name in family_wheels(release.version.major) - set(own) if problem.spec.as_of else ():
        if existing := [version for version in problem.versions(name) if problem.existed(name, version)]:
            own[name] = str(existing[-1])
    kept = problem.preferred
    return {**own, **kept} if problem.preferred_cuda == release.version else {**kept, **own}
