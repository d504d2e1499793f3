"""Poetry's projects, as poetry-core reads them, and poetry.lock.

Poetry's own reader of the lock is in the whole program, which would have to be fetched, while `lock --check`
uses no network. So the lock's entries are read here, and tests/spec/test_poetry.py compares that with Poetry.
"""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from poetry.core.constraints.version import Version, VersionConstraint, parse_constraint
from poetry.core.factory import Factory
from poetry.core.packages.dependency import Dependency
from poetry.core.packages.path_dependency import PathDependency
from poetry.core.packages.project_package import ProjectPackage
from poetry.core.packages.vcs_dependency import VCSDependency
from poetry.core.pyproject.toml import PyProjectTOML
from poetry.core.version.markers import BaseMarker, parse_marker

from imgbuild.spec.model import Origin, Package, StaleLock, Support
from imgbuild.spec.packages import parse_package
from imgbuild.spec.projects.hosts import HOSTS, Host, marker_for, pythons_in
from imgbuild.spec.projects.locks import entry_lines, project_beside
from imgbuild.spec.projects.needs import (
    Needs,
    Offer,
    Table,
    git_address,
    name_in,
    sha256_hashes,
    spelt,
    with_subdirectory,
)
from imgbuild.spec.projects.pyproject import Pyproject, by_name, index_named
from imgbuild.spec.text import Invalid, parse_toml

_STANDARD_KEYS = ("requires-python", "dependencies", "optional-dependencies")
_OWN_KEYS = ("dependencies", "source", "extras", "dev-dependencies", "group")

# It warns of a missing folder, which is refused here with its line.
logging.getLogger("poetry.core").addHandler(logging.NullHandler())


class _Dependencies(PyProjectTOML):
    """Only the tables of dependencies, so that a fault in an author or a licence stops nothing."""

    def __init__(self, project: Pyproject) -> None:
        super().__init__(project.path)
        self._tables = {
            "project": _only(project.project, (*_STANDARD_KEYS, "dynamic")),
            "dependency-groups": project.document.get("dependency-groups", {}),
            "tool": {"poetry": _only(project.tool.get("poetry", {}), _OWN_KEYS)},
        }

    @property
    def data(self) -> Table:
        return self._tables


