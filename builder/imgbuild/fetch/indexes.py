"""Which indexes are asked for a package, and in what order: to solve, to download, and in a Dockerfile."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from packaging.utils import canonicalize_name

from imgbuild.check.nvidia import is_from_the_toolkit
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.listing import (
    ARCHIVES,
    IndexFile,
    files_of,
    forbids_what_it_lacks,
    http_client,
    local_path,
    project_page,
    read_links,
    read_only_index,
    read_project,
)
from imgbuild.fetch.pytorch_index import is_pytorchs
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import is_public
from imgbuild.host import progress
from imgbuild.host.platforms import PLATFORMS
from imgbuild.spec.model import MoreIndex, Origin, Route, Spec


def index_for(name: str, indexes: Mapping[str, str]) -> str | None:
    """Find the index that `indexes` gives a package: by its name, or else by the longest pattern."""
    name = canonicalize_name(name)
    patterns = [pattern for pattern in indexes if fnmatchcase(name, pattern)]
    return indexes[max(patterns, key=lambda pattern: (pattern == name, len(pattern)))] if patterns else None


def _searched(spec: Spec) -> list[MoreIndex]:
    """List a spec's indexes without PyPI, which means the default index, and so a mirror where one is set."""
    return [it for it in spec.more_indexes if it.role not in ("login", "none") and not is_public(it.url)]


def _routes(name: str, spec: Spec) -> list[Route]:
    """List where a project's file takes a package from, if that says more than `indexes` does."""
    listed = (it for it in spec.routes if it.name == name and it.platform in spec.all_platforms)
    routes = [replace(it, url="") if it.url and is_public(it.url) else it for it in listed]
    routes = [it for it in routes if it.hashes] or routes
    usual = index_for(name, spec.indexes) or ""
    return [] if all(it.url.rstrip("/") == usual.rstrip("/") for it in routes) else routes


def _as_index(route: Route, *, is_flat: bool = False) -> MoreIndex:
    if is_flat or route.url.endswith(ARCHIVES):
        return MoreIndex(route.url, "links")
    return MoreIndex(route.url, "locked" if route.hashes else "first")


def _own_indexes(name: str, spec: Spec, *, is_flat: bool = False) -> tuple[list[MoreIndex], bool]:
    """Return the spec's indexes that may have a package's files, and whether no other can."""
    routes, chosen = _routes(name, spec), index_for(name, spec.indexes)
    own = [_as_index(it, is_flat=is_flat) for it in routes if it.url]
    own += [MoreIndex(chosen, "links" if is_flat else "first")] if chosen else _searched(spec)
    # The solver takes the default index's build in place of PyTorch's own, where they are alike.
    may_be_default = any(it.name == name and is_pytorchs(it.url) for it in spec.routes)
    return list(dict.fromkeys(own)), bool(chosen) and all(it.url for it in routes) and not may_be_default


def page_of(index: MoreIndex, name: str) -> str:
    return index.url if index.role == "links" else project_page(index.url, name)


