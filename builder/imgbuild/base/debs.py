"""Downloads a minimal Debian system with the host's apt, which checks the archive's signatures."""

import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

from imgbuild.base.mirrors import apt_mirror
from imgbuild.errors import SurroundingsError
from imgbuild.lock.model import Base
from imgbuild.net.credentials import redact
from imgbuild.settings import Settings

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


def private_apt(
    base: Base, architecture: str, root: Path, settings: Settings | None = None
) -> Callable[..., None]:
    """Return an apt-get for the base's suite, with fresh lists, that keeps all its state in `root`."""
    mirror = apt_mirror(base, from_host=True, settings=settings)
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
