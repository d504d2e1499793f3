"""pyproject.toml: its dependencies, extras and groups, and what uv's and Poetry's tables add."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Package
from imgbuild.spec.packages import existing_file, parse_package
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.projects.pip_files import read_line, read_pip_file
from imgbuild.spec.text import Invalid, line_at, parse_toml, shown


def poetry_requirements(
    table: Mapping[str, Any], extras: Mapping[str, list[str]], chosen: Collection[str]
) -> Iterator[str]:
    """Spell a table of Poetry's dependencies as PEP 508 does."""
    wanted = {
        canonicalize_name(it)
        for extra in extras
        if canonicalize_name(extra) in chosen
        for it in extras[extra]
    }
    for name, value in table.items():
        for each in value if isinstance(value, list) else [value]:
            entry = {"version": each} if isinstance(each, str) else each
            if name != "python" and (not entry.get("optional") or canonicalize_name(name) in wanted):
                yield _requirement(name, entry)


def poetry_range(text: str) -> str:
    """Spell a range such as ^1.2 or ~3.11. Of alternatives, the last is taken."""
    clauses = re.findall(r"([<>=!~^]*)\s*(\d[\w.*+!]*)", text.rpartition("|")[2])
    return ",".join(_clause(*clause) for clause in clauses)


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    first_set = next((place for place, number in enumerate(numbers) if number), len(numbers) - 1)
    moving = first_set if operator == "^" else min(1, len(numbers) - 1)
    return f">={version},<{'.'.join(map(str, [*numbers[:moving], numbers[moving] + 1]))}"


def _requirement(name: str, entry: Mapping[str, Any]) -> str:
    text = name + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if "git" in entry:
        ref = entry.get("rev") or entry.get("tag") or entry.get("branch")
        inside = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        text += f" @ git+{entry['git']}{f'@{ref}' if ref else ''}{inside}"
    elif place := entry.get("url") or entry.get("path"):
        text += f" @ {place}"
    else:
        text += poetry_range(entry.get("version", ""))
    pythons = re.findall(r"([<>=!~]+)([^,]+)", poetry_range(entry.get("python", "")))
    markers = [f"python_version {operator} '{version}'" for operator, version in pythons]
    markers += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
    markers += [f"({entry['markers']})"] if "markers" in entry else []
    return f"{text} ; {' and '.join(markers)}" if markers else text


Table = dict[str, Any]
_LINUX = {
    "sys_platform": "linux",
    "platform_system": "Linux",
    "os_name": "posix",
    "platform_machine": "x86_64",
}


