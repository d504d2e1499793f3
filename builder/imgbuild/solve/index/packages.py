"""What the package indexes offer, read once for each solve."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import date
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote, urlsplit

import httpx
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild import fetch
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.fetching import fetch_unhashed
from imgbuild.fetch.more_indexes import Listings
from imgbuild.files import sha256_of
from imgbuild.lock.model import LockedFile, Wheel
from imgbuild.solve.index.router import Router, routing
from imgbuild.solve.index.target import Target
from imgbuild.spec.model import Spec
from imgbuild.tasks import run_tasks

if TYPE_CHECKING:
    from imgbuild.solve.sources.archives import Archives

Locked = TypeVar("Locked", bound=LockedFile)
_parse = cache(Version)  # A release has dozens of files.


class PackageIndex:
    archives: "Archives"
    """The releases that have only a source archive. A solve sets this, since reading them needs the base."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.settings = fetch.index_settings().for_spec(spec)
        self.listings = Listings(spec, self.settings)
        self.router: Router | None = None
        self.files = cache(self._files)
        self.versions = cache(self._versions)
        self.releases = cache(self._releases)
        self.wheel = cache(self._wheel)
        self.chosen: dict[tuple[str, Version, Target], fetch.IndexFile] = {}
        """The file that each release has for a target, as far as that has been asked."""
        self.lacking: dict[str, str] = {}
        """The packages that `indexes` sends to an index which does not list them, each with that index."""
        self._omits_hashes = False

    def _files(self, name: str) -> list[fetch.IndexFile]:
        index = fetch.index_for(name, self.spec.indexes)
        files = fetch.project_files(name, index, self.settings) if index else self.listings.files(name)
        if index and not files:
            self.lacking[name] = index
        self._omits_hashes |= not all(file.sha256 for file in files)
        return files

    def is_routed(self, name: str) -> bool:
        """Tell whether uv must hear of a package through the router."""
        return bool(fetch.index_for(name, self.spec.indexes)) or any(self.listings.before_the_default(name))

    def unhashed(self, versions: Mapping[str, Version]) -> dict[str, list[str]]:
        """Return the wheels of those releases for which an index leaves a hash out.

        While every hash has been given, no more pages are read.
        """
        if not self._omits_hashes:
            return {}
        self.prefetch(versions)
        found = {}
        for name, version in versions.items():
            wheels = [file for file in self.files(name) if _is_wheel_of(file.filename, version)]
            if not all(file.sha256 for file in wheels):
                found[name] = [file.filename for file in wheels]
        return found

    def _versions(self, name: str, machine: str) -> tuple[Version, ...]:
        """Return the final releases that have a Linux wheel for that machine, oldest first."""
        found = set()
        for file in self.files(name):
            parts = file.filename.split("-")
            if parts[-1] == "any.whl" or ("linux" in parts[-1] and parts[-1].endswith(f"{machine}.whl")):
                with suppress(InvalidVersion):
                    found.add(_parse(parts[1]))
        return tuple(sorted(version for version in found if not version.is_prerelease))

    def _releases(self, name: str) -> dict[Version, date | None]:
        """Return the day of every release that is not yanked, with or without a wheel, oldest first."""
        days: dict[Version, list[date]] = {}
        for file in self.files(name):
            if not file.yanked and (version := _version_of(file.filename)):
                days.setdefault(version, []).extend(filter(None, [file.uploaded]))
        return {version: min(days[version], default=None) for version in sorted(days)}

    def best_file(self, name: str, version: Version, target: Target) -> fetch.IndexFile | None:
        """Choose among a release's wheels as pip would. None if none installs."""
        ranked = [
            (rank, file)
            for file in self.files(name)
            if file.filename.endswith(".whl") and _version_of(file.filename) == version
            if (rank := target.preference(file.filename)) and target.meets(file.requires_python)
        ]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def archives_of(self, name: str, target: Target) -> dict[Version, fetch.IndexFile]:
        """Return each release's source archive, if its Python allows the target's. A tar wins over a zip."""
        listed = (it for it in self.files(name) if not it.filename.endswith(".whl") and not it.yanked)
        usable = sorted((it for it in listed if target.meets(it.requires_python)), key=lambda it: it.filename)
        return {version: file for file in reversed(usable) if (version := _version_of(file.filename))}

    def prefetch(self, names: Iterable[str]) -> None:
        run_tasks(self.files, set(names), 6)

    def _wheel(self, name: str, filename: str) -> Wheel:
        """Return the lock's entry for a file. Plain HTML indexes give no size, and some no hash."""
        listed = next((file for file in self.files(name) if file.filename == filename), None)
        if listed is None:
            raise SurroundingsError(f"the index no longer lists {filename}", "Run the command again.")
        version = str(Version(filename.split("-")[1]))
        wheel = Wheel(name=name, version=version, filename=filename, size=0, sha256="0" * 64)
        return self.measured(wheel.model_copy(update={"source": "page"} if listed.is_flat else {}), listed)

    def measured(self, file: Locked, listed: fetch.IndexFile) -> Locked:
        """Give a file its size and hash, by downloading it if nothing else tells them."""
        if listed.url.startswith("file:"):
            size, sha256 = measure(Path(unquote(urlsplit(listed.url).path)))
        elif listed.sha256 and (known := listed.size or _remote_size(listed, self.settings)):
            size, sha256 = known, listed.sha256
        else:
            sized = file.model_copy(update={"size": listed.size or 0})
            size, sha256 = fetch_unhashed(sized, listed.url, self.settings)
        return type(file)(**dict(file) | {"size": size, "sha256": listed.sha256 or sha256})


@contextmanager
def open_index(spec: Spec) -> Iterator[PackageIndex]:
    index = PackageIndex(spec)
    is_needed = spec.indexes or index.listings.are_needed
    with (
        routing(index.is_routed, index.files, index.settings) if is_needed else nullcontext() as index.router
    ):
        yield index


@cache
def _version_of(filename: str) -> Version | None:
    try:
        return (parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename)(filename)[1]
    except ValueError:
        return None


def _is_wheel_of(filename: str, version: Version) -> bool:
    return filename.endswith(".whl") and _version_of(filename) == version


def measure(path: Path) -> tuple[int, str]:
    return path.stat().st_size, sha256_of(path)


def _remote_size(listed: fetch.IndexFile, settings: fetch.IndexSettings) -> int | None:
    """Return what the server announces, before any of the file is read."""
    plain = {"Accept-Encoding": "identity"}
    try:
        with (
            fetch.http_client(settings) as client,
            client.stream("GET", listed.url, headers=plain) as response,
        ):
            return int(response.raise_for_status().headers["Content-Length"])
    except (httpx.HTTPError, KeyError, ValueError):
        return None  # The download that follows tries again, and explains a failure.
