"""One platform's solving task, and the tests of whether a release suits it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imgbuild.check.frameworks import compiles_at_run_time
from imgbuild.check.gpus import can_target, gpu_number, runs_on
from imgbuild.check.nvidia import CUDNN, FAMILIES, MINORS, driver_suffices, family_wheels, is_from_the_toolkit
from imgbuild.fetch.evidence import Contents, declared, read_contents
from imgbuild.fetch.indexes import index_for
from imgbuild.fetch.kernels import read_code
from imgbuild.fetch.listing import IndexFile, http_client
from imgbuild.fetch.rules import PROJECTS, Project, Rule, admits, loads_libraries
from imgbuild.host.platforms import forbids_executable_stack
from imgbuild.host.tasks import run_tasks
from imgbuild.solve.archives import Resolver
from imgbuild.solve.edits import Edits, TryChange
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.pins import Hints
from imgbuild.solve.target import Target, pinned_version
from imgbuild.solve.toolkit import PACKAGE, Toolkit
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable, choose_files, removal
from imgbuild.spec.gpus import gpu_architecture
from imgbuild.spec.model import Package, Spec

WORKERS = 8


class WheelReader:
    """The contents of the wheels that one solve looks at, each read once."""

    def __init__(self, index: PackageIndex) -> None:
        self._index = index
        self._read: dict[str, Contents] = {}
        self.code = cache(self._code)
        self._named = {package.name for package in index.spec.packages if package.is_direct}

    def of_releases(
        self, name: str, versions: Collection[Version], target: Target
    ) -> dict[Version, Contents]:
        """Read those of a package's releases that have a wheel for the target."""
        files = {it: file for it in versions if (file := self._index.best_file(name, it, target))}
        return dict(zip(files, self.read([(name, file) for file in files.values()]), strict=True))

    def read(self, files: Collection[tuple[str, IndexFile]]) -> list[Contents]:
        def read_one(entry: tuple[str, IndexFile]) -> None:
            name, file = entry
            thorough = name in self._named and name not in PROJECTS
            self._read[file.filename] = read_contents(file, thorough, client, self._index.settings)

        if new := [(name, file) for name, file in files if file.filename not in self._read]:
            with http_client(self._index.settings) as client:
                run_tasks(read_one, new, WORKERS)
        return [self._read[file.filename] for _, file in files]

    def _code(self, file: IndexFile) -> tuple[str, ...]:
        with http_client(self._index.settings) as client:
            return read_code(file, client, self._index.settings)


@dataclass(frozen=True)
class Pairing:
    """The CUDA minor releases and cuDNN releases still open, all of one CUDA major and one cuDNN major."""

    minors: tuple[Version, ...]
    cudnns: tuple[Version, ...]
    """Empty where there may be no wheel of cuDNN."""
    is_bundled: bool = False
    """Whether its one minor release comes inside torch, and so with none of NVIDIA's wheels."""

    @property
    def major(self) -> int:
        return self.minors[0].major

    @property
    def has_nvcc(self) -> bool:
        """NVIDIA's wheels and conda-forge have it from CUDA 12 on, and it needs the wheels' headers."""
        return self.major >= 12 and not self.is_bundled

    @property
    def cudnn_wheel(self) -> str:
        return CUDNN.wheel_for(self.major)

    def suits(self, rule: Rule) -> bool:
        return any(admits(rule.cuda, minor) for minor in self.minors) and (
            not rule.cudnn or any(admits(rule.cudnn, version) for version in self.cudnns)
        )


class Mismatch(NamedTuple):
    key: str
    """The spec's key that the release is at odds with."""
    text: str


