"""From a spec to a lock, for every platform. This writes nothing."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier
from packaging.version import Version

from imgbuild.check.nvidia import CUDART, CUDNN, FAMILIES, LIBRARIES, is_from_the_toolkit
from imgbuild.errors import BadInput, Refused, SurroundingsError
from imgbuild.fetch.digest import spec_digest
from imgbuild.fetch.evidence import Contents
from imgbuild.fetch.indexes import index_for
from imgbuild.fetch.pytorch_index import with_default_builds
from imgbuild.fetch.rules import PROJECTS, admits, is_framework
from imgbuild.host import progress
from imgbuild.host.tasks import check_stopped
from imgbuild.lock import FORMAT, Base, Lock, Stack
from imgbuild.solve.archives import Buildable
from imgbuild.solve.bundled import bundle_notices, lacks_wheels
from imgbuild.solve.conda import CondaSolver
from imgbuild.solve.edits import Edits
from imgbuild.solve.held_back import HeldBack, far_behind, lacking_nvcc, unchecked_wheels, why_held_back
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.inherited import with_stand_ins
from imgbuild.solve.pairings import allowed_minors
from imgbuild.solve.pins import Hints, Start, kept_pins
from imgbuild.solve.places import Placing
from imgbuild.solve.planning import Describe, Planner
from imgbuild.solve.problem import Problem, WheelReader
from imgbuild.solve.projects import check_project_locks, project_notices
from imgbuild.solve.refusals import every_refusal, listed, together
from imgbuild.solve.run_time import InArchive, run_time_needs
from imgbuild.solve.search import PYTHONS, Solution, search_with_sources
from imgbuild.solve.stack import make_stack, source_notices, with_listed_hashes, with_sources
from imgbuild.solve.suggestions import suggest
from imgbuild.solve.target import ENDED_PYTHONS, Target, pinned_version, starts_with
from imgbuild.solve.toolkit import PACKAGE, Toolkit
from imgbuild.solve.uv import Failure, Resolution, Unsolvable
from imgbuild.spec.model import Package, Spec

_USUAL_PYTHON = "3.11"
_LIBRARY_PIN = rf"(?:{'|'.join(it.wheel for it in LIBRARIES if it.default)})(?:-cu\d+)?==([\d.]+)"


class Solved(NamedTuple):
    lock: Lock
    holds: tuple[HeldBack, ...]
    """What holds back each package that is named for an upgrade."""
    notices: tuple[str, ...]
    contents: tuple[Contents, ...]
    """Of the last platform's wheels."""


