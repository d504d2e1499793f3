"""Debian's programs, unpacked in the cache and never installed in the system."""

import os
import platform
import subprocess
import time
from pathlib import Path

from filelock import FileLock

from imgbuild.host.cache import cache_dir, scratch_dir
from imgbuild.host.settings import Settings
from imgbuild.image.bootstrap import apt_mirror
from support.locks import BOOKWORM

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_FRESH_FOR = 3600


def debian_program(package, program, suite=None):
    """The path of `program` in `package`. Only that package is unpacked, not what it depends on."""
    root = debian_packages([package], suite)
    for folder in ("usr/bin", "usr/sbin", "bin", "sbin"):
        if (root / folder / program).exists():
            return root / folder / program
    raise FileNotFoundError(f"Debian's {package} has no program called {program}")


def debian_packages(packages, suite=None):
    """A folder that holds the files of `packages`, from the host's suite unless another is named."""
    suite = suite or _host_suite()
    home = cache_dir("tools", f"debian-{suite}")
    root = home / "+".join(packages)
    with FileLock(home / "lock"):
        if not root.exists():
            with scratch_dir() as scratch:
                subprocess.run([*_apt(home, suite), "download", *packages], cwd=scratch, check=True)
                for deb in scratch.glob("*.deb"):
                    subprocess.run(["dpkg-deb", "--extract", deb, scratch / "root"], check=True)
                (scratch / "root").rename(root)
    return root


def _host_suite():
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


def _apt(home: Path, suite):
    """apt-get with fresh lists of its own, from the mirror that the host takes its suite from."""
    mirror = apt_mirror(BOOKWORM, Settings(), from_host=True).archive
    (home / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
    (home / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    settings = {
        "Dir::Etc::SourceList": home / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": home / "lists",
        "Dir::State::status": os.devnull,
        "Dir::Cache": home,
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    stamp = home / "updated"
    if not stamp.exists() or stamp.stat().st_mtime < time.time() - _FRESH_FOR:
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        stamp.touch()
    return apt
