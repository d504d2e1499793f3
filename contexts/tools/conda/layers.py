"""Unpacks the packages of a spec's `conda` for /opt/conda-env, with no solving and no link scripts.

Usage: layers.py LAYERS.json FOLDER

Each list of packages goes to a folder of its own: FOLDER/0, FOLDER/1 and so on. A package with a "path" is
read from there. CONDA_CHANNEL gives conda-forge's address, and CONDA_CHANNELS the others', as NAME=ADDRESS.
"""

import asyncio
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import rattler
from install import CHANNEL, keep_licences
from rattler.networking import AuthenticationMiddleware, RetryMiddleware
from rattler.package_streaming import download_to_path

PREFIX = "/opt/conda-env"
_UNWANTED = ("conda-meta", "__clobbers__", "share/man", "share/doc", "share/info")


async def archive_of(package: dict[str, Any], work: Path) -> Path:
    if "path" in package:
        return Path(package["path"])
    addresses = dict(pair.split("=", 1) for pair in os.environ.get("CONDA_CHANNELS", "").split())
    name, path = package.get("channel"), Path(work, package["filename"])
    channel = (addresses.get(name) or rattler.Channel(name).base_url) if name else CHANNEL
    client = rattler.Client([RetryMiddleware(3), AuthenticationMiddleware()])
    await download_to_path(client, f"{channel.rstrip('/')}/{package['subdir']}/{path.name}", path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != package["sha256"]:
        sys.exit(f"{path.name} does not have the hash in the lock")
    return path


def empty_python(version: str, work: Path) -> Path:
    """Make a package that stands for the image's Python, from which rattler learns where modules go."""
    index = {"name": "python", "version": version, "build": "0", "build_number": 0, "subdir": "noarch"}
    path = work / f"python-{version}-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for name, content in (("index", index), ("paths", {"paths_version": 1, "paths": []})):
            data, member = json.dumps(content).encode(), tarfile.TarInfo(f"info/{name}.json")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


async def unpack(packages: list[dict[str, Any]], python: str, subdir: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        work = Path(name)
        archives = [empty_python(python, work), *[await archive_of(it, work) for it in packages]]
        await rattler.install(
            [await rattler.RepoDataRecord.from_package_archive(it) for it in archives],
            folder,
            cache_dir=work / "cache",
            platform=rattler.Subdir(subdir),
            alternative_target_prefix=PREFIX,
            execute_link_scripts=False,
            show_progress=False,
        )
        keep_licences(packages, work / "cache", folder)
    # rattler's records hold this run's paths and times. The probe needs only each package's files.
    records = {path.name: json.loads(path.read_bytes()) for path in folder.glob("conda-meta/*.json")}
    for unwanted in _UNWANTED:
        shutil.rmtree(folder / unwanted, ignore_errors=True)
    (folder / "CACHEDIR.TAG").unlink(missing_ok=True)
    (folder / "conda-meta").mkdir()
    for name, record in records.items():
        files = sorted(file for file in record["files"] if os.path.lexists(folder / file))
        if record["name"] != "python":
            kept = {"name": record["name"], "version": record["version"], "files": files}
            (folder / "conda-meta" / name).write_text(json.dumps(kept) + "\n")


async def unpack_all(plan: dict[str, Any], root: Path) -> None:
    for number, packages in enumerate(plan["layers"]):
        await unpack(packages, plan["python"], plan["subdir"], root / str(number))


if __name__ == "__main__":
    os.umask(0o022)
    asyncio.run(unpack_all(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]).absolute()))
    # rattler's threads can crash the interpreter as it shuts down.
    os._exit(0)