class PoetryProject:
    def __init__(self, project: Pyproject) -> None:
        self.project, self.needs = project, project.needs
        self.table: Table = project.tool.get("poetry", {})
        self.package = ProjectPackage(project.name or self.table.get("name", "project"), "0")
        Factory.configure_package(self.package, _Dependencies(project), project.folder)
        groups = sorted(self.package.dependency_group_names(include_optional=True) - {"main"})
        self.offer = Offer(
            _pythons(self.package.python_constraint), tuple(self.package.extras), tuple(groups)
        )

    def read(self, chosen: Collection[str]) -> None:
        self.offer.check(chosen, self.project.path)
        self.needs.supports.append(Support(self.project.origin("python"), self.offer.pythons))
        direct = self.direct(chosen)
        self.needs.pre |= {it.name for it in direct if it.allows_prereleases() and not it.is_direct_origin()}
        self.add(direct, self.extras(chosen))

    def extras(self, chosen: Collection[str]) -> set[str]:
        """Return the chosen extras, with those that they name through the project itself."""
        found = {name for name in chosen if name in self.offer.extras}
        for _ in self.offer.extras:
            own = (it for it in self._wanted(chosen, found) if it.name == self.package.name)
            found |= {extra for it in own if _hosts(it.marker, found) for extra in it.extras}
        return found

    def direct(self, chosen: Collection[str]) -> list[Dependency]:
        return [it for it in self._wanted(chosen, self.extras(chosen)) if it.name != self.package.name]

    def _wanted(self, chosen: Collection[str], extras: set[str]) -> list[Dependency]:
        groups = [name for name in ("main", *chosen) if self.package.has_dependency_group(name)]
        listed = (
            it for name in groups for it in self.package.dependency_group(name).dependencies_for_locking
        )
        return [it for it in listed if not it.is_optional() or extras & set(it.in_extras)]

    def add(self, direct: list[Dependency], extras: set[str], commits: dict[Any, str] | None = None) -> None:
        """Add these dependencies, and the indexes. `commits` are those of a lock."""
        for dependency in direct:
            marker = str(dependency.marker)
            if "extra" in marker:
                if not (hosts := _hosts(dependency.marker, extras)):
                    continue
                marker = marker_for(hosts)
            with self.needs.noting(origin := self.project.origin(dependency.pretty_name)):
                place = self._place(dependency, commits or {})
                wanted = f"@ {place}" if place else self._range(dependency, origin)
                text = spelt(dependency.name, dependency.extras, wanted, marker)
                self.needs.packages.append(parse_package(text, origin))
        self._add_sources(direct, extras)
        if "build-constraints" in self.table:
            what = "build-constraints, since a build takes only the `requires` under `source`"
            self.needs.leave_out(self.project.origin_of_key("build-constraints"), what)

    def _place(self, dependency: Dependency, commits: dict[Any, str]) -> str:
        inside = dependency.source_subdirectory
        if isinstance(dependency, VCSDependency):
            asked = dependency.rev or dependency.tag or dependency.branch
            ref = commits.get((dependency.name, asked or "HEAD")) or commits.get((dependency.name, None))
            # poetry-core gives an address that has no host the host None.
            return git_address(dependency.source.replace("file://None/", "file:///"), ref or asked, inside)
        if isinstance(dependency, PathDependency):
            return os.path.relpath(dependency.full_path, self.project.folder)
        return with_subdirectory(str(dependency.source_url), inside) if dependency.is_url() else ""

    def _range(self, dependency: Dependency, origin: Origin) -> str:
        """Spell a range as PEP 440 does, which has neither ^ nor "or"."""
        typed = dependency.pretty_constraint
        try:
            return str(SpecifierSet(f"=={typed}" if typed[:1].isdigit() else typed))
        except InvalidSpecifier:
            ranges = dependency.constraint.flatten()
        if not ranges:
            raise Invalid(f"no release of {dependency.name} can be in the range {typed}", "Correct it.")
        low, high = ranges[0], ranges[-1]
        if low.min and low.min == high.max:
            return f"=={low.min}"
        clauses = [f"{'>=' if low.include_min else '>'}{low.min}"] if low.min else []
        if high.max:
            clauses.append(
                f"<={high.max}" if high.include_max else "<" + re.sub(r"(\.0)*(\.dev0)?$", "", str(high.max))
            )
        for below, above in pairwise(ranges):
            assert below.max and above.min
            if (gap := _gap(below.max, above.min, is_open=not below.include_max)) is None:
                what = f"that {dependency.name} must not be between {below.max} and {above.min}"
                self.needs.leave_out(origin, f"{what}, since a range cannot say so; use `constraints`")
            clauses += gap or []
        return ",".join(clauses)

    def _add_sources(self, direct: list[Dependency], extras: set[str]) -> None:
        needs, folder, sources = self.needs, self.project.folder, self.table.get("source", [])
        for index in (it for it in sources if "url" in it and it.get("priority") != "explicit"):
            is_primary = index.get("priority", "primary") in ("primary", "default")
            needs.add_index(index["url"], "first" if is_primary else "extra", folder)
            # A primary source turns PyPI off, unless that is listed too, which it is with no address.
            needs.is_closed |= (
                is_primary and not index.get("secondary") and all("url" in it for it in sources)
            )
        urls = {"pypi": ""} | {it["name"].lower(): it.get("url", "") for it in sources}
        choices: dict[str, list[tuple[list[Host], str]]] = {}
        for dependency in direct:
            if source := (dependency.source_name or "").lower():
                url = index_named(source, urls, dependency.name)
                choices.setdefault(dependency.name, []).append((_hosts(dependency.marker, extras), url))
        for name, listed in choices.items():
            needs.route(name, listed, folder)


