"""What a user should hear about a lock that resolved, such as why a package is not at its newest release."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.check.nvidia import families_with, identify, named_major
from imgbuild.fetch.evidence import declared
from imgbuild.fetch.rules import PROJECTS, admits
from imgbuild.host import progress
from imgbuild.solve.causes import find_cause, needs
from imgbuild.solve.edits import Edits
from imgbuild.solve.needs import nvcc_users
from imgbuild.solve.pairings import cudnn_mismatches
from imgbuild.solve.pins import Upgrade, wheels_named
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import Solution, free_names, is_a_year_older, is_kept
from imgbuild.solve.target import starts_with
from imgbuild.solve.uv import Failure, Resolution

_MOST_WORK = 300
"""For the reasons in all of a lock's notices, as `PackageIndex.work` counts it."""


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
    """Report on each package that was named for an upgrade."""
    if upgrade.names("cuda"):
        release, typed = solution.release.version, problem.spec.cuda
        newest = problem.toolkit.versions[-1]
        by = _key(problem, "cuda") if typed else "its packages, or the lock (`--upgrade` frees it)"
        yield HeldBack("CUDA", str(release), str(newest), (by,) if newest > release else ())
    names = {name for word in upgrade.packages for name in wheels_named(word)}
    for name in sorted(names & set(solution.versions) - set(solution.resolution.request.local)):
        version = solution.versions[name]
        newer = [each for each in problem.index.releases(name) if each > version and not each.is_prerelease]
        by_all, outcome = _why_not(problem, solution, name, newer[0]) if newer else ((), [])
        by_all += tuple(f"what {newer[0]} needs: {line}" for line in outcome[:1])
        yield HeldBack(name, str(version), str(max([version, *newer])), by_all)


def far_behind(problem: Problem, solution: Solution) -> Iterator[str]:
    """Report each named package that is over a year older than the newest release that its line admits."""
    first_work = problem.index.work
    for name in free_names(problem, solution):
        if name in PROJECTS and PROJECTS[name].follows in problem.requirements:
            continue  # As torchvision does with torch, it only keeps step.
        version, wanted = solution.versions[name], problem.requirements[name].specifier
        releases = (it for it in problem.index.releases(name) if not it.is_prerelease and it in wanted)
        newest = max((it for it in releases if problem.existed(name, it)), default=version)
        if is_a_year_older(problem, name, version, newest) and problem.hints.versions.get(name) != str(
            version
        ):
            origin = next(package.origin for package in problem.packages if package.name == name)
            day = problem.index.releases(name)[version]
            may_try = problem.index.work - first_work < _MOST_WORK
            by, outcome = _why_not(problem, solution, name, newest, may_try)
            why = "\n".join(outcome) or f"it is held by {'; '.join(by)}"
            yield f"{origin}: {name} {version} ({day}) is more than a year behind {newest}: {why}"


def _why_not(
    problem: Problem, solution: Solution, name: str, newer: Version, may_try: bool = True
) -> tuple[tuple[str, ...], list[str]]:
    """Return what rules a newer release out by itself, or else lines on what insisting on it leads to."""
    if by := tuple(dict.fromkeys(_obstacles(problem, solution, name, newer))):
        return by, []
    if not may_try:
        return (), [f"`imgbuild lock --upgrade-package {name}` takes a newer one, or says what holds it"]
    progress.doing(f"finding out what holds {name} back")
    is_named = name in problem.requirements
    edits = Edits({name: f"=={newer}"}) if is_named else Edits(constraints=[f"{name}=={newer}"])
    lock, versions = problem.try_change(edits), solution.versions
    if isinstance(lock, Failure):
        cause = find_cause(replace(problem, spec=edits.applied_to(problem.spec)), lock)
        return (), [f"with that, {cause.heading}", *cause.lines()]
    if is_kept(problem, name, versions[name]):
        return (), [f"the lock keeps it until you run `imgbuild lock --upgrade-package {name}`"]
    other = lock.platforms[problem.target.platform].packages
    moved = (
        it for it in problem.requirements if it != name and other.get(it) not in (None, str(versions.get(it)))
    )
    listed = " and ".join(f"{it} {other[it]}" for it in moved)
    return (), [f"that would take {listed or 'other releases of its dependencies'}"]


def _key(problem: Problem, key: str) -> str:
    return f"{problem.spec.origin(key)} ({problem.spec.setting(key)})"


