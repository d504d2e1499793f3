"""The packages in a base's archive, against which a spec's `apt` is checked before anything is built."""

import difflib
import lzma
import re
from collections.abc import Collection
from dataclasses import dataclass

import httpx

from imgbuild.check.debian import SUITES
from imgbuild.context import Context
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import Folder, read_sealed, sealed
from imgbuild.host.credentials import redact
from imgbuild.host.files import write_atomic
from imgbuild.host.http import open_client
from imgbuild.host.platforms import PLATFORMS
from imgbuild.image.base import base_image, official_base
from imgbuild.image.bootstrap import apt_mirror
from imgbuild.lock import Base
from imgbuild.oci.reading import member_content, member_path, read_layer
from imgbuild.spec.model import Spec

_FIELDS = re.compile(rb"\n(Package|Provides): ([^\n]*)")
_SOURCES = re.compile(r"/?etc/apt/sources\.list(\.d/(debian|ubuntu)\.sources)?")


@dataclass(frozen=True)
class Archive:
    names: frozenset[str]
    providers: dict[str, list[str]]
    """For each name that only other packages provide."""

    def __contains__(self, name: str) -> bool:
        return name in self.names or name in self.providers

    def counterpart(self, name: str) -> str | None:
        """Find the package that has another release's name, but for its version or `t64`."""
        plain = name.removesuffix("t64")
        for each in (name, plain, f"{plain}t64", re.sub("^python-", "python3-", name)):
            if each in self.names:
                return each
            if each in self.providers:
                return min(self.providers[each], key=len)
        pattern = re.compile(
            r"(\d[\d.]*(v\d)?)(t64)?".join(map(re.escape, re.split(r"\d[\d.]*(?:v\d)?", plain)))
        )
        if similar := list(filter(pattern.fullmatch, self.names)):
            return max(similar, key=lambda it: [int(number) for number in re.findall(r"\d+", it)])
        unversioned = re.sub(r"-?\d[\d.]*(?=-|$)", "", plain)
        return unversioned if unversioned in self.names else None


def package_of(entry: str) -> str:
    return re.split("[:=/]", entry)[0]


def read_archive(base: Base, platform: str, wanted: Collection[str], context: Context) -> Archive | None:
    """Return the archive's names, or None if it is out of reach. The cache serves if it has those wanted."""
    architecture = PLATFORMS[platform].architecture
    file = Folder.SCANS.path() / f"apt-{base.distro}-{base.suite}-{architecture}.json"
    if saved := read_sealed(file):
        archive = Archive(frozenset(saved["names"]), saved["providers"])
        if all(it in archive for it in wanted):
            return archive
    if context.offline:
        return None
    try:
        with progress.step(f"Reading the list of {base.suite}'s packages"):
            archive = _download(base, platform, wanted, context)
    except httpx.HTTPStatusError as error:
        # Its own text has the mirror's address, which a log must not.
        progress.warn(
            f"the names in `apt` are not checked: the archive answered {error.response.status_code}"
        )
        return None
    except (httpx.HTTPError, lzma.LZMAError, SurroundingsError) as error:
        progress.warn(f"the names in `apt` are not checked: {redact(str(error).splitlines()[0])}")
        return None
    write_atomic(file, sealed({"names": sorted(archive.names), "providers": archive.providers}))
    return archive


def _download(base: Base, platform: str, wanted: Collection[str], context: Context) -> Archive:
    mirror = apt_mirror(base, context.settings, from_host=base.distro == "debian")
    is_usable = mirror and mirror.archive.startswith("http")
    url = mirror.archive if mirror and is_usable else _own_archive(base, platform, context)
    suites = [f"{url}/dists/{base.suite}", f"{url}/dists/{base.suite}-updates"]
    suites += [f"{mirror.security}/dists/{base.suite}-security"] if mirror and mirror.security else []
    components = ("main", "universe", "restricted", "multiverse") if base.distro == "ubuntu" else ("main",)
    names: set[str] = set()
    providers: dict[str, list[str]] = {}
    with open_client(context.indexes.network, httpx.Timeout(30), lambda request: None) as client:
        for folder in (f"{suite}/{it}" for suite in suites for it in components):
            if names and all(it in names or it in providers for it in wanted):
                break
            response = client.get(f"{folder}/binary-{PLATFORMS[platform].architecture}/Packages.xz")
            if names and response.status_code == 404:
                continue
            package = ""
            for key, value in _FIELDS.findall(b"\n" + lzma.decompress(response.raise_for_status().content)):
                if key == b"Package":
                    names.add(package := value.decode())
                else:
                    for name in re.findall(r"(?:^|, )([^ ,]+)", value.decode()):
                        providers.setdefault(name, []).append(package)
    return Archive(frozenset(names), {name: it for name, it in providers.items() if name not in names})


def _own_archive(base: Base, platform: str, context: Context) -> str:
    """Read the archive's address from the base's own sources."""
    texts = []
    for layer in base_image(base, platform, context).layers:
        with read_layer(context.store, layer) as tar:
            sources = (it for it in tar if it.isfile() and _SOURCES.fullmatch(member_path(it.name)))
            texts += [member_content(tar, it).read().decode() for it in sources]
    return archive_in("\n".join(texts))


def archive_in(sources: str) -> str:
    if first := re.search(r"(?m)^(?:deb(?: \[.*\])?|URIs:) +(https?://\S+)", sources):
        return first[1].rstrip("/")
    raise SurroundingsError("the base names no archive")


def named_in_archive(base: Base, context: Context, packages: Collection[str], platform: str) -> set[str]:
    """Give Debian's names of packages as the base's archive has them. One that it lacks is left out."""
    archive = None if base.suite in SUITES else read_archive(base, platform, packages, context)
    return set(filter(None, map(archive.counterpart, packages))) if archive else set(packages)


def check_apt(spec: Spec, context: Context) -> None:
    """Refuse a name that the base's archive lacks. A company's base or a template may have other sources."""
    base = official_base(spec.base)
    wanted = [package_of(it) for it in spec.apt if "/" not in it]
    if not (wanted and base) or spec.template:
        return
    for platform in spec.platforms:
        archive = read_archive(base, platform, wanted, context)
        if archive and (absent := [it for it in wanted if it not in archive]):
            remedies = []
            for name in absent:
                near = [it] if (it := archive.counterpart(name)) else _near(name, archive)
                remedies += [f"For {name}, did you mean {' or '.join(near)}?"] if near else []
            raise BadInput(
                f"apt: {base.distro.title()} {base.suite} has no {', '.join(absent)} for {platform}",
                "\n".join(remedies)
                or "Look for another name with `apt-cache search`, or for it under `conda`.",
                origin=spec.origin("apt"),
            )


def _near(name: str, archive: Archive) -> list[str]:
    # Comparing with all 60,000 would take seconds.
    alike = [
        it
        for it in archive.names
        if abs(len(it) - len(name)) < 4 and (it[:2] == name[:2] or it[-3:] == name[-3:])
    ]
    return difflib.get_close_matches(name, alike, n=3, cutoff=0.75)