class Solver:
    """Solves one spec, and changes to it. What it reads of indexes and sources, it reads once."""

    def __init__(
        self,
        spec: Spec,
        base: Base,
        start: Start,
        index: PackageIndex,
        folder: Path,
        describe: Describe,
        in_archive: InArchive,
    ) -> None:
        self.index, self._spec, self._base, self._start = index, spec, base, start
        self._folder, self._describe, self._in_archive = folder, describe, in_archive
        kept = kept_pins(start, spec.platforms[0]).pins
        runtimes = (library.wheel_for(major) for library in (CUDNN, CUDART) for major in FAMILIES)
        progress.doing("reading the index")
        index.prefetch([PACKAGE, *PROJECTS, *runtimes, *(it for it in _unpinned(spec) if it not in kept)])
        self._toolkit, self._reader = Toolkit(index), WheelReader(index)
        self._conda = CondaSolver(folder)
        self._planners: dict[tuple[object, ...], tuple[Planner, Placing]] = {}
        self._archives: dict[Target, frozenset[str]] = {}
        """The packages that the spec as it is written needs from source. Finding each takes a resolution."""

    def solve(self, *, explain: bool) -> Solved:
        """Lock the spec. Without `explain`, Unsolvable takes the place of a refusal, which takes longer."""
        spec = self._spec
        if not _is_too_old(spec):
            return self._solve(explain)
        cause, origin = f"Python {spec.python} is not supported", spec.origin("python")
        try:
            self._solve(explain)
        except Refused as error:
            cause += f", and with {PYTHONS[0]} there is more to change\n{error.message}"
            raise BadInput(cause, error.remedy, origin=origin) from None
        raise BadInput(cause, f"This resolves:\n  python: {PYTHONS[0]}", origin=origin)

    def _solve(self, explain: bool) -> Solved:
        spec, stacks = with_default_builds(self._spec), {}
        holds: list[HeldBack] = []
        notices: list[str] = []
        for problem, solution, stack, of_conda in self._platforms(spec, self._start, None, explain):
            platform = problem.target.platform
            with run_time_needs(problem, solution.resolution, stack) as needs:
                stacks[platform] = needs.added(self._base, self._in_archive)
                notices += needs.notices()
            _report_overridden_pins(spec, problem, stack)
            for name, override in problem.target.removed(spec).items():
                progress.say(
                    f"{override.origin}: no override of {name} applies on {platform}, so it is left out."
                )
            notices += [*far_behind(problem, solution), *unchecked_wheels(problem, solution)]
            notices += [*source_notices(problem, stack), *project_notices(spec, stack.python)]
            notices += [
                *bundle_notices(problem, solution.resolution),
                *lacking_nvcc(problem, solution),
                *of_conda,
            ]
            holds += why_held_back(replace(problem, spec=spec), solution, self._start.upgrade)
        lock = self._lock(self._spec, self._start, stacks)
        contents = tuple(problem.contents(solution.resolution).values())
        return Solved(lock, tuple(dict.fromkeys(holds)), tuple(dict.fromkeys(notices)), contents)

    def try_change(self, edits: Edits, previous: Lock | None = None) -> Lock | Failure:
        """Lock the changed spec, for every platform. It keeps the pins of `previous` where it can.

        With no `previous` the lock serves only a message, and lacks what the packages need of the OS.
        """
        check_stopped()
        spec, start = edits.applied_to(self._spec), replace(self._start, hints=Hints())
        if previous:
            start = Start(previous, start.parent, follow_parent=False)
        try:
            stacks = {}
            for problem, solution, stack, _ in self._platforms(
                with_default_builds(spec), start, edits, False
            ):
                with run_time_needs(problem, solution.resolution, stack) as needs:
                    stacks[problem.target.platform] = (
                        needs.added(self._base, self._in_archive) if previous else stack
                    )
            return self._lock(spec, start, stacks)
        except Unsolvable as error:
            return error.failure
        except (Refused, BadInput) as error:  # Such as a library that another CUDA lacks.
            return Failure(error.message)

    def _offered(self, edits: Edits) -> Lock | Failure:
        """Try a change for a message, apart from the packages that have a message of their own."""
        faulty = [package.name for package in self._planning(self._spec)[1].faults]
        try:
            return self.try_change(replace(edits, without=(*edits.without, *faulty)))
        except SurroundingsError as error:  # Another Python may be out of reach, and the message stands.
            return Failure(error.message)

    def _platforms(
        self, spec: Spec, start: Start, trial: Edits | None, explain: bool
    ) -> Iterator[tuple[Problem, Solution, Stack, list[str]]]:
        """Solve each in turn. The last of what is yielded are the notices about conda's packages."""
        (planner, placing), first = self._planning(spec), None
        for platform in spec.all_platforms:
            kept = kept_pins(start, platform)
            if first and not kept.pins:
                kept = replace(kept, pins=first.packages, cuda=Version(first.cuda))
            planner.kept = kept
            target = Target(platform, Version(self._base.glibc), _choose_python(spec, self._base))
            problem = Problem(
                with_stand_ins(spec, platform, self.index, self._folder),
                target,
                self.index,
                planner.resolver,
                self._toolkit,
                self._reader,
                self._preferred(kept.pins, trial),
                kept.cuda,
                archives=kept.archives | self._archives.get(target, frozenset()),
                hints=start.hints,
                trial=trial,
                try_change=(lambda _: Failure()) if trial else self._offered,
            )
            problem = _with_pins_as_preferences(problem)
            _check_spec(problem)
            check_project_locks(spec, problem.target)
            _check_origins(problem)
            placing.fetch(problem.packages)
            problem, solution, conda = self._conda.search(
                problem, kept.conda, partial(self._search, placing), explain
            )
            _check_origins(problem, solution.resolution)
            if trial and trial.keys.get("python"):
                _check_ceilings(planner, target)
            progress.doing("choosing the files")
            stack = conda.added_to(make_stack(problem, solution, planner))
            stack = with_listed_hashes(with_sources(stack, problem, solution, planner), problem)
            _check_removals(problem, stack.packages)
            first = first or stack
            yield problem, solution, stack, conda.notices

    def _search(self, placing: Placing, problem: Problem, explain: bool) -> tuple[Problem, Solution]:
        named = problem.packages
        problem = placing.placed(problem)
        _check_local_wheels(problem)
        problem, solution = search_with_sources(problem)
        if not problem.trial:
            self._archives[problem.target] = problem.archives
        faults = [fault for package, fault in placing.faults.items() if package in named]
        # That nothing else has a package which could not be fetched is no second fault.
        lost = {package.name for package in placing.faults if package in named}
        if isinstance(solution, Unsolvable) and not (explain and lost & solution.failure.names):
            raise together([*faults, *every_refusal(problem, solution)]) if explain else solution
        if faults or isinstance(solution, Unsolvable):
            raise together(faults)
        return problem, solution

    def _planning(self, spec: Spec) -> tuple[Planner, Placing]:
        """Return what reads and plans the sources, whose builds depend on the Python and the GPUs."""
        python = _choose_python(spec, self._base)
        if (key := (python, spec.gpus)) not in self._planners:
            folder = self._folder / str(len(self._planners))
            folder.mkdir()
            planner = Planner(self.index.for_change(spec), self._base, python, folder, self._describe)
            self._planners[key] = planner, Placing(planner, folder)
        return self._planners[key]

    def _preferred(self, kept: Mapping[str, str], trial: Edits | None) -> dict[str, str]:
        """Add the pins that a change takes away, so that only what has to move does."""
        freed = [it for it in self._spec.packages if trial and it.name in trial.ranges]
        freed += self._spec.constraints if trial else ()
        pins = {it.name: str(pin) for it in freed if (pin := pinned_version(Requirement(it.requirement)))}
        return {name: it for name, it in {**kept, **pins}.items() if not trial or name != trial.raising}

    def _lock(self, spec: Spec, start: Start, stacks: dict[str, Stack]) -> Lock:
        lock = Lock(format=FORMAT, spec_digest=spec_digest(spec), base=self._base, platforms=stacks)
        return start.finished(spec, lock)


