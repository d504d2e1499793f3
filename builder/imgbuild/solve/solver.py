"""From a spec to a lock, for every platform. This writes nothing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import CUDART, CUDNN, FAMILIES, LIBRARIES, is_from_the_toolkit
from imgbuild.context import Context
from imgbuild.errors import ImgbuildError, Refused, SurroundingsError
from imgbuild.fetch.digest import spec_digest
from imgbuild.fetch.evidence import declared
from imgbuild.fetch.rules import PROJECTS, is_framework
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.image.base import check_support, resolve_base
from imgbuild.lock import Base, Lock, Parent, Stack, format_for
from imgbuild.solve import places
from imgbuild.solve.archives import Archives, Candidate, Unavailable, stand_in_fields, write_stand_in
from imgbuild.solve.held_back import HeldBack, far_behind, unchecked_wheels, why_held_back
from imgbuild.solve.index import open_index
from imgbuild.solve.pins import Upgrade, differences, kept_pins, parent_changes, shipped_ancestor
from imgbuild.solve.planning import Against, Planner
from imgbuild.solve.problem import Evidence, Problem
from imgbuild.solve.search import (
    YEAR,
    Solution,
    check_local_wheels,
    check_origins,
    check_removals,
    check_spec,
    choose_python,
    is_a_year_older,
    is_kept,
    search_newest,
)
from imgbuild.solve.stack import make_stack, source_notices, with_listed_hashes, with_sources
from imgbuild.solve.suggestions import every_refusal, refusal, together
from imgbuild.solve.target import Target, pinned_version, starts_with
from imgbuild.solve.toolkit import PACKAGE, Toolkit
from imgbuild.solve.uv import Request, Unsolvable
from imgbuild.spec.model import Package, Spec

# Decides which packages may be built: those without which there is no solution, or only an old one.


def search_with_sources(problem: Problem) -> tuple[Problem, Solution | Unsolvable]:
    """Solve with wheels where they will do. The problem that is returned allows the archives that it took."""
    problem, solution = _widened(problem)
    if isinstance(solution, Unsolvable):
        return problem, solution
    for name, newest in list(_far_behind(problem, solution)):
        try:
            problem, solution = _caught_up(problem, solution, name, newest) or (problem, solution)
        except Refused as error:
            progress.warn(
                f"{name} stays at an old release, as a newer one needs a source build: {error.message}"
            )
    return problem, solution


def _widened(problem: Problem) -> tuple[Problem, Solution | Unsolvable]:
    while True:
        try:
            return problem, search_newest(problem)
        except Unsolvable as failure:
            if not (more := problem.index.archives.lacking(failure, problem.target) - problem.archives):
                return problem, failure
            problem = replace(problem, archives=problem.archives | more)


def _caught_up(
    problem: Problem, old: Solution, name: str, newest: Version
) -> tuple[Problem, Solution] | None:
    """Solve again if wheels are what the newest release lacks."""
    before = old.resolution.versions.get(name)
    if before is None or not is_a_year_older(problem, name, before, newest):
        return None
    alone = Request((f"{name}=={newest}",), overrides=problem.request().overrides, archives=problem.archives)
    widened, found = problem.index.archives.widened(alone, problem.target)
    if isinstance(found, Unavailable):
        raise next(iter(found.faults.values()))
    if widened.archives == problem.archives:
        return None
    wider, new = _widened(replace(problem, archives=widened.archives))
    if isinstance(new, Unsolvable) or not is_a_year_older(
        problem, name, before, new.resolution.versions.get(name, before)
    ):
        return None
    return wider, new


def _far_behind(problem: Problem, solution: Solution) -> Iterator[tuple[str, Version]]:
    """Yield each package that is over a year older than the newest release which its users admit."""
    found, index, target = solution.resolution, problem.index, problem.target
    today = date.fromisoformat(problem.spec.as_of) if problem.spec.as_of else date.today()
    contents = solution.contents(problem)

    def is_old(name: str, version: Version) -> bool:
        file = index.chosen.get((name, version, target))
        is_fixed = name in problem.pins or is_kept(problem, name, version)
        is_gpus = is_framework(name) or is_from_the_toolkit(name)
        return bool(file and file.uploaded and today - file.uploaded > YEAR and not (is_fixed or is_gpus))

    old = [name for name, version in found.versions.items() if is_old(name, version)]
    index.prefetch(old)
    request = solution.request
    asked = [Requirement(it) for it in (*request.requirements, *request.constraints, *request.overrides)]
    for name in old:
        users = contents.keys() & found.needed_by[name] if name not in problem.overridden else ()
        needs = (
            need for user in users for extra, need in declared(contents[user], target.markers) if not extra
        )
        ranges = [need.specifier for need in (*asked, *needs) if need.name == name]
        for newest in reversed(index.releases(name)):
            if not is_a_year_older(problem, name, found.versions[name], newest):
                break
            is_admitted = not newest.is_prerelease and all(newest in each for each in ranges)
            if is_admitted and problem.existed(name, newest) and _installs(problem, name, newest):
                yield name, newest
                break


def _installs(problem: Problem, name: str, version: Version) -> bool:
    index, target = problem.index, problem.target
    return bool(index.best_file(name, version, target)) or version in index.archives.releases(name, target)


# Turns the entries that name a place into ones that uv can take: each a local wheel, or a stand-in.


class Placing:
    """Reads each place once, whatever the number of platforms."""

    def __init__(self, planner: Planner, folder: Path) -> None:
        self._planner, self._folder = planner, folder
        self._candidates: dict[Package, Candidate] = {}
        self.faults: dict[Package, ImgbuildError] = {}

    def placed(self, problem: Problem) -> Problem:
        """Return the problem with no addresses. An entry that cannot be had moves to `faults`."""
        planner, sources = self._planner, {}
        planner.places = {
            name: places.Place(places.wheel_at(name, it, "local"), it) for name, it in problem.local.items()
        }
        for package in problem.packages:
            if (address := package.address) and package not in self.faults:
                kept = planner.kept.files.values()
                with self._noting(package):
                    if places.is_wheel(address):
                        planner.places[package.name] = places.remote_wheel(
                            package, address, kept, planner.index
                        )
                    else:
                        known = self._candidates.get(package)
                        sources[package] = known or places.placed_source(
                            package, address, kept, planner.index
                        )
        planner.index.archives.placed |= {candidate.source.name for candidate in sources.values()}

        # Static ones go first, since the others may need them in order to be built.
        waiting = sorted(sources, key=lambda it: not (sources[it].metadata or sources[it].outline.static))
        waiting = [it for it in waiting if not self._settle(it, sources[it], None)]
        if waiting:
            against = self._first_pass(problem, [sources[it] for it in waiting])
            problem = replace(problem, preferred={**against.stack.packages, **problem.preferred})
            for package in waiting:
                self._settle(package, sources[package], against)
        return self._with_wheels(problem)

    def _settle(self, package: Package, candidate: Candidate, against: Against | None) -> bool:
        """Get a source's metadata, and tell whether that is over. It may have to wait for a solved stack."""
        planner = self._planner
        with self._noting(package):
            candidate = candidate if candidate.metadata else planner.describe(candidate, against)
            if not candidate.metadata:
                return False
            candidate = self._candidates[package] = places.with_identity(candidate, package, planner.index)
            source, fields = candidate.source, stand_in_fields(candidate, planner.index.archives.placed)
            wheel = write_stand_in(self._folder / source.address, source.name, source.version, fields)
            planner.places[source.name] = places.Place(candidate, wheel)
        return True

    def _first_pass(self, problem: Problem, waiting: list[Candidate]) -> Against:
        """Solve without the sources whose setup.py needs the stack, or else with the frameworks alone."""
        problem = self._with_wheels(problem)
        origin = problem.spec.origin("packages")
        torch = [Package("torch", "torch", origin)] if any(it.needs_torch for it in waiting) else []
        frameworks = [package for package in problem.spec.packages if is_framework(package.name)]
        for packages in (problem.spec.packages, frameworks):
            trial = replace(problem, spec=replace(problem.spec, packages=(*packages, *torch)))
            trial, solution = search_with_sources(trial)
            if not isinstance(solution, Unsolvable):
                return Against(make_stack(trial, solution, self._planner), solution, problem.target)
            failure = solution
        raise refusal(trial, failure)

    def _with_wheels(self, problem: Problem) -> Problem:
        def entries() -> Iterator[Package]:
            for package in problem.spec.packages:
                name = self._candidates[package].source.name if package in self._candidates else package.name
                if not package.address:
                    yield package
                elif (
                    name in self._planner.places
                    and package in problem.packages
                    and package not in self.faults
                ):
                    requirement = Requirement(package.requirement)
                    requirement.name = name
                    wheel = self._planner.places[name].wheel
                    yield Package(
                        name, str(requirement), package.origin, wheel, closed_file=package.closed_file
                    )

        return replace(problem, spec=replace(problem.spec, packages=tuple(entries())))

    @contextmanager
    def _noting(self, package: Package) -> Iterator[None]:
        try:
            yield
        except ImgbuildError as error:
            kind = Refused if isinstance(error, Refused) else SurroundingsError
            message = re.sub(r"^\S+:\d+: ", "", error.message)
            self.faults[package] = kind(f"{package.origin}: {message}", error.remedy)


