"""The packages that a spec names by their place: a URL, a git repository, a folder or an archive.

Each is read, and becomes an entry that uv can take: a local wheel, or a source's stand-in.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild.errors import ImgbuildError, Refused, SurroundingsError
from imgbuild.fetch.download import archive_name, fetch_file, fetch_unhashed, pack_unlocked
from imgbuild.fetch.recipes import recipe_for
from imgbuild.fetch.rules import is_framework
from imgbuild.fetch.transfer import discard
from imgbuild.host import progress
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import LockedFile, Source, Wheel
from imgbuild.solve.archives import AT_ONCE, Buildable, outline_of, stand_in_fields, write_stand_in
from imgbuild.solve.index import NO_HASH, Locked, PackageIndex, wheel_at
from imgbuild.solve.planning import Against, Placed, Planner
from imgbuild.solve.problem import Problem
from imgbuild.solve.refusals import refusal, together
from imgbuild.solve.search import search_with_sources
from imgbuild.solve.stack import make_stack
from imgbuild.solve.uv import Unsolvable
from imgbuild.spec.model import Address, Package, unnamed
from imgbuild.spec.packages import url_filename


class Placing:
    """Reads each place once, whatever the number of platforms."""

    def __init__(self, planner: Planner, folder: Path) -> None:
        self._planner, self._folder = planner, folder
        self._fetched: dict[Package, Buildable | Placed] = {}
        self._candidates: dict[Package, Buildable] = {}
        self.faults: dict[Package, ImgbuildError] = {}

    def fetch(self, packages: Iterable[Package]) -> None:
        """Fetch what is new. A place that is out of reach ends the solve before it has begun."""
        named = list(dict.fromkeys(it for it in packages if it.address))
        run_tasks(self._fetch, [it for it in named if it not in (*self._fetched, *self.faults)], AT_ONCE)
        faults = [self.faults[it] for it in named if it not in self._fetched]
        if any(isinstance(fault, SurroundingsError) for fault in faults):
            raise together(faults)

    def placed(self, problem: Problem) -> Problem:
        """Return the problem with no addresses, after `fetch`. What cannot be had moves to `faults`."""
        planner = self._planner
        planner.places = {name: Placed(wheel_at(name, it, "local"), it) for name, it in problem.local.items()}
        named = list(dict.fromkeys(it for it in problem.packages if it.address and it not in self.faults))
        sources = {}
        for package in named:
            if isinstance(fetched := self._fetched[package], Placed):
                planner.places[package.name] = fetched
            else:
                sources[package] = self._candidates.get(package, fetched)
        planner.resolver.placed |= {candidate.source.name for candidate in sources.values()}

        if waiting := self._settle_all(sources, None):
            against = self._first_pass(problem, list(waiting.values()))
            problem = replace(problem, preferred={**against.stack.packages, **problem.preferred})
            self._settle_all(waiting, against)
        in_order = {package: self.faults[package] for package in named if package in self.faults}
        self.faults = {it: fault for it, fault in self.faults.items() if it not in named} | in_order
        return self._with_wheels(problem)

    def _fetch(self, package: Package) -> None:
        planner, address, kept = self._planner, package.address, self._planner.kept.files.values()
        assert address
        progress.doing(f"reading {address}")
        is_wheel = address.kind == "url" and url_filename(address.location).endswith(".whl")
        with self._noting(package):
            read = _remote_wheel if is_wheel else _placed_source
            self._fetched[package] = read(package, address, kept, planner.index)

    def _settle_all(
        self, sources: dict[Package, Buildable], against: Against | None
    ) -> dict[Package, Buildable]:
        """Return those that have to wait. Any that may need another in order to be built go last, in turn."""
        names = {candidate.source.name for candidate in sources.values()}

        def is_alone(candidate: Buildable) -> bool:
            outline, own = candidate.outline, self._planner.index.spec.source.get(candidate.source.name)
            lines = (*outline.build_requires, *candidate.recipe.requires, *(own.requires if own else ()))
            is_known = candidate.metadata or outline.static or not outline.must_ask
            return bool(is_known) and names.isdisjoint(
                canonicalize_name(Requirement(it).name) for it in lines
            )

        def settle(package: Package) -> bool:
            return self._settle(package, sources[package], against)

        first = [package for package in sources if is_alone(sources[package])]
        is_over = dict(zip(first, run_tasks(settle, first, AT_ONCE, patience=None), strict=True))
        rest = sorted(
            (it for it in sources if it not in first), key=lambda it: not sources[it].outline.static
        )
        is_over |= {package: settle(package) for package in rest}
        return {package: candidate for package, candidate in sources.items() if not is_over[package]}

    def _settle(self, package: Package, candidate: Buildable, against: Against | None) -> bool:
        """Get a source's metadata, and tell whether that is over. It may have to wait for a solved stack."""
        planner = self._planner
        with self._noting(package):
            candidate = candidate if candidate.metadata else planner.describe(candidate, against)
            if not candidate.metadata:
                return False
            candidate = self._candidates[package] = _with_identity(candidate, package, planner.index)
            source, fields = candidate.source, stand_in_fields(candidate, planner.resolver.placed)
            wheel = write_stand_in(self._folder / source.address, source.name, source.version, fields)
            planner.places[source.name] = Placed(candidate, wheel)
            planner.resolver.local[source.name] = candidate
        return True

    def _first_pass(self, problem: Problem, waiting: list[Buildable]) -> Against:
        """Solve without the sources whose setup.py needs the stack, or else with the frameworks alone."""
        problem = self._with_wheels(problem)
        origin = problem.spec.origin("packages")
        torch = [Package("torch", "torch", origin)] if any(it.needs_torch for it in waiting) else []
        frameworks = [package for package in problem.spec.packages if is_framework(package.name)]
        for packages in (problem.spec.packages, frameworks):
            trial = replace(problem, spec=replace(problem.spec, packages=(*packages, *torch)))
            trial, solution = search_with_sources(trial)
            if not isinstance(solution, Unsolvable):
                return Against(make_stack(trial, solution, self._planner), solution, problem.target)
            failure = solution.failure
        raise refusal(trial, failure)

    def _with_wheels(self, problem: Problem) -> Problem:
        places = self._planner.places

        def entries() -> Iterator[Package]:
            for package in problem.spec.packages:
                name = self._candidates[package].source.name if package in self._candidates else package.name
                if not package.address:
                    yield package
                elif name in places and package in problem.packages and package not in self.faults:
                    requirement = Requirement(package.requirement)
                    requirement.name = name
                    own = replace(package, name=name, requirement=str(requirement), hashes=(), is_direct=True)
                    yield replace(own, wheel=places[name].wheel, address=None)

        return replace(problem, spec=replace(problem.spec, packages=tuple(entries())))

    @contextmanager
    def _noting(self, package: Package) -> Iterator[None]:
        try:
            yield
        except ImgbuildError as error:
            kind = Refused if isinstance(error, Refused) else SurroundingsError
            self.faults[package] = kind(error.cause, error.remedy, origin=package.origin)
            self.faults[package].packages = error.packages


