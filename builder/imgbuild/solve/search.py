"""Finds the CUDA and cuDNN that a spec's packages can share, and the newest releases that resolve on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache
from typing import Any, TypeVar

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import (
    CUDART,
    FAMILIES,
    USUAL_FAMILY,
    family_wheels,
    foreign_wheels,
    is_from_the_toolkit,
)
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.rules import PROJECTS, admits, is_framework
from imgbuild.host import progress
from imgbuild.host.tasks import check_stopped
from imgbuild.solve.adjusting import adjust, first_request
from imgbuild.solve.archives import Unavailable
from imgbuild.solve.pairings import candidate_pairings, has_release, is_possible
from imgbuild.solve.problem import Pairing, Problem
from imgbuild.solve.target import minor_of, starts_with
from imgbuild.solve.toolkit import PACKAGE, ToolkitRelease
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable

T = TypeVar("T")

PYTHONS = ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13")
_YEAR = timedelta(days=365)
_MOST_WORK = 8000
"""For raising packages, as `PackageIndex.work` counts it. One that stays far behind gets a notice."""


@dataclass(frozen=True)
class Solution:
    pairing: Pairing
    release: ToolkitRelease
    resolution: Resolution

    @property
    def versions(self) -> Mapping[str, Version]:
        return self.resolution.versions

    @property
    def cudnn(self) -> Version | None:
        return self.versions.get(self.pairing.cudnn_wheel)


def search_with_sources(problem: Problem) -> tuple[Problem, Solution | Unsolvable]:
    """Solve with wheels where they will do. The problem that is returned allows the archives that it took.

    A package may be built if there is no solution without it, or only an old one.
    """
    if variants := list(_hinted(problem)):
        # A conflict among the packages themselves is met once, and not for each hint.
        problem, free = _widened(problem, lambda each: each.resolve(each.request()))
        if isinstance(free, Unsolvable):
            return problem, free
    for variant in variants:
        with suppress(BadInput):  # A library that this CUDA lacks.
            hinted, solution = _with_sources(replace(variant, archives=problem.archives))
            if isinstance(solution, Solution):
                return replace(hinted, spec=problem.spec, bounds=()), solution
    return _with_sources(problem)


def _hinted(problem: Problem) -> Iterator[Problem]:
    """Yield the problem held to all of its hints, and then to fewer."""
    spec, hints = problem.spec, problem.hints
    keys: list[tuple[str, Any]] = [
        (key, getattr(hints, key))
        for key in ("cuda", "cudnn")
        if getattr(hints, key) and not getattr(spec, key)
    ]
    versions = {
        name: version
        for name, version in hints.versions.items()
        if name not in problem.pins and Version(version) in problem.wanted_versions(name)
    }
    for pins in (versions, {}) if versions else ({},):
        bounds = tuple(f"{name}=={version}" for name, version in pins.items())
        for count in range(len(keys), -1 if pins else 0, -1):
            changed = replace(spec, **dict(keys[:count]))
            yield replace(problem, spec=changed, bounds=bounds, preferred={**problem.preferred, **pins})


def _with_sources(problem: Problem) -> tuple[Problem, Solution | Unsolvable]:
    problem, solution = _widened(problem, _search_newest)
    if isinstance(solution, Unsolvable) or problem.trial:
        return problem, solution
    for name, newest in list(_far_behind(problem, solution)):
        try:
            problem, solution = _caught_up(problem, solution, name, newest) or (problem, solution)
        except Refused as error:
            progress.warn(
                f"{name} stays at an old release, as a newer one needs a source build: {error.message}"
            )
    return problem, solution


def _widened(problem: Problem, search: Callable[[Problem], T]) -> tuple[Problem, T | Unsolvable]:
    """Allow archives for as many packages as the search needs."""
    while True:
        try:
            return problem, search(problem)
        except Unsolvable as error:
            if not (more := problem.lacking(error.failure)):
                return problem, error
            problem = replace(problem, archives=problem.archives | more)


def _caught_up(
    problem: Problem, old: Solution, name: str, newest: Version
) -> tuple[Problem, Solution] | None:
    """Solve again if wheels are what the newest release lacks."""
    before = old.versions.get(name)
    if before is None or not is_a_year_older(problem, name, before, newest):
        return None
    wanted = problem.requirement(name, f"=={newest}") if name in problem.requirements else f"{name}=={newest}"
    progress.doing(f"looking whether {name} {newest} can be built from its source")
    alone = Request((wanted,), overrides=problem.request().overrides, archives=problem.archives)
    widened, found = problem.resolver.widened(alone, problem.target)
    if isinstance(found, Unavailable):
        raise next(iter(found.faults.values()))
    if widened.archives == problem.archives:
        return None
    wider = replace(problem, archives=widened.archives, preferred=_apart_from(problem, old, name))
    wider, new = _widened(wider, _search_newest)
    if isinstance(new, Unsolvable) or not is_a_year_older(
        problem, name, before, new.versions.get(name, before)
    ):
        return None
    return replace(wider, preferred=problem.preferred), new


def _apart_from(problem: Problem, solution: Solution, name: str) -> dict[str, str]:
    """Prefer an answer's releases, but for a package and what it brings. Finding each again takes long."""
    found = solution.resolution
    rest = (it for it in found.versions if name not in found.roots(it) and not is_from_the_toolkit(it))
    return {**problem.preferred, **{it: str(found.versions[it]) for it in rest}}


