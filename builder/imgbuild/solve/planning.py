"""Works out all that a source's builder holds: compilers, the stack's own wheels, and wheels of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple, Protocol

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.check.conventions import package_of_module
from imgbuild.check.gpus import gpu_number, runs_on
from imgbuild.check.nvidia import COMPILER_LIBRARIES, is_from_the_toolkit
from imgbuild.errors import Refused
from imgbuild.fetch.digest import architectures
from imgbuild.fetch.outline import core_metadata
from imgbuild.fetch.recipes import IMPORTED, recipe_for
from imgbuild.fetch.rules import is_framework
from imgbuild.host.files import Json
from imgbuild.lock import Base, Source, Stack, Wheel, with_nested
from imgbuild.solve.archives import Buildable, NeedsRust, Resolver
from imgbuild.solve.index import PackageIndex
from imgbuild.solve.pins import KeptPins
from imgbuild.solve.search import Solution
from imgbuild.solve.system import build_packages, compiler_packages, python_packages
from imgbuild.solve.target import Target, minor_of
from imgbuild.solve.uv import Request, Resolution, Unsolvable, choose_wheels, removal
from imgbuild.spec.model import DEFAULT_PLATFORM, SourceSettings

StandIns = Mapping[str, str]
"""The versions of torch and of CUDA that a setup.py is shown in their place."""


class Describe(Protocol):
    def __call__(
        self, source: Source, platform: str, stack: Stack, stand_ins: StandIns | None, is_last_try: bool
    ) -> Json:
        """Ask a source's back end for its `requires` and `metadata`, in a builder on that stack.

        The metadata is empty if the build must first be given those. On the last try that is an error,
        unless there are `stand_ins`.
        """


# Half a year after each Python's release. By then its build tools had wheels for it, and worked.
_TOOLS_READY = {
    "3.8": date(2020, 4, 14),
    "3.9": date(2021, 4, 5),
    "3.10": date(2022, 4, 4),
    "3.11": date(2023, 4, 24),
    "3.12": date(2024, 4, 2),
    "3.13": date(2025, 4, 7),
}
_ANY_STACK = {"torch": "2.8.0", "cuda": "12.8"}
_FIXES_FOLLOW = timedelta(days=30)
# The second runs the first's code, and not every torch knows its name.
_RUNS_CODE_OF = {"sm_103": "sm_100", "sm_107": "sm_100", "sm_121": "sm_120"}
# PyTorch's own wheels do without these, whose GPUs run an older architecture's code.
_LEFT_OUT = ("sm_35", "sm_37", "sm_52", "sm_61", "sm_89")


class Against(NamedTuple):
    """The solved stack that sources are built against."""

    stack: Stack
    solution: Solution
    target: Target


class Placed(NamedTuple):
    file: Wheel | Buildable
    wheel: Path
    """What uv is given: the wheel itself, or the source's stand-in."""