_LIBRARY_PIN = rf"(?:{'|'.join(it.wheel for it in LIBRARIES if it.default)})(?:-cu\d+)?==([\d.]+)"


@dataclass(frozen=True)
class Solved:
    lock: Lock
    holds: tuple[HeldBack, ...]
    """For each package named for an upgrade that is not at its newest release, what holds it back."""


def solve_spec(
    spec: Spec,
    previous: Lock | None = None,
    parent: Lock | None = None,
    upgrade: Upgrade | None = None,
    *,
    follow_parent: bool = True,
    explain: bool = True,
    context: Context | None = None,
) -> Solved:
    """Solve a spec. Without `explain` there are no notices, and Unsolvable takes the place of a refusal."""
    upgrade = upgrade or Upgrade()
    context = context or Context()
    base = _base(spec, previous, parent, upgrade, follow_parent, context)
    python = choose_python(spec, base)
    stacks: dict[str, Stack] = {}
    holds: list[HeldBack] = []
    notices: list[str] = []
    with open_index(spec) as index, scratch_dir() as folder:
        runtimes = (library.wheel_for(major) for library in (CUDNN, CUDART) for major in FAMILIES)
        index.prefetch([PACKAGE, *PROJECTS, *runtimes, *_unpinned(spec)])
        toolkit, evidence = Toolkit(index), Evidence(index)
        planner = Planner(index, base, python, context)
        index.archives, placing = Archives(index, folder, planner.describe), Placing(planner, folder)
        for platform in spec.all_platforms:
            start = kept_pins(platform, previous, parent, upgrade, follow_parent)
            if stacks and not start.pins:
                first = next(iter(stacks.values()))
                start = replace(start, pins=first.packages, cuda=Version(first.cuda))
            planner.kept, target = start, Target(platform, Version(base.glibc), python)
            problem = Problem(spec, target, index, toolkit, evidence, start.pins, start.cuda)
            problem = _with_pins_as_preferences(replace(problem, archives=start.archives))
            check_spec(problem)
            check_origins(problem)
            problem, solution = _search(placing, problem, explain)
            check_origins(problem, solution.resolution)
            stack = with_sources(make_stack(problem, solution, planner), problem, solution, planner)
            stacks[platform] = stack = with_listed_hashes(stack, problem)
            _report_overridden_pins(spec, problem, stack)
            check_removals(problem, stack.packages)
            if explain:
                for name, override in target.removed(spec).items():
                    progress.say(
                        f"{override.origin}: no override of {name} applies on {platform}, so it is left out."
                    )
                notices += [*far_behind(problem, solution), *unchecked_wheels(problem, solution)]
                notices += source_notices(problem, stack)
            holds += why_held_back(replace(problem, spec=spec), solution, upgrade)
    for notice in dict.fromkeys(notices):
        progress.warn(notice)

    lock = Lock(
        format=format_for(stacks.values()), spec_digest=spec_digest(spec), base=base, platforms=stacks
    )
    return Solved(_with_parent(spec, lock, previous, parent, follow_parent), tuple(dict.fromkeys(holds)))