@dataclass(frozen=True)
class Problem:
    spec: Spec
    target: Target
    index: PackageIndex
    resolver: Resolver
    toolkit: Toolkit
    reader: WheelReader
    preferred: Mapping[str, str] = field(default_factory=dict)
    preferred_cuda: Version | None = None
    bounds: tuple[str, ...] = ()
    """Constraints of the search's own, while it follows a hint or looks for newer releases."""
    raising: str = ""
    """The package that it looks for a newer release of."""
    tolerated: tuple[str, ...] = ()
    """Meanwhile, what the answer so far tolerates."""
    archives: frozenset[str] = frozenset()
    """The packages that may be built from the source archives on their index."""
    hints: Hints = field(default_factory=Hints)
    trial: Edits | None = None
    """The change that is being tried, if this is no solve of the spec as it is written."""
    try_change: TryChange = field(default=lambda _: Failure())

    @cached_property
    def packages(self) -> list[Package]:
        removed = self.target.removed(self.spec)
        return [it for it in self.target.applicable(self.spec.packages) if it.name not in removed]

    @cached_property
    def constraints(self) -> list[Package]:
        return self.target.applicable(self.spec.constraints)

    @cached_property
    def overrides(self) -> list[Package]:
        return self.target.applicable(self.spec.overrides)

    @cached_property
    def requirements(self) -> dict[str, Requirement]:
        merged: dict[str, Requirement] = {}
        for package in self.packages:
            own = Requirement(package.requirement)
            entry = merged.setdefault(package.name, Requirement(package.name))
            # A local wheel's metadata may lack the local version that its name has.
            entry.specifier &= SpecifierSet() if package.wheel else own.specifier
            entry.extras |= own.extras
        return merged

    @cached_property
    def direct(self) -> set[str]:
        """The packages that somebody asked for. A project's lock also lists what those need."""
        return {package.name for package in self.packages if package.is_direct}

    @cached_property
    def local(self) -> dict[str, Path]:
        return {package.name: package.wheel for package in self.packages if package.wheel}

    @cached_property
    def gpus(self) -> dict[str, str]:
        """Each wanted architecture, with its title in a message."""
        typed = {gpu_architecture(name): name for name in self.spec.gpus}
        return {gpu: gpu if name == gpu else f"{gpu} ({name})" for gpu, name in typed.items()}

    @cached_property
    def overridden(self) -> set[str]:
        return {package.name for package in self.overrides}

    @cached_property
    def pins(self) -> dict[str, Version]:
        """The release of each package that the spec allows no choice of."""
        entries = (*self.target.applicable(self.spec.packages), *self.constraints, *self.overrides)
        return {it.name: pin for it in entries if (pin := pinned_version(Requirement(it.requirement)))}

    def is_settled(self, name: str, version: Version) -> bool:
        """Tell whether the spec or an earlier lock has chosen this release."""
        return name in self.pins or name in self.local or self.preferred.get(name) == str(version)

    def request(self) -> Request:
        # To uv an override also replaces the spec's own requirement, with its extras.
        own = {name: self.requirements[name] for name in self.overridden & set(self.requirements)}
        overrides = [Requirement(package.requirement) for package in self.overrides]
        for override in overrides:
            override.extras |= own.get(override.name, override).extras
        constraints = [package.requirement for package in self.constraints]
        constraints += [f"{name}{requirement.specifier}" for name, requirement in own.items()]
        return Request(
            tuple(map(str, self.requirements.values())),
            (*constraints, *self.bounds),
            self.local,
            self.preferred,
            (*map(str, overrides), *map(removal, self.target.removed(self.spec))),
            self.spec.as_of,
            self._undated if self.spec.as_of else (),
            archives=self.archives,
            no_deps=tuple(
                sorted(self.requirements.keys() - {it.name for it in self.packages if not it.no_deps})
            ),
        )

    def resolve(self, request: Request) -> Resolution:
        return self.resolver.resolve(request, self.target)

    def lacking(self, failure: Failure) -> set[str]:
        """List the further packages whose source archives may mend a failure.

        A release from before a package had wheels counts only if the spec's floor for it admits that one.
        """
        names = self.resolver.lacking(failure, self.target)
        for name in failure.lack_wheels & self.requirements.keys():
            wanted = self.requirements[name].specifier
            has_floor = any(each.operator in (">=", ">", "~=") for each in wanted)
            if has_floor and any(it in wanted for it in self.resolver.releases(name, self.target)):
                names.add(name)
        return names - self.archives

    def most_telling(self, failures: Sequence[Failure]) -> Failure:
        """Choose the first, unless a source archive may mend another: that one must not be hidden."""
        mendable = (it for it in failures if self.lacking(it))
        return next(mendable, failures[0] if failures else Failure())

    def resolves(self, request: Request) -> bool:
        try:
            self.resolve(request)
        except Unsolvable:
            return False
        return True

    def placeholders(self, found: Resolution) -> dict[str, Path]:
        return {name: path for name, path in found.request.local.items() if name not in self.local}

    def real_versions(self, found: Resolution) -> dict[str, Version]:
        placeholders = self.placeholders(found)
        return {name: version for name, version in found.versions.items() if name not in placeholders}

    def files(self, found: Resolution) -> dict[str, IndexFile]:
        """Return the wheels, apart from placeholders and NVIDIA's libraries."""
        versions = {name: it for name, it in self.real_versions(found).items() if name not in self.local}
        listed = {name: it for name, it in versions.items() if not is_from_the_toolkit(name)}
        files = choose_files(listed, self.target, self.index)
        return files | {name: IndexFile(path.name, path.as_uri()) for name, path in self.local.items()}

    def contents(self, found: Resolution) -> dict[str, Contents]:
        files = self.files(found)
        return dict(zip(files, self.reader.read(files.items()), strict=True))

    def declared_ranges(self, found: Resolution, name: str) -> list[tuple[str, str]]:
        """List each user of a package with the range that it declares, whatever its extras."""
        users = found.needed_by[name] if name not in self.overridden else ()
        contents = self.contents(found) if users else {}
        return [
            (user, str(need.specifier))
            for user in users
            if user in contents
            for extra, need in declared(contents[user], self.target.markers)
            if need.name == name and not extra
        ]

    @cached_property
    def _undated(self) -> tuple[str, ...]:
        """What `as_of` leaves alone: pins, what they pin in turn, and CUDA, which moves by releases."""
        names = {name for release in self.toolkit.versions for name in self.toolkit.release(release).pins}
        names |= {PACKAGE, *(name for major in FAMILIES for name in family_wheels(major)), *self.pins}
        waiting = [(name, version) for name, version in self.pins.items() if name not in self.local]
        while waiting:
            name, version = waiting.pop()
            for contents in self.reader.of_releases(name, [version], self.target).values():
                for extra, requirement in declared(contents, self.target.markers):
                    if requirement.name not in names and (pin := pinned_version(requirement)) and not extra:
                        names.add(requirement.name)
                        waiting.append((requirement.name, pin))
        return tuple(sorted(names))

    def existed(self, name: str, version: Version) -> bool:
        """Tell whether a release is old enough for `as_of`."""
        day = self.index.releases(name).get(version) if self.spec.as_of else None
        return day is None or str(day) <= str(self.spec.as_of)

    def requirement(self, name: str, specifier: str) -> str:
        """Spell a named package's requirement with another range."""
        extras = sorted(self.requirements[name].extras)
        return name + (f"[{','.join(extras)}]" if extras else "") + specifier

    def versions(self, name: str) -> tuple[Version, ...]:
        wheels = self.index.versions(name, self.target.machine)
        archives = self.resolver.releases(name, self.target) if name in self.archives else ()
        return (
            tuple(sorted({*wheels, *(it for it in archives if not it.is_prerelease)})) if archives else wheels
        )

    def wanted_versions(self, name: str) -> list[Version]:
        bounds = self._bounds.get(name, "")
        return [version for version in self._admitted(name) if admits(bounds, version)]

    def _admitted(self, name: str) -> list[Version]:
        specifier = str(self.requirements[name].specifier) if name in self.requirements else ""
        return [version for version in self.versions(name) if admits(specifier, version)]

    @cached_property
    def _bounds(self) -> dict[str, str]:
        merged: dict[str, SpecifierSet] = {}
        for bound in map(Requirement, self.bounds):
            merged[bound.name] = merged.get(bound.name, SpecifierSet()) & bound.specifier
        return {name: str(specifier) for name, specifier in merged.items()}

    def is_other_build(self, name: str) -> bool:
        """Tell whether the package may be built differently from the one that the tables describe."""
        return (
            name in self.local
            or index_for(name, self.spec.indexes) is not None
            or "+" in str(self.requirements.get(name, ""))
        )

    def has_rules(self, name: str) -> bool:
        return name in self._with_rules

    @cached_property
    def _with_rules(self) -> set[str]:
        """A release beyond the table is taken to be like the last one, unless the spec insists on it."""

        def only_newer(name: str, project: Project) -> bool:
            wanted = self._admitted(name) if name in self.requirements else []
            return bool(wanted) and not any(map(project.knows, wanted))

        own = {name: project for name, project in PROJECTS.items() if not self.is_other_build(name)}
        return {name for name, project in own.items() if not only_newer(name, project)}

    def rules(self, name: str, version: Version) -> list[Rule]:
        """Return the rules about the default build, if that is the one in use."""
        if not self.has_rules(name) or version.local:
            return []
        rules = _matching(name, version)
        # The architectures were read from x86-64 wheels. On arm64, that is left to the probes.
        return [replace(rule, code=()) for rule in rules] if self.target.is_arm else rules

    def can_compile(self, name: str, minors: Iterable[Version]) -> bool:
        """Tell whether one of these CUDA releases knows the spec's GPUs, if the package compiles for them."""
        if not (self.gpus and compiles_at_run_time([name])):
            return True
        return any(all(can_target(str(minor), gpu_number(gpu)) for gpu in self.gpus) for minor in minors)

    def fits(self, name: str, version: Version, pairing: Pairing) -> bool:
        if not self.can_compile(name, pairing.minors) or (pairing.is_bundled and loads_libraries(name)):
            return False
        return all(map(pairing.suits, self.rules(name, version))) and not any(self.mismatches(name, version))

    def mismatches(self, name: str, version: Version) -> Iterator[Mismatch]:
        """Say why that release cannot be used, whichever CUDA and cuDNN it is given."""
        if self.has_rules(name) and version < Version(PROJECTS[name].oldest):
            yield Mismatch(
                "packages", f"is older than {PROJECTS[name].oldest}, the oldest that imgbuild supports"
            )
        rules = self.rules(name, version)
        built = next((rule.built for rule in rules if rule.built), None)
        for rule in rules:
            if rule.executable_stack and forbids_executable_stack(self.target.glibc.release):
                text = (
                    f"asks for an executable stack, which the base's glibc {self.target.glibc} does not load"
                )
                yield Mismatch("base", text)
            if rule.cpu_on_arm and self.target.is_arm:
                yield Mismatch("platforms", "is built for the CPU alone on linux/arm64")
            for gpu, title in self.gpus.items() if rule.code else ():
                if not runs_on(rule.code, gpu):
                    yield Mismatch("gpus", f"has no code for {title}")
                elif (needed := _jit_driver(rule, built, gpu)) and not driver_suffices(
                    self.spec.driver or needed, needed
                ):
                    yield Mismatch("driver", f"has only PTX for {gpu}, which needs driver {needed}")


@cache
def _matching(name: str, version: Version) -> list[Rule]:
    return PROJECTS[name].matching(version)


def _jit_driver(rule: Rule, built: str | None, gpu: str) -> str | None:
    native = runs_on((each for each in rule.code if each.startswith("sm_")), gpu)
    return MINORS[built].driver if not native and built in MINORS else None


class Adjustment(NamedTuple):
    """A change to a request whose resolution cannot stand."""

    options: list[Request]
    """Tried in order. With none, there is no solution."""
    reason: Failure = Failure()
