"""The indexes that a project's own files name for all packages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from imgbuild.fetch.listing import IndexFile, project_files, project_of_file, project_page, read_page
from imgbuild.fetch.network import http_client
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import uvs_own_index
from imgbuild.net.credentials import origin
from imgbuild.nvidia.libraries import is_from_the_toolkit
from imgbuild.spec.model import MoreIndex, Spec


def searched_indexes(spec: Spec | None) -> list[MoreIndex]:
    """List them without PyPI itself, which means the default index, and so a mirror where one is set."""
    listed = spec.more_indexes if spec else ()
    return [it for it in listed if it.role != "login" and origin(it.url) != _public_origin()]


@cache
def _public_origin() -> tuple[str, str, int]:
    return origin(uvs_own_index())


def page_of(index: MoreIndex, name: str) -> str:
    return index.url if index.role == "links" else project_page(index.url, name)


class Listings:
    def __init__(self, indexes: Sequence[MoreIndex], settings: IndexSettings) -> None:
        self._indexes, self._settings = indexes, settings
        self._page = cache(self._read)

    def files(self, name: str) -> list[IndexFile]:
        """List a project's files. An index of other builds has only some of NVIDIA's releases."""
        firsts = (self._listed(index, name) for index in self._indexes if index.role == "first")
        found = next(filter(None, firsts), [])
        if not found or is_from_the_toolkit(name):
            found = [*found, *project_files(name, None, self._settings)]
        others = (index for index in self._indexes if index.role != "first")
        found += [file for index in others for file in self._listed(index, name)]
        # Of two files of one name the first counts, and any may tell the release's day.
        days = {file.filename: file.uploaded for file in found if file.uploaded}
        unique = {file.filename: file for file in reversed(found)}
        return [replace(file, uploaded=days.get(filename)) for filename, file in unique.items()]

    def _listed(self, index: MoreIndex, name: str) -> list[IndexFile]:
        return [file for file in self._page(page_of(index, name)) if project_of_file(file.filename) == name]

    def _read(self, url: str) -> list[IndexFile]:
        with http_client(self._settings) as client:
            return read_page(url, client, self._settings, named=True)
