"""The smallest changes to a refused spec that make it resolve. Each one is found by resolving it."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from imgbuild.errors import BadInput
from imgbuild.solve import cuda
from imgbuild.solve.frameworks import PROJECTS
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import Solution, search
from imgbuild.solve.uv import Unsolvable
from imgbuild.solve.validate import PYTHONS

KEYS = ("cuda", "cudnn", "driver")
_SECONDS = 15
"""No trial starts after this long, if there is something to offer by then."""
_MOST_SECONDS = 120


@dataclass(frozen=True)
class Offer:
    edits: dict[str, str]
    """The new line, by the package or key that it replaces."""

    def __str__(self) -> str:
        return " and ".join(self.edits.values())


def offers(problem: Problem, suspects: Sequence[str], python_matters: bool) -> list[Offer]:
    trials = _Trials(problem)
    keys = [key for key in KEYS if getattr(problem.spec, key)]
    jobs = [trials.package(name) for name in suspects] + [trials.freeing([key]) for key in keys]
    if {"cuda", "cudnn"} <= set(keys):
        jobs.append(trials.freeing(["cuda", "cudnn"]))
    if python_matters:
        jobs.append(trials.python())
    with ThreadPoolExecutor(3) as pool:
        try:
            found = [offer for some in pool.map(list[Offer], jobs) for offer in some]
        finally:
            trials.abandoned = True
    trials.abandoned = False
    for together in (suspects, [*suspects, *keys]):
        found = found or list(trials.freeing(together))
    # An offer that has another within it is not the nearest.
    unique = {str(offer): offer for offer in found if offer.edits}.values()
    return [each for each in unique if not any(other.edits.items() < each.edits.items() for other in unique)]


class _Trials:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.abandoned = False
        self._started = time.monotonic()
        self._successes = 0

    def package(self, name: str) -> Iterator[Offer]:
        """The nearest release below the spec's range, and the nearest series above it."""
        problem = self.problem
        known = problem.versions(name)
        wanted = problem.wanted_versions(name) or _beside(problem.requirements[name], known)
        if not wanted:
            return
        # torchvision cannot stay where it is when torch moves.
        tied = {
            other: ""
            for other in problem.requirements
            if other in PROJECTS and PROJECTS[other].follows == name
        }
        below = [
            each
            for each in known
            if each < wanted[0] or (each == wanted[0] and not problem.wanted_versions(name))
        ]
        if below and (found := self._solve({name: f"<={below[-1]}", **tied})):
            yield self._offer(found, [name, *tied])

        above = [version for version in known if version > wanted[-1]]
        if not above or not (best := self._solve({name: f">={above[0]}", **tied})):
            return
        newest = best.resolution.versions[name]
        series = dict.fromkeys(
            version.release[:2] for version in above if version.release[:2] < newest.release[:2]
        )
        for numbers in series:
            within = f">={above[0]},=={'.'.join(map(str, numbers))}.*"
            if found := self._solve({name: within, **tied}):
                best = found
                break
        yield self._offer(best, [name, *tied])

    def freeing(self, names: Sequence[str]) -> Iterator[Offer]:
        if names and (found := self._solve(dict.fromkeys(names, ""))):
            yield self._offer(found, names)

    def python(self) -> Iterator[Offer]:
        own = self.problem.target
        for python in sorted(PYTHONS, key=lambda each: abs(Version(each).minor - Version(own.python).minor))[
            1:
        ]:
            if self._search(replace(self.problem, target=replace(own, python=python))):
                yield Offer({"python": f"python: {python}"})
                return

    def _solve(self, ranges: dict[str, str]) -> Solution | None:
        """With these packages given other ranges, and these keys left out."""
        problem, spec = self.problem, self.problem.spec
        packages = tuple(
            replace(each, requirement=self._line(each.name, ranges[each.name]))
            if each.name in ranges
            else each
            for each in problem.packages
        )
        values = {key: None if key in ranges else getattr(spec, key) for key in KEYS}
        spec = replace(
            spec, packages=packages, cuda=values["cuda"], cudnn=values["cudnn"], driver=values["driver"]
        )
        preferred = {name: version for name, version in problem.preferred.items() if name not in ranges}
        return self._search(replace(problem, spec=spec, preferred=preferred))

    def _search(self, problem: Problem) -> Solution | None:
        if self.abandoned or time.monotonic() - self._started > (
            _SECONDS if self._successes else _MOST_SECONDS
        ):
            return None
        try:
            solution = search(problem)
        except (Unsolvable, BadInput):  # The second, for a library that another CUDA lacks.
            return None
        self._successes += 1
        return solution

    def _line(self, name: str, specifier: str) -> str:
        extras = sorted(self.problem.requirements[name].extras)
        return name + (f"[{','.join(extras)}]" if extras else "") + specifier

    def _offer(self, found: Solution, names: Sequence[str]) -> Offer:
        """Of what was set free, only what ended up outside the spec."""
        spec, edits = self.problem.spec, {}
        for name in names:
            if name not in KEYS:
                version = found.resolution.versions[name]
                if not self.problem.requirements[name].specifier.contains(version, prereleases=True):
                    edits[name] = self._line(name, f"=={version}")
            elif name == "cuda" and not cuda.starts_with(found.release.version, spec.cuda or ""):
                edits[name] = f"cuda: {found.line.minors[0]}"
            elif name == "cudnn" and not found.cudnn and spec.cudnn != "none":
                edits[name] = "cudnn: none"
            elif name == "cudnn" and found.cudnn:
                if spec.cudnn == "none" or not cuda.starts_with(found.cudnn, spec.cudnn or ""):
                    same_major = (spec.cudnn or "").partition(".")[0] == str(found.cudnn.major)
                    edits[name] = f"cudnn: {found.cudnn if same_major else found.cudnn.major}"
            elif name == "driver":
                edits |= self._driver(found)
        return Offer(edits)

    def _driver(self, found: Solution) -> dict[str, str]:
        """The oldest branch under which the solution has no fault."""
        floor = cuda.FAMILIES[found.line.major].driver
        known = sorted({row.driver for row in cuda.MINORS.values() if row.driver}, key=Version)
        for driver in [self.problem.spec.driver or floor, floor, *known]:
            problem = replace(self.problem, spec=replace(self.problem.spec, driver=driver))
            faults = (fault for each in found.resolution.versions.items() for fault in problem.faults(*each))
            if cuda.driver_suffices(driver, floor) and not any(faults):
                return (
                    {}
                    if driver == self.problem.spec.driver
                    else {"driver": f"driver: {Version(driver).major}"}
                )
        return {}


def _beside(requirement: Requirement, known: Sequence[Version]) -> list[Version]:
    """For a pin that the index lacks, the release just below it."""
    typed = [
        Version(each.version.removesuffix(".*")) for each in requirement.specifier if each.operator != "==="
    ]
    return ([version for version in known if typed and version <= max(typed)] or list(known[:1]))[-1:]
