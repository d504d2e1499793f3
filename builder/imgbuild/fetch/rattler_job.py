"""One call of rattler, in a process of its own. The request is JSON on standard input, and so is the answer.

rattler's threads call into Python, and cannot be stopped or joined. One that does so while the interpreter
shuts down aborts the process. So they run only here, and this process ends without shutting down.
"""

import asyncio
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

import rattler
from rattler.exceptions import SolverError
from rattler.networking import AddHeadersMiddleware, RetryMiddleware
from rattler.package import BuildString
from rattler.package_streaming import PackageArchive, extract

Json = dict[str, Any]

_METADATA = re.compile(r"(?:^|/)site-packages/([^/-]+)-([^/-]+)[^/]*\.(?:dist|egg)-info(?:/|$)")
_SCRIPTS = ("bin/.*-post-link.sh", "bin/.*-pre-link.sh", "etc/conda/activate.d/*.sh")


class Channels:
    """`urls` has each channel's address by its name. The first channel that has a package supplies it."""

    def __init__(
        self,
        urls: dict[str, str],
        cache: str,
        logins: dict[str, str],
        retries: int,
        timeout: int,
        platforms: list[Any] | None,
    ) -> None:
        def sign(host: str, path: str) -> dict[str, str] | None:
            return {"Authorization": f"Basic {logins[host]}"} if host in logins else None

        self.urls, self.cache = urls, Path(cache)
        self.platforms = platforms or [rattler.Subdir.current(), "noarch"]
        self.client = rattler.Client([RetryMiddleware(retries), AddHeadersMiddleware(sign)], timeout=timeout)
        self.gateway = rattler.Gateway(self.cache, client=self.client)
        self._names = {rattler.Channel(url).base_url: name for name, url in urls.items()}

    async def records(self, names: Iterable[str]) -> list[rattler.RepoDataRecord]:
        found = await self.gateway.query(self.urls.values(), self.platforms, names, recursive=False)
        return [record for records in found for record in records]

    def name_of(self, record: rattler.RepoDataRecord) -> str:
        return self._names[str(record.channel).rstrip("/") + "/"]

    def fields(self, record: rattler.RepoDataRecord) -> Json:
        return {
            "name": record.name.normalized,
            "version": str(record.version),
            "filename": record.file_name,
            "size": record.size or 0,
            "sha256": (record.sha256 or b"").hex(),
            "build": str(record.build),
            "subdir": record.subdir,
            "license": " ".join((record.license or "").split()),
            "channel": self.name_of(record),
            "depends": record.depends,
            "parts": _parts(record),
        }


def _parts(record: rattler.RepoDataRecord) -> list[str]:
    """Name the packages that it holds to its own version, as matplotlib does matplotlib-base."""
    version = re.escape(str(record.version))
    same = re.compile(rf"([\w.-]+) (?:(?:==)?{version}(?:\.?\*)?(?: |$)|>={version},<)")
    return [match[1] for match in map(same.match, record.depends) if match]


async def solve(
    channels: Json,
    specs: list[str],
    virtual_packages: dict[str, str] | None = None,
    stand_ins: dict[str, str] | None = None,
    constraints: list[str] | None = None,
    kept: dict[str, str] | None = None,
    before: str | None = None,
    wishes: list[list[str]] | None = None,
) -> list[Json]:
    """Solve, and return what is to be installed.

    `stand_ins`, like `virtual_packages`, gives "VERSION" or "VERSION BUILD" for what is there already.
    `kept` gives the hashes of the builds to keep. Builds from `before` that time are preferred. Of each
    of the `wishes`, the first spec that solves is added.
    """
    source = Channels(**channels)
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version, build in _spelt_out(virtual_packages)
    ]
    pinned = [
        rattler.RepoDataRecord(
            rattler.PackageRecord(name, version, build, 0, "noarch"),
            f"{name}-{version}-{build}.conda",
            f"file:///the-image/{name}",
            "file:///the-image",
        )
        for name, version, build in _spelt_out(stand_ins)
    ]
    hashes = set((kept or {}).values())
    locked = [it for it in await source.records(kept or ()) if (it.sha256 or b"").hex() in hashes]

    async def attempt(wanted: list[str], newest: datetime | None = None) -> list[rattler.RepoDataRecord]:
        if before and not newest:
            with suppress(SolverError):
                return await attempt(wanted, datetime.fromisoformat(before))
        return await rattler.solve(
            list(source.urls.values()),
            [rattler.MatchSpec(it) for it in wanted],
            gateway=source.gateway,
            platforms=source.platforms,
            virtual_packages=system or rattler.VirtualPackage.detect(),
            locked_packages=locked,
            pinned_packages=pinned,
            constraints=constraints,
            exclude_newer=newest,
            timestamp_policy="allow-missing",
        )

    records = await attempt(specs)
    for alternatives in wishes or ():
        for wish in alternatives:
            with suppress(SolverError):
                records = await attempt([*specs, wish])
                specs = [*specs, wish]
                break
    return [source.fields(it) for it in records if it.name.normalized not in (stand_ins or {})]