@dataclass
class Pyproject:
    path: Path
    needs: Needs

    def __post_init__(self) -> None:
        self.text = self.needs.read(self.path)
        self.document = document = parse_toml(self.text)
        self.project: Table = document.get("project", {})
        self.tool: Table = document.get("tool", {})
        self.uv: Table = self.tool.get("uv", {})
        self.extras = by_name(self.project.get("optional-dependencies", {}))
        self.groups = by_name(document.get("dependency-groups", {}))
        if legacy := self.uv.get("dev-dependencies"):
            self.groups["dev"] = [*self.groups.get("dev", []), *legacy]
        self.name = canonicalize_name(self.project.get("name", ""))

    def read(self, chosen: Collection[str]) -> None:
        """Add the dependencies, with the extras and groups that are `chosen`."""
        if not (self.project or "poetry" in self.tool or chosen):
            remedy = "Name a requirements file, or list the project's folder under `packages`."
            raise Invalid(f"{self.path.name} has no [project] table, and so lists no dependencies", remedy)
        for line in dict.fromkeys(self.lines(chosen)):
            with self.needs.noting(origin := self.origin(line)):
                self.needs.packages.append(self._sourced(parse_package(line, origin), chosen))
        self._read_dynamic()
        self.read_settings(chosen)

    def read_settings(self, chosen: Collection[str]) -> None:
        """Add the indexes, constraints and overrides."""
        needs, uv, folder = self.needs, self.uv, self.path.parent
        for key, found in (
            ("constraint-dependencies", needs.constraints),
            ("override-dependencies", needs.overrides),
        ):
            for line in uv.get(key, []):
                with needs.noting(origin := self.origin(line)):
                    found.append(parse_package(line, origin))
        indexes = sorted(uv.get("index", []), key=lambda index: bool(index.get("default")))
        for index in (index for index in indexes if not index.get("explicit")):
            needs.add_index(index["url"], "links" if index.get("format") == "flat" else "first", folder)
        for url in (*uv.get("extra-index-url", []), *filter(None, [uv.get("index-url")])):
            needs.add_index(url, "first", folder)
        for url in uv.get("find-links", []):
            needs.add_index(url, "links", folder)
        needs.is_closed |= "index-url" in uv or any(index.get("default") for index in indexes)
        if uv.get("no-index"):
            read_line("--no-index", Origin(self.path, 1), needs)
        for name in uv.get("sources", {}):
            if "index" in (source := self._source_of(canonicalize_name(name), chosen)):
                self._route(name, source["index"], indexes)
        self._read_poetrys_sources(chosen)

    def _read_poetrys_sources(self, chosen: Collection[str]) -> None:
        poetry = self.tool.get("poetry", {})
        sources = [it for it in poetry.get("source", []) if it.get("priority") != "explicit"]
        for index in (it for it in sources if "url" in it):
            is_primary = index.get("priority", "primary") in ("primary", "default")
            self.needs.add_index(index["url"], "first" if is_primary else "extra", self.path.parent)
            # A primary source turns PyPI off, unless that is listed too, which it is with no address.
            self.needs.is_closed |= (
                is_primary and not index.get("secondary") and all("url" in it for it in poetry["source"])
            )
        groups = by_name(poetry.get("group", {}))
        for table in (poetry, *(groups[name] for name in chosen if name in groups)):
            for name, value in table.get("dependencies", {}).items():
                for entry in value if isinstance(value, list) else [value]:
                    if isinstance(entry, dict) and entry.get("source", "pypi").lower() != "pypi":
                        is_linux = entry.get("platform", "linux") == "linux"
                        if is_linux and ("markers" not in entry or Marker(entry["markers"]).evaluate(_LINUX)):
                            self._route(name, entry["source"], poetry.get("source", []))

    def lines(self, chosen: Collection[str]) -> Iterator[str]:
        poetry = self.tool.get("poetry", {})
        groups = by_name(poetry.get("group", {}))
        offered = {*self.extras, *self.groups, *groups, *by_name(poetry.get("extras", {}))}
        if unknown := sorted(set(chosen) - offered):
            remedy = f"It has {', '.join(sorted(offered))}." if offered else "It has none."
            raise Invalid(f"{self.path.name} has no extra or group {shown(unknown[0])}", remedy)
        if "dependencies" in self.project:
            yield from self._expanded(self.project["dependencies"], set())
        else:
            yield from poetry_requirements(poetry.get("dependencies", {}), poetry.get("extras", {}), chosen)
        for name in chosen:
            yield from self._expanded([*self.extras.get(name, []), *self.groups.get(name, [])], {name})
            yield from poetry_requirements(groups.get(name, {}).get("dependencies", {}), {}, ())

    def origin(self, text: str) -> Origin:
        """Find the line that has a requirement, or else its name."""
        name = re.escape(re.split(r"[^\w.-]", text)[0])
        found = re.search(re.escape(text) + "[\"']", self.text) or re.search(rf"(?m)^{name}\b", self.text)
        return Origin(self.path, line_at(self.text, found.start()) if found else 1)

    def _expanded(self, entries: list[Any], seen: set[str]) -> Iterator[str]:
        """Follow a group's includes, and an extra that names the project itself."""
        for entry in entries:
            if isinstance(entry, dict):
                names, table = [entry["include-group"]], self.groups
            elif own := re.fullmatch(r"([\w.-]+) *\[(.*)\]", entry.strip()):
                names, table = own[2].split(","), self.extras
                if canonicalize_name(own[1]) != self.name:
                    yield entry
                    continue
            else:
                yield entry
                continue
            for name in {canonicalize_name(it.strip()) for it in names} - seen:
                yield from self._expanded(table.get(name, []), {*seen, name})

    def _read_dynamic(self) -> None:
        if "dependencies" not in self.project.get("dynamic", []) or "poetry" in self.tool:
            return
        files = self.tool.get("setuptools", {}).get("dynamic", {}).get("dependencies", {}).get("file")
        if not files:
            raise Invalid(
                f"{self.path.name} leaves its dependencies to the build back end",
                "List the project's folder under `packages`, which builds it and installs them.",
            )
        for name in [files] if isinstance(files, str) else files:
            read_pip_file(existing_file(name, self.path.parent).resolve(), self.needs)

    def _source_of(self, name: str, chosen: Collection[str]) -> Table:
        """Return the entry of tool.uv.sources that holds on Linux, with these extras and groups."""
        entries = by_name(self.uv.get("sources", {})).get(name, [])
        for entry in [entries] if isinstance(entries, dict) else entries:
            is_chosen = all(
                canonicalize_name(entry[key]) in chosen for key in ("extra", "group") if key in entry
            )
            if is_chosen and ("marker" not in entry or Marker(entry["marker"]).evaluate(_LINUX)):
                return dict(entry)
        return {}

    def _sourced(self, package: Package, chosen: Collection[str]) -> Package:
        source = self._source_of(package.name, chosen)
        inside = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        if "git" in source:
            ref = source.get("rev") or source.get("tag") or source.get("branch")
            place = f"git+{source['git'].removeprefix('git+')}{f'@{ref}' if ref else ''}{inside}"
        elif source.get("workspace"):
            place = self._member(package.name)
        else:
            place = source["url"] + inside if "url" in source else source.get("path", "")
        if not place:
            return package
        requirement = Requirement(package.requirement)
        extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
        marker = f" ; {requirement.marker}" if requirement.marker else ""
        return parse_package(f"{package.name}{extras} @ {place}{marker}", package.origin)

    def _member(self, name: str) -> str:
        folder = self.path.parent
        for pattern in self.uv.get("workspace", {}).get("members", []):
            for path in sorted(folder.glob(f"{pattern}/pyproject.toml")):
                if Pyproject(path, self.needs).name == name:
                    return path.parent.relative_to(folder).as_posix()
        raise Invalid(
            f"no member of this workspace is called {name}", "Name the workspace's own uv.lock instead."
        )

    def _route(self, package: str, index: str, indexes: list[Table]) -> None:
        url = next((it.get("url") for it in indexes if it.get("name") == index), None)
        if url is None:
            raise Invalid(f"no index is named {shown(index)}, as {package} asks", "Declare it in this file.")
        self.needs.route(canonicalize_name(package), url, self.path.parent)


def by_name(table: Mapping[str, Any]) -> Table:
    return {canonicalize_name(name): value for name, value in table.items()}