class PoetryLock:
    def __init__(self, path: Path, needs: Needs) -> None:
        self.path, self.needs, self.text = path, needs, needs.read(path)
        self.document = parse_toml(self.text)
        if "metadata" not in self.document:
            raise Invalid(f"{path.name} is empty or cut short", "Run `poetry lock` there.")
        self.entries: list[Table] = self.document.get("package", [])
        self.poetry = PoetryProject(project_beside(path, needs))
        self.offer = self.poetry.offer

    def read(self, chosen: Collection[str]) -> None:
        """Add the project's dependencies, and hold each package to its entry."""
        needs, poetry = self.needs, self.poetry
        self.offer.check(chosen, poetry.project.path)
        direct, extras = poetry.direct(chosen), poetry.extras(chosen)
        if reason := self._why_stale(direct):
            needs.stale_lock = StaleLock(Origin(self.path, 1), reason, "poetry lock")
        needs.supports.append(Support(poetry.project.origin("python"), self.offer.pythons, is_lock=True))
        poetry.add(direct, extras, self._commits())
        # Poetry 1 kept PyPI beside a primary source.
        needs.is_closed &= all("source" in entry for entry in self.entries)

        counts, lines = Counter(map(_name, self.entries)), entry_lines(self.text)
        placed = {it.name for it in direct if it.is_direct_origin()}
        # An entry on an index that is its package's only one holds wherever something asks for it.
        unsettled = [it for it in self.entries if counts[_name(it)] > 1 or _place_of(it)]
        installed = {host: self._installed(direct, chosen, host) for host in HOSTS} if unsettled else {}
        for entry in self.entries:
            name, place = _name(entry), _place_of(entry)
            hosts = [it for it in HOSTS if entry in installed[it]] if entry in unsettled else HOSTS
            if not hosts or (place and name in placed):
                continue
            with needs.noting(origin := Origin(self.path, lines.get(name, 1))):
                wanted = f"@ {place}" if place else f"=={entry['version']}"
                package = parse_package(spelt(name, (), wanted, marker_for(hosts)), origin)
                self._hold(replace(package, hashes=self._hashes(entry), is_direct=False), entry)

    def _hold(self, package: Package, entry: Table) -> None:
        if package.address or package.wheel:
            self.needs.packages.append(package)
        else:
            self.needs.constraints.append(package)
            self.needs.locked_at(package, entry.get("source", {}).get("url", ""))

    def _hashes(self, entry: Table) -> tuple[str, ...]:
        older = self.document["metadata"].get("files", {})
        files = entry.get("files") or older.get(entry["name"]) or older.get(_name(entry), [])
        return sha256_hashes(it["hash"] for it in files)

    def _commits(self) -> dict[Any, str]:
        """Map a name with the reference that was asked for, and the name alone, to the locked commit."""
        return {
            (_name(entry), reference): source.get("resolved_reference") or source["reference"]
            for entry in self.entries
            if (source := entry.get("source", {})).get("type") == "git"
            for reference in (source.get("reference"), None)
        }

    def _installed(self, direct: list[Dependency], chosen: Collection[str], host: Host) -> list[Table]:
        """List the entries that Poetry installs on a host."""
        environment: dict[str, Any] = host.markers() | {"extra": self.poetry.extras(chosen)}
        if not all("groups" in entry for entry in self.entries):
            return self._walked([it for it in direct if it.marker.validate(environment)], host)

        def holds(entry: Table, group: str) -> bool:
            markers = entry.get("markers", "")
            marker = markers if isinstance(markers, str) else markers.get(group, "")
            is_chosen = canonicalize_name(group) in ("main", *chosen)
            return is_chosen and parse_marker(marker).validate(environment)

        return [entry for entry in self.entries if any(holds(entry, group) for group in entry["groups"])]

    def _walked(self, direct: list[Dependency], host: Host) -> list[Table]:
        """Follow the dependencies in a lock of Poetry 1, which has no markers. The newest that fits wins."""
        python = Version.parse(host.markers()["python_full_version"])
        candidates: dict[str, list[Table]] = {}
        for entry in sorted(self.entries, key=lambda it: Version.parse(it["version"]), reverse=True):
            if parse_constraint(entry.get("python-versions", "*")).allows(python):
                candidates.setdefault(_name(entry), []).append(entry)
        taken: dict[str, Table] = {}
        seen: set[tuple[str, frozenset[str]]] = set()
        waiting = list(direct)
        while waiting:
            wanted = waiting.pop()
            listed = candidates.get(wanted.name, [])
            fitting = [it for it in listed if _fits(it, wanted)] or listed
            if not fitting:
                continue
            candidates[wanted.name] = fitting
            if taken.setdefault(wanted.name, fitting[0]) is not fitting[0]:
                # An earlier choice is ruled out, and with it what that needed.
                taken, seen, waiting = {}, set(), list(direct)
            elif (wanted.name, wanted.extras) not in seen:
                seen.add((wanted.name, wanted.extras))
                waiting += _needed_by(fitting[0], wanted.extras, host)
        return list(taken.values())

    def _why_stale(self, direct: Iterable[Dependency]) -> str:
        """Compare the hash of the project's tables, as the Poetry that wrote the lock computes it."""
        project = self.poetry.project
        header = re.match(r"#.* Poetry (\d+)\.(\d+)", self.text)
        release = (int(header[1]), int(header[2])) if header else (1, 0)
        tables = {
            "project": _only(project.project, _STANDARD_KEYS) if release >= (2, 0) else None,
            "dependency-groups": project.document.get("dependency-groups") if release >= (2, 3) else None,
        }
        tables = {name: table for name, table in tables.items() if table}
        own = {key: self.poetry.table.get(key) for key in _OWN_KEYS}
        own = {key: it for key, it in own.items() if it is not None or not (tables or key == "group")}
        content = json.dumps(tables | {"tool": {"poetry": own}} if tables else own, sort_keys=True)
        if hashlib.sha256(content.encode()).hexdigest() != self.document["metadata"].get("content-hash"):
            return "pyproject.toml has changed since it was written"
        # An older Poetry's hash leaves out tables that are read here.
        asked: set[str] = {it.name for it in direct if it.marker.is_any() and release < (2, 3)}
        lacking = asked - set(map(_name, self.entries))
        return f"it lacks {min(lacking)}" if lacking else ""


