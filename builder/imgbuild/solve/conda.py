"""Solves a spec's `conda` together with its wheels, so that the image has one Python, one CUDA and one numpy.

Each solver is shown stand-ins for what the other supplies. conda's sees the image's Python, and NVIDIA's
libraries at their wheels' versions. uv sees each conda package as a wheel that has only its requirements.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from imgbuild.check.nvidia import CUDNN, LIBRARIES, Library
from imgbuild.errors import Refused
from imgbuild.fetch.conda import conda_contents, conda_solve
from imgbuild.fetch.download import metadata_wheel
from imgbuild.fetch.rules import is_framework
from imgbuild.fetch.user_config import conda_channels
from imgbuild.host import progress
from imgbuild.host.files import Json
from imgbuild.host.platforms import PLATFORMS
from imgbuild.lock import CondaPackage, Stack
from imgbuild.solve.conda_names import (
    CONDA_LIBRARIES,
    CUDA_RELEASE,
    PYTHON_ITSELF,
    CondaProject,
    accepts,
    as_specifier,
    dependencies,
    find_projects,
    is_for_the_gpu,
    is_in_the_toolkit,
    links_torch,
    suits,
)
from imgbuild.solve.problem import Problem
from imgbuild.solve.search import Solution
from imgbuild.solve.system import locked_package, virtual_packages
from imgbuild.solve.target import minor_of
from imgbuild.solve.uv import Unsolvable, reachable
from imgbuild.spec.conda import conda_name, match_spec
from imgbuild.spec.model import Package

Search = Callable[[Problem, bool], tuple[Problem, Solution]]
"""Solves the wheels. It raises a refusal if it is to explain a failure, and otherwise Unsolvable."""

_MOST_GPU_BUILDS = 12
_MOST_OTHER_CUDAS = 2


@dataclass
class Environment:
    """The conda packages of one platform."""

    builds: dict[str, Json] = field(default_factory=dict)
    named: set[str] = field(default_factory=set)
    """Those that the spec asks for, and their parts."""
    wheels: dict[str, str] = field(default_factory=dict)
    """For each dependency that a wheel supplies, that wheel's name."""
    packages: tuple[CondaPackage, ...] = ()
    stand_ins: tuple[Package, ...] = ()
    notices: list[str] = field(default_factory=list)

    def added_to(self, stack: Stack) -> Stack:
        """Put the packages in the place of the wheels that stood for them."""
        names = {package.name for package in self.stand_ins}
        wheels = tuple(wheel for wheel in stack.wheels if wheel.name not in names)
        return stack.model_copy(update={"wheels": wheels, "conda": (*stack.conda, *self.packages)})


@dataclass
class CondaSolver:
    """Remembers the channels' answers, for the changes to one spec that are tried."""

    folder: Path
    projects: dict[str, dict[str, CondaProject]] = field(default_factory=dict)
    """By platform, and by name."""
    solved: dict[str, list[Json]] = field(default_factory=dict)

    def search(
        self, problem: Problem, kept: Sequence[CondaPackage], search: Search, explain: bool
    ) -> tuple[Problem, Solution, Environment]:
        if not problem.spec.conda:
            return *search(problem, explain), Environment()
        return _Solve(self, problem, kept, search, explain).solve()