def _far_behind(problem: Problem, solution: Solution) -> Iterator[tuple[str, Version]]:
    """Yield each package that is over a year older than the newest release which its users admit."""
    found, index, target = solution.resolution, problem.index, problem.target
    today = date.fromisoformat(problem.spec.as_of) if problem.spec.as_of else date.today()

    def is_old(name: str, version: Version) -> bool:
        file = index.chosen.get((name, version, target))
        is_fixed = name in problem.pins or is_kept(problem, name, version)
        is_gpus = is_framework(name) or is_from_the_toolkit(name)
        return bool(file and file.uploaded and today - file.uploaded > _YEAR and not (is_fixed or is_gpus))

    old = [name for name, version in found.versions.items() if is_old(name, version)]
    index.prefetch(old)
    request = found.request
    asked = [Requirement(it) for it in (*request.requirements, *request.constraints, *request.overrides)]
    for name in old:
        ranges = [str(need.specifier) for need in asked if need.name == name]
        ranges += [specifier for _, specifier in problem.declared_ranges(found, name)]
        for newest in reversed(index.releases(name)):
            if not is_a_year_older(problem, name, found.versions[name], newest):
                break
            is_admitted = not newest.is_prerelease and all(admits(each, newest) for each in ranges)
            if is_admitted and problem.existed(name, newest) and _installs(problem, name, newest):
                yield name, newest
                break


def _installs(problem: Problem, name: str, version: Version) -> bool:
    index, target = problem.index, problem.target
    return bool(index.best_file(name, version, target)) or version in problem.resolver.releases(name, target)


def _search(problem: Problem) -> Solution:
    pairings = candidate_pairings(problem)
    unconstrained = cache(lambda: problem.resolve(problem.request()))
    if len(pairings) > 1:
        pairings.sort(key=lambda pairing: _distance(problem, pairing, unconstrained()))

    solutions, failures = [], []
    for pairing in pairings:
        if not (problem.trial or problem.raising):
            progress.doing(f"resolving on CUDA {pairing.major}")
        try:
            solutions.append(_with_extras(problem, _on_family(problem, pairing), unconstrained))
        except Unsolvable as failure:
            failures.append(failure)
            continue
        if len(pairings) == 1 or not _downgrades(problem, solutions[-1], unconstrained()):
            break
    if not solutions:
        raise _most_telling(problem, failures)
    if len(solutions) == 1:
        return solutions[0]
    return min(solutions, key=lambda solution: _downgrades(problem, solution, unconstrained()))


