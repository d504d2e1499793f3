"""Resolves with the releases of some packages that have only a source archive.

uv never builds. It is given stand-ins: wheels that hold only a source's metadata. Each release starts as one
that requires nothing. The one that uv chooses is then read, and uv is asked again. So only the archives that
matter are downloaded.
"""

import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import ValidationError

from imgbuild.errors import Refused
from imgbuild.fetch.archives import BadArchive
from imgbuild.fetch.download import fetch_file, metadata_wheel, placeholder_wheel
from imgbuild.fetch.listing import IndexFile
from imgbuild.fetch.outline import FORMAT, Metadata, Outline, read_outline
from imgbuild.fetch.recipes import BuildRecipe, recipe_for
from imgbuild.fetch.rules import RENAMED, is_framework
from imgbuild.fetch.transfer import discard
from imgbuild.host import progress
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.files import write_atomic
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import Source
from imgbuild.solve.index import NO_HASH, PackageIndex
from imgbuild.solve.target import Target
from imgbuild.solve.uv import Failure, Request, Resolution, Unsolvable, reachable, resolve
from imgbuild.spec.model import Address

_MOST_READ = 8
"""Of one package's releases. A conflict could otherwise have every one of them run in a container."""
_FOR_A_CUDA = r"^([\w.-]+[-_]cu(?:da)?)1\d(?=x?\b)"
AT_ONCE = 4
"""How many sources are read side by side."""


@dataclass(frozen=True)
class Buildable:
    """A source that a solve may take, as far as it is known without running it."""

    source: Source
    """With nothing yet of how it is built."""
    outline: Outline
    recipe: BuildRecipe
    day: date | None
    metadata: Metadata | None = None
    asked: tuple[str, ...] = ()
    """The build's requirements that its back end named."""

    @property
    def compiles(self) -> bool:
        return self.outline.compiles or bool(self.recipe.apt)

    @property
    def has_kernels(self) -> bool:
        if self.recipe.cuda is None:
            return self.outline.has_kernels
        return self.recipe.cuda and (self.outline.has_kernels or not self.outline.uses_cuda)

    @property
    def uses_nvcc(self) -> bool:
        shown = self.outline.has_kernels or self.outline.uses_cuda
        return shown if self.recipe.cuda is None else self.recipe.cuda

    @property
    def needs_nvcc(self) -> bool:
        """One that only mentions CUDA may well build without it."""
        return self.has_kernels or bool(self.recipe.cuda)

    @property
    def needs_torch(self) -> bool:
        """Whether it is built against torch, and so needs the same one when it runs."""
        listed = map(Requirement, (*self.outline.build_requires, *self.recipe.requires, *self.asked))
        is_optional = "torch" in self.outline.may_import and self.outline.has_kernels
        return (
            "torch" in (*self.outline.imports, *(canonicalize_name(it.name) for it in listed)) or is_optional
        )

    @property
    def needs_rust(self) -> bool:
        """Whether it would fetch crates. A spec that gives it cargo vouches that it has them."""
        return self.outline.needs_rust and not any(it.startswith("cargo") for it in self.recipe.apt)

    @property
    def by_cuda(self) -> list[str]:
        """The requirements that its setup.py chose for its publisher's CUDA, such as core-cu13."""
        outline = self.outline
        if not (outline.published and self.needs_stack and outline.follows_stack) or outline.static:
            return []
        return [it for it in outline.published.requires if re.match(_FOR_A_CUDA, it) and "extra" not in it]

    def requirements_on(self, major: int) -> list[str]:
        return [re.sub(_FOR_A_CUDA, rf"\g<1>{major}", line, count=1) for line in self.by_cuda]

    @property
    def needs_stack(self) -> bool:
        return self.needs_torch or self.uses_nvcc


def outline_of(source: Source, address: Address | None, index: PackageIndex) -> Outline:
    """Read a source's files, and keep the answer by its hash. A faulty archive does not stay in the cache."""
    subdirectory = address.subdirectory if address else ""
    place = f"-{address.digest}" if address and subdirectory else ""
    path = Folder.SCANS.path() / f"{source.sha256}{place}-source-{FORMAT}.json"
    try:
        return Outline.model_validate(read_sealed(path))
    except ValidationError:
        pass
    try:
        outline = read_outline(fetch_file(source, index.spec, settings=index.settings), subdirectory)
    except BadArchive as fault:
        discard(source)
        raise Refused(
            f"{address or source.filename} {fault}",
            "Nothing of it was unpacked or kept. Take another release, or list a fixed copy's folder.",
        ) from None
    write_atomic(path, sealed(outline.model_dump(mode="json", exclude_defaults=True)))
    return outline


def write_stand_in(folder: Path, name: str, version: str, fields: Collection[str] = ()) -> Path:
    filename, content = metadata_wheel(name, version, fields)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / filename).write_bytes(content)
    return folder / filename