def _obstacles(problem: Problem, solution: Solution, name: str, newer: Version) -> Iterator[str]:
    """Yield each line of the spec, rule and other package that does not admit the release."""
    spec, found = problem.spec, solution.resolution
    for package in (*problem.packages, *problem.constraints, *problem.overrides):
        if package.name == name and not admits(str(Requirement(package.requirement).specifier), newer):
            yield f"{package.origin} ({package.requirement})"
    if not problem.existed(name, newer) and name not in problem.pins:
        yield _key(problem, "as_of")

    is_cudnn = name == solution.pairing.cudnn_wheel
    if is_cudnn:
        if spec.cudnn and not starts_with(newer, spec.cudnn):
            yield _key(problem, "cudnn")
        yield from (_key(problem, mismatch.key) for mismatch in cudnn_mismatches(problem, newer))
    elif name in solution.release.pins and name not in problem.requirements:
        yield _key(problem, "cuda") if spec.cuda else f"CUDA {solution.release.version}"

    pairing = replace(solution.pairing, cudnns=(solution.cudnn,) if solution.cudnn else ())
    rules = problem.rules(name, newer)
    in_step = not solution.cudnn or all(admits(rule.best_with_cudnn, solution.cudnn) for rule in rules)
    if not in_step:
        yield f"cuDNN {solution.cudnn}, with which it keeps in step"
    if not all(map(pairing.suits, rules)):
        keys = " and ".join(_key(problem, key) for key in ("cuda", "cudnn") if getattr(spec, key))
        yield f"{keys or 'the CUDA and cuDNN of the other packages'}, as {newer} {needs(rules)}"
    for mismatch in problem.mismatches(name, newer):
        yield f"{spec.origin(mismatch.key)} ({mismatch.key}), as {newer} {mismatch.text}"

    declared_by = problem.declared_ranges(found, name)
    for other, version in found.versions.items():
        ranges = [rule.cudnn for rule in problem.rules(other, version)] if is_cudnn else []
        for rule in PROJECTS[other].matching(version) if other in PROJECTS else ():
            ranges += [str(need.specifier) for need in map(Requirement, rule.requires) if need.name == name]
        ranges += [specifier for user, specifier in declared_by if user == other]
        if not all(admits(each, newer) for each in ranges):
            yield f"{other} {version}"

    yield from _own_needs(problem, found, name, newer)


def _own_needs(problem: Problem, found: Resolution, name: str, newer: Version) -> Iterator[str]:
    """Yield what a release needs, of Python and of the packages that are pinned."""
    target, files = problem.target, problem.index.wheels(name, newer)
    if files and not any(target.meets(file.requires_python) for file in files):
        yield f"Python {target.python}, as {newer} needs Python {files[0].requires_python}"
    rules = PROJECTS[name].matching(newer) if name in PROJECTS else []
    wanted = [Requirement(text) for rule in rules for text in rule.requires]
    for contents in problem.reader.of_releases(name, [newer], target).values():
        wanted += [need for extra, need in declared(contents, target.markers) if not extra]
    for need in wanted:
        version = found.versions.get(need.name) if need.name not in problem.overridden else None
        is_fixed = need.name in problem.pins or problem.hints.versions.get(need.name) == str(version)
        if version and is_fixed and not admits(str(need.specifier), version):
            yield f"{need.name} {version}, as {newer} needs {need.name}{need.specifier}"


def unchecked_wheels(problem: Problem, solution: Solution) -> Iterator[str]:
    """Report each package that may need another CUDA than it gets.

    A wheel whose binaries name none of NVIDIA's libraries suits any.
    """
    cuda = solution.pairing.minors[0]
    for name, contents in problem.contents(solution.resolution).items():
        version, project, says_gpu = solution.versions[name], PROJECTS.get(name), "gpu" in name.split("-")
        if project and project.framework and not project.knows(version):
            yield (
                f"{name} {version} is newer than imgbuild's tables know (up to {project.newest}); "
                "what it needs is checked in its binaries when the image is built"
            )
        if project or named_major(name) or not (says_gpu or name in problem.direct):
            continue
        opened = sorted(
            filter(identify, {it for each in contents.binaries for it in contents.outside(each.opens)})
        )
        if says_gpu and not (contents.requires or contents.libraries or contents.modules):
            yield (
                f"the wheel of {name} {version} does not tell its CUDA. "
                f"It gets CUDA {cuda}; set `cuda` if its documents name another."
            )
        elif opened and not any(cuda.major in families_with(it) for it in opened):
            yield (
                f"{name} {version} may open {opened[0]} when it is used, which CUDA {cuda} does not have. "
                "To use it on a GPU, set `cuda` to the one that its documents name."
            )


def lacking_nvcc(problem: Problem, solution: Solution) -> Iterator[str]:
    if not solution.pairing.has_nvcc and (users := nvcc_users(problem.contents(solution.resolution))):
        yield f"{users[0]} compiles with nvcc, and there is none for this CUDA {solution.pairing.minors[0]}"
