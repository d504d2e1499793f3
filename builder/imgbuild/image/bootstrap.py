"""Makes a slim Debian base from Debian's packages, without root on the host, and finds apt's mirror.

The host's apt downloads the packages, and so checks the archive's signatures. Their files are merged into a
seed image, and dpkg then installs them properly in a container. No mirror's address stays in an image.
"""

import io
import re
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from imgbuild.context import Context
from imgbuild.engine.jobs import layer_and_output, loaded
from imgbuild.engine.model import Run
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import process, progress
from imgbuild.host.cache import scratch_dir
from imgbuild.host.credentials import redact
from imgbuild.host.files import read_chunks, sha256_of, shipped
from imgbuild.host.settings import Settings
from imgbuild.image.stacking import newest_package, timestamp
from imgbuild.lock import Base
from imgbuild.oci.model import Image, digest_of
from imgbuild.oci.reading import member_content
from imgbuild.oci.tars import TarEntry, file_entry, header, tar_chunks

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
_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MERGED = re.compile(r"(bin|sbin|lib|lib64)(/|$)")
_UNWANTED = re.compile(r"usr/share/(doc|info|lintian|locale|man)/")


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
    return process.run(command).stdout


def _download_debs(base: Base, architecture: str, root: Path, settings: Settings) -> list[Path]:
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
    result = process.run(command)
    if result.status:
        tail = "\n".join(f"  {line}" for line in result.stderr.splitlines()[-4:])
        raise SurroundingsError(
            f"cannot download Debian's packages for the base\n{redact(tail)}",
            "Check the network and the disk, or set IMGBUILD_APT_MIRROR, and run the command again.",
        )


def bootstrap(base: Base, platform: str, context: Context, labels: Mapping[str, str]) -> Image:
    engine, store = context.engine, context.store
    system, architecture = platform.split("/")
    common = {"os": system, "architecture": architecture, "config": {"Env": [_PATH], "Cmd": ["bash"]}}
    with progress.step(f"Bootstrapping Debian {base.suite}"), scratch_dir() as work:
        debs = _download_debs(base, architecture, work, context.settings)
        key = f"bootstrap {digest_of(' '.join(map(sha256_of, [_script(), *debs])).encode())}"
        if not (layer := store.recall(key)):
            seed = store.put_image(common, [store.put_tar(tar_chunks(_seed(debs)))])
            with loaded(engine, store, seed) as reference:
                run = Run(["/bin/dash", "/bootstrap/install.sh"])
                layer, _ = layer_and_output(engine, store, reference, run, "/bootstrap/root.tar", "dpkg")
            store.remember(key, layer)
    created = timestamp(newest_package(store, [layer]))
    history = [{"created": created, "created_by": f"imgbuild: bootstrap Debian {base.suite}"}]
    config = {"Env": [_PATH], "Cmd": ["bash"], "Labels": dict(labels)}
    return store.put_image({**common, "config": config, "created": created, "history": history}, [layer])


def _script() -> Path:
    return shipped("templates") / "bootstrap.sh"


def _seed(debs: Sequence[Path]) -> Iterator[TarEntry]:
    seen = {""}
    for deb in debs:
        for member, content in _members(deb):
            member.name = _merged(member.name)
            member.uid = member.gid = 0
            if member.islnk():
                member.linkname = _merged(member.linkname)
            if member.name not in seen and not _UNWANTED.match(member.name):
                seen.add(member.name)
                yield member, content
        yield file_entry(f"bootstrap/{deb.name}", deb)
    for name in ("bin", "sbin", "lib", "lib64"):
        if f"usr/{name}" in seen:
            yield header(name, kind=tarfile.SYMTYPE, link=f"usr/{name}"), ()
    yield file_entry("bootstrap/install.sh", _script())


def _members(deb: Path) -> Iterator[TarEntry]:
    result = subprocess.run(["dpkg-deb", "--fsys-tarfile", deb], capture_output=True, check=False)
    if result.returncode:
        raise SurroundingsError(f"dpkg-deb cannot read {deb.name}: {result.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        for member in archive:
            # Newer suites ship /bin and its kin as links, which the seed adds for every suite.
            if not (member.issym() and _MERGED.fullmatch(member.name.removeprefix("./"))):
                yield member, read_chunks(member_content(archive, member)) if member.isfile() else ()


def _merged(name: str) -> str:
    name = name.removeprefix(".").strip("/")
    return f"usr/{name}" if _MERGED.match(name) else name