class _Solve:
    def __init__(
        self,
        solver: CondaSolver,
        problem: Problem,
        kept: Sequence[CondaPackage],
        search: Search,
        explain: bool,
    ) -> None:
        self._solver, self._problem, self._search, self._explain = solver, problem, search, explain
        self._spec, self._target = problem.spec, problem.target
        self._kept = {it.name: it.sha256 for it in kept if it.role == "env"}
        self._entries = {conda_name(entry): match_spec(entry) for entry in problem.spec.conda}
        self._subdir = PLATFORMS[problem.target.platform].conda_subdir
        self._projects = solver.projects.setdefault(self._subdir, {})

    @cached_property
    def _channels(self) -> list[str]:
        named = (str(it.channel.name) for it in self._entries.values() if it.channel)
        return list(dict.fromkeys([*conda_channels(), *named]))

    def _refused(self, cause: str, remedy: str) -> Refused:
        return Refused(cause, remedy, origin=self._spec.origin("conda"))

    def solve(self) -> tuple[Problem, Solution, Environment]:
        """conda goes first, since a wheel may need what only it has. Then it is held to the wheels' CUDA."""
        self._check_entries()
        first = self._choose(None, {})
        uses_cuda = any(map(is_for_the_gpu, first.builds.values())) or any(map(self._gpu_builds, first.named))
        try:
            problem, solution = self._search(self._with(first, None), False)
            if not uses_cuda:
                return problem, solution, first
        except Unsolvable:
            # An older build may suit the wheels. If they fail alone too, the first failure says most.
            try:
                solution = self._search(self._problem, False)[1]
            except Unsolvable:
                return *self._search(self._with(first, None), self._explain), first
        try:
            return self._beside(solution, first, uses_cuda)
        except Refused as refusal:
            if not (uses_cuda and (found := self._on_another_cuda(solution, first))):
                raise
            if not self._spec.cuda:
                return found
            remedy = f"This resolves:\n  cuda: {minor_of(found[1].release.version)}"
            raise self._refused(refusal.cause, remedy) from None

    def _beside(
        self, wheels: Solution, first: Environment, uses_cuda: bool
    ) -> tuple[Problem, Solution, Environment]:
        """Solve on the CUDA of `wheels`: with conda's newest builds, or else with those that suit them."""
        cuda = wheels if uses_cuda else None
        chosen = self._choose(cuda, {}) if cuda else first
        with suppress(Unsolvable):
            return *self._search(self._with(chosen, cuda), False), chosen
        versions = {
            name: str(wheels.versions[it]) for name, it in chosen.wheels.items() if it in wheels.versions
        }
        with suppress(Refused, Unsolvable):
            older = self._choose(cuda, versions)
            return *self._search(self._with(older, cuda), False), older
        return *self._search(self._with(chosen, cuda), self._explain), chosen

    def _on_another_cuda(
        self, wheels: Solution, first: Environment
    ) -> tuple[Problem, Solution, Environment] | None:
        """Try the nearest CUDA releases for which each package that needs one has a build."""
        minors, now = self._problem.toolkit.minors, minor_of(wheels.release.version)
        needy = [name for name, build in first.builds.items() if is_for_the_gpu(build)]
        self._look_up(needy)
        others = [it for it in minors if it != now and all(self._gpu_builds(name, it) for name in needy)]
        place = bisect_left(minors, now)  # The CUDA inside an old torch is not among them.
        others.sort(key=lambda it: (it.major != now.major, abs(minors.index(it) - place)))
        for minor in others[:_MOST_OTHER_CUDAS] if needy else ():
            problem = self._with(first, None)
            with suppress(Refused, Unsolvable):
                trial = replace(problem, spec=replace(problem.spec, cuda=str(minor)))
                return self._beside(self._search(trial, False)[1], first, True)
        return None

    def _check_entries(self) -> None:
        for name in self._entries:
            if name in PYTHON_ITSELF or is_in_the_toolkit(name):
                raise self._refused(
                    f"conda's {name} would be a second copy of what the image has",
                    "Remove it. The keys `python`, `cuda`, `cudnn`, `libraries` and `flavor` choose those.",
                )
        self._look_up(list(self._entries))
        for name in self._entries:
            if name not in self._projects:
                have = f"{' and '.join(self._channels)} {'has' if len(self._channels) == 1 else 'have'}"
                raise self._refused(
                    f"{have} no {name} for {self._target.platform}",
                    f"Check the name. For another channel's package, write CHANNEL::{name}, "
                    "or list the channel in ~/.condarc.",
                )
            if is_framework(wheel := self._projects[name].distribution):
                raise self._refused(
                    f"conda's {name} is not built for NVIDIA's wheels, or for the other packages' wheels",
                    f"Move it to `packages`, as {wheel}.",
                )

    def _look_up(self, names: Sequence[str]) -> None:
        new = set(names) - self._projects.keys()
        self._projects |= find_projects(new, self._channels, self._subdir, self._problem.index)

    def _gpu_builds(self, name: str, cuda: Version | None = None) -> list[Json]:
        """List a package's builds for a GPU that its entry allows, and that suit the Python and `cuda`."""
        entry, python = self._entries.get(name), self._target.python
        given = {"python": f"{python}.99", "python_abi": python}
        given |= dict.fromkeys(CUDA_RELEASE, str(cuda)) if cuda else {}
        return [
            build
            for build in self._projects[name].builds
            if is_for_the_gpu(build) and suits(build, given)
            if not entry or accepts(entry.version, build["version"])
        ]

    def _choose(self, cuda: Solution | None, versions: Mapping[str, str]) -> Environment:
        """Solve conda's side, on any CUDA if `cuda` is None. `versions` are those of the wheels."""
        chosen = self._installed(self._solve(cuda, versions, []))
        if cuda is None:
            return self._described(chosen, None)
        # A channel's newest build, or its first choice, is often for the CPU.
        minor = minor_of(cuda.release.version)
        on_the_cpu = sorted(it for it in chosen.named if not is_for_the_gpu(chosen.builds[it]))
        wishes = [
            [f"{name} =={it['version']} {it['build']}" for it in builds[:_MOST_GPU_BUILDS]]
            for name in on_the_cpu
            if (builds := self._gpu_builds(name, minor))
        ]
        chosen = self._installed(self._solve(cuda, versions, wishes)) if wishes else chosen
        asked_for = _with_parts([name for name, it in self._entries.items() if it.build], chosen.builds)
        for name in sorted(chosen.named - asked_for):
            if not is_for_the_gpu(chosen.builds[name]) and self._gpu_builds(name):
                chosen.notices.append(
                    f"{self._spec.origin('conda')}: {name} is built for the CPU alone, "
                    f"since none of its builds for a GPU resolves with CUDA {minor}"
                )
        if parts := [name for name in chosen.builds if is_in_the_toolkit(name)]:
            user = next(
                name
                for name, it in chosen.builds.items()
                if name not in parts and parts & dependencies(it).keys()
            )
            raise self._refused(
                f"conda's {user} needs {', '.join(parts)}, which would be a second copy of CUDA",
                "Use its wheel or its source, under `packages`.",
            )
        return self._described(chosen, cuda)

    def _solve(
        self, cuda: Solution | None, versions: Mapping[str, str], wishes: list[list[str]]
    ) -> list[Json]:
        python, as_of = self._target.python, self._spec.as_of
        abi = f"cp{python.replace('.', '')}"
        build = "cpython" if Version(python) < Version("3.13") else abi
        stand_ins = dict.fromkeys(PYTHON_ITSELF, f"{python}.99 0_{build}") | dict(versions)
        stand_ins |= {"python_abi": f"{python} 0_{abi}", "_python_abi3_support": "1.0", "pip": "99"}
        minor, bans = minor_of(cuda.release.version) if cuda else None, []
        if cuda:
            stand_ins["cuda-version"] = str(minor)
            if cuda.pairing.is_bundled:
                bans.append("cudatoolkit <0.0a0")
            else:
                stand_ins["cudatoolkit"] = str(cuda.release.version)
            for name, library in CONDA_LIBRARIES.items():
                if version := self._library_version(library, cuda):
                    # conda numbers NCCL with one more part than its wheel does.
                    stand_ins[name] = f"{version}.99" if library.separate else version
                else:
                    bans.append(f"{name} <0.0a0")
        options: Json = {
            "platforms": [self._subdir, "noarch"],
            "virtual_packages": virtual_packages(self._target) | {"__cuda": str(minor or 99)},
            "stand_ins": stand_ins,
            "constraints": bans,
            "kept": self._kept,
            "before": f"{as_of}T23:59:59" if as_of else None,
            "wishes": wishes,
        }
        solved, key = self._solver.solved, repr((self._spec.conda, options))
        try:
            if key not in solved:
                progress.doing("solving the conda packages")
                solved[key] = conda_solve(self._spec.conda, self._channels, **options)
            return solved[key]
        except Refused as error:
            beside = f"Python {python}" + (f" and CUDA {minor}" if cuda else "")
            raise self._refused(
                f"with the image's {beside}, {error.cause}",
                f"Change those versions, or `python`{' or `cuda`' if cuda else ''}. {error.remedy}",
            ) from None

    def _library_version(self, library: Library, cuda: Solution) -> str | None:
        """Find the version of a library's wheel: the stack's, or else the one that would be added."""
        wheel = library.wheel_for(cuda.pairing.major)
        if cuda.pairing.is_bundled:
            return None  # Only torch can use the copy inside it.
        if version := cuda.versions.get(wheel) or cuda.release.pins.get(wheel):
            return str(version)
        if not library.separate or (library is CUDNN and self._spec.cudnn == "none"):
            return None
        return next(map(str, reversed(self._problem.versions(wheel))), None)

    def _installed(self, solved: Sequence[Json]) -> Environment:
        """Keep what the spec's packages need, as far as the dependencies that wheels supply."""
        builds, chosen = {it["name"]: it for it in solved}, Environment()
        chosen.named = {it for it in _with_parts(self._entries, builds) if not is_in_the_toolkit(it)}
        may_be_pythons = (name for name, it in builds.items() if it["parts"] or "python" in dependencies(it))
        self._look_up([*chosen.named, *may_be_pythons])
        waiting = sorted(chosen.named)
        while waiting:
            name = waiting.pop()
            if name in chosen.builds or name not in builds:
                continue
            if name not in chosen.named and self._comes_as_a_wheel(builds[name]):
                chosen.wheels[name] = self._projects[name].distribution
            elif links_torch(builds[name]):
                raise self._refused(
                    f"conda's {name} is compiled against conda's torch, and the image's torch is a wheel",
                    "Use its wheel or its source, under `packages`.",
                )
            else:
                chosen.builds[name] = builds[name]
                # Until the CUDA is known, conda's own libraries are in the solution.
                is_cudas = name in (*CONDA_LIBRARIES, *CUDA_RELEASE)
                waiting += [] if is_cudas else dependencies(builds[name])
        for name in (*CONDA_LIBRARIES, *CUDA_RELEASE):
            chosen.builds.pop(name, None)
        return chosen

    def _comes_as_a_wheel(self, build: Json) -> bool:
        project = self._projects.get(build["name"])
        if project is None or not project.distribution:
            return False
        if any(it.name == project.distribution and it.is_direct for it in self._problem.packages):
            return True
        # Its wheel would bring the wheel of what must come from conda.
        needs = (self._projects.get(name) for name in dependencies(build))
        brings_one = any(it and it.is_on_the_index and not it.is_better_as_a_wheel for it in needs)
        return project.is_better_as_a_wheel and (is_framework(project.distribution) or not brings_one)

    def _described(self, chosen: Environment, cuda: Solution | None) -> Environment:
        """Give it its entries for the lock, and its stand-ins for uv."""
        packages = {name: locked_package(chosen.builds[name], "env") for name in sorted(chosen.builds)}
        read = [it for it in packages if it in chosen.named or "python" in dependencies(chosen.builds[it])]
        # Until the CUDA is known, a build for a GPU is unlikely to be the final one, and is not fetched.
        guessed = {
            it: self._guessed(packages[it]) for it in read if not cuda and is_for_the_gpu(chosen.builds[it])
        }
        read = [name for name in read if name not in guessed]
        contents = guessed | dict(zip(read, conda_contents([packages[name] for name in read]), strict=True))
        stand_ins: dict[str, Package] = {}
        for name, package in packages.items():
            found = contents.get(name, {}).get("distributions", {})
            own = {canonicalize_name(it): found[it] for it in sorted(found)}
            provides = {str(it): _version(fields["version"]) for it, fields in own.items()}
            needs = list(self._requirements(chosen, name, cuda))
            for wheel, version in provides.items():
                declared = filter(_is_a_plain_requirement, own[canonicalize_name(wheel)]["requires"])
                stand_ins[wheel] = self._stand_in(wheel, version, [*needs, *declared])
            if needs and not provides:
                wheel = canonicalize_name(f"conda-{name}")
                stand_ins[wheel] = self._stand_in(wheel, _version(package.version), needs)
            if name in chosen.named and (scripts := contents[name]["scripts"]):
                chosen.notices.append(
                    f"{self._spec.origin('conda')}: conda would run {', '.join(scripts)} for {name}, "
                    "and the image does not. If it is needed, use `env` or `run`."
                )
            packages[name] = package.model_copy(
                update={"named": name in chosen.named, "provides": tuple(provides.items())}
            )
        return replace(chosen, packages=tuple(packages.values()), stand_ins=tuple(stand_ins.values()))

    def _guessed(self, package: CondaPackage) -> Json:
        name = self._projects[package.name].distribution
        return {
            "distributions": {name: {"version": package.version, "requires": []}} if name else {},
            "scripts": [],
        }

    def _requirements(self, chosen: Environment, name: str, cuda: Solution | None) -> Iterator[str]:
        """List the wheels that supply a package's dependencies."""
        for dependency, rests in dependencies(chosen.builds[name]).items():
            if wheel := chosen.wheels.get(dependency):
                releases = list(self._problem.index.releases(wheel))
                yield from (wheel + as_specifier(it.partition(" ")[0] or None, releases) for it in rests)
            elif cuda and (dependency in CONDA_LIBRARIES or dependency == "cudatoolkit"):
                everything = (it for it in LIBRARIES if it.default and not it.separate)
                for library in [CONDA_LIBRARIES[dependency]] if dependency in CONDA_LIBRARIES else everything:
                    if version := self._library_version(library, cuda):
                        yield f"{library.wheel_for(cuda.pairing.major)}=={version}"

    def _stand_in(self, name: str, version: str, requirements: Sequence[str]) -> Package:
        if any(it.name == name and (it.address or it.wheel) for it in self._problem.packages):
            raise self._refused(
                f"{name} would be installed twice: from `conda`, and from its place in `packages`",
                "Keep one of the two.",
            )
        filename, content = metadata_wheel(name, version, [f"Requires-Dist: {it}" for it in requirements])
        # uv remembers a local wheel by its path.
        path = self._solver.folder / f"conda-{hashlib.sha256(content).hexdigest()[:16]}" / filename
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return Package(name, f"{name}=={version}", self._spec.origin("conda"), path)

    def _with(self, chosen: Environment, cuda: Solution | None) -> Problem:
        spec = replace(self._spec, packages=(*self._spec.packages, *chosen.stand_ins))
        return replace(self._problem, spec=replace(spec, cuda=str(cuda.release.version)) if cuda else spec)


def _with_parts(names: Iterable[str], builds: Mapping[str, Json]) -> set[str]:
    return reachable(names, {name: builds.keys() & build["parts"] for name, build in builds.items()})


def _version(text: str | None) -> str:
    with suppress(InvalidVersion):
        return str(Version(text or ""))
    return "0"


def _is_a_plain_requirement(text: str) -> bool:
    """A package's metadata must not send the solver to an address."""
    with suppress(InvalidRequirement):
        return not Requirement(text).url
    return False
