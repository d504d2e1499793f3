"""Lists an SBOM's packages as OSV names them, and makes one finding for each CVE of the records that match.

osv-scanner does neither well. In an SBOM it takes Debian's binary packages for source packages, and its
groups join all the CVEs that one of Debian's or Ubuntu's advisories fixes.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from cvss import CVSS2, CVSS3, CVSS4, CVSSError
from packageurl import PackageURL
from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import InvalidVersion, Version

from imgbuild.advisories.policy import PYPI, OsvPackage, Skipped, Vulnerability, release_of
from imgbuild.host.files import Json
from imgbuild.host.platforms import DISTRIBUTIONS, SUPPORT_ENDED
from imgbuild.host.progress import printable
from imgbuild.migrations import migrate_purl
from imgbuild.spec.model import SEVERITIES

_CALCULATORS = {"CVSS_V2": CVSS2, "CVSS_V3": CVSS3, "CVSS_V4": CVSS4}
# CVSS's own bands.
_LEAST_SCORES = {"critical": 9.0, "high": 7.0, "medium": 4.0, "low": 0.0}
# Debian's and Ubuntu's verdicts on their own builds. The score beside them is NVD's, for the upstream code.
_HARMLESS = {"unimportant", "negligible"}
_WORDS = {it: it for it in SEVERITIES} | {"moderate": "medium"} | dict.fromkeys(_HARMLESS, "low")
# Ubuntu has a source package for each flavour of its kernel, so those are told by what is built from them.
_KERNEL_SOURCE = re.compile(r"linux(-(\d|signed|meta).*)?")
_KERNEL_BINARY = re.compile(r"linux-(.+-)?(libc-dev|headers|image|modules|tools)(-.+)?")


def findings_of(
    package: OsvPackage, matched: Sequence[Json], local: Mapping[str, Json]
) -> Iterator[Vulnerability]:
    """`local` holds a local database's records by their IDs, with those that did not match."""
    records = {it["id"]: it for it in sorted(matched, key=lambda it: it["id"]) if not it.get("withdrawn")}
    faults = {id: _faults(record, records) for id, record in records.items()}
    meanings: dict[str, set[str]] = {}
    by_fault: dict[str, list[Json]] = {}
    for id, record in records.items():
        for name in _names(record):
            meanings.setdefault(name, set()).update(_cves([name]) or faults.get(name) or faults[id])
        for fault in _cves(it["id"] for it in _cves_here(record, package)) or faults[id]:
            by_fault.setdefault(fault, []).append(record)

    for fault, about in by_fault.items():
        own = [it for it in about if faults[it["id"]] == {fault}]
        # An advisory lists the CVEs of all its releases. The CVE's own record says which of them have it.
        tracked = local.get(f"{package.family.upper()}-{fault}", {})
        if not own and any(_is_named(it, package) for it in tracked.get("affected") or ()):
            continue
        id = own[0]["id"] if own else fault
        names = {fault, *(name for it in about for name in _names(it) if meanings[name] == {fault})}
        texts = (it.get(key) for key in ("summary", "details") for it in own or about)
        severity, score = (
            _severity(package, own, fault) or _severity(package, about, fault) or ("unknown", None)
        )
        ending = _ended(package, own) or _ended(package, about)
        affected = ending or [it for record in about for it in entries_about(record, package)]
        fixed, last_affected = _end(package, ending)
        yield Vulnerability(
            id=_one_line(id),
            aliases=tuple(map(_one_line, sorted(names - {id}))),
            listed_in=tuple(_one_line(it["id"]) for it in about if it not in own),
            summary=_one_line(next(filter(None, texts), ""))[:200],
            package=package,
            severity=severity,
            score=score,
            fixed=fixed and _one_line(fixed),
            last_affected=last_affected and _one_line(last_affected),
            affects=partial(_affects, affected),
        )


def entries_about(record: Json, package: OsvPackage) -> list[Json]:
    named = (it for it in record.get("affected") or () if _is_named(it, package))
    releases = (release_of(package.ecosystem), package.family)
    return [it for it in named if release_of(it["package"]["ecosystem"]) in releases]