def _search(placing: Placing, problem: Problem, explain: bool) -> tuple[Problem, Solution]:
    problem = placing.placed(problem)
    check_local_wheels(problem)
    problem, solution = search_with_sources(problem)
    faults = list(placing.faults.values())
    if isinstance(solution, Unsolvable):
        raise together([*faults, *every_refusal(problem, solution)]) if explain else solution
    if faults:
        raise together(faults)
    return problem, solution


def _unpinned(spec: Spec) -> list[str]:
    listed = (package for package in spec.packages if not package.address)
    return [package.name for package in listed if not pinned_version(Requirement(package.requirement))]


def _base(
    spec: Spec,
    previous: Lock | None,
    parent: Lock | None,
    upgrade: Upgrade,
    follow_parent: bool,
    context: Context,
) -> Base:
    own_way = previous and previous.parent and "base" in previous.parent.differs
    locks = (parent, previous) if follow_parent and not own_way else (previous, parent)
    pinned = next(
        (lock for lock in locks if lock and lock.base.reference == spec.base and lock.base.digest), None
    )
    fresh_wanted = upgrade.everything or upgrade.names("base")
    try:
        if pinned and not fresh_wanted:
            check_support(pinned.base, context.settings)
            return pinned.base
        base = resolve_base(spec.base, spec.all_platforms, context)
    except Refused as error:
        raise Refused(f"{spec.origin('base')}: {error.message}", error.remedy) from None
    if pinned and not base.digest:
        progress.warn(f"no registry gave a digest for {spec.base}, so its pin stays")
        return pinned.base
    return base


