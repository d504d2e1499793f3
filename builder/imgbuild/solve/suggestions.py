"""The smallest changes to a refused spec that make it resolve. Each one is found by resolving it."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from packaging.version import Version

from imgbuild.check.nvidia import FAMILIES, MINORS, driver_suffices, named_major
from imgbuild.errors import BadInput, ImgbuildError, Refused
from imgbuild.fetch.digest import named_libraries
from imgbuild.fetch.indexes import index_for
from imgbuild.fetch.recipes import NVIDIA_INDEX, recipe_for
from imgbuild.fetch.rules import PROJECTS, RENAMED, is_framework
from imgbuild.host.tasks import check_stopped, run_tasks
from imgbuild.solve.archives import Stub, Unavailable
from imgbuild.solve.causes import Cause, diagnose
from imgbuild.solve.pairings import allowed_minors
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import PYTHONS, Solution, free_names, is_a_year_older, search, with_newest
from imgbuild.solve.system import nvcc_packages
from imgbuild.solve.target import starts_with
from imgbuild.solve.uv import (
    Resolution,
    Unsolvable,
    mentions_python,
    package_without_wheels,
    resolve,
    unknown_package,
    unknown_release,
)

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


# Remedies that cannot be proved by resolving: another index, or a repository.


def hints(problem: Problem, names: Sequence[str], detail: str) -> Iterator[str]:
    for name in names:
        if name in RENAMED:
            yield f"The package to ask for is {RENAMED[name]}, not {name}."
        elif not index_for(name, problem.spec.indexes):
            yield from _other_index(problem, name)
    if any(name in RENAMED for name in names):
        return
    missing = package_without_wheels(detail)
    mentioned = {*names, *re.findall(r"[a-z0-9-]+", detail)}
    if lacking := sorted(mentioned & problem.index.lacking.keys()):
        yield (
            f"`indexes` sends {lacking[0]} to {problem.index.lacking[lacking[0]]}, which does not list it. "
            "If it belongs elsewhere, name the packages there one by one, and not by a pattern. "
            "If that index is private, put its login in ~/.netrc."
        )
    elif missing:
        yield from _no_wheel(problem, missing)
    elif unknown_package(detail):
        yield "Check the spelling. For a private package, name its index under `indexes`."


def _no_wheel(problem: Problem, name: str) -> Iterator[str]:
    if repository := recipe_for(name, problem.spec).repository:
        yield f"Its source is in a repository. Choose a tag there, and use:\n  {name} @ git+{repository}@TAG"
    elif named_major(name) and not index_for(name, problem.spec.indexes):
        yield "If it is NVIDIA's, as RAPIDS is, its wheels are on NVIDIA's index (not checked here):"
        yield f"  indexes: {{{name}: {NVIDIA_INDEX}}}"
    elif not is_framework(name):
        yield (
            "There is no source archive to build it from either. Name its repository, "
            f"as `{name} @ git+URL@REF`, or an index that has it under `indexes`."
        )


def _other_index(problem: Problem, name: str) -> Iterator[str]:
    project = PROJECTS.get(name)
    if project is None or not project.index:
        return
    if tag := re.search(r"==([^,]+)\+cu(\d\d)(\d)", str(problem.requirements[name])):
        address = project.index.format(cuda=tag[2] + tag[3], major=tag[2])
        yield f"A +cu{tag[2]}{tag[3]} build is only on the project's own index. Add:"
        yield f"  indexes: {{{name}: {address}}}"
        return
    minors = allowed_minors(problem)
    if not problem.spec.cuda or len(minors) != 1:
        return
    digits, minor = f"{minors[0].major}{minors[0].minor}", minors[0]
    for version in reversed(problem.wanted_versions(name)):
        rules = project.matching(version)
        if any(rule.has_build(minor) for rule in rules) and _same_cudnn_major(problem, version, name):
            yield f"The project's own index has had a CUDA {minor} build (not checked here). To try it:"
            yield f"  packages: [{name}=={version}]"
            yield f"  indexes: {{{name}: {project.index.format(cuda=digits, major=minor.major)}}}"
            return


def _same_cudnn_major(problem: Problem, version: Version, name: str) -> bool:
    typed = problem.spec.cudnn
    own = (rule.cudnn.lstrip("<>=") for rule in PROJECTS[name].matching(version) if rule.cudnn)
    return typed is None or all(each.partition(".")[0] == typed.partition(".")[0] for each in own)


# Words a refusal: the cause, then the changes that resolve.


_MOST_SUSPECTS = 6


class Diagnosis(NamedTuple):
    cause: Cause
    reasons: str
    """All that uv and the rules said."""


def find_cause(problem: Problem, failure: Unsolvable) -> Diagnosis:
    try:
        free = resolve(problem.request(), problem.target, problem.index)
        plain = ""
    except Unsolvable as unaided:
        free, plain = Resolution({}, {}), str(unaided)
    return Diagnosis(diagnose(problem, free, plain or str(failure)), f"{plain} {failure}")


def cause_lines(cause: Cause) -> list[str]:
    widths = [max((len(str(row[column])) for row in cause.rows), default=0) for column in (0, 1)]
    rows = [f"  {at!s:{widths[0]}}  {who:{widths[1]}}  {what}".rstrip() for at, who, what in cause.rows]
    return [*rows, *(f"  {line}" for line in _shortened(cause.detail))]


def refusal(problem: Problem, failure: Unsolvable, *, offers: bool = True) -> Refused:
    cause, reasons = find_cause(problem, failure)
    movable = [name for name in cause.roots if name not in problem.local][:_MOST_SUSPECTS]
    found = suggest(problem, movable, python_matters=mentions_python(reasons)) if offers else []

    where = cause.rows[0][0] if cause.rows else problem.spec.origin("packages")
    own = [origin for origin, _, _ in cause.rows if origin.file == problem.spec.path]
    heading = f"{max(own, key=lambda origin: origin.line, default=where)}: {cause.heading}"
    remedy = [*hints(problem, cause.roots, cause.detail), *_listed(found)]
    if any(origin.file.suffix == ".lock" or origin.file.match("pylock*") for origin, _, _ in cause.rows):
        remedy.append("Make the change in pyproject.toml, then lock again with uv or Poetry.")
    return Refused(
        "\n".join([heading, *cause_lines(cause)]), "\n".join(remedy) or "Remove or change one of these lines."
    )


def _listed(found: list[Suggestion]) -> list[str]:
    opening = {1: "This resolves:", 2: "Either of these resolves:"}.get(len(found), "Any of these resolves:")
    return [opening, *(f"  {suggestion}" for suggestion in found)] if found else []


def _shortened(detail: str) -> list[str]:
    lines = [line if len(line) < 400 else f"{line[:400]} ..." for line in detail.splitlines()]
    return lines if len(lines) <= 12 else [*lines[:5], "...", *lines[-5:]]


# One refusal for all the packages that cannot be had, so that nobody meets them one run at a time.


_MOST_WITH_OFFERS = 3
"""Finding offers takes seconds for each."""


def every_refusal(problem: Problem, failure: Unsolvable) -> list[ImgbuildError]:
    """Explain a failure. If packages are missing, go on without them to find the rest."""
    groups: list[tuple[set[str], Unsolvable]] = []
    rest, latest = problem, failure
    if not _is_missing(failure):
        return [refusal(problem, failure)]
    while _is_missing(latest) and (roots := _roots(rest, latest)):
        groups.append((roots, latest))
        rest = _without(rest, roots)
        request, found = problem.index.archives.widened(rest.request(), problem.target)
        rest = replace(rest, archives=request.archives)
        if not isinstance(found, Unsolvable):
            break
        latest = found
    problem = replace(problem, archives=rest.archives)

    errors: list[ImgbuildError] = []
    for roots, each in groups or [(set(), failure)]:
        if isinstance(each, Unavailable):
            errors += _faults(problem, each)
        else:
            others = {name for names, _ in groups for name in names} - roots
            errors.append(refusal(_without(problem, others), each, offers=len(groups) <= _MOST_WITH_OFFERS))
    return errors


def together(errors: Sequence[ImgbuildError]) -> ImgbuildError:
    if len(errors) == 1:
        return errors[0]
    texts = [f"{len(errors)} packages cannot be had", *map(str, errors)]
    worst = max(errors, key=lambda error: isinstance(error, Refused))
    kind = next(it for it in type(worst).__mro__ if it.__base__ is ImgbuildError)
    error: ImgbuildError = kind("\n\n".join(texts))
    return error


def _is_missing(failure: Unsolvable) -> bool:
    readers = (unknown_package, unknown_release, package_without_wheels)
    return isinstance(failure, Unavailable) or any(read(str(failure)) for read in readers)


def _roots(problem: Problem, failure: Unsolvable) -> set[str]:
    if isinstance(failure, Unavailable):
        names = {root for name in failure.faults for root in failure.found.roots(name)}
    else:
        names = set(re.findall(r"[a-z0-9][a-z0-9-]*", str(failure)))
    return names & problem.requirements.keys()


def _without(problem: Problem, names: Collection[str]) -> Problem:
    packages = tuple(package for package in problem.spec.packages if package.name not in names)
    return replace(problem, spec=replace(problem.spec, packages=packages))


def _faults(problem: Problem, failure: Unavailable) -> Iterator[Refused]:
    def where(name: str) -> tuple[str, str]:
        users = [it for it in problem.packages if it.name in failure.found.roots(name)]
        own = next((it for it in users if it.name == name), users[0] if users else None)
        origin = own.origin if own else problem.spec.origin("packages")
        return f"{origin}: ", f" (for {own.name})" if own and own.name != name else ""

    stubs = [fault for fault in failure.faults.values() if isinstance(fault, Stub)]
    if stubs:
        origin, user = where(stubs[0].name)
        names = " and ".join(stub.name for stub in stubs)
        message = (
            f"{origin}the index has only a placeholder for {names}{user}, whose wheels are on NVIDIA's index"
        )
        yield Refused(message, _stub_remedy(problem, stubs))
    for name, fault in failure.faults.items():
        if not isinstance(fault, Stub):
            origin, user = where(name)
            first, *more = re.sub(r"^\S+:\d+: ", "", fault.message).splitlines()
            yield Refused("\n".join([origin + first + user, *more]), fault.remedy)


def _stub_remedy(problem: Problem, stubs: Sequence[Stub]) -> str:
    """Give the line to add. Plain `tensorrt` means the newest CUDA, which the spec may not have."""
    wanted, lines = (problem.spec.cuda or "").partition(".")[0], []
    indexes = {stub.name: stub.index for stub in stubs}
    if (
        wanted
        and "tensorrt" in problem.requirements
        and str(named_major(stubs[0].name)) not in (wanted, "None")
    ):
        lines.append(f"  packages: [tensorrt-cu{wanted}]   # in place of tensorrt")
        indexes = {re.sub(r"-cu\d+", f"-cu{wanted}", name): index for name, index in indexes.items()}
    pairs = ", ".join(f"{name}: {index}" for name, index in indexes.items())
    return "\n".join(["Add to the spec:", *lines, f"  indexes: {{{pairs}}}"])
