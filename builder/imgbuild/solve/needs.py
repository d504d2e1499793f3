"""What a resolution's wheels show of their needs, where their requirements do not say it.

They may need another CUDA, cuDNN or framework than the stack has, and more of NVIDIA's libraries.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import date, timedelta
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.frameworks import COMPILERS
from imgbuild.check.nvidia import BY_NAME, COMPILER_LIBRARIES, CUDNN_LIBRARIES, LIBRARIES, named_major
from imgbuild.errors import BadInput
from imgbuild.fetch.digest import named_libraries
from imgbuild.fetch.evidence import (
    Contents,
    CudaBuild,
    build_of,
    declared,
    labelled_abi,
    labelled_torch,
    ranges_under_extras,
)
from imgbuild.fetch.recipes import recipe_for
from imgbuild.fetch.rules import PROJECTS, admits, is_framework
from imgbuild.solve.problem import WORKERS, Adjustment, Pairing, Problem
from imgbuild.solve.target import version_range
from imgbuild.solve.toolkit import ToolkitRelease
from imgbuild.solve.uv import Failure, Request, Resolution
from imgbuild.spec.model import Spec

_RELEASE_LEAD = timedelta(days=7)
"""A companion may be published this long before the torch that it was built for."""


class _Unmet(NamedTuple):
    text: str
    """What follows the package's name and version."""
    too_new: bool
    """Whether an older release of the package may fit. If not, only a newer one can."""
    other: str = ""
    """A constraint on another package that would meet the need."""
    likely: bool = False
    """Inferred from dates, and so no ground for a refusal."""
    is_about_stack: bool = True


def unmet_needs(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, contents: Mapping[str, Contents]
) -> Iterator[Adjustment]:
    for name in contents:
        version = found.versions[name]
        release = _Wheel(problem, name, version, contents[name])
        label = release.label()
        if labelled_torch(label) and "torch" not in found.versions:
            yield Adjustment([request.requiring("torch")])
        unmet = next(release.unmet(pairing, found), None)
        pin = f"{name}=={version.public}"
        if unmet is None or (unmet.likely and pin in request.tolerated):
            continue
        options = [request.constrained(pin, unmet.other)] if unmet.other else []
        if name not in problem.pins:
            others = _older(release, pairing, found) if unmet.too_new else f">{version}"
            options.insert(0 if unmet.too_new else len(options), request.constrained(name + others))
        if unmet.likely and problem.raising not in (name, "torch"):
            options.append(replace(request, tolerated=(*request.tolerated, pin)))
        names = frozenset([name, Requirement(unmet.other or name).name])
        text = f"{name} {label} {unmet.text}."
        yield Adjustment(options, Failure(text, names, is_about_stack=unmet.is_about_stack))


def _older(release: "_Wheel", pairing: Pairing, found: Resolution) -> str:
    """Return a range without this release, and without the ones before it that do not fit either."""
    problem, name = release.problem, release.name
    waiting = [version for version in reversed(problem.wanted_versions(name)) if version < release.version]
    unfit = {release.version}
    # Most walks are short, and each step may read megabytes.
    batch = 2
    while waiting:
        read = problem.reader.of_releases(name, waiting[:batch], problem.target)
        for version in waiting[:batch]:
            if version in read and not any(
                _Wheel(problem, name, version, read[version]).unmet(pairing, found)
            ):
                return _without(problem, name, unfit)
            unfit.add(version)
        waiting, batch = waiting[batch:], min(2 * batch, WORKERS)
    return _without(problem, name, unfit)


def _without(problem: Problem, name: str, unfit: set[Version]) -> str:
    known = sorted({*problem.versions(name), *unfit})
    return version_range([version for version in known if version not in unfit], known)


def _build_without_rules(problem: Problem, name: str, version: Version, contents: Contents) -> CudaBuild:
    """Tell what a wheel was built for, unless a table or its name does."""
    is_told = named_major(name) or (problem.rules(name, version) and PROJECTS[name].framework)
    return CudaBuild() if is_told else build_of(name, version, contents)


