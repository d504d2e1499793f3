"""Whether a uv.lock still says what its pyproject.toml does.

`uv lock --check` would want the project's Python and the lock's own indexes, and may run a build back end.
The lock records what it was made from, so that is compared instead.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from imgbuild.host.files import MALFORMED
from imgbuild.spec.projects.hosts import LATE_PATCH, MINORS
from imgbuild.spec.projects.needs import Needs, Table
from imgbuild.spec.projects.pyproject import Pyproject

_MACHINE_KEYS = ("sys_platform", "platform_system", "os_name", "platform_machine")
_MACHINES = (
    ("linux", "Linux", "posix", "x86_64"),
    ("linux", "Linux", "posix", "aarch64"),
    ("darwin", "Darwin", "posix", "arm64"),
    ("win32", "Windows", "nt", "AMD64"),
)
_FOLDERS = ("editable", "virtual", "directory")
_PLACES = ("git", "url", "path", *_FOLDERS)
_SERVER = re.compile(r"https?:|git\+")
_REFS = ("rev", "tag", "branch")


def why_stale(lock: Table, root: Pyproject) -> str:
    pythons, manifest = _pythons(lock.get("requires-python", "")), lock.get("manifest", {})
    folder, allowed = root.folder, SpecifierSet()
    members = root.members
    packages = {package["name"]: package for package in lock.get("package", [])}
    for name, project in members.items():
        if name not in packages:
            return f"it lacks {name}"
        allowed &= project.project.get("requires-python", "")
    if allowed and _pythons(str(allowed)).keys() != pythons.keys():
        return "requires-python has changed"

    comparison = _Comparison(tuple(pythons.values()), root)
    for name, package in packages.items():
        place = next((package["source"][key] for key in _FOLDERS if key in package.get("source", {})), None)
        if place is not None and (path := folder / place / "pyproject.toml").is_file():
            # uv bears some things that are no standard, and tells of a broken file itself.
            with suppress(*MALFORMED):
                project = members.get(name) or Pyproject(path, Needs([]))
                if changed := comparison.of_project(package, project, is_member=name in members):
                    return f"{changed} has changed in {Path(place, 'pyproject.toml')}"
    declared = {key: root.uv.get(f"{key[:-1]}-dependencies", []) for key in ("constraints", "overrides")}
    recorded = {key: manifest.get(key, []) for key in declared}
    if not root.project:
        declared, recorded = declared | _groups(root), recorded | manifest.get("dependency-groups", {})
    with suppress(*MALFORMED):
        if changed := comparison.of_lists(declared, recorded):
            return f"{changed} has changed in pyproject.toml"
    return ""


class _Fact(NamedTuple):
    """One thing that a list of requirements says, in a form that does not depend on its spelling."""

    name: str
    part: str
    """The list: "" for the dependencies, `[NAME]` for an extra, or a group's name."""
    host: int
    detail: object
    """An extra, or one bound of the version."""


class _Comparison(NamedTuple):
    pythons: tuple[str, ...]
    root: Pyproject

    def of_project(self, package: Table, project: Pyproject, *, is_member: bool) -> str:
        """Name what differs between a folder's project and the lock's record of it."""
        if not project.project or ("dependencies" in package and "metadata" not in package):
            return ""
        versions = {Version(it["version"]) for it in (project.project, package) if "version" in it}
        if len(versions) > 1:
            return "the version"
        metadata, declared = package.get("metadata", {}), _static_lists(project)
        recorded: dict[str, list[Table]] = {}
        for entry in metadata.get("requires-dist", []):
            for extra in set(re.findall(r"extra == '([\w.-]+)'", entry.get("marker", ""))) or {""}:
                recorded.setdefault(extra and f"[{extra}]", []).append(entry)
        is_known = "optional-dependencies" not in project.dynamic
        recorded = {part: it for part, it in recorded.items() if part in declared or (part and is_known)}
        if is_member:
            declared, recorded = declared | _groups(project), recorded | metadata.get("requires-dev", {})
        return self.of_lists(declared, recorded, project) or (
            self._moved(project, declared, recorded) if is_member else ""
        )

    def of_lists(
        self,
        declared: dict[str, list[str]],
        recorded: dict[str, list[Table]],
        project: Pyproject | None = None,
    ) -> str:
        # uv records no range for what has a place, and may add a group's own Python to its markers.
        entries = [entry for listed in recorded.values() for entry in listed]
        placed = {entry["name"] for entry in entries if entry.keys() & _PLACES}
        has_pythons = "dependency-groups" in (project or self.root).uv

        def facts(lists: Iterable[tuple[str, Iterable[str]]]) -> set[_Fact]:
            found = set()
            for part, lines in lists:
                for it in map(Requirement, lines):
                    name = canonicalize_name(it.name)
                    bounds = () if name in placed else it.specifier
                    details = [None, *map(canonicalize_name, it.extras), *bounds]
                    is_free = has_pythons and part and part[0] != "["
                    hosts = _hosts("" if is_free else str(it.marker or ""), part.strip("[]"), self.pythons)
                    # An override counts also where its marker is false.
                    hosts = [*hosts, -1] if part == "overrides" else hosts
                    found |= {_Fact(name, part, host, detail) for host in hosts for detail in details}
            return _flattened(found, project.name if project else "")

        differing = facts(declared.items()) ^ facts((part, map(_line, it)) for part, it in recorded.items())
        return min((fact.name for fact in differing), default="")

    def _moved(
        self, project: Pyproject, declared: dict[str, list[str]], recorded: dict[str, list[Table]]
    ) -> str:
        """Name a requirement whose repository, address, folder or index is another than the locked one."""
        named = [Requirement(line) for lines in declared.values() for line in lines]
        indexes = project.index_urls
        for entry in (entry for listed in recorded.values() for entry in listed):
            name, locked = entry["name"], _place(entry, self.root.folder)
            urls = [it.url for it in named if canonicalize_name(it.name) == name]
            own, owner = project.sources(name)
            has_path = any(it and not _SERVER.match(it) for it in urls)
            is_local = has_path or any("workspace" in it for it in own)
            if name == project.name or (is_local and locked[:1] == ("path",)):
                continue
            places = [_place(it | {"index": indexes.get(it.get("index", ""))}, owner.folder) for it in own]
            places += [_place(_as_source(url), project.folder) for url in urls if url]
            if None in urls and all(it.keys() & {"marker", "extra", "group"} for it in own):
                places.append(())
            if locked not in places:
                return f"the source of {name}"
        return ""


