"""What the package indexes offer, read once for each solve."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
from packaging.version import InvalidVersion, Version

from imgbuild import fetch
from imgbuild.errors import SurroundingsError
from imgbuild.files import sha256_of
from imgbuild.lock.model import Wheel
from imgbuild.solve.router import Router, routing
from imgbuild.spec.model import Spec

_parse = cache(Version)  # A release has dozens of files.


class Index:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.settings = fetch.index_settings()
        self.router: Router | None = None
        self.files = cache(self._files)
        self.versions = cache(self._versions)

    def _files(self, name: str) -> list[fetch.IndexFile]:
        return fetch.project_files(name, fetch.index_for(name, self.spec.indexes))

    def _versions(self, name: str, machine: str) -> tuple[Version, ...]:
        """The final releases that have a Linux wheel for that machine, oldest first."""
        found = set()
        for file in self.files(name):
            parts = file.filename.split("-")
            if parts[-1] == "any.whl" or ("linux" in parts[-1] and parts[-1].endswith(f"{machine}.whl")):
                with suppress(InvalidVersion):
                    found.add(_parse(parts[1]))
        return tuple(sorted(version for version in found if not version.is_prerelease))

    def prefetch(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(self.files, set(names)))

    def wheel(self, name: str, filename: str) -> Wheel:
        """Plain HTML indexes give no size, and some no hash. Only the lack of a hash costs a download."""
        offer = next((file for file in self.files(name) if file.filename == filename), None)
        if offer is None:
            raise SurroundingsError(f"the index no longer lists {filename}", "Run the command again.")
        if offer.url.startswith("file:"):
            size, sha256 = measure(Path(unquote(urlsplit(offer.url).path)))
        elif offer.sha256 and offer.size:
            size, sha256 = offer.size, offer.sha256
        else:
            size, sha256 = _measure_remote(offer)
        version = str(Version(filename.split("-")[1]))
        return Wheel(name=name, version=version, filename=filename, size=size, sha256=sha256)


@contextmanager
def open_index(spec: Spec) -> Iterator[Index]:
    index = Index(spec)
    with routing(spec.indexes, index.files) if spec.indexes else nullcontext() as index.router:
        yield index


def measure(path: Path) -> tuple[int, str]:
    return path.stat().st_size, sha256_of(path)


def _measure_remote(offer: fetch.IndexFile) -> tuple[int, str]:
    plain = {"Accept-Encoding": "identity"}
    try:
        with fetch.http_client() as client, client.stream("GET", offer.url, headers=plain) as response:
            response.raise_for_status()
            if offer.sha256 and "Content-Length" in response.headers:
                return int(response.headers["Content-Length"]), offer.sha256
            size, digest = 0, hashlib.sha256()
            for chunk in response.iter_bytes():
                size += len(chunk)
                digest.update(chunk)
            return size, offer.sha256 or digest.hexdigest()
    except httpx.HTTPError as error:
        raise SurroundingsError(
            fetch.redact(f"cannot fetch {offer.filename} to measure it ({error})"),
            "Check the network, and the index's credentials.",
        ) from None
