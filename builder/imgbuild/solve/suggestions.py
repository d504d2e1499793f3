"""The smallest changes to a refused spec that make it resolve. Each one is found by resolving it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from imgbuild.check.nvidia import FAMILIES, MINORS, driver_suffices
from imgbuild.errors import Refused
from imgbuild.fetch.digest import named_libraries
from imgbuild.fetch.rules import PROJECTS
from imgbuild.host.tasks import run_tasks
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import PYTHONS, Edits, Solution, free_names, is_a_year_older, try_change
from imgbuild.solve.system import nvcc_packages
from imgbuild.solve.target import Target, starts_with
from imgbuild.solve.uv import Failure

_KEYS = ("cuda", "cudnn", "driver")
_MOST_SERIES = 8
"""Of a package that the tables do not know. Each costs a resolution."""


Suggestion = dict[str, str]
"""The new lines, by the package or key that each replaces."""


def suggest(problem: Problem, suspects: Sequence[str], python_matters: bool) -> list[str]:
    trials = _Trials(problem, suspects)
    keys = [key for key in _KEYS if getattr(problem.spec, key)]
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
    nearest = (it for it in found if it and not any(other and other.items() < it.items() for other in found))
    return list(dict.fromkeys(" and ".join(it.values()) for it in nearest))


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
        newest = best.versions[name].release[:2]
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
        return self._try(Edits({name: specifier, **dict.fromkeys(self._tied(name), "")}), raising)

    def freeing(self, names: Sequence[str]) -> Iterator[Suggestion]:
        """Suggest what resolves with these packages given no range, and these keys left out."""
        spec = self.problem.spec
        keys: dict[str, object] = {key: None for key in _KEYS if key in names}
        if "cudnn" in keys and spec.cudnn != "none":
            # Another cuDNN is a nearer change than none.
            keys["libraries"] = (*named_libraries(spec), "cudnn")
        if names and (found := self._try(Edits(dict.fromkeys(names, ""), keys=keys))):
            yield self._suggestion(found, names)

    def python(self) -> Iterator[Suggestion]:
        own = self.problem.target
        nearest = sorted(PYTHONS, key=lambda each: abs(Version(each).minor - Version(own.python).minor))
        for python in nearest[1:]:
            found = self._try(Edits(), target=replace(own, python=python))
            if found and not self._reaches_far_back(found):
                yield {"python": f"python: {python}"}
                return

    def _reaches_far_back(self, found: Solution) -> bool:
        """Tell whether a package that the spec leaves open resolves only to a release from years ago."""
        problem, versions = self.problem, found.versions
        return any(
            is_a_year_older(problem, name, versions[name], release)
            for name in free_names(problem, found)
            for release in problem.index.releases(name)
            if name in self._suspects and release in problem.requirements[name].specifier
            if not release.is_prerelease and problem.existed(name, release)
        )

    def without(self, key: str) -> Iterator[Suggestion]:
        """Suggest dropping `as_of`, or one entry of `constraints` or `overrides`."""

        def resolves(value: object) -> bool:
            return self._try(Edits(keys={key: value})) is not None

        if key == "as_of":
            yield from [{key: "no as_of, or a later day"}] if resolves(None) else []
        elif resolves(()):
            entries = getattr(self.problem.spec, key)
            for entry in entries[:_MOST_SERIES]:
                if len(entries) == 1 or resolves(tuple(it for it in entries if it is not entry)):
                    yield {f"{key} {entry.name}": f"no {entry.requirement} in {key}"}

    def _try(self, edits: Edits, raising: str | None = None, target: Target | None = None) -> Solution | None:
        """Return this platform's solution, if the change gives every platform one."""
        own = target or self.problem.target
        solutions: list[Solution] = []
        with suppress(Refused):
            for platform in dict.fromkeys([own.platform, *self.problem.spec.all_platforms]):
                problem = replace(self.problem, target=replace(own, platform=platform))
                found = try_change(problem, edits, None if solutions else raising)
                if isinstance(found, Failure):
                    return None
                if problem.spec.flavor == "devel" and found.pairing.major < 13:
                    nvcc_packages(problem.target, found.release)
                solutions.append(found)
            return solutions[0]
        return None

    def _suggestion(self, found: Solution, names: Sequence[str]) -> Suggestion:
        """Turn a solution into edits: of what was set free, only what ended up outside the spec."""
        spec, edits = self.problem.spec, {}
        for name in names:
            if name not in _KEYS:
                version = found.versions[name]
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
        return edits

    def _driver(self, found: Solution) -> dict[str, str]:
        """Return the oldest branch under which the solution has no fault."""
        floor = FAMILIES[found.pairing.major].driver
        known = sorted({row.driver for row in MINORS.values() if row.driver}, key=Version)
        for driver in [self.problem.spec.driver or floor, floor, *known]:
            problem = replace(self.problem, spec=replace(self.problem.spec, driver=driver))
            mismatches = (it for each in found.versions.items() for it in problem.mismatches(*each))
            if driver_suffices(driver, floor) and not any(mismatches):
                is_same = driver == self.problem.spec.driver
                return {} if is_same else {"driver": f"driver: {Version(driver).major}"}
        return {}