def _remote_wheel(
    package: Package, address: Address, kept: Iterable[LockedFile], index: PackageIndex
) -> Placed:
    filename = url_filename(address.location)
    version = str(parse_wheel_filename(filename)[1])
    wheel = Wheel(name=package.name, version=version, filename=filename, size=0, sha256=NO_HASH, source="url")
    same = (it for it in kept if isinstance(it, Wheel) and (it.source, it.filename) == ("url", filename))
    last = next((it for it in same if address.sha256 in ("", it.sha256)), None)
    wheel = last.model_copy(update={"role": "other"}) if last else _downloaded(wheel, address, index)
    return Placed(wheel, fetch_file(wheel, index.spec, settings=index.settings))


def _placed_source(
    package: Package, address: Address, kept: Iterable[LockedFile], index: PackageIndex
) -> Buildable:
    """Fetch a source. One that the last lock has stays at its commit or hash, unless it is local."""
    source = Source(
        name=package.name,
        version=_version_in(url_filename(address.location)) if address.kind in ("url", "file") else "0.0.0",
        filename=archive_name(address),
        size=0,
        sha256=NO_HASH,
        kind=address.kind,
        address=address.digest,
    )
    last = next((it for it in kept if isinstance(it, Source) and it.address == address.digest), None)
    day = None
    if last and not address.start:
        source = source.model_copy(update=last.model_dump(include={"version", "size", "sha256", "commit"}))
    elif address.kind == "url":
        source = _downloaded(source, address, index)
    else:
        size, sha256, commit = pack_unlocked(address, source)
        source = _checked(source.model_copy(update={"size": size, "sha256": sha256}), address)
        if commit:
            source = source.model_copy(
                update={"commit": commit.id, "version": _scm_version(commit.described)}
            )
            day = date.fromisoformat(commit.day)

    outline = outline_of(source, address, index)
    if address.kind == "folder" and outline.absent_submodules:
        raise Refused(
            f"{address} is built with its submodule {outline.absent_submodules[0]}, which is empty",
            "Run `git submodule update --init --recursive`, and see that no .dockerignore leaves it out.",
        )
    if package.name == unnamed(address) and re.fullmatch(r"\w[\w.-]*", outline.name, re.ASCII):
        source = source.model_copy(update={"name": canonicalize_name(outline.name)})
    if outline.published and not last:
        source = source.model_copy(update={"version": _version_in(outline.published.version)})
    return Buildable(source, outline, recipe_for(source.name, index.spec), day or outline.written)


