"""Which indexes are asked for a package, and in what order: to solve, to download, and in a Dockerfile."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

import httpx
from packaging.utils import canonicalize_name

from imgbuild.check.nvidia import is_from_the_toolkit
from imgbuild.fetch.listing import (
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
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import is_public
from imgbuild.spec.model import MoreIndex, Spec


def index_for(name: str, indexes: Mapping[str, str]) -> str | None:
    """Find the index that `indexes` gives a package: by its name, or else by the longest pattern."""
    name = canonicalize_name(name)
    patterns = [pattern for pattern in indexes if fnmatchcase(name, pattern)]
    return indexes[max(patterns, key=lambda pattern: (pattern == name, len(pattern)))] if patterns else None


def _searched(spec: Spec) -> list[MoreIndex]:
    """List a spec's indexes without PyPI, which means the default index, and so a mirror where one is set."""
    return [it for it in spec.more_indexes if it.role not in ("login", "none") and not is_public(it.url)]


def page_of(index: MoreIndex, name: str) -> str:
    return index.url if index.role == "links" else project_page(index.url, name)


def read_index(index: MoreIndex, name: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    if index.role == "links":
        return read_links(index.url, client, settings)
    return read_project(index.url, name, client, settings)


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
    chosen = index_for(name, spec.indexes) if spec else None
    own = [MoreIndex(chosen, "links" if is_flat else "first")] if chosen else _searched(spec) if spec else []
    users = [MoreIndex(it.url, "links") for it in settings.find_links]
    if not settings.no_index:
        users += [MoreIndex(it.url, "first") for it in (*settings.extras, settings.default)]
    yield from (it for it in (*own, *users) if it.url.startswith("file:"))
    if settings.offline:
        return
    yield from (it for it in own if not it.url.startswith("file:"))
    # Such a package may be private, so no other index hears its name.
    is_private = chosen or (spec and Listings(spec, settings).is_confined(name))
    yield from (
        it for it in users if not it.url.startswith("file:") and (it.role == "links" or not is_private)
    )


def local_copy(filename: str, spec: Spec) -> Path | None:
    """Find a locked file in the spec's folders, which a Dockerfile cannot reach, and so carries."""
    paths = (local_path(it.url) / filename for it in _searched(spec) if it.url.startswith("file:"))
    return next(filter(Path.is_file, paths), None)


def index_options(name: str, spec: Spec) -> list[tuple[str, str]]:
    """Return the options with which pip finds a package. The hash then decides between the indexes."""
    if index := index_for(name, spec.indexes):
        return [("--index-url", index)]
    remote = (it for it in _searched(spec) if not it.url.startswith("file:"))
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
        self.are_needed = bool(self._specs or self._users or self._exclusive)
        self._page = cache(self._read)

    def files(self, name: str) -> list[IndexFile]:
        if index := index_for(name, self._spec.indexes):
            with http_client(self._settings) as client:
                return read_only_index(index, name, client, self._settings)
        found, is_all = self.before_the_default(name)
        found += [] if is_all else project_files(name, self.default)
        # Of two files of one name the first counts, and any may tell the release's day.
        days = {file.filename: file.uploaded for file in found if file.uploaded}
        unique = {file.filename: file for file in reversed(found)}
        return [replace(file, uploaded=days.get(filename)) for filename, file in unique.items()]

    def before_the_default(self, name: str) -> tuple[list[IndexFile], bool]:
        """Return a project's files on the other indexes, and whether the search ends there.

        It never does for the toolkit: an index of other builds has only some of NVIDIA's releases.
        """
        found: list[IndexFile] = []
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
        return any(self._listed(it, name) for it in self._specs if it.closed_file in self._exclusive)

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
            if index.role in ("first", "extra"):
                with http_client(self._settings) as client:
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

    def _listed(self, index: MoreIndex, name: str) -> list[IndexFile]:
        return files_of(name, self._page(index, "" if index.role == "links" else name))

    def _read(self, index: MoreIndex, name: str) -> list[IndexFile]:
        with http_client(self._settings) as client:
            return read_index(index, name, client, self._settings)
