"""Finds the CUDA and cuDNN that a spec's packages can share, and resolves on them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache

from packaging.version import Version

from imgbuild.check.nvidia import (
    CUDART,
    CUDNN,
    FAMILIES,
    USUAL_FAMILY,
    family_wheels,
    foreign_wheels,
    is_from_the_toolkit,
)
from imgbuild.errors import BadInput, Refused
from imgbuild.fetch.evidence import Contents
from imgbuild.fetch.indexes import index_for
from imgbuild.fetch.rules import PROJECTS, admits, is_framework
from imgbuild.lock import Base
from imgbuild.solve.adjusting import adjust, first_request, resolve_adjusted
from imgbuild.solve.pairings import allowed_minors, candidate_pairings, has_release, is_possible
from imgbuild.solve.problem import Pairing, Problem
from imgbuild.solve.target import minor_of, starts_with
from imgbuild.solve.toolkit import PACKAGE, Release
from imgbuild.solve.uv import Request, Resolution, Unsolvable, resolve
from imgbuild.spec.model import Package, Spec


@dataclass(frozen=True)
class Solution:
    pairing: Pairing
    release: Release
    request: Request
    resolution: Resolution

    def contents(self, problem: Problem) -> dict[str, Contents]:
        """Return what the wheels hold, apart from placeholders and NVIDIA's libraries."""
        placeholders = self.request.local.keys() - problem.local.keys()
        real = {name: it for name, it in self.resolution.versions.items() if name not in placeholders}
        return problem.evidence.of_resolution(real, problem.local, problem.target)

    @property
    def cudnn(self) -> Version | None:
        return self.resolution.versions.get(self.pairing.cudnn_wheel)


def search(problem: Problem) -> Solution:
    """Find a solution, or raise Unsolvable, with no text if the tables alone rule every pairing out."""
    pairings = candidate_pairings(problem)
    unconstrained = cache(lambda: resolve(problem.request(), problem.target, problem.index))
    if len(pairings) > 1:
        pairings.sort(key=lambda pairing: _distance(problem, pairing, unconstrained()))

    solutions, failures = [], []
    for pairing in pairings:
        try:
            solutions.append(_with_extras(problem, _on_family(problem, pairing), unconstrained))
        except Unsolvable as failure:
            failures.append(failure)
            continue
        if len(pairings) == 1 or not _downgrades(problem, solutions[-1], unconstrained()):
            break
    if not solutions:
        raise failures[0] if failures else Unsolvable("")
    if len(solutions) == 1:
        return solutions[0]
    return min(solutions, key=lambda solution: _downgrades(problem, solution, unconstrained()))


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
    versions = solution.resolution.versions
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
            raise Unsolvable(f"Only {name} {found.versions[name]} would fit, which has no extra [{extra}].")
    return solution


def _on_family(problem: Problem, pairing: Pairing) -> Solution:
    if len(pairing.minors) == 1:
        return _on_minor(problem, pairing, ())

    # uv starts from the usual release, so any other in its answer is one that a package asked for.
    runtime_wheel = CUDART.wheel_for(pairing.major)
    existing = [minor_of(it) for it in problem.versions(runtime_wheel) if problem.existed(runtime_wheel, it)]
    usual = min([Version(FAMILIES[pairing.major].usual), *existing[-1:]])
    kept = minor_of(problem.preferred_cuda) if problem.preferred_cuda else None
    start = next(minor for minor in (kept, usual, pairing.minors[-1]) if minor in pairing.minors)
    request = first_request(problem, pairing)
    release = _first_release(problem, start or usual)
    found = resolve_adjusted(
        problem, pairing, replace(request, preferred=_preferred(problem, release))
    ).resolution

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

    held = tuple(f"{name}=={found.versions[name]}" for name in problem.requirements if name in PROJECTS)
    failures = []
    # Frameworks that each suit the family may have no minor release in common, and then one must give way.
    for minor, constraints in [(minor, held) for minor in minors] + [
        (each, ()) for each in pairing.minors[::-1]
    ]:
        narrow = replace(pairing, minors=(minor,))
        try:
            if is_possible(problem, narrow):
                return _on_minor(problem, narrow, constraints)
        except Unsolvable as failure:
            failures.append(failure)
    raise failures[0] if failures else Unsolvable("")


def _on_minor(problem: Problem, pairing: Pairing, held: tuple[str, ...]) -> Solution:
    """Solve on one CUDA minor release.

    The packages go first and alone, so that their pins win and the toolkit release supplies the rest.
    """
    request = first_request(problem, pairing)
    request = replace(request, constraints=request.constraints + held)
    release = _first_release(problem, pairing.minors[0])
    found = resolve_adjusted(problem, pairing, replace(request, preferred=_preferred(problem, release)))
    if (closer := _closest_release(problem, release, found.resolution)) is not release:
        release = closer
        found = resolve_adjusted(problem, pairing, replace(request, preferred=_preferred(problem, release)))
    found = adjust(problem, pairing, found, release)
    return Solution(pairing, release, found.request, found.resolution)


def _first_release(problem: Problem, minor: Version) -> Release:
    typed = problem.spec.cuda
    named = [each for each in problem.toolkit.within(minor) if not typed or starts_with(each, typed)]
    kept = problem.preferred_cuda
    return problem.toolkit.release(kept if kept is not None and kept in named else named[-1])


