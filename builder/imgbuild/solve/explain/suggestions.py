"""The smallest changes to a refused spec that make it resolve. Each one is found by resolving it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from imgbuild.errors import BadInput, Refused
from imgbuild.frameworks.tables import PROJECTS
from imgbuild.lock.digest import named_libraries
from imgbuild.nvidia.releases import FAMILIES, MINORS, driver_suffices
from imgbuild.solve.index.uv import Unsolvable
from imgbuild.solve.result.conda import nvcc_packages
from imgbuild.solve.search.choice import Solution, search
from imgbuild.solve.search.newest import free_names, is_a_year_older, with_newest
from imgbuild.solve.search.problem import Problem
from imgbuild.solve.search.validate import PYTHONS
from imgbuild.solve.versions import starts_with
from imgbuild.tasks import check_stopped, run_tasks

KEYS = ("cuda", "cudnn", "driver")
_MOST_SERIES = 8
"""Of a package that the tables do not know. Each costs a resolution."""


@dataclass(frozen=True)
class Suggestion:
    edits: dict[str, str]
    """The new line, by the package or key that it replaces."""

    def __str__(self) -> str:
        return " and ".join(self.edits.values())


def suggest(problem: Problem, suspects: Sequence[str], python_matters: bool) -> list[Suggestion]:
    trials = _Trials(problem, suspects)
    keys = [key for key in KEYS if getattr(problem.spec, key)]
    jobs = [side(name) for name in suspects for side in (trials.below, trials.above)]
    jobs += [trials.freeing([key]) for key in keys]
    if {"cuda", "cudnn"} <= set(keys):
        jobs.append(trials.freeing(["cuda", "cudnn"]))
    jobs += [
        trials.without(key) for key in ("constraints", "overrides", "as_of") if getattr(problem.spec, key)
    ]
    if python_matters:
        jobs.append(trials.python())
    found = [each for some in run_tasks(list[Suggestion], jobs, 3, patience=None) for each in some]
    for together in (suspects, [*suspects, *keys]):
        found = found or list(trials.freeing(together))
    # An offer that has another within it is not the nearest.
    unique = {str(suggestion): suggestion for suggestion in found if suggestion.edits}.values()
    return [each for each in unique if not any(other.edits.items() < each.edits.items() for other in unique)]


class _Trials:
    def __init__(self, problem: Problem, suspects: Sequence[str]) -> None:
        self.problem = problem
        self._suspects = suspects

    def below(self, name: str) -> Iterator[Suggestion]:
        """Suggest the newest release under the spec's range."""
        first, _ = self._range(name)
        older = [version for version in self.problem.versions(name) if first and version < first]
        # Where the tables know the package, they have already ruled out the releases in between.
        raising = None if name in PROJECTS else name
        if older and (found := self._moving(name, f"<={older[-1]}", raising)):
            yield self._suggestion(found, [name, *self._tied(name)])

    def above(self, name: str) -> Iterator[Suggestion]:
        """Suggest the newest patch of the first series over the spec's range that resolves."""
        _, last = self._range(name)
        newer = [version for version in self.problem.versions(name) if last and version > last]
        if not newer or not (best := self._moving(name, f">={newer[0]}")):
            return
        newest = best.resolution.versions[name].release[:2]
        series = list(dict.fromkeys(each.release[:2] for each in newer if each.release[:2] < newest))
        tried = series if name in PROJECTS else series[:_MOST_SERIES]
        nearer = (self._moving(name, f">={newer[0]},=={'.'.join(map(str, each))}.*") for each in tried)
        yield self._suggestion(next(filter(None, nearer), best), [name, *self._tied(name)])

    def _range(self, name: str) -> tuple[Version | None, Version | None]:
        """Return the ends of what the spec admits, or what it typed if the index has no such release."""
        specifiers = (each for each in self.problem.requirements[name].specifier if each.operator != "===")
        typed = sorted(Version(each.version.removesuffix(".*")) for each in specifiers)
        versions = self.problem.wanted_versions(name) or typed
        return (versions[0], versions[-1]) if versions else (None, None)

    def _tied(self, name: str) -> list[str]:
        """List the packages that must move with this one, as torchvision does with torch."""
        followers = (other for other, project in PROJECTS.items() if project.follows == name)
        return [
            other for other in followers if other in self.problem.requirements and other not in self._suspects
        ]

    def _moving(self, name: str, specifier: str, raising: str | None = None) -> Solution | None:
        return self._solve({name: specifier, **dict.fromkeys(self._tied(name), "")}, raising)

    def freeing(self, names: Sequence[str]) -> Iterator[Suggestion]:
        if names and (found := self._solve(dict.fromkeys(names, ""))):
            yield self._suggestion(found, names)

    def python(self) -> Iterator[Suggestion]:
        own = self.problem.target
        for python in sorted(PYTHONS, key=lambda each: abs(Version(each).minor - Version(own.python).minor))[
            1:
        ]:
            found = self._search(replace(self.problem, target=replace(own, python=python)))
            if found and not self._reaches_far_back(found):
                yield Suggestion({"python": f"python: {python}"})
                return

    def _reaches_far_back(self, found: Solution) -> bool:
        """Tell whether a package that the spec leaves open resolves only to a release from years ago."""
        problem, versions = self.problem, found.resolution.versions
        return any(
            is_a_year_older(problem, name, versions[name], release)
            for name in free_names(problem, found)
            for release in problem.index.releases(name)
            if name in self._suspects and release in problem.requirements[name].specifier
            if not release.is_prerelease and problem.existed(name, release)
        )

    def without(self, key: str) -> Iterator[Suggestion]:
        """Suggest dropping `as_of`, or one entry of `constraints` or `overrides`."""
        spec = self.problem.spec

        def resolves(**keys: Any) -> bool:
            return self._search(replace(self.problem, spec=replace(spec, **keys))) is not None

        if key == "as_of":
            yield from [Suggestion({key: "no as_of, or a later day"})] if resolves(as_of=None) else []
        elif resolves(**{key: ()}):
            entries = getattr(spec, key)
            for entry in entries[:_MOST_SERIES]:
                if len(entries) == 1 or resolves(**{key: tuple(it for it in entries if it is not entry)}):
                    yield Suggestion({f"{key} {entry.name}": f"no {entry.requirement} in {key}"})

    def _solve(self, ranges: dict[str, str], raising: str | None = None) -> Solution | None:
        """Solve with these packages given other ranges, and these keys left out."""
        problem, spec = self.problem, self.problem.spec
        packages = tuple(
            replace(each, requirement=self.problem.requirement(each.name, ranges[each.name]))
            if each.name in ranges
            else each
            for each in problem.packages
        )
        values = {key: None if key in ranges else getattr(spec, key) for key in KEYS}
        spec = replace(
            spec, packages=packages, cuda=values["cuda"], cudnn=values["cudnn"], driver=values["driver"]
        )
        if "cudnn" in ranges and problem.spec.cudnn not in (None, "none"):
            # Another cuDNN is a nearer change than none.
            spec = replace(spec, libraries=(*named_libraries(spec), "cudnn"))
        preferred = {name: version for name, version in problem.preferred.items() if name not in ranges}
        return self._search(replace(problem, spec=spec, preferred=preferred), raising)

    def _search(self, problem: Problem, raising: str | None = None) -> Solution | None:
        check_stopped()
        try:
            solution = search(problem)
            solution = with_newest(problem, solution, raising) if raising else solution
            for platform in problem.spec.all_platforms:
                other = replace(problem, target=replace(problem.target, platform=platform))
                found = solution if platform == problem.target.platform else search(other)
                if problem.spec.flavor == "devel" and found.pairing.major < 13:
                    nvcc_packages(other.target, found.release)
        except (Unsolvable, Refused, BadInput):  # The last, for a library that another CUDA lacks.
            return None
        return solution

    def _suggestion(self, found: Solution, names: Sequence[str]) -> Suggestion:
        """Turn a solution into edits: of what was set free, only what ended up outside the spec."""
        spec, edits = self.problem.spec, {}
        for name in names:
            if name not in KEYS:
                version = found.resolution.versions[name]
                if not self.problem.requirements[name].specifier.contains(version, prereleases=True):
                    edits[name] = self.problem.requirement(name, f"=={version}")
            elif name == "cuda" and not starts_with(found.release.version, spec.cuda or ""):
                edits[name] = f"cuda: {found.pairing.minors[0]}"
            elif name == "cudnn" and found.cudnn:
                if spec.cudnn == "none" or not starts_with(found.cudnn, spec.cudnn or ""):
                    same_major = (spec.cudnn or "").partition(".")[0] == str(found.cudnn.major)
                    edits[name] = f"cudnn: {found.cudnn if same_major else found.cudnn.major}"
            elif name == "driver":
                edits |= self._driver(found)
        return Suggestion(edits)

    def _driver(self, found: Solution) -> dict[str, str]:
        """Return the oldest branch under which the solution has no fault."""
        floor = FAMILIES[found.pairing.major].driver
        known = sorted({row.driver for row in MINORS.values() if row.driver}, key=Version)
        for driver in [self.problem.spec.driver or floor, floor, *known]:
            problem = replace(self.problem, spec=replace(self.problem.spec, driver=driver))
            mismatches = (
                mismatch
                for each in found.resolution.versions.items()
                for mismatch in problem.mismatches(*each)
            )
            if driver_suffices(driver, floor) and not any(mismatches):
                return (
                    {}
                    if driver == self.problem.spec.driver
                    else {"driver": f"driver: {Version(driver).major}"}
                )
        return {}