class Planner:
    def __init__(self, index: PackageIndex, base: Base, python: str, folder: Path, ask: Describe) -> None:
        self.index, self.base, self._python, self._ask = index, base, python, ask
        # Each needs the other, since a source's builder may hold sources too.
        self.resolver = Resolver(index, folder, self.describe)
        self.kept = KeptPins()
        self.places: dict[str, Placed] = {}
        """The packages that the spec names by their place, as far as they have been read."""

    def describe(self, candidate: Buildable, against: Against | None = None) -> Buildable:
        """Complete a candidate's metadata by the cheapest means that is right.

        Those are its files, a container with no compiler and a stand-in for the stack, and its whole builder.
        An archive that needs the stack is taken at its publisher's word, since the stack is not solved yet.
        Another source comes back without metadata if it has to wait for that.
        """
        if candidate.needs_rust:
            raise NeedsRust(candidate.source.name)
        outline, needs_stack = candidate.outline, candidate.needs_stack
        known = outline.static or (outline.published if needs_stack else None)
        if known and (needs_stack or not outline.must_ask):
            return replace(candidate, metadata=known)

        is_early = needs_stack and not against
        is_light_enough = not outline.follows_stack if is_early else needs_stack or candidate.compiles
        ways = [self._ask_lightly] if is_light_enough else []
        ways += [] if is_early else [self._ask_fully]
        for ask, is_last_try in product(ways, (False, True)):
            found = ask(candidate, against, is_last_try)
            candidate = replace(candidate, asked=tuple(dict.fromkeys([*candidate.asked, *found["requires"]])))
            if found["metadata"]:
                return replace(candidate, metadata=core_metadata(found["metadata"]))
            if candidate.needs_stack != needs_stack:
                return self.describe(candidate, against)
        return candidate if candidate.source.address else _not_described(candidate)

    def _ask_lightly(self, candidate: Buildable, against: Against | None, is_last_try: bool) -> Json:
        target, stand_ins = self._home, dict(_ANY_STACK if candidate.needs_stack else {})
        if against:
            torch = against.solution.versions.get("torch")
            stand_ins = {
                "torch": torch.base_version if torch else "",
                "cuda": str(minor_of(against.stack.cuda)),
            }
        if not candidate.needs_torch:
            stand_ins.pop("torch", None)
        requirements = self._build_requirements(candidate, target, {})
        own = [it for it in requirements if not (is_framework(it.name) or is_from_the_toolkit(it.name))]
        try:
            found = self._resolve(candidate, own, target, {}, overrides=(removal("torch"),))
            wheels, nested = self.files(
                {it: found.versions[it] for it in found.pins if it != "pip"}, found, target
            )
            built = tuple(self.plan(it, target, None, (candidate.source.name,)) for it in nested)
        except Refused:
            return {"requires": [], "metadata": ""}
        source = candidate.source.model_copy(update={"requires": tuple(wheels), "built_requires": built})
        return self._ask(source, target.platform, self._bare_stack, stand_ins, is_last_try)

    def _ask_fully(self, candidate: Buildable, against: Against | None, is_last_try: bool) -> Json:
        target = against.target if against else self._home
        source = self.plan(candidate, target, against)
        stack = self.with_nvcc(against, [source]) if against else self._bare_stack
        return self._ask(source, target.platform, stack, None, is_last_try)

    def plan(
        self, candidate: Buildable, target: Target, against: Against | None, chain: tuple[str, ...] = ()
    ) -> Source:
        source = candidate.source
        if source.name in chain:
            cycle = " needs ".join([*chain, source.name])
            raise Refused(
                f"none of these can be built first: {cycle}", "Take a release of one that has a wheel."
            )
        if candidate.needs_stack and not against:
            _not_described(candidate)
        has_nvcc = against is not None and against.solution.pairing.has_nvcc
        takes_nvcc = candidate.uses_nvcc if has_nvcc else candidate.needs_nvcc
        compiler = "cuda" if takes_nvcc else "c" if candidate.compiles else "none"
        packages = against.stack.packages if against else {}
        requirements = self._build_requirements(candidate, target, packages)

        roots = {it.name for it in requirements if against and _is_the_stacks(it, against)}
        found = self._resolve(
            candidate, [it for it in requirements if it.name not in roots], target, packages
        )
        listed = {name: it for name, it in found.versions.items() if name != "pip" and name not in roots}
        wheels, nested = self.files(listed, found, target)
        gpus: tuple[str, ...] = ()
        shares: tuple[str, ...] = ()
        cuda = None
        if against:
            stack, solved = against.stack, against.solution.resolution
            if compiler == "cuda":
                wheels += _toolkit_wheels(candidate, against, self.index)
                cuda = minor_of(stack.cuda)
            shared = {name for name in solved.versions if roots & solved.roots(name)} - listed.keys()
            if candidate.needs_stack:
                shared |= {it.name for it in stack.wheels if it.role in ("cuda", "cudnn")}
            built = shared - {wheel.name for wheel in stack.wheels} - {"pip"}
            nested += self.files({it: solved.versions[it] for it in built}, solved, target)[1]
            shared -= {wheel.name for wheel in wheels}
            shares = tuple(it.name for it in stack.wheels if it.name in shared)
            gpus = self._gpus(candidate, stack) if candidate.has_kernels else ()
        return source.model_copy(
            update={
                "compiler": compiler,
                "gpus": gpus,
                "system": self._system(candidate, cuda) if compiler != "none" else (),
                "shares": shares,
                "requires": tuple(sorted(wheels, key=lambda wheel: wheel.name)),
                "built_requires": tuple(
                    self.plan(it, target, against, (*chain, source.name)) for it in nested
                ),
            }
        )

    def files(
        self, versions: Mapping[str, Version], found: Resolution, target: Target
    ) -> tuple[list[Wheel], list[Buildable]]:
        """Sort releases into those that are wheels and those that must be built."""
        placed = [self.places[name].file for name in sorted(versions) if name in self.places]
        built = sorted(versions.keys() & found.sources)
        listed = {name: it for name, it in versions.items() if name not in (*built, *self.places)}
        return (
            [*choose_wheels(listed, target, self.index), *(it for it in placed if isinstance(it, Wheel))],
            [
                *(self.resolver.candidate(name, versions[name], target) for name in built),
                *(it for it in placed if isinstance(it, Buildable)),
            ],
        )

    def with_nvcc(self, against: Against, sources: Sequence[Source]) -> Stack:
        """Give the stack conda's part of nvcc for its builds, unless none needs it or the image has it."""
        stack, target, release = against.stack, against.target, against.solution.release
        if all(it.compiler != "cuda" for it in with_nested(sources)) or any(
            it.role == "nvcc" for it in stack.conda
        ):
            return stack
        kept = self.kept.conda if self.kept.cuda == release.version else ()
        return stack.model_copy(update={"build_conda": compiler_packages(target, release, kept)})

    def _build_requirements(
        self, candidate: Buildable, target: Target, stack: Mapping[str, str]
    ) -> list[Requirement]:
        """List them. Those of the spec replace any others for the same package."""
        outline = candidate.outline
        lines = [*outline.build_requires, *candidate.asked, *candidate.recipe.requires]
        lines += [
            package_of_module(module)
            for module in (*outline.imports, *outline.may_import)
            if module in IMPORTED and module != "torch"
        ]
        lines += ["torch", "setuptools", "ninja", "packaging"] if candidate.needs_torch else []
        found = list(_applicable(lines, target))
        if "numpy" in stack:
            # What is compiled against NumPy 1 does not import under NumPy 2.
            found = [Requirement("numpy") if it.name == "oldest-supported-numpy" else it for it in found]
        names = {requirement.name for requirement in found}
        found += (it for it in map(Requirement, _limits(candidate, target, stack, names)) if it.name in names)
        own = self.index.spec.source.get(candidate.source.name, SourceSettings()).requires
        wanted = list(_applicable(own, target))
        return [*(it for it in found if it.name not in {each.name for each in wanted}), *wanted]

    def _resolve(
        self,
        candidate: Buildable,
        requirements: list[Requirement],
        target: Target,
        stack: Mapping[str, str],
        overrides: tuple[str, ...] = (),
    ) -> Resolution:
        name = candidate.source.name
        last = self.kept.files.get(name)
        earlier = (*last.requires, *last.built_requires) if isinstance(last, Source) else ()
        is_same = isinstance(last, Source) and last.version == candidate.source.version
        local = {it.name: self.places[it.name].wheel for it in requirements if it.name in self.places}
        request = Request(
            tuple(map(str, requirements)),
            tuple(f"{it}=={version}" for it, version in stack.items() if is_framework(it)),
            local,
            {it.name: it.version for it in earlier if is_same},
            overrides,
        )
        has_torch = candidate.needs_torch and "torch" in stack
        torch = self.index.releases("torch").get(Version(stack["torch"])) if has_torch else None
        day = _build_day(candidate, target, torch)
        # What the spec asks for may be of any age, and so may what the day cannot supply.
        own = self.index.spec.source.get(name, SourceSettings()).requires
        undated = (
            *(Requirement(it).name for it in own),
            *(it.name for it in requirements if _has_floor(it, "cython")),
        )
        found: Resolution | Unsolvable | None = None
        if day:
            with suppress(Refused):  # The index may have no upload times.
                found = self.resolver.widened(replace(request, as_of=str(day), undated=undated), target)[1]
        if not isinstance(found, Resolution):
            found = self.resolver.widened(request, target)[1]
        if isinstance(found, Unsolvable):
            raise Refused(
                "\n  ".join(
                    [
                        f"what {name} needs in order to be built cannot be had",
                        *found.failure.text.splitlines(),
                    ]
                ),
                "An entry under `requires` replaces the package's own:\n"
                f"  source:\n    {name}:\n      requires: []",
            )
        return found

    def _gpus(self, candidate: Buildable, stack: Stack) -> tuple[str, ...]:
        spec, recipe, code = self.index.spec, candidate.recipe, candidate.outline.gpu_code
        oldest = min((gpu_number(it.replace("compute", "sm")) for it in code), default=recipe.oldest_gpu)
        wanted = architectures(spec, "gpus")
        if too_old := [gpu for gpu in wanted if gpu_number(gpu) < oldest]:
            raise Refused(
                f"{candidate.source.name} has no kernels for {too_old[0]}; its oldest are for sm_{oldest}",
                f"Take that GPU out of `gpus` ({spec.origin('gpus')}), or do without the package.",
            )
        served = [gpu for gpu in stack.gpus if gpu not in _LEFT_OUT and gpu_number(gpu) >= oldest]
        chosen = wanted or [gpu for gpu in served if runs_on(code, gpu)] or served
        compiled = {gpu if gpu in recipe.exact_gpus else _RUNS_CODE_OF.get(gpu, gpu) for gpu in chosen}
        return tuple(sorted(compiled, key=gpu_number))

    def _system(self, candidate: Buildable, cuda: Version | None) -> tuple[str, ...]:
        name = candidate.source.name
        if cuda and cuda.major < 12:
            raise Refused(
                f"{name} needs nvcc, and there is none for CUDA {cuda.major}",
                "Use CUDA 12 or newer, or a wheel of it. "
                f"For a build with no GPU code: `source: {{{name}: {{cuda: false}}}}`.",
            )
        if recipe_for(name, self.index.spec).apt and not self.base.apt:
            raise Refused(
                f"the build of {name} needs OS packages, and the base {self.base.reference} has no apt",
                "Use a base that has them, or a wheel of it.",
            )
        return build_packages(self.index.spec, self.base, cuda, own_python=self.base.python == self._python)

    @cached_property
    def _home(self) -> Target:
        """Metadata is read on one platform, so that locking for another needs no emulator."""
        platforms = self.index.spec.platforms
        platform = DEFAULT_PLATFORM if DEFAULT_PLATFORM in platforms else platforms[0]
        return Target(platform, Version(self.base.glibc), self._python)

    @cached_property
    def _bare_stack(self) -> Stack:
        own = self.base.python == self._python
        python = () if own else python_packages(self._home, self.kept.conda)
        return Stack(cuda="0", cudnn=None, python=self._python, wheels=(), conda=python, driver="0")


