"""What a resolution's wheels show of their needs, where their requirements do not say it.

They may need another CUDA, cuDNN or framework than the stack has, and more of NVIDIA's libraries.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.frameworks import COMPILERS
from imgbuild.check.nvidia import (
    BY_NAME,
    COMPILER_LIBRARIES,
    CUDNN_LIBRARIES,
    LIBRARIES,
    families_with,
    named_major,
)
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
from imgbuild.fetch.rules import GPU_PARTS, PROJECTS, admits, is_framework
from imgbuild.solve.bundled import unshared_need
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
    """Inferred from a date, or from an extra that nobody asked for. It guides, and refuses nothing."""
    is_about_stack: bool = True


def unmet_needs(
    problem: Problem, pairing: Pairing, request: Request, found: Resolution, contents: Mapping[str, Contents]
) -> Iterator[Adjustment]:
    """Propose what meets each need. The certain go first, lest a failure be met once for each guess."""
    wheels = [_Wheel(problem, name, found.versions[name], contents[name]) for name in contents]
    for wheel in wheels:
        if labelled_torch(wheel.version) and "torch" not in found.versions:
            yield Adjustment([request.requiring("torch")])
        if unmet := next(wheel.certain(pairing, found), None):
            yield _meeting(wheel, unmet, pairing, request, found)
    for wheel in wheels:
        if wheel.pin not in request.tolerated and (unmet := next(wheel.likely(found), None)):
            yield _meeting(wheel, unmet, pairing, request, found)


def _meeting(
    wheel: "_Wheel", unmet: _Unmet, pairing: Pairing, request: Request, found: Resolution
) -> Adjustment:
    problem, name = wheel.problem, wheel.name
    other = Requirement(unmet.other or name).name
    may_move = unmet.other and not (unmet.likely and other in problem.pins)
    options = [request.constrained(wheel.pin, unmet.other)] if may_move else []
    if name not in problem.pins and name not in problem.local:
        others = _older(wheel, pairing, found) if unmet.too_new else f">{wheel.version}"
        options.insert(0 if unmet.too_new else len(options), request.constrained(name + others))
    # A newer release is not worth going against what guided the first answer.
    if unmet.likely and (not problem.raising or wheel.pin in problem.tolerated):
        options.append(request.tolerating(wheel.pin))
    text = f"{name} {wheel.version} {unmet.text}."
    return Adjustment(options, Failure(text, frozenset([name, other]), is_about_stack=unmet.is_about_stack))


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
            if version in read and _Wheel(problem, name, version, read[version]).fits(pairing, found):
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

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version.public}"

    def fits(self, pairing: Pairing, found: Resolution) -> bool:
        return not (any(self.certain(pairing, found)) or any(self.likely(found)))

    def certain(self, pairing: Pairing, found: Resolution) -> Iterator[_Unmet]:
        yield from self._cuda(pairing)
        if pairing.is_bundled and (need := unshared_need(self.problem, found, self.name, self.contents)):
            yield _Unmet(f"{need}, and the only CUDA is the {pairing.minors[0]} inside torch", False)
        for framework in sorted(self.problem.overridden & found.versions.keys() - {self.name}):
            if is_framework(framework):
                yield from self._overridden(framework, found.versions[framework])
        if "torch" in found.versions and self.name != "torch":
            yield from self._labelled(found.versions["torch"])

    def likely(self, found: Resolution) -> Iterator[_Unmet]:
        """Yield what guides the choice of this release or of a framework's, where one of them is open."""
        problem = self.problem
        for framework, version in found.versions.items():
            if not is_framework(framework) or framework == self.name:
                continue
            if problem.is_settled(framework, version) and problem.is_settled(self.name, self.version):
                continue
            if not is_framework(self.name) and framework not in problem.overridden:
                yield from self._under_extras(framework, version)
            if framework == "torch":
                yield from self._dated(version)

    def _cuda(self, pairing: Pairing) -> Iterator[_Unmet]:
        build = _build_without_rules(self.problem, self.name, self.version, self.contents)
        if build.families and pairing.major not in build.families:
            text = f"{build.why}, and the stack has CUDA {pairing.major}"
            yield _Unmet(text, min(build.families) > pairing.major)
        elif not pairing.is_bundled and (old := [it for it in build.links if not families_with(it)]):
            yield _Unmet(f"links to {old[0]}, and the stack has CUDA {pairing.major}", False)
        elif build.minors and build.minors.isdisjoint(pairing.minors):
            text = f"{build.why}, and the stack has CUDA {pairing.minors[0]}"
            yield _Unmet(text, max(build.minors) > pairing.minors[0])
        cudnn = pairing.cudnns[0].major if pairing.cudnns else None
        if build.cudnn and build.cudnn != cudnn and not pairing.is_bundled:
            text = f"links to cuDNN {build.cudnn}, and the stack has {cudnn or 'none'}"
            yield _Unmet(text, cudnn is not None and build.cudnn > cudnn)

    def _overridden(self, framework: str, version: Version) -> Iterator[_Unmet]:
        if is_framework(self.name) or (self.contents.links_torch and framework == "torch"):
            for extra, need in declared(self.contents, self.problem.target.markers):
                if need.name == framework and not extra and not admits(str(need.specifier), version):
                    text = f"was compiled for {framework}{need.specifier}, which no override can change"
                    yield _Unmet(text, True, f"{framework}{need.specifier}", is_about_stack=False)

    def _under_extras(self, framework: str, version: Version) -> Iterator[_Unmet]:
        ranges = ranges_under_extras(self.contents, framework, self.problem.target.markers)
        if not ranges or any(admits(each, version) for each in ranges.values()):
            return
        extra = min(ranges, key=lambda extra: (extra != "all", extra))
        too_new = _is_below(version, ranges[extra])
        # A ceiling is mostly the last release that was tested, so only a named package sets one, and none on
        # a framework's part: an old triton would take torch back by years.
        if too_new or (self.name in self.problem.direct and framework in (*PROJECTS, *GPU_PARTS)):
            text = (
                f"declares {framework}{ranges[extra]} under its extra [{extra}], and the stack has {version}"
            )
            yield _Unmet(text, too_new, framework + ranges[extra], likely=True)

    def _labelled(self, torch: Version) -> Iterator[_Unmet]:
        problem, label = self.problem, self.version
        if (built := labelled_torch(label)) and not admits(f"=={built}.*", torch):
            text = f"is labelled for torch {built}, and the stack has {torch}"
            yield _Unmet(text, Version(built) > torch, f"torch=={built}.*")
        abi = labelled_abi(label)
        if abi and not problem.is_other_build("torch") and not admits(abi, torch):
            yield _Unmet(
                f"has the C++ ABI of torch{abi}, and the stack has {torch}", abi[0] == ">", f"torch{abi}"
            )

    def _dated(self, torch: Version) -> Iterator[_Unmet]:
        series = _torch_series_on(self.problem, self._day()) if self._is_dated_only() else []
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
        wheels.update(each for rule in project.matching(version) for each in rule.adds)
        # Another build is taken to need cuDNN if the default one does.
        if any(rule.cudnn for rule in project.matching(version)) and pairing.cudnns:
            libraries.add("cudnn")
    for name in contents:
        libraries.update(recipe_for(name, spec).libraries)
        libraries.update(_build_without_rules(problem, name, found[name], contents[name]).libraries)
    if pairing.is_bundled:
        return wheels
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
