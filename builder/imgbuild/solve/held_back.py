"""After an upgrade, what keeps a package from its newest release."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import is_from_the_toolkit, named_major
from imgbuild.errors import BadInput
from imgbuild.fetch.evidence import build_of, declared
from imgbuild.fetch.rules import GPU_PARTS, PROJECTS, admits
from imgbuild.solve.causes import needs
from imgbuild.solve.pairings import cudnn_mismatches
from imgbuild.solve.pins import Upgrade, wheels_named
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import (
    Solution,
    free_names,
    is_a_year_older,
    is_kept,
    keeps_step_with_cudnn,
    search,
)
from imgbuild.solve.suggestions import cause_lines, find_cause
from imgbuild.solve.target import starts_with
from imgbuild.solve.uv import Request, Unsolvable, resolve


@dataclass(frozen=True)
class HeldBack:
    name: str
    version: str
    newest: str
    by: tuple[str, ...]

    def __str__(self) -> str:
        if not self.by:
            return f"  {self.name} {self.version} is the newest"
        return f"  {self.name} {self.version} (the newest is {self.newest}) is held by {'; '.join(self.by)}"


def why_held_back(problem: Problem, solution: Solution, upgrade: Upgrade) -> Iterator[HeldBack]:
    if upgrade.names("cuda"):
        release, typed = solution.release.version, problem.spec.cuda
        newest = problem.toolkit.versions[-1]
        by = _key(problem, "cuda") if typed else "its packages, or the lock (`--upgrade` frees it)"
        yield HeldBack("CUDA", str(release), str(newest), (by,) if newest > release else ())
    names = {name for word in upgrade.packages for name in wheels_named(word)}
    for name in sorted(names & set(solution.resolution.versions) - set(solution.request.local)):
        version = solution.resolution.versions[name]
        newer = [each for each in problem.index.releases(name) if each > version and not each.is_prerelease]
        by_all = tuple(dict.fromkeys(_causes(problem, solution, name, newer))) if newer else ()
        if newer and not by_all:
            by_all = (_uv_reason(problem, solution, name),)
        yield HeldBack(name, str(version), str(max([version, *newer])), by_all)


def _key(problem: Problem, key: str) -> str:
    return f"{problem.spec.origin(key)} ({problem.spec.setting(key)})"


def _causes(problem: Problem, solution: Solution, name: str, newer: list[Version]) -> Iterator[str]:
    """Yield whatever rules out the next release."""
    spec, found, following = problem.spec, solution.resolution, newer[0]
    for package in problem.packages:
        if package.name == name and not admits(str(Requirement(package.requirement).specifier), following):
            yield f"{package.origin} ({package.requirement})"

    for package in problem.applicable((*spec.constraints, *spec.overrides)):
        if package.name == name and not admits(str(Requirement(package.requirement).specifier), following):
            yield f"{package.origin} ({package.requirement})"
    if not problem.existed(name, following) and name not in problem.pins:
        yield _key(problem, "as_of")

    is_cudnn = name == solution.pairing.cudnn_wheel
    if is_cudnn:
        if spec.cudnn and not starts_with(following, spec.cudnn):
            yield _key(problem, "cudnn")
        yield from (_key(problem, mismatch.key) for mismatch in cudnn_mismatches(problem, following))
    elif name in solution.release.pins and name not in problem.requirements:
        yield _key(problem, "cuda") if spec.cuda else f"CUDA {solution.release.version}"

    pairing = replace(solution.pairing, cudnns=(solution.cudnn,) if solution.cudnn else ())
    rules = problem.rules(name, following)
    in_step = not solution.cudnn or all(admits(rule.best_with_cudnn, solution.cudnn) for rule in rules)
    if not in_step:
        yield f"cuDNN {solution.cudnn}, with which it keeps in step"
    if not all(map(pairing.suits, rules)):
        keys = " and ".join(_key(problem, key) for key in ("cuda", "cudnn") if getattr(spec, key))
        yield f"{keys or 'the CUDA and cuDNN of the other packages'}, as {following} {needs(rules)}"
    for mismatch in problem.mismatches(name, following):
        yield f"{spec.origin(mismatch.key)} ({mismatch.key}), as {following} {mismatch.text}"

    for other, version in found.versions.items():
        ranges = [rule.cudnn for rule in problem.rules(other, version)] if is_cudnn else []
        for rule in PROJECTS[other].matching(version) if other in PROJECTS else ():
            ranges += [str(need.specifier) for need in map(Requirement, rule.requires) if need.name == name]
        ruled_out = not all(admits(each, following) for each in ranges)
        if ruled_out or (
            other in found.needed_by[name] and _declares_a_limit(problem, solution, other, name)
        ):
            yield f"{other} {version}"


def _declares_a_limit(problem: Problem, solution: Solution, user: str, name: str) -> bool:
    versions = solution.resolution.versions
    own = [text for text in solution.request.requirements if Requirement(text).name == user]
    local = {user: solution.request.local[user]} if user in solution.request.local else {}
    alone = Request(
        (*own, f"{user}=={versions[user]}"), (), local, solution.resolution.pins, archives=problem.archives
    )
    try:
        resolve(replace(alone, constraints=(f"{name}>{versions[name]}",)), problem.target, problem.index)
    except Unsolvable:
        # It is this package's doing only if the newer release can be had without it.
        return _resolves(problem, Request((f"{name}>{versions[name]}",)))
    return False


def _resolves(problem: Problem, request: Request) -> bool:
    try:
        resolve(request, problem.target, problem.index)
    except Unsolvable:
        return False
    return True


def _uv_reason(problem: Problem, solution: Solution, name: str) -> str:
    newer = f"{name}>{solution.resolution.versions[name]}"
    if all(each <= solution.resolution.versions[name] for each in problem.versions(name)):
        return f"the index: no newer release has a wheel for {problem.target.platform}"
    if not _resolves(problem, Request((newer,))):
        return f"Python {problem.target.python} or glibc {problem.target.glibc}: nothing newer installs"
    return "what its newer releases need in turn; upgrade those packages with it, or use --upgrade"


# What a user should hear about a lock that resolved.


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
