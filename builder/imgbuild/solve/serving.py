"""Holds a resolution to the spec's GPUs, where a wheel's compiler or its own kernels decide."""

from collections.abc import Iterator

from packaging.version import Version

from imgbuild.check.frameworks import compiler_release, compilers_behind
from imgbuild.check.gpus import can_target, gpu_number, runs_on
from imgbuild.solve.problem import Adjustment, Problem
from imgbuild.solve.target import version_range
from imgbuild.solve.uv import Failure, Request, Resolution

_MB = 1 << 20
_ALWAYS_READ, _READ_FOR_GPUS = 32 * _MB, 512 * _MB
_MOST_RELEASES = 6


def wheels_code(problem: Problem, found: Resolution) -> dict[str, tuple[str, ...]]:
    """Read the kernels of the named wheels that no rule describes. Only `gpus` is worth a large download.

    A mere dependency's kernels may be an option for one GPU, and a wheel with sources can compile more.
    """
    files, limit = problem.files(found), _READ_FOR_GPUS if problem.gpus else _ALWAYS_READ
    code = {
        name: problem.reader.code(files[name])
        for name, contents in problem.contents(found).items()
        if name in problem.direct and (contents.links_torch or contents.binaries or contents.is_for_gpus)
        if not (problem.has_rules(name) and not found.versions[name].local) and not contents.has_cuda_sources
        if (files[name].size or 0) <= limit
    }
    return {name: it for name, it in code.items() if it}


def unserved_gpus(problem: Problem, request: Request, found: Resolution) -> Iterator[Adjustment]:
    for gpu, title in problem.gpus.items():
        for name, cuda in compilers_behind(found.pins, gpu_number(gpu)).items():
            text = f"{name} {found.versions[name]} compiles with CUDA {cuda}, which does not know {title}."
            option = request.constrained(name + _knowing(problem, found, name, gpu))
            yield Adjustment([] if name in problem.pins else [option], Failure(text, frozenset([name])))
    for name, code in wheels_code(problem, found).items() if problem.gpus else ():
        for gpu, title in problem.gpus.items():
            if not runs_on(code, gpu):
                version = found.versions[name]
                text = f"{name} {version} has no code for {title}, only for {', '.join(code)}."
                yield Adjustment(_others(problem, request, name, version), Failure(text, frozenset([name])))


def _knowing(problem: Problem, found: Resolution, name: str, gpu: str) -> str:
    """Return the range of a package's releases whose compiler knows a GPU."""
    versions = problem.versions(name)
    releases = {it: compiler_release(name, str(it), found.versions) for it in versions}
    able = [it for it, cuda in releases.items() if cuda and can_target(cuda, gpu_number(gpu))]
    newer = [it for it, cuda in releases.items() if not cuda and it > found.versions[name]]
    return version_range([*able, *newer], versions) or "<0"


def _others(problem: Problem, request: Request, name: str, version: Version) -> list[Request]:
    """Try the next few releases, one by one. A much older one would only lack evidence."""
    tried = sum(it.startswith(f"{name}!=") for it in request.constraints)
    is_fixed = name in problem.pins or name in problem.local or tried >= _MOST_RELEASES
    return [] if is_fixed else [request.constrained(f"{name}!={version}")]
