"""One call of rattler, in a process of its own. The request is JSON on standard input, and so is the answer.

rattler's threads call into Python, and cannot be stopped or joined. One that does so while the interpreter
shuts down aborts the process. So they run only here, and this process ends without shutting down.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import SolverError
from rattler.networking import AddHeadersMiddleware, RetryMiddleware
from rattler.package import BuildString


async def solve(
    specs: list[str],
    channel: str,
    cache: str,
    logins: dict[str, str],
    retries: int,
    timeout: int,
    platforms: list[Any] | None = None,
    virtual_packages: dict[str, str] | None = None,
) -> list[dict[str, Any]]:
    def sign(host: str, path: str) -> dict[str, str] | None:
        return {"Authorization": f"Basic {logins[host]}"} if host in logins else None

    client = rattler.Client([RetryMiddleware(retries), AddHeadersMiddleware(sign)], timeout=timeout)
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), BuildString("0"))
        for name, version in (virtual_packages or {}).items()
    ]
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway(Path(cache), client=client),
        platforms=platforms,
        virtual_packages=system or rattler.VirtualPackage.detect(),
    )
    return [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "filename": record.file_name,
            "size": record.size or 0,
            "sha256": (record.sha256 or b"").hex(),
            "build": str(record.build),
            "subdir": record.subdir,
            "license": " ".join((record.license or "").split()),
        }
        for record in records
    ]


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
