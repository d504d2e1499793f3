"""pyproject.toml: its dependencies, extras and groups, and what [tool.uv] adds to them.

Each of uv's keys is used, or listed as left out.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec import values
from imgbuild.spec.credentials import is_credential
from imgbuild.spec.model import Origin, Package, Support
from imgbuild.spec.packages import existing_file, parse_package
from imgbuild.spec.projects.hosts import HOSTS, both, hosts_of, marked, marker_for, pythons_in
from imgbuild.spec.projects.needs import (
    Needs,
    Offer,
    Table,
    git_address,
    name_in,
    name_pattern,
    spelt,
    with_subdirectory,
)
from imgbuild.spec.projects.pip_files import logical_lines, use_formats, use_indexes
from imgbuild.spec.projects.pip_options import ALL, Install
from imgbuild.spec.text import Invalid, parse_toml, shown

_USED = """
    sources no-sources workspace managed package conflicts dev-dependencies index index-url extra-index-url
    find-links no-index constraint-dependencies override-dependencies exclude-dependencies dependency-metadata
    exclude-newer exclude-newer-package prerelease no-binary no-binary-package no-build no-build-package
    extra-build-variables extra-build-dependencies build-backend
"""
# These are about uv itself, the developer's own environment or publishing. Every build here sees the stack.
_NO_EFFECT = """
    required-version cache-dir cache-keys no-cache link-mode compile-bytecode python-preference offline
    python-downloads python-install-mirror preview preview-features native-tls system-certs concurrent-builds
    concurrent-downloads concurrent-installs publish-url check-url trusted-publishing add-bounds upgrade
    upgrade-package reinstall reinstall-package keyring-provider no-build-isolation no-build-isolation-package
    environments required-environments fork-strategy dependency-groups default-groups audit
"""
# A lock has their outcome.
_RESOLVING = "resolution index-strategy prerelease-package no-sources-package torch-backend pip"
_REASONS = {
    "pip": "only `uv pip` reads it",
    "resolution": "the newest releases that fit are taken",
    "index-strategy": "a package comes from the first index that has it",
    "config-settings": "a build takes only the settings under `source`",
    "config-settings-package": "a build takes only the settings under `source`",
    "build-constraint-dependencies": "a build takes only the `requires` under `source`",
    "allow-insecure-host": "it belongs in your own pip or uv configuration",
}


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
        read_uv_settings(self, chosen, is_locked=False)

    def lines(self, chosen: Collection[str]) -> Iterator[str]:
        yield from self._expanded(self.dependencies or [], set())
        for name in chosen:
            yield from self._expanded([*self.extras.get(name, []), *self.groups.get(name, [])], {name})

    def origin(self, text: str) -> Origin:
        """Find the line that has a requirement, or else its name."""
        name = name_pattern(name_in(text))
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
        def files(key: str) -> set[Path]:
            patterns = self.uv.get("workspace", {}).get(key, [])
            return {path.resolve() for it in patterns for path in self.folder.glob(f"{it}/pyproject.toml")}

        return sorted(files("members") - files("exclude") - {self.path})

    @cached_property
    def members(self) -> dict[str, "Pyproject"]:
        """The projects of the workspace that this one heads, with itself."""
        projects = [self, *(Pyproject(path, self.needs) for path in self.member_files)]
        return {it.name: it for it in projects if it.name and it.uv.get("managed", True)}

    @property
    def index_urls(self) -> dict[str, str]:
        return {it.get("name"): it["url"] for owner in (self.root, self) for it in owner.uv.get("index", [])}

    def sources(self, name: str, chosen: Collection[str] | None = None) -> tuple[list[Table], "Pyproject"]:
        """Return a package's entries of tool.uv.sources, and whose they are.

        With `chosen`, those of other extras and groups are left out.
        """
        owner = self if name in by_name(self.uv.get("sources", {})) else self.root
        given = [] if self.root.uv.get("no-sources") else by_name(owner.uv.get("sources", {})).get(name, [])

        def holds(entry: Table) -> bool:
            parts = [canonicalize_name(entry[key]) for key in ("extra", "group") if key in entry]
            return chosen is None or all(it in chosen for it in parts)

        return list(filter(holds, [given] if isinstance(given, dict) else given)), owner

    def route(self, name: str, chosen: Collection[str]) -> None:
        """Send a package to the index that its source names."""
        entries, owner = self.sources(name, chosen)
        choices = []
        for entry in entries:
            url = index_named(entry["index"], self.index_urls, name) if "index" in entry else ""
            choices.append((hosts_of(entry.get("marker", "")), url))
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
                text = marked(inner.requirement, both(requirement.marker))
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
        if "url" in source:
            return with_subdirectory(source["url"], source.get("subdirectory"))
        return str(source.get("path", ""))

    def _expanded(self, entries: list[Any], seen: set[str], marker: str = "") -> Iterator[str]:
        """Follow a group's includes, and an extra that names the project itself."""
        for entry in entries:
            if isinstance(entry, dict):
                names, table, inner = [entry["include-group"]], self.groups, marker
            else:
                own = re.fullmatch(r"([\w.-]+) *(?:\[(.*?)\])?[^;@]*(?:;(.*))?", entry.strip())
                if not own or canonicalize_name(own[1]) != self.name:
                    yield marked(entry, marker)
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


