"""Reads OSV's records, as osv-scanner hands them back, for their severity and their fix."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from imgbuild.advisories.model import PYPI, Finding, Package
from imgbuild.files import Json
from imgbuild.spec.model import SEVERITIES

# CVSS's own bands.
_LEAST_SCORES = {"critical": 9.0, "high": 7.0, "medium": 4.0, "low": 0.0}
_WORDS = {"moderate": "medium", "negligible": "low", "unimportant": "low"}


def findings_of(package: Package, entry: Json) -> Iterator[Finding]:
    """Yield one finding for each group of records that are about the same fault."""
    for group in entry.get("groups") or ():
        records = [it for it in entry["vulnerabilities"] if it["id"] in group["ids"]]
        affected = [it for record in records for it in record.get("affected") or () if _is_about(it, package)]
        names = sorted({*group["ids"], *(group.get("aliases") or ())})
        score = float(group["max_severity"]) if group.get("max_severity") else None
        texts = [it.get("summary") or "" for it in records] + [it.get("details") or "" for it in records]
        yield Finding(
            id=_printable(min(group["ids"])),
            aliases=tuple(_printable(name) for name in names if name != min(group["ids"])),
            summary=_printable(next(filter(None, texts), ""))[:200],
            package=package,
            severity=_severity(score, records, affected),
            score=score,
            fixed=_fixed(package, affected),
            affects=partial(_affects, affected),
        )


def _is_about(affected: Json, package: Package) -> bool:
    named = affected.get("package") or {}
    release, wanted = (it.removesuffix(":LTS") for it in (named.get("ecosystem", ""), package.ecosystem))
    is_same = canonicalize_name(named.get("name", "")) == canonicalize_name(package.name)
    return is_same and release in (wanted, wanted.partition(":")[0])


def _severity(score: float | None, records: Sequence[Json], affected: Sequence[Json]) -> str:
    if score is not None:
        return next(word for word, least in _LEAST_SCORES.items() if score >= least)
    stated = [(it.get("database_specific") or {}).get("severity") for it in records]
    stated += [rating.get("score") for it in (*records, *affected) for rating in it.get("severity") or ()]
    stated += [(it.get("ecosystem_specific") or {}).get("urgency") for it in affected]
    words = {_WORDS.get(word, word) for word in (str(it).lower().rstrip("*") for it in stated)}
    return max(words & set(SEVERITIES), key=SEVERITIES.index, default="unknown")


def _ranges(affected: Sequence[Json]) -> Iterator[list[Json]]:
    for entry in affected:
        yield from (it["events"] for it in entry.get("ranges") or () if it["type"] != "GIT")


def _fixed(package: Package, affected: Sequence[Json]) -> str | None:
    if package.ecosystem != PYPI:
        # A release of a distribution has one line of versions.
        fixes = [events[-1]["fixed"] for events in _ranges(affected) if events and "fixed" in events[-1]]
        return _printable(fixes[-1]) if fixes else None
    later = [at for events in _ranges(affected) for at, kind in _points(events) if kind == "fixed"]
    clear = (it for it in sorted(later) if it > Version(package.version) and not _affects(affected, str(it)))
    return next(map(str, clear), None)


def _affects(affected: Sequence[Json], text: str) -> bool:
    version = Version(Version(text).public)
    for events in _ranges(affected):
        passed = [
            kind
            for at, kind in _points(events)
            if at < version or (at == version and kind != "last_affected")
        ]
        if passed and passed[-1] == "introduced":
            return True
    return any(str(version) in (entry.get("versions") or ()) for entry in affected)


def _points(events: Sequence[Json]) -> list[tuple[Version, str]]:
    points = []
    for kind, text in (pair for event in events for pair in event.items() if pair[0] != "limit"):
        with suppress(InvalidVersion):
            points.append((Version("0.dev0" if text == "0" else text), kind))
    return sorted(points)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))
