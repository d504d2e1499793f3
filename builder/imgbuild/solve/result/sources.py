"""Adds to a stack the packages that are built from source."""

from collections.abc import Iterator

from packaging.version import Version

from imgbuild.errors import Refused
from imgbuild.lock.model import Source, Stack, with_nested
from imgbuild.nvidia.gpus import runs_on
from imgbuild.solve.explain.unavailable import together
from imgbuild.solve.search.choice import Solution
from imgbuild.solve.search.newest import is_kept
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.sources.candidates import Candidate
from imgbuild.solve.sources.planning import Against, Planner


def with_sources(stack: Stack, problem: Problem, solution: Solution, planner: Planner) -> Stack:
    found, target = solution.resolution, problem.target
    built = {name: it for name, it in found.versions.items() if name not in (*stack.packages, "pip")}
    candidates = [*planner.files(built, found, target)[1], *_insisted_on(stack, problem)]
    if not candidates:
        return stack
    names = {candidate.source.name for candidate in candidates}
    stack = stack.model_copy(update={"wheels": tuple(it for it in stack.wheels if it.name not in names)})
    against, sources, faults = Against(stack, solution, target), [], []
    for candidate in sorted(candidates, key=lambda it: it.source.name):
        try:
            sources.append(planner.plan(candidate, target, against))
        except Refused as fault:
            users = (it for it in problem.packages if it.name in found.roots(candidate.source.name))
            origin = next((package.origin for package in users), problem.spec.origin("packages"))
            faults.append(Refused(f"{origin}: {fault.message}", fault.remedy))
    if faults:
        raise together(faults)

    needed = {name for it in candidates for name in it.recipe.runs_with if planner.base.apt}
    served = (gpu for gpu in stack.gpus if all(runs_on(it.gpus, gpu) for it in sources if it.gpus))
    changes = {
        "sources": tuple(sources),
        "system": tuple(sorted({*stack.system, *needed})),
        "gpus": tuple(served),
    }
    return planner.with_nvcc(against, sources).model_copy(update=changes)


def source_notices(problem: Problem, stack: Stack) -> Iterator[str]:
    """Report an entry of `source` that has no effect, and a compile that another release would spare."""
    spec, built = problem.spec, {source.name for source in with_nested(stack.sources)}
    for name in sorted(spec.source.keys() - built - (spec.parent.source.keys() if spec.parent else set())):
        why = "it is a wheel, with no source archive" if name in stack.packages else "nothing installs it"
        yield f"{spec.origin('source')}: `source` has no effect on {name}: {why}"
    for source in stack.sources:
        if source.compiler != "none" and not is_kept(problem, source.name, Version(source.version)):
            yield from _nearest_wheel(problem, source)


def _nearest_wheel(problem: Problem, source: Source) -> Iterator[str]:
    index, name, version = problem.index, source.name, Version(source.version)
    if source.kind == "index" and name not in problem.spec.source:
        newer = (it for it in index.versions(name, problem.target.machine) if it > version)
        if nearest := next((it for it in newer if index.best_file(name, it, problem.target)), None):
            lacks = f"{name} {version} has no wheel for Python {problem.target.python}"
            yield f"{lacks}, so it will be compiled. {name}=={nearest} has one."


def _insisted_on(stack: Stack, problem: Problem) -> Iterator[Candidate]:
    """Yield the releases that have a wheel, and that the spec says how to build all the same."""
    for wheel in stack.wheels:
        if wheel.name in problem.spec.source and (wheel.source, wheel.role) == ("index", "other"):
            version = Version(wheel.version)
            if version in problem.index.archives_of(wheel.name, problem.target):
                yield problem.index.archives.candidate(wheel.name, version, problem.target)