def _with_identity(candidate: Buildable, package: Package, index: PackageIndex) -> Buildable:
    """Give a source the name and version of its metadata."""
    assert candidate.metadata and package.address
    name, version = candidate.metadata.name, candidate.metadata.version
    if package.name not in (name, unnamed(package.address)):
        raise Refused(f"{package.address} holds {name}, not {package.name}", f"Write {name} before the @.")
    try:
        own = {"name": name, "version": str(Version(version))}
        source = Source(**dict(candidate.source) | own)
    except ValueError:
        raise Refused(
            f"{package.address} calls itself {name!r} {version!r}, which is no valid name and version",
            "Give it a name and a version in its pyproject.toml or setup.py.",
        ) from None
    return replace(candidate, source=source, recipe=recipe_for(name, index.spec, version))


def _downloaded(file: Locked, address: Address, index: PackageIndex) -> Locked:
    size, sha256 = fetch_unhashed(file, address.location, index.settings)
    return _checked(file.model_copy(update={"size": size, "sha256": sha256}), address)


def _checked(file: Locked, address: Address) -> Locked:
    if address.sha256 not in ("", file.sha256):
        discard(file)
        raise Refused(
            f"{address} does not match the sha256 hash in the spec\n"
            f"  wanted  {address.sha256}\n  found   {file.sha256}",
            "Nothing of it was kept. Check the address; if you trust the file, put its hash there.",
        )
    return file


def _version_in(text: str) -> str:
    """Guess a version for a source that would take its own from git."""
    match = re.search(r"\d+(\.\d+)+((a|b|rc|\.post|\.dev)\d+)*(\+[a-z0-9.]+$)?", text)
    try:
        return str(Version(match[0])) if match else "0.0.0"
    except InvalidVersion:
        return "0.0.0"


def _scm_version(described: str) -> str:
    """Turn what `git describe --long` prints into the version that setuptools-scm would give."""
    if not described:
        return "0.0.0"
    tag, distance, commit = described.rsplit("-", 2)
    if distance == "0":
        return _version_in(tag)
    *series, last = Version(_version_in(tag)).release
    return f"{'.'.join(map(str, [*series, last + 1]))}.dev{distance}+{commit[:8]}"
