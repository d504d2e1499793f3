"""Resolves with the releases of some packages that have only a source archive.

Each such release starts as a stand-in that requires nothing. The one that uv chooses is then read, and uv is
asked again. So only the archives that matter are downloaded.
"""

import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from packaging.version import Version

from imgbuild import fetch
from imgbuild.errors import Refused
from imgbuild.frameworks.tables import RENAMED, is_framework
from imgbuild.lock.model import Source
from imgbuild.solve.index import uv_messages
from imgbuild.solve.index.packages import PackageIndex
from imgbuild.solve.index.target import Target
from imgbuild.solve.index.uv import Request, Resolution, Unsolvable, resolve, resolve_among
from imgbuild.solve.sources.candidates import Candidate, outline_of
from imgbuild.solve.sources.stand_ins import stand_in_fields, write_stand_in
from imgbuild.sources.recipes import recipe_for

_MOST_READ = 8
"""Of one package's releases. A conflict could otherwise have every one of them run in a container."""


class Stub(Refused):
    """An archive that would only download a wheel from another index."""

    def __init__(self, name: str, index: str) -> None:
        super().__init__(f"the default index has only a placeholder for {name}")
        self.name, self.index = name, index


class Unavailable(Unsolvable):
    """The solution needs sources that cannot be had."""

    def __init__(self, faults: dict[str, Refused], found: Resolution) -> None:
        super().__init__("\n".join(fault.message.splitlines()[0] for fault in faults.values()))
        self.faults, self.found = faults, found


class Archives:
    def __init__(self, index: PackageIndex, folder: Path, describe: Callable[[Candidate], Candidate]) -> None:
        self._index, self._folder, self._describe = index, folder, describe
        self.releases = cache(self._releases)
        self._read: dict[str, dict[Version, Candidate | Refused]] = {}
        self._implied: dict[str, set[str]] = {}
        """For each package that was read, those without a wheel that it needs."""
        self._folders: dict[tuple[object, ...], Path] = {}
        self._turn = threading.RLock()
        self.placed = {package.name for package in index.spec.packages if package.wheel or package.address}

    def _releases(self, name: str, target: Target) -> dict[Version, fetch.IndexFile]:
        """Return the archive of each release that has no wheel for the target. Frameworks are never built."""
        if is_framework(name) or name in RENAMED:
            return {}
        archives = self._index.archives_of(name, target)
        return {it: archives[it] for it in archives if not self._index.best_file(name, it, target)}

    def lacking(self, failure: Unsolvable, target: Target) -> set[str]:
        """List the packages for which a source archive may mend a failure."""
        names = set()
        for name in uv_messages.packages_without_wheels(str(failure)):
            newest = max(self.releases(name, target), default=None)
            wheels = self._index.versions(name, target.machine)
            # A release from before the package had wheels declares too little to conflict.
            if newest and not (
                uv_messages.tried_wheels_of(name, str(failure)) and wheels and newest < wheels[-1]
            ):
                names.add(name)
        return names

    def widened(self, request: Request, target: Target) -> tuple[Request, Resolution | Unsolvable]:
        """Allow archives for as many packages as the request needs to resolve."""
        while True:
            try:
                return request, resolve(request, target, self._index)
            except Unsolvable as failure:
                if not (more := self.lacking(failure, target) - request.archives):
                    return request, failure
                request = replace(request, archives=request.archives | more)

    def resolve(self, request: Request, target: Target) -> Resolution:
        while True:
            with self._turn:
                names = self._with_implied(request.archives) - request.local.keys()
                folders = [self._stand_ins(name, request, target) for name in sorted(names)]
                known = {(name, version) for name in names for version in self._read.get(name, ())}
            found = resolve_among(request, folders, target, self._index)
            chosen = {
                name: found.versions[name]
                for name in sorted(names & found.versions.keys())
                if found.versions[name] in self.releases(name, target)
            }
            if known.issuperset(chosen.items()):
                break
            for name, version in chosen.items():
                self._consider(name, version, request, target)

        read = {name: self._read[name][version] for name, version in chosen.items()}
        if faults := {name: fault for name, fault in read.items() if isinstance(fault, Refused)}:
            raise Unavailable(faults, found)
        for name, version in chosen.items():
            path = self._folder / "read" / fetch.placeholder_wheel(name, str(version))[0]
            self._index.chosen[name, version, target] = fetch.IndexFile(path.name, path.as_uri())
        return replace(found, sources=frozenset(chosen))

    def candidate(self, name: str, version: Version, target: Target) -> Candidate:
        """Read a release's archive, or raise Refused."""
        with self._turn:
            read = self._read.setdefault(name, {})
            if version not in read:
                read[version] = Refused(
                    f"{name} needs itself in order to be built", "Take another release of it."
                )
                try:
                    read[version] = self._from_index(name, version, target)
                except Refused as fault:
                    read[version] = fault
                except BaseException:
                    del read[version]
                    raise
            if isinstance(found := read[version], Refused):
                raise found
            return found

    def _from_index(self, name: str, version: Version, target: Target) -> Candidate:
        listed = self._index.archives_of(name, target)[version]
        filename = re.sub(r"[^\w.+!-]", "_", listed.filename, flags=re.ASCII)
        bare = Source(name=name, version=str(version), filename=filename, size=0, sha256="0" * 64)
        source = self._index.measured(
            bare.model_copy(update={"kind": "page"} if listed.is_flat else {}), listed
        )
        outline = outline_of(source, None, self._index)
        if outline.stub_for:
            raise Stub(name, outline.stub_for)
        recipe = recipe_for(name, self._index.spec)
        candidate = self._describe(Candidate(source, outline, recipe, listed.uploaded or outline.written))
        write_stand_in(self._folder / "read", name, str(version), stand_in_fields(candidate, self.placed))
        return candidate

    def _consider(self, name: str, version: Version, request: Request, target: Target) -> None:
        """Read a release, and allow archives for what it needs, lest uv go back to one that is not read."""
        with self._turn:
            if version in self._read.get(name, ()):
                return
            try:
                self.candidate(name, version, target)
            except Refused:
                return
            alone = Request((f"{name}=={version}",), overrides=request.overrides, archives=frozenset([name]))
            self._implied.setdefault(name, set()).update(self.widened(alone, target)[0].archives)

    def _with_implied(self, names: Iterable[str]) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._implied.get(name, ())
        return found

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
                    fields = stand_in_fields(known, self.placed) if isinstance(known, Candidate) else []
                    write_stand_in(folder, name, str(version), fields)
        return self._folders[key]
