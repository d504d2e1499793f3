"""From a spec to a lock, for every platform. This writes nothing."""

import re
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild import progress
from imgbuild.base import resolve_base
from imgbuild.base.official import check_support
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.discovery import EngineSource
from imgbuild.errors import Refused
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.lock.digest import spec_digest
from imgbuild.lock.model import Base, Lock, Parent, Stack, format_for
from imgbuild.nvidia.libraries import CUDART, CUDNN, LIBRARIES
from imgbuild.nvidia.releases import FAMILIES
from imgbuild.solve.evidence.source import Evidence
from imgbuild.solve.explain.held_back import HeldBack, why_held_back
from imgbuild.solve.explain.notices import far_behind, unchecked_wheels
from imgbuild.solve.explain.unavailable import every_refusal, together
from imgbuild.solve.index.packages import open_index
from imgbuild.solve.index.target import Target
from imgbuild.solve.index.toolkit import PACKAGE, Toolkit
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.locks.kept_pins import Upgrade, kept_pins
from imgbuild.solve.locks.status import differences, parent_changes, shipped_ancestor
from imgbuild.solve.result.hashes import with_listed_hashes
from imgbuild.solve.result.sources import source_notices, with_sources
from imgbuild.solve.result.stack import make_stack
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.search.validate import (
    check_local_wheels,
    check_origins,
    check_removals,
    check_spec,
    choose_python,
)
from imgbuild.solve.sources.archives import Archives
from imgbuild.solve.sources.placing import Placing
from imgbuild.solve.sources.planning import Planner
from imgbuild.solve.sources.searching import search_with_sources
from imgbuild.solve.versions import pinned_version, starts_with
from imgbuild.spec.model import Spec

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
    engines: EngineSource | None = None,
) -> Solved:
    """Solve a spec. Without `explain` there are no notices, and Unsolvable takes the place of a refusal."""
    upgrade = upgrade or Upgrade()
    base = _base(spec, previous, parent, upgrade, follow_parent)
    python = choose_python(spec, base)
    stacks: dict[str, Stack] = {}
    holds: list[HeldBack] = []
    notices: list[str] = []
    with open_index(spec) as index, scratch_dir() as folder:
        runtimes = (library.wheel_for(major) for library in (CUDNN, CUDART) for major in FAMILIES)
        index.prefetch([PACKAGE, *PROJECTS, *runtimes, *_unpinned(spec)])
        toolkit, evidence = Toolkit(index), Evidence(index)
        planner = Planner(index, base, python, engines or EngineSource())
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
    spec: Spec, previous: Lock | None, parent: Lock | None, upgrade: Upgrade, follow_parent: bool
) -> Base:
    own_way = previous and previous.parent and "base" in previous.parent.differs
    locks = (parent, previous) if follow_parent and not own_way else (previous, parent)
    pinned = next(
        (lock for lock in locks if lock and lock.base.reference == spec.base and lock.base.digest), None
    )
    fresh_wanted = upgrade.everything or upgrade.names("base")
    try:
        if pinned and not fresh_wanted:
            check_support(pinned.base)
            return pinned.base
        base = resolve_base(spec.base, spec.all_platforms)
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
