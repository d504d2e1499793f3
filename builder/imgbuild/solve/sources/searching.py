"""Decides which packages may be built: those without which there is no solution, or only an old one."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild import progress
from imgbuild.errors import Refused
from imgbuild.frameworks.tables import is_framework
from imgbuild.nvidia.libraries import is_from_the_toolkit
from imgbuild.solve.evidence.needs import declared
from imgbuild.solve.index.uv import Request, Unsolvable
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.newest import YEAR, is_a_year_older, is_kept, search_newest
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.sources.archives import Unavailable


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
