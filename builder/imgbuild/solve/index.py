"""What the package indexes offer, read once for each solve."""

import json
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote, urlsplit

import httpx
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild.errors import ImgbuildError, SurroundingsError
from imgbuild.fetch.download import fetch_unhashed
from imgbuild.fetch.indexes import Listings, index_for
from imgbuild.fetch.listing import IndexFile, http_client
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.host.credentials import redact
from imgbuild.host.files import sha256_of
from imgbuild.host.tasks import run_tasks
from imgbuild.lock import LockedFile, Wheel
from imgbuild.solve.target import Target
from imgbuild.spec.model import Spec

if TYPE_CHECKING:
    from imgbuild.solve.archives import Archives


# Sends packages to every index but the default one.
#
# uv can tie only a direct dependency to an index, and only by its exact name. So it is given, before every
# other index, one on loopback that answers for the names that match and says 404 to the rest. That covers
# patterns and the dependencies of dependencies, and no other server hears a private package's name. It also
# makes imgbuild the one judge of an index's answers: uv can pass over a 401, a 403 or a sign-in page.


_PASSED_ON = ("Accept-Ranges", "Content-Length", "Content-Range")


@dataclass
class Router:
    url: str
    failures: list[ImgbuildError] = field(default_factory=list)
    """Why the real index could not be read. uv sees only a status."""


@contextmanager
def routing(
    is_routed: Callable[[str], bool],
    files: Callable[[str], list[IndexFile]],
    settings: IndexSettings,
) -> Iterator[Router]:
    # It lends the user's credentials, so other users of this machine must not guess its address.
    token = secrets.token_hex(16)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            given, name, filename = (*unquote(self.path).strip("/").split("/"), "", "")[:3]
            try:
                if given != token or not is_routed(name):
                    return self.send_error(404)
                if not filename:
                    return self._page(name)
                listed = next((file for file in files(name) if file.filename == filename), None)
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
                for file in files(name)
            ]
            body = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": entries}).encode()
            self._start(200, {"Content-Type": "application/vnd.pypi.simple.v1+json"})
            self.wfile.write(body)

        def _file(self, url: str) -> None:
            if url.startswith("file:"):
                with open(unquote(urlsplit(url).path), "rb") as stream:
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
            self.send_response(status)
            for key, value in (headers | {"Cache-Control": "no-store"}).items():
                self.send_header(key, value)
            self.end_headers()

        def _fail(self, error: ImgbuildError) -> None:
            router.failures.append(error)
            with suppress(ConnectionError):
                self.send_error(424)  # A status that uv neither retries nor skips.

        def log_message(self, format: str, *args: object) -> None:
            pass

    with http_client(settings) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        router = Router(f"http://127.0.0.1:{server.server_port}/{token}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield router
        finally:
            server.shutdown()


Locked = TypeVar("Locked", bound=LockedFile)
_parse = cache(Version)  # A release has dozens of files.


class PackageIndex:
    archives: "Archives"
    """The releases that have only a source archive. A solve sets this, since reading them needs the base."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.settings = index_settings().for_spec(spec)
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
        self._omits_hashes = False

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

    def best_file(self, name: str, version: Version, target: Target) -> IndexFile | None:
        """Choose among a release's wheels as pip would. None if none installs."""
        ranked = [
            (rank, file)
            for file in self.files(name)
            if file.filename.endswith(".whl") and _version_of(file.filename) == version
            if (rank := target.preference(file.filename)) and target.meets(file.requires_python)
        ]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def archives_of(self, name: str, target: Target) -> dict[Version, IndexFile]:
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

    def measured(self, file: Locked, listed: IndexFile) -> Locked:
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


def _remote_size(listed: IndexFile, settings: IndexSettings) -> int | None:
    """Return what the server announces, before any of the file is read."""
    plain = {"Accept-Encoding": "identity"}
    try:
        with (
            http_client(settings) as client,
            client.stream("GET", listed.url, headers=plain) as response,
        ):
            return int(response.raise_for_status().headers["Content-Length"])
    except (httpx.HTTPError, KeyError, ValueError):
        return None  # The download that follows tries again, and explains a failure.
