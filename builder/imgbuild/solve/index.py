"""What the package indexes offer, read once for each solve, and the router through which uv hears of it.

uv can tie only a direct dependency to an index, and only by its exact name. So it is given, before every
other index, one on loopback that answers for the names that match and says 404 to the rest. That covers
patterns and the dependencies of dependencies, and no other server hears a private package's name. It also
makes imgbuild the one judge of an index's answers: uv can pass over a 401, a 403 or a sign-in page.
"""

import copy
import json
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import date
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote, unquote

import httpx
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild.errors import ImgbuildError, SurroundingsError
from imgbuild.fetch.download import fetch_unhashed
from imgbuild.fetch.indexes import Listings, index_for
from imgbuild.fetch.listing import IndexFile, http_client, local_path
from imgbuild.fetch.pytorch_index import with_default_builds
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.credentials import redact
from imgbuild.host.files import sha256_of
from imgbuild.host.http import Handler, serving
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import LockedFile, Wheel
from imgbuild.solve.target import Target
from imgbuild.spec.model import Spec

Locked = TypeVar("Locked", bound=LockedFile)

NO_HASH = "0" * 64
"""For a file that is yet to be measured."""
_PASSED_ON = ("Accept-Ranges", "Content-Length", "Content-Range")
_parse = cache(Version)  # A release has dozens of files.


@dataclass
class Router:
    url: str
    failures: list[ImgbuildError] = field(default_factory=list)
    """Why the real index could not be read. uv sees only a status."""


class PackageIndex:
    def __init__(self, spec: Spec, settings: IndexSettings) -> None:
        self.spec = spec
        self.settings = settings.for_spec(spec)
        self.listings = Listings(spec, self.settings)
        self.router: Router | None = None
        self.files = cache(self._files)
        self.versions = cache(self._versions)
        self.releases = cache(self._releases)
        self.wheel = cache(self._wheel)
        self.chosen: dict[tuple[str, Version, Target], IndexFile] = {}
        """The file that each release has for a target, as far as that has been asked."""
        self.lacking: dict[str, str] = {}
        """The packages that `indexes` sends to an index which does not list them, each with that index."""
        self.answers: dict[object, tuple[str, str] | Exception] = {}
        """What uv has said, by what it was asked."""
        self.runs: list[int] = []
        """How many packages each run of uv dealt with."""
        self._omits_hashes = False

    @property
    def work(self) -> int:
        """Measure what uv has done, which unlike time is the same everywhere. A start counts as ten."""
        return sum(self.runs) + 10 * len(self.runs)

    def for_change(self, spec: Spec) -> "PackageIndex":
        """Return the index for a changed spec with the same indexes. Both remember what either reads."""
        if spec is self.spec:
            return self
        changed = copy.copy(self)
        changed.spec = with_default_builds(spec)
        return changed

    def _files(self, name: str) -> list[IndexFile]:
        index = index_for(name, self.spec.indexes)
        files = self.listings.files(name)
        if index and not files:
            self.lacking[name] = index
        self._omits_hashes |= not all(file.sha256 for file in files)
        return files

    def is_routed(self, name: str) -> bool:
        """Tell whether uv must hear of a package through the router."""
        return bool(index_for(name, self.spec.indexes)) or any(self.listings.before_the_default(name))

    def unhashed(self, versions: Mapping[str, Version]) -> list[str]:
        """List the releases that have a wheel for which an index leaves the hash out.

        While every hash has been given, no more pages are read.
        """
        if not self._omits_hashes:
            return []
        self.prefetch(versions)
        return [name for name in versions if not all(it.sha256 for it in self.wheels(name, versions[name]))]

    def wheels(self, name: str, version: Version) -> list[IndexFile]:
        files = self.files(name)
        return [it for it in files if it.filename.endswith(".whl") and _version_of(it.filename) == version]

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

    def best_file(self, name: str, version: Version, target: Target) -> IndexFile | None:
        return best_of((it for it in self.wheels(name, version) if target.meets(it.requires_python)), target)

    def archives_of(self, name: str, target: Target) -> dict[Version, IndexFile]:
        """Return each release's source archive, if its Python allows the target's. A tar wins over a zip."""
        if name not in self.spec.source and any(fnmatchcase(name, it) for it in self.spec.only_binary):
            return {}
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
        wheel = Wheel(name=name, version=version, filename=filename, size=0, sha256=NO_HASH)
        return self.measured(wheel.model_copy(update={"source": "page"} if listed.is_flat else {}), listed)

    def measured(self, file: Locked, listed: IndexFile) -> Locked:
        """Give a file its size and hash, by downloading it if nothing else tells them."""
        if listed.url.startswith("file:"):
            size, sha256 = _measure(local_path(listed.url))
        elif listed.sha256 and (known := listed.size or _remote_size(listed, self.settings)):
            size, sha256 = known, listed.sha256
        else:
            sized = file.model_copy(update={"size": listed.size or 0})
            size, sha256 = fetch_unhashed(sized, listed.url, self.settings)
        return type(file)(**dict(file) | {"size": size, "sha256": listed.sha256 or sha256})