def _most_telling(problem: Problem, errors: Sequence[Unsolvable]) -> Unsolvable:
    failure = problem.most_telling([error.failure for error in errors])
    return next((error for error in errors if error.failure is failure), Unsolvable(failure))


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
    versions = solution.versions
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
            text = f"Only {name} {found.versions[name]} would fit, which has no extra [{extra}]."
            raise Unsolvable(Failure(text, frozenset([name])))
    return solution


def _on_family(problem: Problem, pairing: Pairing) -> Solution:
    if pairing.is_bundled:
        release = ToolkitRelease(pairing.minors[0], {})
        found = problem.resolve(first_request(problem, pairing))
        return Solution(pairing, release, adjust(problem, pairing, found, release))
    possible = tuple(it for it in pairing.minors if is_possible(problem, replace(pairing, minors=(it,))))
    if len(possible) == 1:
        return _on_minor(problem, replace(pairing, minors=possible), ())

    # uv starts from the usual release, so any other in its answer is one that a package asked for.
    runtime_wheel = CUDART.wheel_for(pairing.major)
    existing = [minor_of(it) for it in problem.versions(runtime_wheel) if problem.existed(runtime_wheel, it)]
    usual = min([Version(FAMILIES[pairing.major].usual), *existing[-1:]])
    kept = minor_of(problem.preferred_cuda) if problem.preferred_cuda else None
    start = next(minor for minor in (kept, usual, pairing.minors[-1]) if minor in pairing.minors)
    found = _resolve_near(problem, pairing, _first_release(problem, start or usual))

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

    pins = tuple(f"{name}=={found.versions[name]}" for name in problem.requirements if name in PROJECTS)
    failures = []
    # Frameworks that each suit the family may have no minor release in common, and then one must give way.
    for minor, constraints in [(minor, pins) for minor in minors] + [
        (each, ()) for each in pairing.minors[::-1]
    ]:
        narrow = replace(pairing, minors=(minor,))
        try:
            if minor in possible:
                return _on_minor(problem, narrow, constraints, found if constraints else None)
        except Unsolvable as failure:
            failures.append(failure)
    raise _most_telling(problem, failures)


def _on_minor(
    problem: Problem, pairing: Pairing, pins: tuple[str, ...], earlier: Resolution | None = None
) -> Solution:
    """Solve on one CUDA minor release.

    The packages go first and alone, so that their pins win and the toolkit release supplies the rest.
    """
    release = _first_release(problem, pairing.minors[0])
    found = _resolve_near(problem, pairing, release, pins, earlier)
    if (closer := _closest_release(problem, release, found)) is not release:
        release = closer
        found = _resolve_near(problem, pairing, release, pins, found)
    return Solution(pairing, release, adjust(problem, pairing, found, release))


def _resolve_near(
    problem: Problem,
    pairing: Pairing,
    release: ToolkitRelease,
    pins: Sequence[str] = (),
    earlier: Resolution | None = None,
) -> Resolution:
    """Resolve the packages alone, preferring that release's libraries, and the rest of an earlier answer."""
    request = first_request(problem, pairing).constrained(*pins)
    request = replace(request, preferred=_preferred(problem, release))
    if earlier:
        rest = {name: it for name, it in earlier.pins.items() if not is_from_the_toolkit(name)}
        request = replace(
            request, preferred={**request.preferred, **rest}, tolerated=earlier.request.tolerated
        )
    return adjust(problem, pairing, problem.resolve(request))


def _first_release(problem: Problem, minor: Version) -> ToolkitRelease:
    typed = problem.spec.cuda
    named = [each for each in problem.toolkit.within(minor) if not typed or starts_with(each, typed)]
    kept = problem.preferred_cuda
    return problem.toolkit.release(kept if kept is not None and kept in named else named[-1])