def is_listed(entry: Json, version: str) -> bool:
    return canonicalize_version(version) in map(canonicalize_version, entry.get("versions") or ())


def _is_named(entry: Json, package: OsvPackage) -> bool:
    return canonicalize_name((entry.get("package") or {}).get("name", "")) == canonicalize_name(package.name)


def _aliases(record: Json) -> set[str]:
    return {record["id"], *(record.get("aliases") or ())}


def _names(record: Json) -> set[str]:
    # Ubuntu's older notices have their CVEs under `related`.
    older = record.get("related") if record["id"].startswith("USN-") else None
    return {*_aliases(record), *(record.get("upstream") or older or ())}


def _cves(names: Iterable[str]) -> set[str]:
    """DEBIAN-CVE-2023-1 and UBUNTU-CVE-2023-1 are CVE-2023-1."""
    return {found[0] for name in names if (found := re.search(r"\bCVE-.+", name))}


def _faults(record: Json, records: Mapping[str, Json]) -> set[str]:
    """Return the CVEs that a record is about, or else one name that it shares with its aliases."""
    if cves := _cves([record["id"]]) or _cves(_names(record)):
        return cves
    names = _aliases(record)
    while more := {name for it in map(_aliases, records.values()) if it & names for name in it} - names:
        names |= more
    return _cves(names) or {min(names)}


def _cves_here(record: Json, package: OsvPackage) -> list[Json]:
    """Ubuntu's notices say which of their CVEs each package and release has, and rate them."""
    maps = (
        (it.get("database_specific") or {}).get("cves_map") or {} for it in entries_about(record, package)
    )
    return [cve for it in maps for cve in it.get("cves") or ()]


def _severity(package: OsvPackage, records: Sequence[Json], fault: str) -> tuple[str, float | None] | None:
    """Return the worst that any record says, by its score or else by its word; and the highest score."""
    verdicts, all_scores, all_words = [], [], set()
    for record in records:
        entries = entries_about(record, package)
        rated = (record, *entries, *(it for it in _cves_here(record, package) if it["id"] == fault))
        ratings = [rating for it in rated for rating in it.get("severity") or ()]
        stated = [it.get("score") for it in ratings]
        stated.append((record.get("database_specific") or {}).get("severity"))
        for specific in (it.get("ecosystem_specific") or {} for it in entries):
            stated += [specific.get("urgency"), specific.get("ubuntu_priority")]
        words = {str(it).lower().rstrip("*") for it in stated} & set(_WORDS)
        scores = list(_scores(ratings))
        bands = [next(word for word, least in _LEAST_SCORES.items() if it >= least) for it in scores]
        verdicts += bands or [_WORDS[word] for word in words]
        all_scores += scores
        all_words |= words
    if all_words and all_words <= _HARMLESS:
        verdicts = ["low"]
    return (max(verdicts, key=SEVERITIES.index), max(all_scores, default=None)) if verdicts else None


def _scores(ratings: Sequence[Json]) -> Iterator[float]:
    for rating in ratings:
        if calculator := _CALCULATORS.get(rating.get("type", "")):
            with suppress(CVSSError):
                yield float(calculator(rating["score"]).base_score)


def _ended(package: OsvPackage, records: Sequence[Json]) -> list[Json]:
    """Return the entries of the records that know where the fault ends. The others lag behind."""
    each = (entries_about(it, package) for it in records)
    return [entry for entries in each if any(_end(package, entries)) for entry in entries]