def read_index(index: MoreIndex, name: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    if index.role == "links":
        return read_links(index.url, client, settings)
    if index.role != "locked":
        return read_project(index.url, name, client, settings)
    # It may be a mirror that only the lock's author can reach. The hash keeps out any other file.
    if not settings.findings.get(failed := f"{index.url} failed"):
        try:
            return read_project(index.url, name, client, settings)
        except SurroundingsError as error:
            if failed not in settings.findings:
                settings.findings[failed] = True
                progress.warn(
                    f"{error.cause}. The files that were locked there are sought elsewhere, by hash."
                )
    return []


def project_files(name: str, settings: IndexSettings) -> list[IndexFile]:
    """List a project's files, as uv does, on the first of the user's indexes that has any."""
    with http_client(settings) as client:
        for index in settings.solving_indexes():
            if files := read_project(index.url, name, client, settings):
                return files
        flat = settings.find_links if settings.no_index else ()
        return files_of(name, (file for links in flat for file in read_links(links.url, client, settings)))


def download_order(
    name: str, spec: Spec | None, settings: IndexSettings, *, is_flat: bool
) -> Iterator[MoreIndex]:
    """Yield where to look for a locked file. Folders cost no traffic, so they go first, and the default last.

    `is_flat` says that the index which the spec gives the package is one page of files.
    """
    own, is_all = _own_indexes(name, spec, is_flat=is_flat) if spec else ([], False)
    users = [MoreIndex(it.url, "links") for it in settings.find_links]
    if not settings.no_index:
        users += [MoreIndex(it.url, "first") for it in (*settings.extras, settings.default)]
    yield from (it for it in (*own, *users) if it.url.startswith("file:"))
    if settings.offline:
        return
    yield from (it for it in own if not (it.url.startswith("file:") or is_pytorchs(it.url)))
    # Such a package may be private, so no other index hears its name.
    is_private = is_all or (spec and Listings(spec, settings).is_confined(name))
    yield from (
        it for it in users if not it.url.startswith("file:") and (it.role == "links" or not is_private)
    )
    yield from (it for it in own if is_pytorchs(it.url))


def local_copy(filename: str, spec: Spec) -> Path | None:
    """Find a locked file in the spec's folders, which a Dockerfile cannot reach, and so carries."""
    paths = (local_path(it.url) / filename for it in _searched(spec) if it.url.startswith("file:"))
    return next(filter(Path.is_file, paths), None)


def index_options(name: str, spec: Spec) -> list[tuple[str, str]]:
    """Return the options with which pip finds a package. The hash then decides between the indexes."""
    own, is_all = _own_indexes(name, spec)
    if is_all and len(own) == 1:
        return [("--index-url", own[0].url)]
    remote = (it for it in own if not it.url.startswith("file:"))
    return [("--find-links" if it.role == "links" else "--extra-index-url", it.url) for it in remote]


class Listings:
    """What a solve may choose from: the spec's indexes, then the user's, then the default one."""

    def __init__(self, spec: Spec, settings: IndexSettings) -> None:
        self._spec, self._settings = spec, settings
        self._specs = _searched(spec)
        self._users = [
            *(
                MoreIndex(it.url, "extra" if settings.asks_all else "first")
                for it in settings.solving_indexes()[:-1]
            ),
            *(
                MoreIndex(it.url, "links")
                for it in settings.find_links
                if not (it.is_local or settings.no_index)
            ),
        ]
        self.default = replace(settings, extras=(), others=(*settings.others, *settings.extras))
        """With the default index alone. uv hears of no other, since it passes over some faults."""
        # A lock that was made with the user's own indexes says nothing new.
        usual = {"", *(it.url.rstrip("/") for it in settings.solving_indexes())}
        self._routes = {
            name: routes
            for name in {it.name for it in spec.routes}
            if (routes := _routes(name, spec))
            and (name in spec.indexes or any(it.url.rstrip("/") not in usual for it in routes))
        }
        self.are_needed = bool(self._specs or self._users or self._exclusive or self._routes)
        self._routed = cache(self._read_routes)
        self._page = cache(self._read)

    def files(self, name: str) -> list[IndexFile]:
        if (index := index_for(name, self._spec.indexes)) and not self._routed(name):
            with self._asking(index) as client:
                return read_only_index(index, name, client, self._settings)
        found, is_all = self.before_the_default(name)
        if not is_all and name not in self.default.pages:
            self.default.pages[name] = project_files(name, self.default)
        if not found and not is_all:
            return self.default.pages[name]
        found += [] if is_all else self.default.pages[name]
        # Of two files of one name the first counts, and any may tell the release's day.
        days = {file.filename: file.uploaded for file in found if file.uploaded}
        unique = {file.filename: file for file in reversed(found)}
        return [replace(file, uploaded=days.get(filename)) for filename, file in unique.items()]

    def before_the_default(self, name: str) -> tuple[list[IndexFile], bool]:
        """Return a project's files on the other indexes, and whether the search ends there.

        It never does for the toolkit: an index of other builds has only some of NVIDIA's releases.
        """
        found = list(self._routed(name))
        if found and not is_from_the_toolkit(name):
            return found, True
        for indexes in (self._specs, self._users):
            first = next(filter(None, (self._listed(it, name) for it in indexes if it.role == "first")), [])
            found += [
                *first,
                *(file for it in indexes if it.role != "first" for file in self._listed(it, name)),
            ]
            if (first or self.is_exclusive(name) or self.is_confined(name)) and not is_from_the_toolkit(name):
                return found, True
        return found, False

    def is_exclusive(self, name: str) -> bool:
        """Tell whether a closed file's own indexes have the project."""
        own = (self._listed(it, name) for it in self._specs if it.closed_file in self._exclusive)
        return bool(self._routed(name)) or any(own)

    def is_confined(self, name: str) -> bool:
        """Tell whether a file lists the package, and allows it no index but its own."""
        files = {it.closed_file for it in self._spec.packages if it.name == name} & self._exclusive
        return bool(files and not is_from_the_toolkit(name) and files & self.closed_files)

    @cached_property
    def closed_files(self) -> set[str]:
        """The entries of `requirements` for which the default index does not stand in.

        It does for PyTorch's index, which holds no private name, and little but torch.
        """

        def is_private(index: MoreIndex) -> bool:
            if index.role in ("first", "extra") and not is_pytorchs(index.url):
                with self._asking(index.url) as client:
                    return not (
                        forbids_what_it_lacks(index.url, client, self._settings)
                        and self._listed(index, "torch")
                    )
            return index.role == "none"

        indexes = self._spec.more_indexes
        return {it.closed_file for it in indexes if it.closed_file in self._exclusive and is_private(it)}

    @cached_property
    def _exclusive(self) -> set[str]:
        """The closed files, but for those that name the public index themselves."""
        closed = [it for it in self._spec.more_indexes if it.closed_file]
        public = {it.closed_file for it in closed if it.role in ("first", "extra") and is_public(it.url)}
        return {it.closed_file for it in closed} - public

    def _read_routes(self, name: str) -> list[IndexFile]:
        """List, for each platform, the files that its own index has for it."""
        found = []
        for route in self._routes.get(name, ()):
            index, machine = _as_index(route), PLATFORMS[route.platform].machine
            files = self._listed(index, name) if route.url else project_files(name, self._settings)
            if index.role == "links" and route.hashes:
                files = [replace(it, sha256=route.hashes[0]) for it in files]
            found += [
                it
                for it in files
                if it.filename.endswith((f"{machine}.whl", "any.whl")) or not it.filename.endswith(".whl")
                if not (route.hashes and it.sha256) or it.sha256 in route.hashes
            ]
        return found

    def _listed(self, index: MoreIndex, name: str) -> list[IndexFile]:
        return files_of(name, self._page(index, "" if index.role == "links" else name))

    def _read(self, index: MoreIndex, name: str) -> list[IndexFile]:
        with self._asking(index.url) as client:
            return read_index(index, name, client, self._settings)

    @contextmanager
    def _asking(self, url: str) -> Iterator[httpx.Client]:
        """Lend a client, and add to a failure where that index is named and how to do without it."""
        try:
            with http_client(self._settings) as client:
                yield client
        except SurroundingsError as error:
            origin = _where_named(url, self._spec)
            if origin is None:
                way_out = "This index is in your pip or uv configuration, and every package is sought there."
            elif is_pytorchs(url):
                way_out = (
                    "For the default index's torch, remove this index, and any +cuNNN from the versions."
                )
            elif any(it.url == url for it in self._specs):
                way_out = (
                    "Every package is sought on this index, so none can be locked without it. "
                    "If the default index has them all, remove it there."
                )
            else:
                way_out = "If the default index has the same packages, remove this one there."
            raise SurroundingsError(error.cause, f"{error.remedy}\n{way_out}", origin=origin) from None


def _where_named(url: str, spec: Spec) -> Origin | None:
    """Find the line of a spec, or of a project's file, that has an index. None if it is the user's own."""
    if url not in (
        *spec.indexes.values(),
        *(it.url for it in spec.more_indexes),
        *(it.url for it in spec.routes),
    ):
        return None
    parts = urlsplit(url)
    for path in (spec.path, *spec.requirement_files, *(it.path for it in spec.ancestors)):
        with suppress(OSError):
            for number, line in enumerate(path.read_text("utf-8", "replace").split("\n"), 1):
                if parts.netloc + parts.path.rstrip("/") in line.partition("#")[0]:
                    return Origin(path, number)
    return spec.origin("requirements")  # A variable may hold the address.