def _unpinned(spec: Spec) -> list[str]:
    listed = (package for package in spec.packages if not package.address)
    return [package.name for package in listed if not pinned_version(Requirement(package.requirement))]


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
    # A project's lock may need setuptools only on other Pythons, and torch here imports it all the same.
    listed = {
        it.name: pinned_version(Requirement(it.requirement)) for it in spec.packages if not it.is_direct
    }
    preferred = {
        name: str(pin) for name, pin in listed.items() if pin and name not in problem.pins
    } | preferred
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


def _is_too_old(spec: Spec) -> bool:
    return spec.python is not None and Version(spec.python) < Version(PYTHONS[0])


def _choose_python(spec: Spec, base: Base) -> str:
    if _is_too_old(spec):
        return PYTHONS[0]  # To find what to offer.
    if spec.python is None:
        return base.python if base.python in PYTHONS and base.python not in ENDED_PYTHONS else _USUAL_PYTHON
    if spec.python not in PYTHONS:
        raise BadInput(
            f"Python {spec.python} is not supported",
            f"Choose {', '.join(PYTHONS)}.",
            origin=spec.origin("python"),
        )
    return spec.python


def _check_spec(problem: Problem) -> None:
    spec = problem.spec
    # An old torch may have these inside it, which only resolving can tell.
    if spec.cuda and not allowed_minors(problem) and not (spec.packages and lacks_wheels(spec.cuda)):
        raise _unknown(problem, "cuda", "CUDA", spec.cuda, problem.toolkit.versions)
    if spec.cudnn and spec.cudnn != "none" and not (spec.packages and Version(spec.cudnn) < Version("8.5")):
        wheels = (CUDNN.wheel_for(major) for major in FAMILIES)
        versions = sorted({version for name in wheels for version in problem.index.versions(name, "x86_64")})
        if not any(starts_with(version, spec.cudnn) for version in versions):
            raise _unknown(problem, "cudnn", "cuDNN", spec.cudnn, versions)


def _check_ceilings(planner: Planner, target: Target) -> None:
    """Offer no Python that a project which the spec names by its place rules out. uv ignores ceilings."""
    for name, (file, _) in planner.places.items():
        wanted = file.metadata.python if isinstance(file, Buildable) and file.metadata else ""
        with suppress(InvalidSpecifier):
            if wanted and not any(admits(wanted, Version(f"{target.python}.{it}")) for it in (0, 99)):
                raise Unsolvable(Failure(f"{name} needs Python {wanted}."))


def _check_local_wheels(problem: Problem) -> None:
    target = problem.target
    for package in problem.packages:
        if package.wheel and not target.best_wheel([package.wheel.name]):
            raise Refused(
                f"{package.wheel.name} does not install on Python {target.python}, "
                f"{target.platform} and glibc {target.glibc}",
                "Build the wheel for those, or change `python`, `platforms` or `base`.",
                origin=package.origin,
            )


def _check_origins(problem: Problem, found: Resolution | None = None) -> None:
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


def _check_removals(problem: Problem, locked: Collection[str]) -> None:
    """Refuse an override that removes what the stack needs, or what its own file of YAML asks for."""
    for name, override in problem.target.removed(problem.spec).items():
        own = (
            it
            for it in problem.target.applicable(problem.spec.packages)
            if it.origin.file == problem.spec.path
        )
        if name in locked or any(package.name == name for package in own):
            raise Refused(
                f"no override of {name} applies on {problem.target.platform}, which "
                f"removes it, but {'the GPU stack' if name in locked else '`packages`'} needs it",
                f"Remove the override, or add one for this case: a plain `{name}` allows any release.",
                origin=override.origin,
            )


def _unknown(problem: Problem, key: str, title: str, typed: str, versions: list[Version]) -> BadInput:
    wanted = Version(typed)
    below = [version for version in versions if version < wanted][-1:]
    above = [version for version in versions if version > wanted][:1]
    depth = max(2, len(wanted.release))
    nearest = dict.fromkeys(".".join(map(str, version.release[:depth])) for version in below + above)
    if not nearest:
        remedy = "Check that your index serves nvidia-*."
    elif usable := [it for it in nearest if isinstance(problem.try_change(Edits(keys={key: it})), Lock)]:
        remedy = f"The nearest: {' and '.join(usable)}."
    else:
        remedy = "\n".join(listed(suggest(problem, [], False))) or "Remove or change this line."
    message = f"there is no {title} {typed} among NVIDIA's wheels"
    return BadInput(message, remedy, origin=problem.spec.origin(key))