def _closest_release(problem: Problem, current: ToolkitRelease, found: Resolution) -> ToolkitRelease:
    def agreement(release: ToolkitRelease) -> tuple[bool, int, bool]:
        named = found.versions.get(PACKAGE, Version("0")).release[:3] == release.version.release
        equal = sum(found.versions.get(name) == Version(pin) for name, pin in release.pins.items())
        return named, equal, release is current

    others = problem.toolkit.within(minor_of(current.version))
    return max(map(problem.toolkit.release, reversed(others)), key=agreement)


def _preferred(problem: Problem, release: ToolkitRelease) -> dict[str, str]:
    own = {**release.pins, PACKAGE: str(release.version)}
    for name in family_wheels(release.version.major) - set(own) if problem.spec.as_of else ():
        if existing := [version for version in problem.versions(name) if problem.existed(name, version)]:
            own[name] = str(existing[-1])
    kept = problem.preferred
    return {**own, **kept} if problem.preferred_cuda == release.version else {**kept, **own}


def _search_newest(problem: Problem) -> Solution:
    """Give each named package the newest release that works with the rest, in the spec's order.

    uv stops at the first solution, which after a conflict may hold a named package back by years.
    """
    solution = _search(problem)
    if problem.trial:
        raising = problem.trial.raising
        return _with_newest(problem, solution, raising) if raising in solution.versions else solution
    names = [name for name in free_names(problem, solution) if not _keeps_step_with_cudnn(name)]
    kept = [name for name in names if is_kept(problem, name, solution.versions[name])]
    bounds = [f"{name}=={solution.versions[name]}" for name in kept]
    limit = problem.index.work + _MOST_WORK
    for name in names:
        if name not in kept and problem.index.work < limit:
            solution = _with_newest(problem, solution, name, bounds)
        bounds.append(f"{name}>={solution.versions[name].public}")
    return solution


def _with_newest(problem: Problem, solution: Solution, name: str, bounds: Sequence[str] = ()) -> Solution:
    while better := _with_newer(problem, solution, name, bounds):
        solution = better
    return solution


def free_names(problem: Problem, solution: Solution) -> list[str]:
    """List the named packages whose release the solver chooses."""
    fixed = {*problem.pins, *solution.resolution.request.local}
    return [name for name in problem.requirements if name not in fixed and not is_from_the_toolkit(name)]


def _keeps_step_with_cudnn(name: str) -> bool:
    return name in PROJECTS and PROJECTS[name].follows == "cudnn"


def is_kept(problem: Problem, name: str, version: Version) -> bool:
    return problem.preferred.get(name) == str(version)


def is_a_year_older(problem: Problem, name: str, version: Version, other: Version) -> bool:
    days = problem.index.releases(name)
    day, other_day = days.get(version), days.get(other)
    return bool(version < other and day and other_day and other_day - day > _YEAR)


def _with_newer(problem: Problem, solution: Solution, name: str, bounds: Sequence[str]) -> Solution | None:
    before = solution.versions
    ranges = [it for user, it in problem.declared_ranges(solution.resolution, name) if user in problem.pins]
    newer = (
        it
        for it in problem.wanted_versions(name)
        if it > before[name] and problem.existed(name, it) and all(admits(each, it) for each in ranges)
    )
    if not any(name in problem.archives or problem.index.best_file(name, it, problem.target) for it in newer):
        return None
    # An old enough release of anything fits everything, since it declares no limits yet.
    floors = []
    for other in free_names(problem, solution):
        older = (it for it in problem.versions(other) if is_a_year_older(problem, other, it, before[other]))
        floors += [f"{other}>{last.public}"] if (last := max(older, default=None)) else []
    bounds = (*problem.bounds, *bounds, *floors, f"{name}>{before[name].public}")
    tolerated = solution.resolution.request.tolerated
    check_stopped()
    if not problem.trial:
        progress.doing(f"looking for a newer {name} than {before[name]}")
    try:
        return _search(
            replace(
                problem,
                bounds=bounds,
                raising=name,
                tolerated=tolerated,
                preferred=_apart_from(problem, solution, name),
            )
        )
    except (Unsolvable, BadInput):  # The second is for a library that another CUDA lacks.
        return None
