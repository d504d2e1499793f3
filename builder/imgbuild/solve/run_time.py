"""Adds to a stack the OS packages that its packages need for their main job, and points to GPU builds."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import httpx
from packaging.version import Version

from imgbuild.check.debian import owners, suite_for, system_package
from imgbuild.check.nvidia import is_from_the_toolkit
from imgbuild.check.uses import INTERFACES, is_advised
from imgbuild.fetch.download import fetch_file
from imgbuild.fetch.evidence import UNREADABLE, Contents, declared, open_wheel
from imgbuild.fetch.listing import IndexFile, http_client
from imgbuild.fetch.recipes import recipe_for
from imgbuild.fetch.rules import PROJECTS, is_framework, substitutes_among
from imgbuild.fetch.run_time import BUNDLES_MEDIA, RunTime, cached, read_source, read_wheel
from imgbuild.fetch.transfer import cached_path, is_cached
from imgbuild.host import progress
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import Base, Source, Stack
from imgbuild.solve.problem import WORKERS, Problem
from imgbuild.solve.uv import Resolution

InArchive = Callable[[Collection[str], str], set[str]]
"""Gives Debian's names of packages as the base's archive has them for a platform, if it does."""

_IN_THE_OS_STAGE = re.compile(r"libc6|libgcc-s1|libgomp1|libstdc\+\+6|zlib1g")
_SMALL_WHEEL = 4_000_000
"""The code of a larger dependency is not read. Such a package is no mere wrapper of a library."""


@dataclass(frozen=True)
class RunTimeNeeds:
    problem: Problem
    found: Resolution
    stack: Stack
    client: httpx.Client

    def added(self, base: Base, in_archive: InArchive) -> Stack:
        """A dependency counts with its libraries, and with the programs that a named package advises."""
        suite, needs = suite_for(base.glibc), dict[str, str]()
        bundled = {path.rpartition("/")[2] for it in self._contents.values() for path in it.libraries}
        advice = {name: self._read[name].advice for name in self._named & self._read.keys()}
        interfaces = set()
        for name, read in self._read.items():
            needs |= {
                it: name for link in read.links if link not in bundled and (it := system_package(link, suite))
            }
            for use in read.uses if name in self._named | self._near else ():
                is_wanted = name in self._named or use.name.endswith(".so")
                is_wanted |= any(is_advised(use.name, *it, in_prose=True) for it in advice.items())
                if use.is_main and is_wanted and use.name in INTERFACES:
                    # That a large dependency could also draw is no reason to hand over more of the driver.
                    interfaces |= {INTERFACES[use.name]} if name in self._named or not read.links else set()
                elif use.is_main and is_wanted and (owner := owners(suite).get(use.name)):
                    needs[owner.package] = name
        needs = {it: name for it, name in needs.items() if not _IN_THE_OS_STAGE.fullmatch(it)}
        if not base.apt:
            for package, name in sorted(needs.items()):
                progress.warn(
                    f"{base.reference} has no apt, so it must bring the {package} that {name} needs"
                )
        packages = in_archive(needs, self.problem.target.platform) if base.apt and needs else ()
        system = tuple(sorted({*self.stack.system, *packages}))
        return self.stack.model_copy(update={"system": system, "interfaces": tuple(sorted(interfaces))})

    def notices(self) -> Iterator[str]:
        for name in sorted(self._named & self._files.keys() & self._read.keys()):
            is_served = any(it.startswith(f"{name.removesuffix('-cpu')}-gpu") for it in self.stack.packages)
            if self._read[name].lacks_gpu_code and not is_served and (way := self._way_to_a_gpu(name)):
                yield f"the wheel of {name} {self.stack.packages[name]} has no CUDA code. {way}"

    def _way_to_a_gpu(self, name: str) -> str | None:
        index, target, read = self.problem.index, self.problem.target, self._read[name]
        if recipe_for(name, index.spec).for_gpus:
            return f"Built from source it does:\n  source: {{{name}: {{cuda: true}}}}"
        plain, major = name.removesuffix("-cpu"), Version(self.stack.cuda).major
        suffixes = (f"-gpu-cu{major}", f"-cuda{major}x", f"-cuda{major}", f"-cu{major}", "-gpu", "")
        others = [other for it in suffixes if (other := plain + it) != name]
        for other in others if not self.problem.is_other_build(name) else ():
            versions = index.versions(other, target.machine)
            file = next(filter(None, (index.best_file(other, it, target) for it in reversed(versions))), None)
            contents = self.problem.reader.read([(other, file)])[0] if file else Contents()
            is_same = set(contents.modules) & set(self._contents[name].modules)
            if file and is_same and (contents.is_for_gpus or contents.binaries):
                # Anybody may publish a package under such a name.
                is_theirs = other in read.mentions or (
                    read.maker and self._of_wheel(other, file).maker == read.maker
                )
                doubt = "" if is_theirs else ", though others may publish it"
                return f"{other} is its build for GPUs{doubt}. In its place:\n  packages: [{other}]"
        return None

    @cached_property
    def _files(self) -> dict[str, IndexFile]:
        built = {source.name for source in self.stack.sources}
        return {name: it for name, it in self.problem.files(self.found).items() if name not in built}

    @cached_property
    def _contents(self) -> dict[str, Contents]:
        return self.problem.contents(self.found)

    @cached_property
    def _named(self) -> set[str]:
        named = self.problem.direct | {source.name for source in self.stack.sources if source.address}
        replaced = named & self.problem.placeholders(self.found).keys()
        return named | {it.winner for it in substitutes_among(self.stack.packages) if it.loser in replaced}

    @cached_property
    def _near(self) -> set[str]:
        """What the named packages themselves depend on."""
        named = (self._contents[it] for it in self._named & self._contents.keys() if not is_framework(it))
        markers = self.problem.target.markers
        return {need.name for contents in named for extra, need in declared(contents, markers) if not extra}

    @cached_property
    def _read(self) -> dict[str, RunTime]:
        sizes = {wheel.name: wheel.size for wheel in self.stack.wheels}
        chosen: list[tuple[str, IndexFile | Source]] = [
            (it.name, it) for it in self.stack.sources if it.name in self._named | self._near
        ]
        for name, file in self._files.items():
            follows = name in PROJECTS and PROJECTS[name].follows
            if name in sizes and not is_from_the_toolkit(name) and (follows or not is_framework(name)):
                libraries = self._contents[name].libraries
                # Other wheels keep to manylinux's few libraries, or else their import fails with the remedy.
                may_link = any(map(BUNDLES_MEDIA.search, libraries)) or "-linux_" in file.filename or follows
                if name in self._named or may_link or (name in self._near and sizes[name] <= _SMALL_WHEEL):
                    chosen.append((name, file))
        progress.doing("reading what the packages need when they run")
        return dict(zip(dict(chosen), run_tasks(self._read_one, chosen, WORKERS), strict=True))

    def _read_one(self, entry: tuple[str, IndexFile | Source]) -> RunTime:
        (name, file), index = entry, self.problem.index
        if isinstance(file, IndexFile):
            return self._of_wheel(name, file)
        addresses = (
            it.address for it in index.spec.packages if it.address and it.address.digest == file.address
        )
        folder = next((it.subdirectory for it in addresses), "")

        def read() -> RunTime:
            return read_source(name, fetch_file(file, index.spec, index.settings), folder)

        return cached(f"{file.sha256}-{file.address}" if folder else file.sha256, read)

    def _of_wheel(self, name: str, file: IndexFile) -> RunTime:
        locked = next((it for it in self.stack.wheels if it.filename == file.filename), None)
        if locked and is_cached(locked):
            file = replace(file, url=cached_path(locked).as_uri())

        def read() -> RunTime:
            with open_wheel(file, self.client, self.problem.index.settings) as wheel:
                return read_wheel(name, wheel)

        try:
            return cached(sha256, read) if (sha256 := locked.sha256 if locked else file.sha256) else read()
        except UNREADABLE:
            return RunTime()  # The probe reads the installed files.


@contextmanager
def run_time_needs(problem: Problem, found: Resolution, stack: Stack) -> Iterator[RunTimeNeeds]:
    with http_client(problem.index.settings) as client:
        yield RunTimeNeeds(problem, found, stack, client)