def _static_lists(project: Pyproject) -> dict[str, list[str]]:
    """Return the dependencies and the extras, as far as they are known without the build back end."""
    lists = {f"[{name}]": lines for name, lines in project.extras.items()}
    is_poetrys = "dependencies" not in project.project and "poetry" in project.tool
    return lists if project.dependencies is None or is_poetrys else lists | {"": project.dependencies}


def _groups(project: Pyproject) -> dict[str, list[str]]:
    def lines(name: str, seen: tuple[str, ...]) -> Iterator[str]:
        for entry in project.groups.get(name, []) if name not in seen else ():
            is_line = isinstance(entry, str)
            yield from [entry] if is_line else lines(canonicalize_name(entry["include-group"]), (*seen, name))

    return {name: list(lines(name, ())) for name in project.groups}


def _line(entry: Table) -> str:
    marker = f" ; {entry['marker']}" if "marker" in entry else ""
    return f"{entry['name']}[{','.join(entry.get('extras', []))}]{entry.get('specifier', '')}{marker}"


def _flattened(facts: set[_Fact], own_name: str) -> set[_Fact]:
    """Put an extra's requirements where the project names that extra of its own, as some back ends do."""
    links = [fact for fact in facts if fact.name == own_name and isinstance(fact.detail, str)]
    lists: dict[tuple[str, int], set[tuple[str, object]]] = {}
    for fact in facts:
        if fact.name != own_name:
            lists.setdefault((fact.part, fact.host), set()).add((fact.name, fact.detail))
    size = -1
    while size != (size := sum(map(len, lists.values()))):
        for link in links:
            lists.setdefault((link.part, link.host), set()).update(
                lists.get((f"[{link.detail}]", link.host), ())
            )
    return {_Fact(name, *key, detail) for key, listed in lists.items() for name, detail in listed}


@cache
def _hosts(marker: str, extra: str, pythons: tuple[str, ...]) -> list[int]:
    """Number the hosts on which a marker holds. uv spells markers anew, so only their meaning counts."""
    hosts = [
        dict(zip(_MACHINE_KEYS, machine, strict=True))
        | {"python_full_version": it, "python_version": it.rpartition(".")[0], "extra": extra}
        for machine in _MACHINES
        for it in pythons
    ]
    parsed = Marker(marker) if marker else None
    return [number for number, host in enumerate(hosts) if not parsed or parsed.evaluate(host)]


def _pythons(requires: str) -> dict[str, str]:
    """Return, for each minor version that a range admits, one of its releases."""
    admitted = SpecifierSet(requires)
    releases = ((minor, f"{minor}.{patch}") for minor in MINORS for patch in range(LATE_PATCH))
    return {minor: release for minor, release in releases if release in admitted}


def _as_source(url: str) -> Table:
    """Spell a requirement's address as an entry of tool.uv.sources."""
    parts = urlsplit(url)
    source = {key: it[0] for key, it in parse_qs(parts.fragment).items() if key == "subdirectory"}
    if not url.startswith("git+"):
        return source | {"url": url}
    path, _, ref = parts.path.partition("@")
    return source | {"git": parts._replace(path=path).geturl()} | ({"rev": unquote(ref)} if ref else {})


def _place(entry: Table, folder: Path) -> tuple[str, ...]:
    """Reduce a source, in the spelling of either file, to its kind and the words that say where it is."""
    kind = next((key for key in ("index", *_PLACES) if entry.get(key)), None)
    if kind is None:
        return ()
    address = entry[kind].removeprefix("git+")
    url = urlsplit(re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", address))
    if kind != "git" and url.scheme in ("", "file"):
        return ("path", (folder / unquote(url.path)).resolve().name)
    query = {key: values[0] for key, values in parse_qs(url.query.replace("+", "%2B")).items()} | entry
    refs = (query[key] for key in (*_REFS, "subdirectory") if key in query)
    return (kind, url.hostname or "", unquote(url.path).rstrip("/").removesuffix(".git"), *refs)