@contextmanager
def open_index(spec: Spec, settings: IndexSettings) -> Iterator[PackageIndex]:
    """Make an index that uv can resolve with."""
    spec = with_default_builds(spec)
    index = PackageIndex(spec, settings)
    with _routing(index) if spec.indexes or index.listings.are_needed else nullcontext() as index.router:
        yield index


@contextmanager
def _routing(index: PackageIndex) -> Iterator[Router]:
    # It lends the user's credentials, so other users of this machine must not guess its address.
    token = secrets.token_hex(16)

    class Routes(Handler):
        def do_GET(self) -> None:
            given, name, filename = (*unquote(self.path).strip("/").split("/"), "", "")[:3]
            try:
                if given != token or not index.is_routed(name):
                    return self.send_error(404)
                if not filename:
                    return self._page(name)
                listed = next((file for file in index.files(name) if file.filename == filename), None)
                self._file(listed.url) if listed else self.send_error(404)
            except ImgbuildError as error:
                self._fail(error)
            except (httpx.HTTPError, FileNotFoundError) as error:
                message = redact(f"cannot fetch {filename} ({error})")
                self._fail(SurroundingsError(message, "Check the network, and the index's credentials."))
            except ConnectionError:
                pass  # uv hangs up once it has read the metadata.

        do_HEAD = do_GET

        def _page(self, name: str) -> None:
            entries = [
                {
                    "filename": file.filename,
                    "url": quote(file.filename),
                    "hashes": {"sha256": file.sha256} if file.sha256 else {},
                    "requires-python": file.requires_python,
                    "yanked": file.yanked,
                }
                | ({"size": file.size} if file.size else {})
                | ({"upload-time": f"{file.uploaded}T00:00:00Z"} if file.uploaded else {})
                for file in index.files(name)
            ]
            body = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": entries}).encode()
            self._start(200, {"Content-Type": "application/vnd.pypi.simple.v1+json"})
            self.wfile.write(body)

        def _file(self, url: str) -> None:
            if url.startswith("file:"):
                with local_path(url).open("rb") as stream:
                    self._start(200, {})
                    if self.command == "GET":
                        shutil.copyfileobj(stream, self.wfile)
                return
            headers = {"Accept-Encoding": "identity"}
            headers |= {"Range": self.headers["Range"]} if "Range" in self.headers else {}
            with client.stream(self.command, url, headers=headers) as response:
                if self.command == "GET":
                    response.raise_for_status()
                passed = {key: response.headers[key] for key in _PASSED_ON if key in response.headers}
                self._start(200 if response.is_error else response.status_code, passed)
                for chunk in response.iter_raw():
                    self.wfile.write(chunk)

        def _start(self, status: int, headers: dict[str, str]) -> None:
            self.answer(status, headers | {"Cache-Control": "no-store"})

        def _fail(self, error: ImgbuildError) -> None:
            router.failures.append(error)
            with suppress(ConnectionError):
                self.send_error(424)  # A status that uv neither retries nor skips.

    with http_client(index.settings) as client, serving(Routes) as port:
        router = Router(f"http://127.0.0.1:{port}/{token}")
        yield router


def best_of(wheels: Iterable[IndexFile], target: Target) -> IndexFile | None:
    listed = list(wheels)
    best = target.best_wheel(wheel.filename for wheel in listed)
    return next((wheel for wheel in listed if wheel.filename == best), None)


@cache
def _version_of(filename: str) -> Version | None:
    try:
        return (parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename)(filename)[1]
    except ValueError:
        return None


def wheel_at(name: str, path: Path, source: Literal["local", "placeholder"]) -> Wheel:
    size, sha256 = _measure(path)
    version = str(parse_wheel_filename(path.name)[1])
    return Wheel(name=name, version=version, filename=path.name, size=size, sha256=sha256, source=source)


def _measure(path: Path) -> tuple[int, str]:
    return path.stat().st_size, sha256_of(path)


def _remote_size(listed: IndexFile, settings: IndexSettings) -> int | None:
    """Return what the server announces, before any of the file is read."""
    plain = {"Accept-Encoding": "identity"}
    try:
        with http_client(settings) as client, client.stream("GET", listed.url, headers=plain) as response:
            return int(response.raise_for_status().headers["Content-Length"])
    except (httpx.HTTPError, KeyError, ValueError):
        return None  # The download that follows tries again, and explains a failure.