def stand_in_fields(candidate: Buildable, placed: Collection[str]) -> list[str]:
    """List the fields of a source's stand-in. `placed` are the packages whose place the spec names."""
    assert candidate.metadata
    metadata, added = candidate.metadata, [*candidate.recipe.adds, *["torch"] * candidate.needs_torch]
    fields = [f"Requires-Python: {metadata.python}"] if metadata.python else []
    fields += [f"Provides-Extra: {extra}" for extra in metadata.extras]
    fields += [f"Requires-Dist: {line}" for line in (*_without_addresses(candidate, placed), *added)]
    return [" ".join(field.split()) for field in fields]


def _without_addresses(candidate: Buildable, placed: Collection[str]) -> Iterator[str]:
    """uv would fetch an address itself, and the lock could not say where the package came from."""
    assert candidate.metadata
    for line in (it for it in candidate.metadata.requires if it not in candidate.by_cuda):
        try:
            # setuptools once took a version that ends in a dot, as in gym 0.21.
            need = Requirement(re.sub(r"([<>=]=? *[\d.]*\d)\.(?=[\s,;)]|$)", r"\1", line))
        except InvalidRequirement:
            # uv corrects the usual slips in a version range.
            yield from [] if "@" in line else [line]
            continue
        if need.url and canonicalize_name(need.name) not in placed:
            if "extra" not in str(need.marker):
                error = Refused(
                    f"{candidate.source.name} requires {need.name} from an address, which the spec must name",
                    f"Add to `packages`: {need.name} @ {need.url}",
                )
                error.packages = (str(need),)
                raise error
            yield f"{need.name}<0 ; {need.marker}"
        else:
            need.url = None
            yield str(need)


class Stub(Refused):
    """An archive that would only download a wheel from another index."""

    def __init__(self, name: str, index: str) -> None:
        super().__init__(f"the default index has only a placeholder for {name}")
        self.name, self.index = name, index


class NeedsRust(Refused):
    def __init__(self, title: str) -> None:
        super().__init__(
            f"{title} is written in Rust, whose crates a build cannot fetch, since it has no network",
            "Build its wheel with `pip wheel --no-deps`, and list that file in its place.",
        )


class Unavailable(Unsolvable):
    """The solution needs sources that cannot be had."""

    def __init__(self, faults: dict[str, Refused], found: Resolution) -> None:
        text = "\n".join(fault.message.splitlines()[0] for fault in faults.values())
        super().__init__(Failure(text, frozenset(faults)))
        self.faults, self.found = faults, found


