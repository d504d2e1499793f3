"""A layer for each set of locked conda-forge packages: another Python, or nvcc."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

from imgbuild import fetch, layers, progress
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.conda import conda_downloads
from imgbuild.files import read_chunks
from imgbuild.oci import Layer, Store
from imgbuild.oci.model import digest_of
from imgbuild.paths import shipped
from imgbuild.render import Recipe
from imgbuild.scratch import scratch_dir

# Later than any zero time, which tools take for "unknown", and the same on every machine.
_MTIME = 315532800


def cached_conda_layer(store: Store, recipe: Recipe, role: str) -> Layer | None:
    return store.recall(_key(recipe, role))


def conda_layer(store: Store, recipe: Recipe, role: str, *, offline: bool) -> Layer:
    """The files that the Dockerfile's conda stage puts in /opt/ROLE, made by the same script."""
    if cached := cached_conda_layer(store, recipe, role):
        return cached
    with conda_downloads():
        return cached_conda_layer(store, recipe, role) or _make_layer(store, recipe, role, offline)


def _make_layer(store: Store, recipe: Recipe, role: str, offline: bool) -> Layer:
    packages = recipe.conda[role]
    paths = fetch.fetch_files(packages, recipe.spec, offline=offline)
    with progress.step(f"Unpacking {role} from conda-forge"), scratch_dir() as work:
        listing = [{**package.model_dump(), "path": str(paths[package.sha256])} for package in packages]
        (work / "packages.json").write_text(json.dumps(listing))
        command = [sys.executable, "-PB", str(_script()), "packages.json", f"/opt/{role}", str(work / role)]
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise SurroundingsError(
                f"cannot unpack {role}: {reason}", "Check the cache's disk, and build again."
            )
        raw = _pack(store, work / role, f"opt/{role}", work / "layer.tar")
    layer = layers.normalise_layer(store, raw, _MTIME)
    store.remember(_key(recipe, role), layer)
    if raw.blob != layer.blob:
        store.evict(raw.blob.digest)
    for package in packages:
        fetch.discard(package)
    return layer


def _script() -> Path:
    return shipped("templates") / "tools/conda/install.py"


def _key(recipe: Recipe, role: str) -> str:
    hashes = " ".join(package.sha256 for package in recipe.conda[role])
    return f"conda {role} {digest_of(_script().read_bytes())} {hashes}"


def _pack(store: Store, folder: Path, name: str, scratch: Path) -> Layer:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        return member

    with tarfile.open(scratch, "w") as archive:
        archive.add(folder, name, filter=plain)
    with scratch.open("rb") as stream:
        return store.put_tar(read_chunks(stream))