def _closest_release(problem: Problem, current: Release, found: Resolution) -> Release:
    def agreement(release: Release) -> tuple[bool, int, bool]:
        named = found.versions.get(PACKAGE, Version("0")).release[:3] == release.version.release
        equal = sum(found.versions.get(name) == Version(pin) for name, pin in release.pins.items())
        return named, equal, release is current

    others = problem.toolkit.within(minor_of(current.version))
    return max(map(problem.toolkit.release, reversed(others)), key=agreement)


def _preferred(problem: Problem, release: Release) -> dict[str, str]:
    own = {**release.pins, PACKAGE: str(release.version)}
    for name in family_wheels(release.version.major) - set(own) if problem.spec.as_of else ():
        if existing := [version for version in problem.versions(name) if problem.existed(name, version)]:
            own[name] = str(existing[-1])
    kept = problem.preferred
    return {**own, **kept} if problem.preferred_cuda == release.version else {**kept, **own}


# Gives each named package the newest release that works with the rest, in the spec's order.
#
# uv stops at the first solution, which after a conflict may hold a named package back by years.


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


# Mistakes in a spec that show only beside its base or the index.


PYTHONS = ("3.10", "3.11", "3.12", "3.13")
_USUAL_PYTHON = "3.11"


def choose_python(spec: Spec, base: Base) -> str:
    if spec.python is None:
        return base.python if base.python in PYTHONS else _USUAL_PYTHON
    if spec.python not in PYTHONS:
        raise BadInput(
            f"{spec.origin('python')}: Python {spec.python} is not supported", f"Choose {', '.join(PYTHONS)}."
        )
    return spec.python


def check_spec(problem: Problem) -> None:
    spec = problem.spec
    if spec.cuda and not allowed_minors(problem):
        raise _unknown(spec, "cuda", "CUDA", spec.cuda, problem.toolkit.versions)
    if spec.cudnn and spec.cudnn != "none":
        wheels = (CUDNN.wheel_for(major) for major in FAMILIES)
        versions = sorted({version for name in wheels for version in problem.index.versions(name, "x86_64")})
        if not any(starts_with(version, spec.cudnn) for version in versions):
            raise _unknown(spec, "cudnn", "cuDNN", spec.cudnn, versions)


def check_local_wheels(problem: Problem) -> None:
    target = problem.target
    for package in problem.packages:
        if package.wheel and target.preference(package.wheel.name) is None:
            raise Refused(
                f"{package.origin}: {package.wheel.name} does not install on Python {target.python}, "
                f"{target.platform} and glibc {target.glibc}",
                "Build the wheel for those, or change `python`, `platforms` or `base`.",
            )


def check_origins(problem: Problem, found: Resolution | None = None) -> None:
    """Refuse what a closed file needs, itself or in a resolution, and only the default index could supply."""
    listings, named = problem.index.listings, problem.packages
    placed = {package.name for package in named if package.wheel or package.address}
    lacking: dict[str, Package] = {}
    for name in (found.versions if found else problem.requirements) if listings.closed_files else ():
        if name in placed or is_from_the_toolkit(name) or index_for(name, problem.spec.indexes):
            continue
        # imgbuild adds parts of frameworks itself, such as JAX's plug-in.
        roots = found.roots(name) if found and not is_framework(name) else {name}
        users = [package for package in named if package.name in roots]
        is_closed = [package.closed_file in listings.closed_files for package in users]
        if users and (all if found else any)(is_closed) and not listings.is_exclusive(name):
            lacking[name] = users[is_closed.index(True)]
    if lacking:
        lines = (
            f"{user.origin}: the indexes and folders that {user.closed_file} names have no {name}"
            + ("" if user.name == name else f", which {user.name} needs")
            for name, user in lacking.items()
        )
        raise Refused(
            "\n".join(lines),
            "That file leaves the default index out. If the package is private, put it there, and check "
            "your login. If it is public, name the public index in the file too, or move the package to "
            "`packages` in the spec.",
        )


def check_removals(problem: Problem, locked: Collection[str]) -> None:
    """Refuse an override that removes what the stack needs, or what its own file of YAML asks for."""
    for name, override in problem.target.removed(problem.spec).items():
        own = (it for it in problem.applicable(problem.spec.packages) if it.origin.file == problem.spec.path)
        if name in locked or any(package.name == name for package in own):
            raise Refused(
                f"{override.origin}: no override of {name} applies on {problem.target.platform}, which "
                f"removes it, but {'the GPU stack' if name in locked else '`packages`'} needs it",
                f"Remove the override, or add one for this case: a plain `{name}` allows any release.",
            )


def _unknown(spec: Spec, key: str, title: str, typed: str, versions: list[Version]) -> BadInput:
    wanted = Version(typed)
    below = [version for version in versions if version < wanted][-1:]
    above = [version for version in versions if version > wanted][:1]
    depth = max(2, len(wanted.release))
    nearest = dict.fromkeys(".".join(map(str, version.release[:depth])) for version in below + above)
    return BadInput(
        f"{spec.origin(key)}: there is no {title} {typed} among NVIDIA's wheels",
        f"The nearest: {' and '.join(nearest)}." if nearest else "Check that your index serves nvidia-*.",
    )