def _spelt_out(packages: dict[str, str] | None) -> list[tuple[str, str, BuildString]]:
    rows = ((name, *text.partition(" ")[::2]) for name, text in (packages or {}).items())
    return [(name, version, BuildString(build or "0")) for name, version, build in rows]


async def search(channels: Json, names: list[str]) -> dict[str, Json]:
    """For each name that a channel has, give its `builds`, the newest first, and its `distributions`.

    Those are the Python projects whose metadata its newest build installs, itself or through its parts.
    """
    source, readers = Channels(**channels), asyncio.Semaphore(8)

    async def builds_of(name: str) -> list[rattler.RepoDataRecord]:
        records = await source.records([name])
        first = next((it for it in source.urls if it in set(map(source.name_of, records))), None)
        own = [it for it in records if source.name_of(it) == first]
        return sorted(own, key=lambda it: (it.version, it.build_number, it.file_name), reverse=True)

    async def distributions(builds: list[rattler.RepoDataRecord], depth: int = 3) -> dict[str, str]:
        if not builds or not depth:
            return {}
        if any(it.split()[0] == "python" for it in builds[0].depends):
            async with readers:
                if found := await _listed_distributions(source, builds[0]):
                    return found
        for part in _parts(builds[0]):
            if found := await distributions(await builds_of(part), depth - 1):
                return found
        return {}

    async def describe(name: str) -> Json:
        builds = await builds_of(name)
        return {"builds": list(map(source.fields, builds)), "distributions": await distributions(builds)}

    found = await asyncio.gather(*map(describe, names))
    return {name: it for name, it in zip(names, found, strict=True) if it["builds"]}


async def _listed_distributions(source: Channels, record: rattler.RepoDataRecord) -> dict[str, str]:
    """Read a package's list of files, which takes only the end of its archive, and remember the result."""
    note = source.cache / "distributions" / f"{(record.sha256 or b'').hex()}.json"
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(note.read_bytes()))
    if record.url.startswith("file:"):
        archive = await PackageArchive.from_path(url2pathname(record.url.removeprefix("file://")))
    else:
        archive = await PackageArchive.from_url(source.client, record.url)
    paths = (str(entry.relative_path) for entry in (await archive.paths_json()).paths)
    found = {match[1]: match[2] for match in map(_METADATA.search, paths) if match}
    if record.sha256:
        note.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as stream:
            json.dump(found, stream)
        os.replace(stream.name, note)
    return found


async def inspect(archives: list[str], folder: str) -> list[Json]:
    """Give each archive's Python `distributions`, with their requirements, and the `scripts` for conda."""
    answers = []
    for archive in archives:
        with tempfile.TemporaryDirectory(dir=folder) as name:
            extract(Path(archive), root := Path(name))
            sites = [str(it) for it in (root / "site-packages", *root.glob("lib/python3*/site-packages"))]
            found = {
                it.name: {"version": it.version, "requires": it.requires or []}
                for it in metadata.distributions(path=sites)
                if it.name
            }
            scripts = [str(path.relative_to(root)) for it in _SCRIPTS for path in sorted(root.glob(it))]
            answers.append({"distributions": found, "scripts": scripts})
    return answers


async def install(archives: list[str], prefix: str, cache: str) -> None:
    records = [await rattler.RepoDataRecord.from_package_archive(Path(it)) for it in archives]
    await rattler.install(records, Path(prefix), cache_dir=Path(cache), show_progress=False)


if __name__ == "__main__":
    answer: dict[str, Any]
    try:
        answer = {"result": asyncio.run(globals()[sys.argv[1]](**json.load(sys.stdin)))}
    except BaseException as error:
        answer = {"error": str(error), "unsolvable": isinstance(error, SolverError)}
    print(json.dumps(answer), flush=True)
    os._exit(0)
