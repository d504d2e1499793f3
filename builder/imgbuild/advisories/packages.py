"""From an SBOM to the packages that advisories name.

osv-scanner can read an SBOM, but then takes Debian's binary packages for source packages.
"""

import json
import re
from collections import defaultdict

from packageurl import PackageURL
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from imgbuild.advisories.model import PYPI, Package, Skipped
from imgbuild.base.distributions import DISTRIBUTIONS, SUPPORT_ENDED
from imgbuild.files import Json

# Ubuntu has a source package for each flavour of its kernel, so those are told by what is built from them.
_KERNEL_SOURCE = re.compile(r"linux(-(\d|signed|meta).*)?")
_KERNEL_BINARY = re.compile(r"linux-(.+-)?(libc-dev|headers|image|modules|tools)(-.+)?")


def packages_of(sbom: bytes) -> tuple[list[Package], list[Skipped], list[str]]:
    """Return what to scan, what cannot be scanned, and the names of the kernel's packages."""
    components = [it for it in json.loads(sbom)["components"] if it["type"] != "operating-system"]
    skipped, kernel, ended = [], set(), set()
    found: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for component in components:
        purl = PackageURL.from_string(component["purl"]) if "purl" in component else None
        if purl and purl.type == "pypi" and (version := public_version(purl.version or "")):
            found[PYPI, canonicalize_name(purl.name), version].append(str(purl))
        elif purl and purl.type == "deb" and _is_kernels(purl):
            kernel.add(purl.name)
        elif purl and purl.type == "deb" and (ecosystem := _ecosystem(purl)):
            ended |= {ecosystem} if _has_ended(purl) else set()
            found[ecosystem, *_source(purl)].append(str(purl))
        elif not _is_nvidias(component, purl):
            name = " ".join(filter(None, (component["name"], component.get("version"))))
            skipped.append(Skipped(name=name, reason=_why_not(purl)))
    if not any(it.get("purl", "").startswith("pkg:deb/") for it in components):
        skipped.append(Skipped(name="the operating system", reason="the image has no list of its packages"))
    skipped += [
        Skipped(name=it, reason="its support has ended, so new CVEs are not recorded") for it in ended
    ]
    packages = [
        Package(ecosystem=it[0], name=it[1], version=it[2], purls=tuple(found[it])) for it in sorted(found)
    ]
    return packages, skipped, sorted(kernel)


def public_version(version: str) -> str | None:
    """Drop a local part, with which 2.3.1+cu121 would pass for later than an affected 2.3.1."""
    try:
        return Version(version).public
    except InvalidVersion:
        return None


def _qualifier(purl: PackageURL, name: str) -> str:
    return purl.qualifiers.get(name, "") if isinstance(purl.qualifiers, dict) else ""


def _ecosystem(purl: PackageURL) -> str | None:
    distro, _, release = _qualifier(purl, "distro").partition("-")
    if distro == "debian" and release.isdigit():
        return f"Debian:{release}"
    if distro == "ubuntu" and release:
        return f"Ubuntu:{release}" + ":LTS" * bool(re.fullmatch(r"\d[02468]\.04", release))
    return None


def _has_ended(purl: PackageURL) -> bool:
    """A release that imgbuild does not know has ended, unless it is newer than all that it knows."""
    distro, _, release = _qualifier(purl, "distro").partition("-")
    live = [
        it.version for it in DISTRIBUTIONS.values() if it.distro == distro and it.suite not in SUPPORT_ENDED
    ]
    return release not in live and release.zfill(2) < max(live)


def _is_kernels(purl: PackageURL) -> bool:
    return bool(_KERNEL_SOURCE.fullmatch(_source(purl)[0]) or _KERNEL_BINARY.fullmatch(purl.name))


def _source(purl: PackageURL) -> tuple[str, str]:
    """Return the source package and its version. An older SBOM has only the binary package's."""
    name, _, version = _qualifier(purl, "upstream").partition("@")
    return name or purl.name, version or re.sub(r"\+b\d+$", "", purl.version or "")


def _is_nvidias(component: Json, purl: PackageURL | None) -> bool:
    """Every report says of these that they are not covered."""
    return bool(purl and purl.type == "conda" and re.match("cuda-|libnv", component["name"]))


def _why_not(purl: PackageURL | None) -> str:
    if purl is None:
        return "no package owns this file"
    reasons = {"pypi": "its version cannot be compared", "conda": "OSV has no advisories for conda-forge"}
    return reasons.get(purl.type, f"imgbuild knows no advisories for {_qualifier(purl, 'distro')}")
