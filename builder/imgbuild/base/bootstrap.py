"""Makes a slim Debian base from Debian's packages, without root on the host.

The packages' files are merged into a seed image, and dpkg then installs them properly in a container.
"""

import io
import re
import subprocess
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from imgbuild import progress
from imgbuild.base.dates import newest_package, timestamp
from imgbuild.base.debs import download_debs
from imgbuild.cache.scratch import scratch_dir
from imgbuild.engine.jobs import layer_from_container, loaded
from imgbuild.engine.model import Engine, Run
from imgbuild.errors import SurroundingsError
from imgbuild.files import read_chunks, sha256_of
from imgbuild.lock.model import Base
from imgbuild.oci.model import Image, digest_of
from imgbuild.oci.store import Store
from imgbuild.paths import shipped
from imgbuild.settings import Settings

_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MERGED = re.compile(r"(bin|sbin|lib|lib64)(/|$)")
_UNWANTED = re.compile(r"usr/share/(doc|info|lintian|locale|man)/")


def bootstrap(
    base: Base, platform: str, store: Store, engine: Engine, labels: Mapping[str, str], settings: Settings
) -> Image:
    system, architecture = platform.split("/")
    common = {"os": system, "architecture": architecture, "config": {"Env": [_PATH], "Cmd": ["bash"]}}
    with progress.step(f"Bootstrapping Debian {base.suite}"), scratch_dir() as work:
        debs = download_debs(base, architecture, work, settings)
        key = f"bootstrap {digest_of(' '.join(map(sha256_of, [_script(), *debs])).encode())}"
        if not (layer := store.recall(key)):
            _write_seed(debs, work / "seed.tar")
            with (work / "seed.tar").open("rb") as stream:
                seed = store.put_image(common, [store.put_tar(read_chunks(stream))])
            with loaded(engine, store, seed) as reference:
                run = Run(["/bin/dash", "/bootstrap/install.sh"])
                layer = layer_from_container(engine, store, reference, run, "/bootstrap/root.tar", "dpkg")
            store.remember(key, layer)
    created = timestamp(newest_package(store, [layer]))
    history = [{"created": created, "created_by": f"imgbuild: bootstrap Debian {base.suite}"}]
    config = {"Env": [_PATH], "Cmd": ["bash"], "Labels": dict(labels)}
    return store.put_image({**common, "config": config, "created": created, "history": history}, [layer])


def _script() -> Path:
    return shipped("templates") / "bootstrap.sh"


def _write_seed(debs: Sequence[Path], target: Path) -> None:
    seen = {""}
    with tarfile.open(target, "w") as seed:
        for deb in debs:
            for member, content in _members(deb):
                member.name = _merged(member.name)
                member.uid = member.gid = 0
                if member.islnk():
                    member.linkname = _merged(member.linkname)
                if member.name not in seen and not _UNWANTED.match(member.name):
                    seen.add(member.name)
                    seed.addfile(member, content)
            seed.add(deb, f"bootstrap/{deb.name}", filter=_owned_by_root)
        for name in ("bin", "sbin", "lib", "lib64"):
            if f"usr/{name}" in seen:
                link = tarfile.TarInfo(name)
                link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
                seed.addfile(link)
        seed.add(_script(), "bootstrap/install.sh", filter=_owned_by_root)


def _members(deb: Path) -> Iterator[tuple[tarfile.TarInfo, io.BytesIO | None]]:
    result = subprocess.run(["dpkg-deb", "--fsys-tarfile", deb], capture_output=True, check=False)
    if result.returncode:
        raise SurroundingsError(f"dpkg-deb cannot read {deb.name}: {result.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        for member in archive:
            # Newer suites ship /bin and its kin as links, which the seed adds for every suite.
            if not (member.issym() and _MERGED.fullmatch(member.name.removeprefix("./"))):
                stream = archive.extractfile(member) if member.isfile() else None
                yield member, io.BytesIO(stream.read()) if stream else None


def _merged(name: str) -> str:
    name = name.removeprefix(".").strip("/")
    return f"usr/{name}" if _MERGED.match(name) else name


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    return member
