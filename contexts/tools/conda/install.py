"""Installs locked conda-forge packages into a prefix, with no solving and no link scripts.

Usage: install.py PACKAGES.json PREFIX [FOLDER]

The files go to FOLDER if it is given, still patched for PREFIX. A package with a "path" is read from there.
"""

import asyncio
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import rattler
from rattler.package_streaming import download_to_path

CHANNEL = os.environ.get("CONDA_CHANNEL") or rattler.Channel("conda-forge").base_url


async def record(package: dict[str, Any], work: Path) -> rattler.RepoDataRecord:
    path = Path(package.get("path") or work / package["filename"])
    if "path" not in package:
        url = f"{CHANNEL.rstrip('/')}/{package['subdir']}/{package['filename']}"
        await download_to_path(rattler.Client(), url, path)
        if hashlib.sha256(path.read_bytes()).hexdigest() != package["sha256"]:
            sys.exit(f"{package['filename']} does not have the hash in the lock")
    fields = rattler.PackageRecord(
        package["name"], package["version"], rattler.BuildString(package["build"]), 0, package["subdir"]
    )
    return rattler.RepoDataRecord(fields, package["filename"], path.as_uri(), CHANNEL)


async def install(packages: list[dict[str, Any]], prefix: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        work = Path(name)
        await rattler.install(
            [await record(package, work) for package in packages],
            folder,
            cache_dir=work / "cache",
            platform=next((rattler.Subdir(p["subdir"]) for p in packages if p["subdir"] != "noarch"), None),
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            show_progress=False,
        )
        keep_licences(packages, work / "cache", folder)
    # conda-meta holds this run's paths and times; the lock already says what is installed.
    for unwanted in ("conda-meta", "share/man", "share/doc", "share/info"):
        shutil.rmtree(folder / unwanted, ignore_errors=True)
    (folder / "CACHEDIR.TAG").unlink(missing_ok=True)


def keep_licences(packages: list[dict[str, Any]], cache: Path, folder: Path) -> None:
    for package in packages:
        for texts in cache.glob(f"{package['name']}-{package['version']}-{package['build']}*/info/licenses"):
            shutil.copytree(texts, folder / "share/licenses" / package["name"], dirs_exist_ok=True)


if __name__ == "__main__":
    os.umask(0o022)
    asyncio.run(install(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], Path(sys.argv[-1])))
    # rattler's threads can crash the interpreter as it shuts down.
    os._exit(0)
