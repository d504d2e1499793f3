"""Which indexes are asked for a package before the default one, and whether that is asked at all."""

from dataclasses import replace
from functools import cache, cached_property

import httpx

from imgbuild.fetch.listing import (
    IndexFile,
    forbids_what_it_lacks,
    project_files,
    project_of_file,
    project_page,
    read_links,
    read_project,
)
from imgbuild.fetch.network import http_client
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import is_public
from imgbuild.nvidia.libraries import is_from_the_toolkit
from imgbuild.spec.model import MoreIndex, Spec


def searched_indexes(spec: Spec | None) -> list[MoreIndex]:
    """List them without PyPI itself, which means the default index, and so a mirror where one is set."""
    listed = spec.more_indexes if spec else ()
    return [it for it in listed if it.role not in ("login", "none") and not is_public(it.url)]


def page_of(index: MoreIndex, name: str) -> str:
    return index.url if index.role == "links" else project_page(index.url, name)


def read_index(index: MoreIndex, name: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    if index.role == "links":
        return read_links(index.url, client, settings)
    return read_project(index.url, name, client, settings)


class Listings:
    def __init__(self, spec: Spec, settings: IndexSettings) -> None:
        self._spec, self._settings = spec, settings
        self._specs = searched_indexes(spec)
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
        found, is_all = self.before_the_default(name)
        found += [] if is_all else project_files(name, None, self.default)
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
        files = self._page(index, "" if index.role == "links" else name)
        return [file for file in files if project_of_file(file.filename) == name]

    def _read(self, index: MoreIndex, name: str) -> list[IndexFile]:
        with http_client(self._settings) as client:
            return read_index(index, name, client, self._settings)
