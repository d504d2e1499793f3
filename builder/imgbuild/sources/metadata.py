"""A source's name, version and requirements, from each place that may state them."""

from collections.abc import Mapping
from email.parser import HeaderParser
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel


class Metadata(BaseModel):
    name: str
    version: str
    requires: list[str] = []
    """As Requires-Dist has them."""
    extras: list[str] = []
    python: str = ""


def core_metadata(text: str, requires_txt: str | None = None) -> Metadata:
    """Read METADATA, or PKG-INFO with the requires.txt of its egg-info."""
    found = _Texts({"METADATA": text, "requires.txt": requires_txt})
    fields = HeaderParser().parsestr(text)
    return Metadata(
        name=canonicalize_name(fields.get("Name", "").strip()),
        version=fields.get("Version", "").strip(),
        requires=[" ".join(line.split()) for line in found.requires or []],
        extras=fields.get_all("Provides-Extra", []),
        python=fields.get("Requires-Python", ""),
    )


def is_binding(pkg_info: str) -> bool:
    """Tell whether every wheel must have these requirements, by PEP 643."""
    fields = HeaderParser().parsestr(pkg_info)
    dynamic = {field.lower() for field in fields.get_all("Dynamic", [])}
    return fields.get("Metadata-Version", "") >= "2.2" and "requires-dist" not in dynamic


def project_metadata(project: Mapping[str, Any], published_version: str) -> Metadata | None:
    """Read pyproject.toml's [project], unless it leaves the requirements or the version to the back end."""
    version = project.get("version") or published_version
    if not version or {"dependencies", "optional-dependencies"} & set(project.get("dynamic", [])):
        return None
    extras = project.get("optional-dependencies", {})
    optional = [_under(extra, line) for extra, lines in extras.items() for line in lines]
    return Metadata(
        name=canonicalize_name(project["name"]),
        version=version,
        requires=[*project.get("dependencies", []), *optional],
        extras=list(extras),
        python=project.get("requires-python", ""),
    )


def _under(extra: str, line: str) -> str:
    requirement = Requirement(line)
    marker, requirement.marker = requirement.marker, None
    return f"{requirement} ; {f'({marker}) and ' if marker else ''}extra == '{extra}'"


class _Texts(Distribution):
    def __init__(self, texts: Mapping[str, str | None]) -> None:
        self._texts = texts

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: object) -> Path:
        raise FileNotFoundError(path)