def _with_pins_as_preferences(problem: Problem) -> Problem:
    """Turn a parent's pins of libraries into preferences, which give way to a package's own needs.

    To a fork such a pin is what the toolkit's own are: a default, which yields to a framework, to `libraries`
    and to another `cuda`.
    """
    spec, preferred = problem.spec, dict(problem.preferred)
    inherited = spec.parent.packages if spec.parent and spec.parent.libraries is None else ()
    pins = {
        package: match[1]
        for package in spec.packages
        if (match := re.fullmatch(_LIBRARY_PIN, package.requirement))
        and any(package.origin == each.origin for each in inherited)
    }
    preferred |= {package.name: version for package, version in pins.items()}
    rest = tuple(package for package in spec.packages if package not in pins)
    return replace(problem, spec=replace(spec, packages=rest), preferred=preferred)


def _report_overridden_pins(spec: Spec, problem: Problem, stack: Stack) -> None:
    for package in spec.packages:
        version = stack.packages.get(package.name)
        gave_way = package not in problem.spec.packages and not package.address
        if gave_way and version and version != problem.preferred[package.name]:
            progress.say(
                f"{package.origin}: {package.requirement} gives way to {version}, which a package needs."
            )
    if spec.cuda and not starts_with(Version(stack.cuda), spec.cuda):
        progress.say(
            f"{spec.origin('cuda')}: CUDA {spec.cuda} gives way to {stack.cuda}, which a package pins."
        )


def _with_parent(
    spec: Spec, lock: Lock, previous: Lock | None, parent: Lock | None, follow_parent: bool
) -> Lock:
    if spec.parent is None:
        return lock
    differs = {change.name for change in differences(lock, parent)} if parent else set()
    if previous and previous.parent and parent and not follow_parent:
        # What the fork has yet to take from its parent stays news.
        differs -= {change.name for change in parent_changes(previous, parent)}
    ancestor = shipped_ancestor(spec)
    record = Parent(
        shipped_digest=spec_digest(ancestor) if ancestor else None, differs=tuple(sorted(differs))
    )
    return lock.model_copy(update={"parent": record})