def read_uv_settings(project: Pyproject, chosen: Collection[str], *, is_locked: bool) -> None:
    root, needs = project.root, project.needs
    _read_limits(root, is_locked)
    _read_indexes(root)
    for name in by_name(root.uv.get("sources", {}) | project.uv.get("sources", {})):
        project.route(name, chosen)
    _read_builds(root)
    if not is_locked:
        _read_releases(root)

    known = f"{_USED} {_NO_EFFECT} {_RESOLVING if is_locked else ''}".split()
    for key in (key for key in root.uv if key not in known):
        reason = _REASONS.get(key, "imgbuild has nothing like it")
        needs.leave_out(root.origin_of_key(key), f"tool.uv.{key}, since {reason}")
    if (beside := root.path.with_name("uv.toml")).is_file():
        what = "all but its indexes, which count as your own configuration; move the rest to [tool.uv]"
        needs.leave_out(Origin(beside, 1), what)


def _read_limits(project: Pyproject, is_locked: bool) -> None:
    needs, uv = project.needs, project.uv
    for key, found, ending in (
        ("constraint-dependencies", needs.constraints, ""),
        ("override-dependencies", needs.overrides, ""),
        # An override that never applies removes its package.
        ("exclude-dependencies", needs.overrides, " ; python_version < '0'"),
    ):
        for entry in uv.get(key, []):
            if isinstance(entry, str):
                with needs.noting(origin := project.origin(entry)):
                    found.append(parse_package(entry + ending, origin))
            elif is_locked:
                _without_dependencies(entry["package"]["name"], needs)
            else:
                what = f"the entry of {key} for what {entry['package']['name']} needs"
                needs.leave_out(
                    project.origin_of_key(key), f"{what}, since `overrides` hold for every package"
                )
    for entry in uv.get("dependency-metadata", []):
        origin = project.origin_of_key("dependency-metadata")
        if not _without_dependencies(entry["name"], needs):
            if not is_locked:
                needs.leave_out(origin, f"the metadata of {entry['name']}, since it is no direct dependency")
        elif not is_locked:
            stated = (parse_package(line, origin) for line in entry.get("requires-dist", []))
            needs.packages += [
                replace(it, is_direct=False) for it in stated if "extra ==" not in it.requirement
            ]


def _without_dependencies(name: str, needs: Needs) -> bool:
    """Set aside what a package declares, and tell whether it is listed at all."""
    name = canonicalize_name(name)
    needs.packages[:] = [replace(it, no_deps=True) if it.name == name else it for it in needs.packages]
    return any(it.name == name for it in needs.packages)


def _read_indexes(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv
    indexes = sorted(uv.get("index", []), key=lambda index: bool(index.get("default")))
    for index in (index for index in indexes if not index.get("explicit")):
        needs.add_index(index["url"], "links" if index.get("format") == "flat" else "first", project.folder)
    needs.is_closed |= any(index.get("default") for index in indexes)
    older = Install(
        first_indexes=uv.get("extra-index-url", []),
        index_url=uv.get("index-url", ""),
        find_links=uv.get("find-links", []),
        no_index=uv.get("no-index", False),
    )
    use_indexes(older, project.folder, needs)


def _read_releases(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv
    times = by_name(uv.get("exclude-newer-package", {}))
    for name, time in (({ALL: uv["exclude-newer"]} if "exclude-newer" in uv else {}) | times).items():
        needs.cut_off(name, time, project.origin_of_key("exclude-newer"))
    if uv.get("prerelease") == "allow":
        needs.pre.add(ALL)


def _read_builds(project: Pyproject) -> None:
    needs, uv = project.needs, project.uv

    def names(key: str) -> set[str]:
        return {ALL} if uv.get(key) else set(map(canonicalize_name, uv.get(f"{key}-package", [])))

    use_formats(Install(no_binary=names("no-binary"), only_binary=names("no-build")), needs)
    for name, entries in by_name(uv.get("extra-build-dependencies", {})).items():
        lines = [it if isinstance(it, str) else it["requirement"] for it in entries]
        with needs.noting(project.origin_of_key("extra-build-dependencies")):
            needs.builds.setdefault(name, {})["requires"] = list(map(values.build_requirement, lines))
    for name, variables in by_name(uv.get("extra-build-variables", {})).items():
        for variable, value in variables.items():
            _add_variable(name, variable, value, project.origin_of_key(variable), needs)


def _add_variable(name: str, variable: str, value: Any, origin: Origin, needs: Needs) -> None:
    try:
        if is_credential(variable, value):
            raise Invalid("it may be a secret")
        if variable.endswith("SKIP_CUDA_BUILD"):
            raise Invalid("a build here can download no kernels, and so compiles them")
        entry = {values.build_variable(variable): values.single_line(value)}
    except Invalid as fault:
        needs.leave_out(origin, f"{variable} for the build of {name}, since {fault.cause}")
    else:
        needs.builds.setdefault(name, {}).setdefault("env", {}).update(entry)


def index_named(name: str, urls: Mapping[str, str], package: str) -> str:
    if name not in urls:
        raise Invalid(f"no index is named {shown(name)}, as {package} asks", "Declare it in this file.")
    return urls[name]


def by_name(table: Mapping[str, Any]) -> Table:
    return {canonicalize_name(name): value for name, value in table.items()}