def _build_day(candidate: Buildable, target: Target, torch_day: date | None) -> date | None:
    """Return the day whose setuptools and Cython an archive was written for. Later ones drop old ways."""
    if candidate.day is None or candidate.outline.uses_2to3:
        return None
    return max(candidate.day + _FIXES_FOLLOW, _TOOLS_READY[target.python], torch_day or date.min)


def _limits(candidate: Buildable, target: Target, stack: Mapping[str, str], names: set[str]) -> Iterator[str]:
    if candidate.outline.uses_2to3 and Version(target.python) < Version("3.12"):
        yield from ("setuptools<58", "wheel<0.43")
    if "torch" in names and Version(stack.get("torch", "9")) < Version("2.2"):
        yield "setuptools<70"  # Its cpp_extension imports pkg_resources.packaging.
    if "pkg_resources" in (*candidate.outline.imports, *candidate.outline.may_import):
        yield "setuptools<81"
    is_old = candidate.day and candidate.day < date(2024, 6, 1)
    if "numpy" in names and Version(stack.get("numpy", "0")).major >= 2 and is_old:
        yield "cython>=3,<3.1"  # NumPy 2's declarations need Cython 3, and 3.1 drops Python 2's names.


def _applicable(lines: Iterable[str], target: Target) -> Iterator[Requirement]:
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate({**target.markers, "extra": ""}):
            requirement.name = canonicalize_name(requirement.name)
            requirement.marker = requirement.url = None
            yield requirement


