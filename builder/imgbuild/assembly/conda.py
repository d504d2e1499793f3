"""A layer for each set of locked conda-forge packages: another Python, or nvcc."""

import json
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from imgbuild import fetch, layers, progress
from imgbuild.assembly.workspace import Workspace
from imgbuild.cache.scratch import scratch_dir
from imgbuild.errors import SurroundingsError
from imgbuild.fetch.conda import conda_downloads
from imgbuild.files import read_chunks
from imgbuild.lock.model import CondaPackage
from imgbuild.oci import Layer, Store
from imgbuild.oci.model import digest_of
from imgbuild.paths import shipped

# Later than any zero time, which tools take for "unknown", and the same on every machine.
_MTIME = 315532800


def cached_conda_layer(store: Store, role: str, packages: Sequence[CondaPackage]) -> Layer | None:
    return store.recall(conda_key(role, packages))


def conda_layer(work: Workspace, role: str, packages: Sequence[CondaPackage]) -> Layer:
    """Make a layer of the files that the Dockerfile's conda stage puts in /opt/ROLE, with the same script."""
    with conda_downloads():
        return cached_conda_layer(work.store, role, packages) or _make_layer(work, role, packages)


def _make_layer(work: Workspace, role: str, packages: Sequence[CondaPackage]) -> Layer:
    store = work.store
    paths = fetch.fetch_files(packages, work.recipe.spec, offline=work.offline, settings=work.indexes)
    with progress.step(f"Unpacking {role} from conda-forge"), scratch_dir() as folder:
        listing = [{**package.model_dump(), "path": str(paths[package.sha256])} for package in packages]
        (folder / "packages.json").write_text(json.dumps(listing))
        command = [sys.executable, "-PB", str(_script()), "packages.json", f"/opt/{role}", str(folder / role)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            reason = result.stderr.strip().rpartition("\n")[2]
            raise SurroundingsError(
                f"cannot unpack {role}: {reason}", "Check the cache's disk, and build again."
            )
        raw = _pack(store, folder / role, f"opt/{role}", folder / "layer.tar")
    layer = layers.normalise_layer(store, raw, _MTIME)
    store.remember(conda_key(role, packages), layer)
    if raw.blob != layer.blob:
        store.evict(raw.blob.digest)
    for package in packages:
        fetch.discard(package)
    return layer


def _script() -> Path:
    return shipped("templates") / "tools/conda/install.py"


def conda_key(role: str, packages: Sequence[CondaPackage]) -> str:
    hashes = " ".join(package.sha256 for package in packages)
    return f"conda {role} {digest_of(_script().read_bytes())} {hashes}"


def _pack(store: Store, folder: Path, name: str, scratch: Path) -> Layer:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        return member

    with tarfile.open(scratch, "w") as archive:
        archive.add(folder, name, filter=plain)
    with scratch.open("rb") as stream:
        return store.put_tar(read_chunks(stream))
