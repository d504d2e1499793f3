"""Gives each named package the newest release that works with the rest, in the spec's order.

uv stops at the first solution, which after a conflict may hold a named package back by years.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.nvidia.libraries import is_from_the_toolkit
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.search.choice import Solution, search
from imgbuild.solve.search.problem import Problem

YEAR = timedelta(days=365)


def search_newest(problem: Problem) -> Solution:
    solution = search(problem)
    names = [name for name in free_names(problem, solution) if not keeps_step_with_cudnn(name)]
    kept = [name for name in names if is_kept(problem, name, solution.resolution.versions[name])]
    bounds = [f"{name}=={solution.resolution.versions[name]}" for name in kept]
    for name in names:
        if name not in kept:
            solution = with_newest(problem, solution, name, bounds)
        bounds.append(f"{name}>={solution.resolution.versions[name].public}")
    return solution


def with_newest(problem: Problem, solution: Solution, name: str, bounds: Sequence[str] = ()) -> Solution:
    while better := _with_newer(problem, solution, name, bounds):
        solution = better
    return solution


def free_names(problem: Problem, solution: Solution) -> list[str]:
    """List the named packages whose release the solver chooses."""
    fixed = {*problem.pins, *solution.request.local}
    return [name for name in problem.requirements if name not in fixed and not is_from_the_toolkit(name)]


def keeps_step_with_cudnn(name: str) -> bool:
    return name in PROJECTS and PROJECTS[name].follows == "cudnn"


def is_kept(problem: Problem, name: str, version: Version) -> bool:
    return problem.preferred.get(name) == str(version)


def is_a_year_older(problem: Problem, name: str, version: Version, other: Version) -> bool:
    days = problem.index.releases(name)
    day, other_day = days.get(version), days.get(other)
    return bool(version < other and day and other_day and other_day - day > YEAR)


def _with_newer(problem: Problem, solution: Solution, name: str, bounds: Sequence[str]) -> Solution | None:
    before = solution.resolution.versions
    newer = (it for it in problem.wanted_versions(name) if it > before[name] and problem.existed(name, it))
    if not any(name in problem.archives or problem.index.best_file(name, it, problem.target) for it in newer):
        return None
    # An old enough release of anything fits everything, since it declares no limits yet.
    floors = []
    for other in free_names(problem, solution):
        older = (it for it in problem.versions(other) if is_a_year_older(problem, other, it, before[other]))
        floors += [f"{other}>{last.public}"] if (last := max(older, default=None)) else []
    try:
        return search(
            replace(problem, bounds=(*bounds, *floors, f"{name}>{before[name].public}"), raising=name)
        )
    except (Unsolvable, BadInput):  # The second, for a library that another CUDA lacks.
        return None