class Resolver:
    def __init__(self, index: PackageIndex, folder: Path, describe: Callable[[Buildable], Buildable]) -> None:
        self._index, self._folder, self._describe = index, folder, describe
        self._archives = cache(self._without_wheels)
        self._in_rust: set[str] = set()
        self._read: dict[str, dict[Version, Buildable | Refused]] = {}
        self._ahead: dict[tuple[str, Version], Buildable | Refused] = {}
        """What has been read side by side, and is yet to be considered in turn."""
        self._thread = threading.local()
        self._implied: dict[str, set[str]] = {}
        """For each package that was read, those without a wheel that it needs."""
        self._folders: dict[tuple[object, ...], Path] = {}
        self._turn = threading.RLock()
        self.placed = {package.name for package in index.spec.packages if package.wheel or package.address}
        self.local: dict[str, Buildable] = {}
        """The sources among `placed`, as far as they have been read."""

    def releases(self, name: str, target: Target) -> dict[Version, IndexFile]:
        """Return the archive of each release that has no wheel for the target.

        Frameworks are never built, nor is a package of which a release has turned out to need Rust.
        """
        return {} if name in self._in_rust else self._archives(name, target)

    def sources_in(self, found: Resolution) -> list[Buildable]:
        read = (self._read[name][found.versions[name]] for name in sorted(found.sources))
        placed = (it for name, it in sorted(self.local.items()) if name in found.versions)
        return [it for it in (*read, *placed) if isinstance(it, Buildable)]

    def _without_wheels(self, name: str, target: Target) -> dict[Version, IndexFile]:
        if is_framework(name) or name in RENAMED:
            return {}
        archives = self._index.archives_of(name, target)
        return {it: archives[it] for it in archives if not self._index.best_file(name, it, target)}

    def lacking(self, failure: Failure, target: Target) -> set[str]:
        """List the packages for which a source archive may fix a failure."""
        names = set()
        for name in failure.lack_wheels:
            newest = max(self.releases(name, target), default=None)
            wheels = self._index.versions(name, target.machine)
            # A release from before the package had wheels declares too little to conflict.
            if newest and not (name in failure.conflicting and wheels and newest < wheels[-1]):
                names.add(name)
        return names

    def widened(self, request: Request, target: Target) -> tuple[Request, Resolution | Unsolvable]:
        """Allow archives for as many packages as the request needs to resolve."""
        while True:
            try:
                return request, self.resolve(request, target)
            except Unsolvable as error:
                if not (more := self.lacking(error.failure, target) - request.archives):
                    return request, error
                request = replace(request, archives=request.archives | more)

    def resolve(self, request: Request, target: Target) -> Resolution:
        if not request.archives:
            return self._resolve(request, [], target)
        while True:
            with self._turn:
                names = reachable(request.archives, self._implied) - request.local.keys()
                folders = [self._stand_ins(name, request, target) for name in sorted(names)]
                known = {(name, version) for name in names for version in self._read.get(name, ())}
            found = self._resolve(request, folders, target)
            chosen = {
                name: found.versions[name]
                for name in sorted(names & found.versions.keys())
                if found.versions[name] in self._archives(name, target)
            }
            if known.issuperset(chosen.items()):
                break
            self._read_ahead([it for it in chosen.items() if it not in known], target)
            for name, version in chosen.items():
                self._consider(name, version, request, target)

        read = {name: self._read[name][version] for name, version in chosen.items()}
        if faults := {name: fault for name, fault in read.items() if isinstance(fault, Refused)}:
            raise Unavailable(faults, found)
        for name, version in chosen.items():
            path = self._folder / "read" / placeholder_wheel(name, str(version))[0]
            self._index.chosen[name, version, target] = IndexFile(path.name, path.as_uri())
        return replace(found, sources=frozenset(chosen))

    def _resolve(self, request: Request, folders: list[Path], target: Target) -> Resolution:
        try:
            return resolve(request, folders, target, self._index)
        except Unsolvable as error:
            if not (names := sorted(error.failure.lack_wheels & self._in_rust)):
                raise
            heading = f"{names[0]} has no wheel for Python {target.python}, and its source needs Rust"
            text = "Rust fetches its crates, and a build has no network."
            failure = replace(error.failure, no_wheel="", is_about_python=True)
            raise Unsolvable(failure.after(Failure(text, heading=heading))) from None

    def candidate(self, name: str, version: Version, target: Target) -> Buildable:
        """Read a release's archive, or raise Refused."""
        with self._in_turn():
            read = self._read.setdefault(name, {})
            if version not in read:
                read[version] = Refused(
                    f"{name} needs itself in order to be built", "Take another release of it."
                )
                try:
                    read[version] = self._ahead.get((name, version)) or self._outcome(name, version, target)
                except BaseException:
                    del read[version]
                    raise
                self._in_rust |= {name} if isinstance(read[version], NeedsRust) else set()
            if isinstance(found := read[version], Refused):
                raise found
            return found

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        with self._turn:
            before, self._thread.has_turn = getattr(self._thread, "has_turn", False), True
            try:
                yield
            finally:
                self._thread.has_turn = before

    def _read_ahead(self, releases: list[tuple[str, Version]], target: Target) -> None:
        """Read releases side by side, unless this thread has the turn: the others may come to need it."""

        def read(release: tuple[str, Version]) -> None:
            self._ahead[release] = self._outcome(*release, target)

        waiting = [release for release in releases if release not in self._ahead]
        if len(waiting) > 1 and not getattr(self._thread, "has_turn", False):
            run_tasks(read, waiting, AT_ONCE, patience=None)

    def _outcome(self, name: str, version: Version, target: Target) -> Buildable | Refused:
        try:
            return self._from_index(name, version, target)
        except Refused as fault:
            return fault

    def _from_index(self, name: str, version: Version, target: Target) -> Buildable:
        progress.doing(f"reading the source of {name} {version}")
        listed = self._index.archives_of(name, target)[version]
        filename = re.sub(r"[^\w.+!-]", "_", listed.filename, flags=re.ASCII)
        bare = Source(name=name, version=str(version), filename=filename, size=0, sha256=NO_HASH)
        source = self._index.measured(
            bare.model_copy(update={"kind": "page"} if listed.is_flat else {}), listed
        )
        outline = outline_of(source, None, self._index)
        if outline.stub_for:
            raise Stub(name, outline.stub_for)
        recipe = recipe_for(name, self._index.spec, source.version)
        candidate = self._describe(Buildable(source, outline, recipe, listed.uploaded or outline.written))
        write_stand_in(self._folder / "read", name, str(version), stand_in_fields(candidate, self.placed))
        return candidate

    def _consider(self, name: str, version: Version, request: Request, target: Target) -> None:
        """Read a release, and allow archives for what it needs, lest uv go back to one that is not read."""
        with self._in_turn():
            if version in self._read.get(name, ()):
                return
            try:
                self.candidate(name, version, target)
            except Refused:
                return
            alone = Request((f"{name}=={version}",), overrides=request.overrides, archives=frozenset([name]))
            self._implied.setdefault(name, set()).update(self.widened(alone, target)[0].archives)

    def _stand_ins(self, name: str, request: Request, target: Target) -> Path:
        """Return a folder with a stand-in for each release. It never changes, since uv caches by path."""
        read, as_of = self._read.get(name, {}), None if name in request.undated else request.as_of
        key = (name, target, as_of, *((version, isinstance(it, Refused)) for version, it in read.items()))
        if key not in self._folders:
            folder = self._folders[key] = self._folder / f"offer-{len(self._folders)}"
            folder.mkdir()
            for version, file in self.releases(name, target).items():
                known = read.get(version)
                if (known or len(read) < _MOST_READ) and not (as_of and str(file.uploaded or "") > as_of):
                    fields = stand_in_fields(known, self.placed) if isinstance(known, Buildable) else []
                    write_stand_in(folder, name, str(version), fields)
        return self._folders[key]
