"""Where apt finds packages during a build. None of this stays in an image."""

import shutil
import subprocess
from dataclasses import dataclass

from imgbuild.errors import BadInput
from imgbuild.lock.model import Base
from imgbuild.settings import Settings, read_settings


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


def apt_mirror(base: Base, *, from_host: bool, settings: Settings | None = None) -> AptMirror | None:
    """Return the mirror that the user named, or else, if `from_host`, the one this Debian host uses."""
    settings = settings or read_settings()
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
