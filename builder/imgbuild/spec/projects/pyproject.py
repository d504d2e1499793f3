"""pyproject.toml: its dependencies, extras and groups, and the sources and workspace that uv's tables add."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Package, Support
from imgbuild.spec.packages import existing_file, parse_package
from imgbuild.spec.projects.hosts import HOSTS, both, hosts_of, marker_for, pythons_in
from imgbuild.spec.projects.needs import Needs, Offer, Table, git_address, name_pattern, spelt
from imgbuild.spec.projects.pip_files import logical_lines
from imgbuild.spec.text import Invalid, parse_toml, shown


@dataclass
class Pyproject:
    path: Path
    needs: Needs

    def __post_init__(self) -> None:
        self.document = document = parse_toml(self.needs.read(self.path))
        self.folder = self.path.parent
        self.project: Table = document.get("project", {})
        self.tool: Table = document.get("tool", {})
        self.uv: Table = self.tool.get("uv", {})
        self.dynamic: list[str] = self.project.get("dynamic", [])
        self.groups = by_name(document.get("dependency-groups", {}))
        if legacy := self.uv.get("dev-dependencies"):
            self.groups["dev"] = [*self.groups.get("dev", []), *legacy]
        self.name = canonicalize_name(self.project.get("name", ""))

    @cached_property
    def dependencies(self) -> list[str] | None:
        """None if only the build back end knows them."""
        if "dependencies" not in self.dynamic:
            return list(self.project.get("dependencies", []))
        return self._listed_in(self._files["dependencies"]) if "dependencies" in self._files else None

    @cached_property
    def extras(self) -> dict[str, list[str]]:
        if "optional-dependencies" not in self.dynamic:
            return by_name(self.project.get("optional-dependencies", {}))
        files = by_name(self._files.get("optional-dependencies", {}))
        return {name: self._listed_in(entry) for name, entry in files.items()}

    @cached_property
    def offer(self) -> Offer:
        conflicts = tuple(
            tuple(canonicalize_name(it.get("extra") or it.get("group", "")) for it in entries)
            for entries in self.uv.get("conflicts", [])
        )
        pythons = pythons_in(self.project.get("requires-python", ""))
        return Offer(pythons, tuple(self.extras), tuple(self.groups), conflicts)

    def read(self, chosen: Collection[str]) -> None:
        """Add the dependencies, with the extras and groups that are `chosen`."""
        if not (self.project or chosen):
            remedy = "Name a requirements file, or list the project's folder under `packages`."
            raise Invalid(f"{self.path.name} has no [project] table, and so lists no dependencies", remedy)
        if self.dependencies is None:
            raise Invalid(
                f"{self.path.name} leaves its dependencies to the build back end",
                "List the project's folder under `packages`, which builds it and installs them.",
            )
        self.offer.check(chosen, self.path)
        self.needs.supports.append(Support(self.origin_of_key("requires-python"), self.offer.pythons))
        self.needs.packages += self._packages(chosen, {self.folder})

    def lines(self, chosen: Collection[str]) -> Iterator[str]:
        yield from self._expanded(self.dependencies or [], set())
        for name in chosen:
            yield from self._expanded([*self.extras.get(name, []), *self.groups.get(name, [])], {name})

    def origin(self, text: str) -> Origin:
        """Find the line that has a requirement, or else its name."""
        name = name_pattern(re.split(r"[^\w.-]", text)[0])
        return self.needs.origin(self.path, re.escape(text) + "[\"']", rf"^{name}\b", rf"[\"']{name}[^\w-]")

    def origin_of_key(self, key: str) -> Origin:
        return self.needs.origin(self.path, rf"^(\[.*\.)?{re.escape(key)}\b", re.escape(key))

    @cached_property
    def root(self) -> "Pyproject":
        """The project at the top of its workspace, which may be itself."""
        for folder in () if "workspace" in self.uv else self.folder.parents:
            if (path := folder / "pyproject.toml").is_file():
                above = Pyproject(path, Needs([]))
                return Pyproject(path, self.needs) if self.path in above.member_files else self
        return self

    @cached_property
    def member_files(self) -> list[Path]:
        workspace = self.uv.get("workspace", {})
        listed, excluded = (
            {
                path.resolve()
                for it in workspace.get(key, [])
                for path in self.folder.glob(f"{it}/pyproject.toml")
            }
            for key in ("members", "exclude")
        )
        return sorted(listed - excluded - {self.path})

    @cached_property
    def members(self) -> dict[str, "Pyproject"]:
        """The projects of the workspace that this one heads, with itself."""
        projects = [self, *(Pyproject(path, self.needs) for path in self.member_files)]
        return {it.name: it for it in projects if it.name and it.uv.get("managed", True)}

    def sources(self, name: str, chosen: Collection[str]) -> tuple[list[Table], "Pyproject"]:
        """Return a package's entries of tool.uv.sources for these extras and groups, and whose they are."""
        owner = self if name in by_name(self.uv.get("sources", {})) else self.root
        entries = [] if self.root.uv.get("no-sources") else by_name(owner.uv.get("sources", {})).get(name, [])
        return [
            entry
            for entry in ([entries] if isinstance(entries, dict) else entries)
            if all(canonicalize_name(entry[key]) in chosen for key in ("extra", "group") if key in entry)
        ], owner

    def route(self, name: str, chosen: Collection[str]) -> None:
        """Send a package to the index that its source names."""
        entries, owner = self.sources(name, chosen)
        urls = {it.get("name"): it["url"] for each in (self.root, self) for it in each.uv.get("index", [])}
        if unknown := [it["index"] for it in entries if "index" in it and it["index"] not in urls]:
            raise Invalid(
                f"no index is named {shown(unknown[0])}, as {name} asks", "Declare it in this file."
            )
        choices = [
            (hosts_of(it.get("marker", "")), urls[it["index"]] if "index" in it else "") for it in entries
        ]
        self.needs.route(name, choices, owner.folder)

    def _packages(self, chosen: Collection[str], seen: set[Path]) -> list[Package]:
        found: list[Package] = []
        for line in dict.fromkeys(self.lines(chosen)):
            with self.needs.noting(origin := self.origin(line)):
                found += self._sourced(parse_package(line, origin), chosen)
        return [*found, *(inner for package in found for inner in self._placed_by(package, seen))]

    def _placed_by(self, package: Package, seen: set[Path]) -> Iterator[Package]:
        """Yield what a folder's own sources place. Its metadata has only names, which an index may have."""
        address, requirement = package.address, Requirement(package.requirement)
        path = address.path / "pyproject.toml" if address and address.kind == "folder" else None
        if not path or path.parent in seen or not path.is_file():
            return
        project = Pyproject(path, self.needs)
        for inner in project._packages(requirement.extras, {*seen, path.parent}):
            project.route(inner.name, requirement.extras)
            if inner.wheel or (inner.address and not (inner.address.start and inner.address.path in seen)):
                own = Requirement(inner.requirement)
                text = spelt(own.name, own.extras, str(own.specifier), both(own.marker, requirement.marker))
                yield replace(inner, requirement=str(Requirement(text)), is_direct=False)

    def _sourced(self, package: Package, chosen: Collection[str]) -> Iterator[Package]:
        """Yield a requirement once for each place that it has, with the marker of that place."""
        requirement, rest = Requirement(package.requirement), set(HOSTS)
        entries, owner = self.sources(package.name, chosen)
        for entry in entries:
            hosts = rest & set(hosts_of(entry.get("marker", "")))
            if hosts and (place := self._place(package.name, entry, owner)):
                marker = both(requirement.marker, entry["marker"] if len(hosts) < len(HOSTS) else "")
                text = spelt(package.name, requirement.extras, f"@ {place}", marker)
                yield parse_package(text, package.origin, owner.folder)
                rest -= hosts
        if len(rest) == len(HOSTS):
            yield package
        elif rest:
            marker = both(requirement.marker, marker_for(rest))
            text = spelt(package.name, requirement.extras, str(requirement.specifier), marker)
            yield parse_package(text, package.origin)

    def _place(self, name: str, source: Table, owner: "Pyproject") -> str:
        if "git" in source:
            ref = source.get("rev") or source.get("tag") or source.get("branch")
            return git_address(source["git"], ref, source.get("subdirectory"))
        if source.get("workspace"):
            if name not in self.root.members:
                raise Invalid(
                    f"no member of this workspace is called {name}", "List it in tool.uv.workspace."
                )
            return os.path.relpath(self.root.members[name].folder, owner.folder)
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        return str(source["url"] + inside if "url" in source else source.get("path", ""))

    def _expanded(self, entries: list[Any], seen: set[str], marker: str = "") -> Iterator[str]:
        """Follow a group's includes, and an extra that names the project itself."""
        for entry in entries:
            if isinstance(entry, dict):
                names, table, inner = [entry["include-group"]], self.groups, marker
            else:
                own = re.fullmatch(r"([\w.-]+) *(?:\[(.*?)\])?[^;@]*(?:;(.*))?", entry.strip())
                if not own or canonicalize_name(own[1]) != self.name:
                    yield _marked(entry, marker)
                    continue
                names, table, inner = re.findall(r"[\w.-]+", own[2] or ""), self.extras, both(marker, own[3])
            for name in [it for it in map(canonicalize_name, names) if it not in seen]:
                yield from self._expanded(table.get(name, []), {*seen, name}, inner)

    @property
    def _files(self) -> Table:
        return dict(self.tool.get("setuptools", {}).get("dynamic", {}))

    def _listed_in(self, entry: Table) -> list[str]:
        """Read files as setuptools does, which takes requirements and no options."""
        lines = []
        for name in [entry["file"]] if isinstance(entry["file"], str) else entry["file"]:
            path = existing_file(name, self.folder).resolve()
            for number, line in logical_lines(self.needs.read(path)):
                if line.startswith("-"):
                    self.needs.leave_out(Origin(path, number), "this option, since setuptools reads none")
                else:
                    lines.append(line)
        return lines


def _marked(line: str, marker: str) -> str:
    if not marker:
        return line
    text, *own = re.split(r"\s;|;\s" if "://" in line else ";", line, maxsplit=1)
    return f"{text} ; {both(*own, marker)}"


def by_name(table: Mapping[str, Any]) -> Table:
    return {canonicalize_name(name): value for name, value in table.items()}
