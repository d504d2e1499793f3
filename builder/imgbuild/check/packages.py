"""The installed packages and their files, from pip's and conda's own records."""

from __future__ import annotations

import csv
import json
import os
import re
import sys
from contextlib import suppress
from typing import Iterator, NamedTuple

from imgbuild.check.conventions import is_developers_extra, normalise
from imgbuild.check.loader import files_in, is_shared_object

CONDA_PREFIX = "/opt/conda-env"
"""Where an image of imgbuild's has the packages of its spec's `conda`."""


class Recorded(NamedTuple):
    digest: str = ""
    """As RECORD spells it: sha256=..."""
    size: int | None = None


class InstalledPackage:
    def __init__(self, name: str, version: str, *, conda: bool = False) -> None:
        self.name = normalise(name)
        self.version = version
        self.conda = conda
        self.requires: list[str] = []
        self.files: dict[str, Recorded] = {}
        self.top_level: list[str] = []
        """Its modules as setuptools lists them, for an installation that has no RECORD of them."""
        self.requested = False
        """Whether someone installed it by name."""

    def needs(self, *, extras: bool = False) -> set[str]:
        """Name the packages that it declares, on any platform. `extras` adds those of its users' extras."""
        found = set()
        for requirement in self.requires:
            extra = re.search(r"extra *== *['\"]([^'\"]*)", requirement)
            if not extra or (extras and not is_developers_extra(extra[1])):
                found.add(normalise(re.split(r"[^\w.-]", requirement)[0]))
        return found

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def installed_packages() -> list[InstalledPackage]:
    """List the packages that this interpreter imports: of two with one name, the first on sys.path."""
    found: dict[str, InstalledPackage] = {}
    for folder in dict.fromkeys(os.path.realpath(entry) for entry in sys.path if entry):
        for info in files_in(folder):
            if info.endswith((".dist-info", ".egg-info")):
                package = _read_python_package(info)
                if package:
                    found.setdefault(package.name, package)
    for package in conda_packages(os.path.realpath(sys.prefix)):
        found.setdefault(package.name, package)
    return list(found.values())


def _lines(path: str) -> list[str]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return []
    with open(path, encoding="utf-8", errors="surrogateescape") as stream:
        return stream.read().replace("\0", "").split("\n")


def _read_python_package(info: str) -> InstalledPackage | None:
    fields: dict[str, list[str]] = {}
    for line in _lines(f"{info}/METADATA") or _lines(f"{info}/PKG-INFO") or _lines(info):
        if not line:
            break
        key, _, value = line.partition(":")
        fields.setdefault(key, []).append(value.strip())
    if "Name" not in fields or "Version" not in fields:
        return None
    package = InstalledPackage(
        fields["Name"][0], fields["Version"][0], conda="conda" in _lines(f"{info}/INSTALLER")
    )
    package.requires = fields.get("Requires-Dist", [])
    package.top_level = list(filter(None, _lines(f"{info}/top_level.txt")))
    package.requested = os.path.exists(f"{info}/REQUESTED")
    folder = os.path.dirname(info)
    with suppress(csv.Error, ValueError):
        for row in csv.reader(_lines(f"{info}/RECORD")):
            if len(row) == 3 and not row[0].endswith(".pyc"):
                path = os.path.normpath(os.path.join(folder, row[0]))
                package.files[path] = Recorded(row[1], int(row[2]) if row[2].isdecimal() else None)
    return package


def conda_packages(prefix: str, *, every_file: bool = False) -> Iterator[InstalledPackage]:
    for path in files_in(f"{prefix}/conda-meta"):
        try:
            record = json.loads("".join(_lines(path)))
            package = InstalledPackage(record["name"], record["version"], conda=True)
            package.files = {
                f"{prefix}/{file}": Recorded()
                for file in record["files"]
                if every_file or is_shared_object(file)
            }
        except (ValueError, KeyError, TypeError):
            continue  # The folder also holds conda's history and pins.
        yield package
