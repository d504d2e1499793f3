"""Makes a slim Debian base from Debian's packages, without root on the host.

The packages' files are merged into a seed image, and dpkg then installs them properly in a container.
"""

import io
import re
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from imgbuild.context import Context
from imgbuild.engine.jobs import layer_from_container, loaded
from imgbuild.engine.model import Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import Json, read_chunks, sha256_of, shipped
from imgbuild.host.settings import Settings
from imgbuild.lock import Base
from imgbuild.oci.model import Image, Layer, digest_of
from imgbuild.oci.reading import member_path, read_layer
from imgbuild.oci.records import read_record, update_record
from imgbuild.oci.store import Store

# The two dates of a base or a stage.
#
# Its config has that of its newest package, so that the same packages give the same image ID. When the
# archive was last asked for newer ones is a note in the cache.


# dpkg leaves this file the time that it has in its package.
_CHECKSUMS = re.compile(r"/var/lib/dpkg/info/[^/]+\.md5sums")


def timestamp(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def created_at(settings: Json) -> int:
    return int(datetime.fromisoformat(settings.get("created") or timestamp(0)).timestamp())


def newest_package(store: Store, layers: Iterable[Layer]) -> int:
    """Return the date of the newest Debian package that these layers install, or 0."""
    times = [0]
    for layer in layers:
        with read_layer(store, layer) as archive:
            times += (int(it.mtime) for it in archive if _CHECKSUMS.fullmatch(member_path(it.name)))
    return max(times)


def note_checked(store: Store, image: Image) -> None:
    update_record(store, image.config, checked=time.time())


def checked_at(store: Store, image: Image) -> float:
    """Return the last time at which the image is known to have had the current packages."""
    return read_record(store, image.id).get("checked") or created_at(image.settings)


# Where apt finds packages during a build. None of this stays in an image.


@dataclass(frozen=True)
class AptMirror:
    archive: str
    security: str | None

    def sources(self, base: Base) -> str:
        """Return a sources.list for the base's suite, checked against the distribution's own keys."""
        components = "main universe" if base.distro == "ubuntu" else "main"
        keyring = f"[signed-by=/usr/share/keyrings/{base.distro}-archive-keyring.gpg]"
        suites = [(self.archive, ""), (self.archive, "-updates"), (self.security, "-security")]
        return "".join(
            f"deb {keyring} {url} {base.suite}{part} {components}\n" for url, part in suites if url
        )


def apt_mirror(base: Base, settings: Settings, *, from_host: bool) -> AptMirror | None:
    """Return the mirror that the user named, or else, if `from_host`, the one this Debian host uses."""
    archive = _url("IMGBUILD_APT_MIRROR", settings.apt_mirror)
    if archive is None:
        return _host_mirror() if from_host else None
    security = _url("IMGBUILD_APT_SECURITY_MIRROR", settings.apt_security_mirror) or (
        archive if base.distro == "ubuntu" else f"{archive}-security"
    )
    return AptMirror(archive, None if security == "none" else security)


def apt_proxy_config() -> str:
    """Return the proxy lines of the host's apt configuration."""
    lines = _ask_host("apt-config", "dump", "Acquire::http::Proxy", "Acquire::https::Proxy").splitlines()
    return "".join(f"{line}\n" for line in lines if not line.endswith('"";'))


def _url(variable: str, typed: str) -> str | None:
    value = typed.strip().rstrip("/")
    if (
        value
        and value != "none"
        and (not value.startswith(("http://", "https://")) or len(value.split()) > 1)
    ):
        raise BadInput(
            f"{variable} is not one http or https address", "Example: https://mirror.example/debian"
        )
    return value or None


def _host_mirror() -> AptMirror | None:
    # Given its lists of packages, apt would spend a second on reading them.
    empty = (
        "State::Lists=/nonexistent",
        "State::status=/dev/null",
        "Cache::pkgcache=",
        "Cache::srcpkgcache=",
    )
    options = [*(f"-oDir::{it}" for it in empty), "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"]
    listing = _ask_host("apt-get", "indextargets", *options)
    targets = [line.rsplit(" ", 1) for line in listing.splitlines() if " " in line]
    debian = [(url.rstrip("/"), suite) for url, suite in targets if "ubuntu" not in url]

    # Vendors' repositories borrow the suite's name, but not its -updates and -security companions.
    def serving(suffix: str) -> str | None:
        return next((url for url, suite in debian if suite.endswith(suffix)), None)

    archive = serving("-updates") or next((url for url, _ in debian if url.endswith("/debian")), None)
    return AptMirror(archive, serving("-security")) if archive else None


def _ask_host(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


# Downloads a minimal Debian system with the host's apt, which checks the archive's signatures.


_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# Read after the host's configuration, so that its proxies and logins hold but its state and hooks do not.
_CONFIG = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear APT::Architectures;
APT::Architecture "{architecture}";
APT::Architectures {{ "{architecture}"; }};
APT::Install-Recommends "false";
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
Acquire::Languages "none";
Acquire::Retries "3";
Debug::NoLocking "true";
Dir::Cache "{root}";
Dir::Cache::archives "{root}/archives";
Dir::Log "{root}";
Dir::State "{root}";
Dir::State::lists "{root}/lists";
Dir::State::status "{root}/status";
Dir::Etc::SourceList "{root}/sources.list";
Dir::Etc::SourceParts "{root}/none";
Dir::Etc::Preferences "{root}/none/preferences";
Dir::Etc::PreferencesParts "{root}/none";
"""


def download_debs(base: Base, architecture: str, root: Path, settings: Settings) -> list[Path]:
    # Without usr-is-merged, apt meets bookworm's need for a merged /usr with usrmerge and all of Perl.
    merged = ["usr-is-merged"] if base.suite == "bookworm" else []
    apt = private_apt(base, architecture, root, settings)
    apt("install", "--download-only", "--yes", "?essential", "?priority(required)", "apt", *merged)
    return sorted((root / "archives").glob("*.deb"))


def private_apt(base: Base, architecture: str, root: Path, settings: Settings) -> Callable[..., None]:
    """Return an apt-get for the base's suite, with fresh lists, that keeps all its state in `root`."""
    mirror = apt_mirror(base, settings, from_host=True)
    if mirror is None or not (shutil.which("apt-get") and shutil.which("dpkg-deb") and _KEYRING.exists()):
        raise SurroundingsError(
            f"cannot make {base.reference} from Debian's packages on this host",
            "That needs apt, the debian-archive-keyring package and, outside Debian, IMGBUILD_APT_MIRROR.\n"
            "Or set IMGBUILD_BASE_MIRROR to a registry that has the image.",
        )
    for folder in ("archives/partial", "lists/partial", "none"):
        (root / folder).mkdir(parents=True)
    (root / "status").touch()
    (root / "sources.list").write_text(mirror.sources(base))
    (root / "apt.conf").write_text(_CONFIG.format(root=root, architecture=architecture))
    _apt(root, "update")
    return partial(_apt, root)


def _apt(root: Path, *arguments: str) -> None:
    command = ["apt-get", "-qq", "-c", str(root / "apt.conf"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        tail = "\n".join(f"  {line}" for line in result.stderr.splitlines()[-4:])
        raise SurroundingsError(
            f"cannot download Debian's packages for the base\n{redact(tail)}",
            "Check the network and the disk, or set IMGBUILD_APT_MIRROR, and run the command again.",
        )


_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MERGED = re.compile(r"(bin|sbin|lib|lib64)(/|$)")
_UNWANTED = re.compile(r"usr/share/(doc|info|lintian|locale|man)/")


def bootstrap(base: Base, platform: str, context: Context, labels: Mapping[str, str]) -> Image:
    engine, store = context.engine, context.store
    system, architecture = platform.split("/")
    common = {"os": system, "architecture": architecture, "config": {"Env": [_PATH], "Cmd": ["bash"]}}
    with progress.step(f"Bootstrapping Debian {base.suite}"), scratch_dir() as work:
        debs = download_debs(base, architecture, work, context.settings)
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