class _Wheel(NamedTuple):
    problem: Problem
    name: str
    version: Version
    contents: Contents

    def label(self) -> Version:
        """Return the version in the file's name, whose local part the metadata may lack."""
        local = self.problem.local.get(self.name)
        return Version(local.name.split("-")[1]) if local else self.version

    def unmet(self, pairing: Pairing, found: Resolution) -> Iterator[_Unmet]:
        yield from self._cuda(pairing)
        frameworks = {it: found.versions[it] for it in found.versions if is_framework(it) and it != self.name}
        for framework, version in frameworks.items():
            yield from self._declared(framework, version)
        if "torch" in frameworks:
            yield from self._torch(frameworks["torch"])

    def _cuda(self, pairing: Pairing) -> Iterator[_Unmet]:
        build = _build_without_rules(self.problem, self.name, self.label(), self.contents)
        if build.families and pairing.major not in build.families:
            text = f"{build.why}, and the stack has CUDA {pairing.major}"
            yield _Unmet(text, min(build.families) > pairing.major)
        elif build.minors and build.minors.isdisjoint(pairing.minors):
            text = f"{build.why}, and the stack has CUDA {pairing.minors[0]}"
            yield _Unmet(text, max(build.minors) > pairing.minors[0])
        cudnn = pairing.cudnns[0].major if pairing.cudnns else None
        if build.cudnn and build.cudnn != cudnn:
            text = f"links to cuDNN {build.cudnn}, and the stack has {cudnn or 'none'}"
            yield _Unmet(text, cudnn is not None and build.cudnn > cudnn)

    def _declared(self, framework: str, version: Version) -> Iterator[_Unmet]:
        problem, markers = self.problem, self.problem.target.markers
        if framework in problem.overridden:
            if is_framework(self.name) or (self.contents.links_torch and framework == "torch"):
                for extra, need in declared(self.contents, markers):
                    if need.name == framework and not extra and not admits(str(need.specifier), version):
                        text = f"was compiled for {framework}{need.specifier}, which no override can change"
                        yield _Unmet(text, True, f"{framework}{need.specifier}", is_about_stack=False)
            return
        ranges = ranges_under_extras(self.contents, framework, markers)
        if not ranges or is_framework(self.name) or any(admits(each, version) for each in ranges.values()):
            return
        extra = min(ranges, key=lambda extra: (extra != "all", extra))
        too_new = _is_below(version, ranges[extra])
        # A ceiling is mostly the last release that was tested, so only a named package sets one.
        if too_new or self.name in problem.requirements:
            text = (
                f"declares {framework}{ranges[extra]} under its extra [{extra}], "
                f"and the stack has {version}.\n"
                f"If you do not use the two together, add `overrides: [{framework}=={version}]`"
            )
            yield _Unmet(text, too_new, framework + ranges[extra])

    def _torch(self, torch: Version) -> Iterator[_Unmet]:
        problem, label = self.problem, self.label()
        if (built := labelled_torch(label)) and not admits(f"=={built}.*", torch):
            text = f"is labelled for torch {built}, and the stack has {torch}"
            yield _Unmet(text, Version(built) > torch, f"torch=={built}.*")
        abi = labelled_abi(label)
        if abi and not problem.is_other_build("torch") and not admits(abi, torch):
            yield _Unmet(
                f"has the C++ ABI of torch{abi}, and the stack has {torch}", abi[0] == ">", f"torch{abi}"
            )
        series = _torch_series_on(problem, self._day()) if self._is_dated_only() else []
        if series and torch.release[:2] not in series:
            last = ".".join(map(str, series[-1]))
            text = f"uses torch's C++ interface, and was released in the days of torch {last}"
            yield _Unmet(
                text, series[0] > torch.release[:2], f"torch=={last}.*", likely=True, is_about_stack=False
            )

    def _is_dated_only(self) -> bool:
        """Tell whether only its date says which torch a named package was compiled against."""
        problem = self.problem
        if not self.contents.links_torch or self.name not in problem.requirements:
            return False
        needs = (it for extra, it in declared(self.contents, problem.target.markers) if not extra)
        capped = any(
            each.operator in ("==", "~=") for it in needs if it.name == "torch" for each in it.specifier
        )
        return not (capped or self.name in (*PROJECTS, *problem.local) or self.version.local)

    def _day(self) -> date | None:
        return self.problem.index.releases(self.name).get(self.version)