def _end(package: OsvPackage, affected: Sequence[Json]) -> tuple[str | None, str | None]:
    """Return the first version with the fix, or else the last one that is affected."""
    if package.ecosystem != PYPI:
        # A release has one line of versions. The records are sorted, so a CVE's own comes before an advisory.
        ends = [events[-1] for events in _ranges(affected) if events]
        fixed = min((it["fixed"] for it in ends if "fixed" in it), key=lambda it: "esm" in it, default=None)
        lasts_named = (it["last_affected"] for it in ends if "last_affected" in it)
        return (fixed, None) if fixed else (None, next(lasts_named, None))
    version, points = Version(package.version), [it for events in _ranges(affected) for it in _points(events)]
    fixes = (
        at for at, kind in points if kind == "fixed" and at > version and not _affects(affected, str(at))
    )
    if fix := min(fixes, default=None):
        return str(fix), None
    points += _points([{"last_affected": it} for entry in affected for it in entry.get("versions") or ()])
    lasts = (at for at, kind in points if kind == "last_affected" and at >= version)
    last = max((at for at in lasts if not _in_range(affected, at, just_after=True)), default=None)
    return None, str(last) if last else None


def _ranges(affected: Sequence[Json]) -> Iterator[list[Json]]:
    for entry in affected:
        yield from (it["events"] for it in entry.get("ranges") or () if it["type"] != "GIT")


def _affects(affected: Sequence[Json], text: str) -> bool:
    public = Version(text).public
    return _in_range(affected, Version(public)) or any(is_listed(entry, public) for entry in affected)


def _in_range(affected: Sequence[Json], version: Version, *, just_after: bool = False) -> bool:
    for events in _ranges(affected):
        passed = [
            kind
            for at, kind in _points(events)
            if at < version or (at == version and (just_after or kind != "last_affected"))
        ]
        if passed and passed[-1] == "introduced":
            return True
    return False


def _points(events: Sequence[Json]) -> list[tuple[Version, str]]:
    points = []
    for kind, text in (pair for event in events for pair in event.items() if pair[0] != "limit"):
        with suppress(InvalidVersion):
            points.append((Version("0.dev0" if text == "0" else text), kind))
    return sorted(points)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def packages_of(sbom: bytes) -> tuple[list[OsvPackage], list[Skipped], list[str]]:
    """Return what to scan, what cannot be scanned, and the names of the kernel's packages."""
    components = [it for it in json.loads(sbom)["components"] if it["type"] != "operating-system"]
    skipped, kernel, ended = [], set(), set()
    found: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for component in components:
        purl = migrate_purl(PackageURL.from_string(component["purl"])) if "purl" in component else None
        if purl and purl.type == "pypi" and (version := public_version(purl.version or "")):
            found[PYPI, canonicalize_name(purl.name), version].append(component["purl"])
        elif purl and purl.type == "deb" and _is_kernels(purl):
            kernel.add(purl.name)
        elif purl and purl.type == "deb" and (ecosystem := _ecosystem(purl)):
            ended |= {ecosystem} if _has_ended(purl) else set()
            found[ecosystem, *_source(purl)].append(component["purl"])
        elif not _is_nvidias(component, purl):
            name = " ".join(filter(None, (component["name"], component.get("version"))))
            skipped.append(Skipped(name=name, reason=_why_not(purl)))
    if not any(it.get("purl", "").startswith("pkg:deb/") for it in components):
        skipped.append(Skipped(name="the operating system", reason="the image has no list of its packages"))
    skipped += [
        Skipped(name=it, reason="its support has ended, so new CVEs are not recorded") for it in ended
    ]
    packages = [
        OsvPackage(ecosystem=it[0], name=it[1], version=it[2], purls=tuple(found[it])) for it in sorted(found)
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
    """Return the source package and its version."""
    name, _, version = _qualifier(purl, "upstream").partition("@")
    return name or purl.name, version or purl.version or ""


def _is_nvidias(component: Json, purl: PackageURL | None) -> bool:
    """Every report says of these that they are not covered."""
    return bool(purl and purl.type == "conda" and re.match("cuda-|libnv", component["name"]))


def _why_not(purl: PackageURL | None) -> str:
    if purl is None:
        return "no package owns this file"
    reasons = {"pypi": "its version cannot be compared", "conda": "OSV has no advisories for conda-forge"}
    return reasons.get(purl.type, f"imgbuild knows no advisories for {_qualifier(purl, 'distro')}")
