"""Pipfile and Pipfile.lock. tests/spec/test_pipenv.py compares what is read with `pipenv requirements`."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Package, StaleLock, Support
from imgbuild.spec.packages import parse_package
from imgbuild.spec.projects.hosts import HOSTS, MINORS, both
from imgbuild.spec.projects.needs import Needs, Offer, Table, git_address, name_pattern, sha256_hashes, spelt
from imgbuild.spec.projects.pip_files import with_variables
from imgbuild.spec.projects.pip_options import ALL
from imgbuild.spec.projects.pyproject import by_name
from imgbuild.spec.text import Invalid, InvalidAt, parse_toml, shown

_NO_PACKAGES = ("source", "requires", "scripts", "pipenv", "pipfile", "_meta")
_CATEGORIES = {"packages": "", "default": "", "dev-packages": "dev", "develop": "dev"}
_MARKERS = tuple(HOSTS[0].markers())
_PLACE_KEYS = ("git", "ref", "subdirectory", "path", "file", "editable")
_KEYS = ("version", "extras", "markers", "index", "hashes", *_PLACE_KEYS, *_MARKERS)


class Pipfile:
    """Either file. They differ in their syntax, and in the names of their tables."""

    def __init__(self, path: Path, needs: Needs) -> None:
        self.path, self.needs, self.is_lock = path, needs, path.suffix == ".lock"
        text = needs.read(path)
        document = _parse_json(text) if self.is_lock else parse_toml(text)
        self.settings: Table = document["_meta"] if self.is_lock else document
        self.sources: list[Table] = self.settings.get("sources" if self.is_lock else "source", [])
        self.categories = {
            _CATEGORIES.get(name, canonicalize_name(name)): table
            for name, table in document.items()
            if name not in _NO_PACKAGES
        }
        requires = self.settings.get("requires", {})
        python = re.match(
            r"\d\.\d+", requires.get("python_version") or requires.get("python_full_version", "")
        )
        pythons = tuple(it for it in MINORS if not python or it == python[0])
        self.offer = Offer(pythons, groups=tuple(filter(None, self.categories)))

    def read(self, chosen: Collection[str]) -> None:
        path, needs = self.path, self.needs
        self.offer.check(chosen, path)
        # Pipenv itself only warns of another Python.
        needs.supports.append(
            Support(needs.origin(path, 'python(_full)?_version"? *[=:]'), self.offer.pythons)
        )
        packages = list(self._packages(chosen, needs))
        if self.is_lock and (beside := path.with_suffix("")).is_file():
            asked = list(Pipfile(beside, needs)._packages(chosen, Needs([])))
            names = {it.name for it in asked}
            packages = [replace(it, is_direct=it.name in names) for it in packages]
            if reason := _why_stale(asked, packages):
                needs.stale_lock = StaleLock(Origin(path, 1), reason, "pipenv lock")
        needs.packages += packages
        self._read_indexes(chosen)
        for key, value in self.settings.get("pipenv", {}).items():
            if key != "allow_prereleases":
                needs.leave_out(needs.origin(path, f"^{re.escape(key)}"), f"{key}, since only Pipenv has it")
            elif value:
                needs.pre.add(ALL)

    def _entries(self, chosen: Collection[str]) -> Iterator[tuple[str, Table]]:
        for category in ("", *chosen):
            for name, value in by_name(self.categories.get(category, {})).items():
                yield name, {"version": value} if isinstance(value, str) else value

    def _packages(self, chosen: Collection[str], needs: Needs) -> Iterator[Package]:
        for name, entry in self._entries(chosen):
            origin = self.needs.origin(self.path, rf'^ *"?{name_pattern(name)}"? *[=:]')
            with needs.noting(origin):
                markers = [entry.get("markers"), *(f"{key} {entry[key]}" for key in _MARKERS if key in entry)]
                text = spelt(name, entry.get("extras", ()), _wanted(name, entry), both(*markers))
                if "path" in entry and re.fullmatch(r"[0-9a-f]{7}", name):
                    text = text.partition("@ ")[2]  # Pipenv makes up a name for a path, from its hash.
                yield replace(parse_package(text, origin), hashes=sha256_hashes(entry.get("hashes", ())))
            for key in sorted(entry.keys() - set(_KEYS)):
                needs.leave_out(origin, f"{key} for {name}, since imgbuild has nothing like it")

    def _read_indexes(self, chosen: Collection[str]) -> None:
        """A package comes from the first source, unless it names another."""
        if not self.sources:
            return
        urls: dict[str, str] = {it.get("name", ""): it["url"] for it in self.sources}
        self.needs.add_index(_expanded(self.sources[0]["url"]), "first", self.path.parent)
        self.needs.is_closed = True
        for name, entry in self._entries(chosen):
            if (index := entry.get("index", "")) in ("", self.sources[0].get("name")):
                continue
            if index not in urls and "://" not in index:
                raise Invalid(
                    f"no source is named {shown(index)}, as {name} asks", "Declare it in the Pipfile."
                )
            self.needs.route(name, [(HOSTS, _expanded(str(urls.get(index, index))))], self.path.parent)


def _wanted(name: str, entry: Table) -> str:
    if other := entry.keys() & {"hg", "svn", "bzr"}:
        raise Invalid(f"{name} is in a repository of {min(other)}", "Only git's can be fetched.")
    if "git" in entry:
        repository = entry["git"].partition("#")[0]
        if entry.get("ref"):
            repository = re.sub(r"(://[^/]*/[^@]*)@.*", r"\1", repository)
        return f"@ {git_address(repository, entry.get('ref'), entry.get('subdirectory'))}"
    if place := entry.get("file") or entry.get("path"):
        return f"@ {place}"
    version = str(entry.get("version", "*")).strip()
    return "" if version == "*" else f"=={version}" if version[:1].isdigit() else version


def _why_stale(asked: list[Package], locked: list[Package]) -> str:
    """Compare by meaning. Pipenv's releases compute the Pipfile's hash in different ways."""
    pins = {it.name: Requirement(it.requirement).specifier for it in locked}
    for package in (it for it in asked if not it.address):
        wanted = Requirement(package.requirement)
        may_be_absent = wanted.marker or package.name in ("pip", "setuptools", "wheel")
        if package.name not in pins and not may_be_absent:
            return f"it lacks {package.name}"
        versions = [it.version for it in pins.get(package.name, ())]
        if not all(wanted.specifier.contains(it, prereleases=True) for it in versions):
            return f"{package.name} has changed in Pipfile"
    return ""


def _expanded(url: str) -> str:
    return with_variables(re.sub(r"\$([A-Z_][A-Z0-9_]*)", r"${\1}", url))


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidAt(error.lineno, f"this is not JSON: {error.msg}", "Run `pipenv lock` there.") from None