def _is_below(version: Version, specifier: str) -> bool:
    floors = (it for it in SpecifierSet(specifier) if it.operator in (">", ">=", "==", "~="))
    return any(version < Version(it.version.removesuffix(".*")) for it in floors)


def _torch_series_on(problem: Problem, day: date | None) -> list[tuple[int, ...]]:
    """List the series of torch that was the newest on a day, and any that followed within a week."""
    days = {it: when for it, when in problem.index.releases("torch").items() if when and not it.is_prerelease}
    ends = (day, day + _RELEASE_LEAD) if day else ()
    newest = (max((it for it in days if days[it] <= end), default=None) for end in ends)
    return [version.release[:2] for version in newest if version]


def wanted_wheels(
    problem: Problem,
    pairing: Pairing,
    release: ToolkitRelease,
    found: Mapping[str, Version],
    contents: Mapping[str, Contents],
) -> set[str]:
    """List the wheels of NVIDIA's libraries that the spec names, or that its packages load."""
    spec = problem.spec
    libraries = {"cudart", *_checked(spec, release)}
    wheels: set[str] = set()
    for name in found.keys() & PROJECTS.keys():
        project, version = PROJECTS[name], found[name]
        libraries.update(project.libraries)
        wheels.update(project.adds, project.devel_adds if spec.flavor == "devel" else ())
        # Another build is taken to need cuDNN if the default one does.
        if any(rule.cudnn for rule in project.matching(version)) and pairing.cudnns:
            libraries.add("cudnn")
    for name in contents:
        libraries.update(recipe_for(name, spec).libraries)
        libraries.update(_build_without_rules(problem, name, found[name], contents[name]).libraries)
    if spec.cudnn not in (None, "none") or pairing.cudnn_wheel in found or "cudnn" in libraries:
        libraries.update(["cudnn", *CUDNN_LIBRARIES])
    if nvcc_users(contents):
        wheels.add("ninja")
    if spec.flavor == "devel" or nvcc_users(contents):
        libraries.update(["profiler", *(COMPILER_LIBRARIES if pairing.major >= 13 else ())])

    for library in libraries:
        wheels.update(release.libraries.get(library, ()))
        if library in BY_NAME and BY_NAME[library].separate:
            wheels.add(BY_NAME[library].wheel_for(pairing.major))
    return wheels


def nvcc_users(contents: Mapping[str, Contents]) -> list[str]:
    """List the packages that run nvcc when used: by the tables, or as they have sources and need ninja."""
    return [
        name
        for name, wheel in contents.items()
        if any(it.runs_nvcc and re.fullmatch(it.packages, name) for it in COMPILERS)
        or (wheel.has_cuda_sources and any(re.match(r"ninja\b(?!.*extra)", line) for line in wheel.requires))
    ]


def _checked(spec: Spec, release: ToolkitRelease) -> list[str]:
    """List the spec's libraries, and refuse an unknown name.

    A default library may be absent from an old release, as nvJitLink is from CUDA 11.
    """
    known = sorted({*release.libraries, *(it.name for it in LIBRARIES if it.separate or it.default)})
    names = named_libraries(spec)
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise BadInput(
                f"CUDA {release.version} has no library named {name}",
                (f"Did you mean {close[0]}? " if close else "") + f"It has {', '.join(known)}.",
                origin=spec.origin("libraries"),
            )
    return names