def _needed_by(entry: Table, extras: Collection[str], host: Host) -> Iterator[Dependency]:
    offered = by_name(entry.get("extras", {}))
    optional = {name_in(line) for extra in extras for line in offered.get(extra, ())}
    environment: dict[str, Any] = host.markers() | {"extra": set(extras)}
    for name, value in entry.get("dependencies", {}).items():
        for each in value if isinstance(value, list) else [value]:
            dependency = Factory.create_dependency(name, each)
            is_wanted = not dependency.is_optional() or dependency.name in optional
            if is_wanted and dependency.marker.validate(environment):
                yield dependency


def _fits(entry: Table, wanted: Dependency) -> bool:
    source = entry.get("source", {})
    if wanted.is_direct_origin():
        return bool(source.get("url") == wanted.source_url)
    is_there = not wanted.source_name or wanted.source_name.lower() == source.get("reference", "pypi").lower()
    return is_there and wanted.constraint.allows(Version.parse(entry["version"]))


def _place_of(entry: Table) -> str:
    source = entry.get("source", {})
    inside = source.get("subdirectory")
    if source.get("type") == "git":
        return git_address(source["url"], source.get("resolved_reference") or source["reference"], inside)
    if source.get("type") in ("url", "file", "directory"):
        return with_subdirectory(source["url"], inside)
    return ""


def _gap(start: Version, end: Version, *, is_open: bool) -> list[str] | None:
    """Rule out what lies between two ranges, if that is one release or whole series."""
    if start == end:
        return [f"!={start}"]
    if start == end.first_devrelease():
        return []
    first, last = ([*version.parts, 0, 0][:3] for version in (start, end))
    depth = next((place for place in range(3) if first[place] != last[place]), 3)
    if not is_open or depth == 3 or any(first[depth + 1 :] + last[depth + 1 :]):
        return None
    return [f"!={'.'.join(map(str, [*first[:depth], it]))}.*" for it in range(first[depth], last[depth])]


def _hosts(marker: BaseMarker, extras: set[str]) -> list[Host]:
    return [host for host in HOSTS if marker.validate({**host.markers(), "extra": extras})]


def _pythons(allowed: VersionConstraint) -> tuple[str, ...]:
    return pythons_in(lambda release: allowed.allows(Version.parse(release)))


def _name(entry: Table) -> str:
    return canonicalize_name(entry["name"])


def _only(table: Table, keys: Iterable[str]) -> Table:
    return {key: table[key] for key in keys if key in table}
