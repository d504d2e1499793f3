"""What a user should hear about a lock that resolved."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.frameworks.tables import GPU_PARTS, PROJECTS
from imgbuild.nvidia.libraries import is_from_the_toolkit, named_major
from imgbuild.solve.evidence.needs import build_of, declared
from imgbuild.solve.explain.refusal import cause_lines, find_cause
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.search.choice import Solution, search
from imgbuild.solve.search.newest import free_names, is_a_year_older, is_kept, keeps_step_with_cudnn
from imgbuild.solve.search.problem import Problem


def far_behind(problem: Problem, solution: Solution) -> Iterator[str]:
    """Report each named package that is over a year older than the newest release that its line admits."""
    for name in free_names(problem, solution):
        version, wanted = solution.resolution.versions[name], problem.requirements[name].specifier
        releases = (it for it in problem.index.releases(name) if not it.is_prerelease and it in wanted)
        newest = max((it for it in releases if problem.existed(name, it)), default=version)
        if is_a_year_older(problem, name, version, newest):
            origin = next(package.origin for package in problem.packages if package.name == name)
            day = problem.index.releases(name)[version]
            first, *rest = _why_not(problem, solution, name, newest)
            heading = f"{origin}: {name} {version} ({day}) is more than a year behind {newest}: {first}"
            yield "\n".join([heading, *rest])


def _why_not(problem: Problem, solution: Solution, name: str, newest: Version) -> list[str]:
    if keeps_step_with_cudnn(name) and solution.cudnn:
        return [f"it keeps in step with cuDNN {solution.cudnn}"]
    pin = problem.requirement(name, f"=={newest}")
    packages = tuple(replace(it, requirement=pin) if it.name == name else it for it in problem.packages)
    insisting = replace(problem, spec=replace(problem.spec, packages=packages))
    try:
        other = search(insisting).resolution.versions
    except Unsolvable as failure:
        cause = find_cause(insisting, failure).cause
        return [f"with that, {cause.heading}", *cause_lines(cause)]
    except BadInput as error:
        return [f"with that, {error.message}"]
    versions = solution.resolution.versions
    if is_kept(problem, name, versions[name]):
        return [f"the lock keeps it until you run `imgbuild lock --upgrade-package {name}`"]
    moved = [f"{it} {other[it]}" for it in problem.requirements if it != name and other[it] != versions[it]]
    return [f"that would take {' and '.join(moved) or 'other releases of its dependencies'}"]


def unchecked_wheels(problem: Problem, solution: Solution) -> Iterator[str]:
    """Report each GPU package for which no table, name, dependency or binary tells the CUDA."""
    for name, contents in solution.contents(problem).items():
        version = solution.resolution.versions[name]
        needs = {it.name for extra, it in declared(contents, problem.target.markers) if not extra}
        is_told = (
            name in PROJECTS or name in GPU_PARTS or named_major(name) or any(map(is_from_the_toolkit, needs))
        )
        is_asked_for = name in problem.requirements or "gpu" in name.split("-")
        says_gpu = contents.is_for_gpus or ("gpu" in name.split("-") and not contents.requires)
        is_shown = any(map(named_major, needs)) or build_of(name, version, contents).families
        if says_gpu and is_asked_for and not (is_told or is_shown):
            yield (
                f"imgbuild has no rule for {name} {version}, and its wheel does not tell its CUDA. "
                f"It gets CUDA {solution.pairing.minors[0]}; set `cuda` if its documents name another."
            )