def _not_described(candidate: Buildable) -> Buildable:
    raise Refused(
        f"{candidate.source.name} must be built against the stack before the stack can be solved",
        "List it in `packages` by its archive's or repository's address, or take a release with a wheel.",
    )


def _has_floor(requirement: Requirement, name: str) -> bool:
    return requirement.name == name and any(it.operator == ">=" for it in requirement.specifier)


def _is_the_stacks(requirement: Requirement, against: Against) -> bool:
    """Tell whether the build must have the image's own copy. A framework's is taken whatever the range."""
    version = against.solution.versions.get(requirement.name)
    if version is None:
        return False
    fits = requirement.specifier.contains(version, prereleases=True)
    return (
        is_framework(requirement.name)
        or is_from_the_toolkit(requirement.name)
        or (requirement.name == "numpy" and fits)
    )


def _toolkit_wheels(candidate: Buildable, against: Against, index: PackageIndex) -> Iterator[Wheel]:
    """Yield the headers, and from CUDA 13 on the compiler, that the image goes without."""
    release = against.solution.release
    libraries = (
        "profiler",
        *candidate.recipe.headers,
        *(COMPILER_LIBRARIES if release.version.major >= 13 else ()),
    )
    pins = {name: it for library in libraries for name, it in release.libraries.get(library, {}).items()}
    lacking = {name: Version(it) for name, it in pins.items() if name not in against.stack.packages}
    for wheel in choose_wheels(lacking, against.target, index):
        yield wheel.model_copy(update={"role": "cuda"})
