"""Chooses which of a project's files describe its image, and reads them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from imgbuild.errors import BadInput
from imgbuild.host.files import MALFORMED
from imgbuild.host.progress import printable
from imgbuild.project.dockerfiles import find_dockerfile, read_cog, read_dockerfile
from imgbuild.project.environments import find_environment, read_conda
from imgbuild.project.findings import Findings, from_images
from imgbuild.project.python import (
    Packaging,
    add_code,
    dormant_since,
    fitting_pythons,
    read_packaging,
    stated_python,
    title,
)
from imgbuild.spec.credentials import Place, has_credential, masked
from imgbuild.spec.text import Invalid, shown

LOCKS = ("uv.lock", "pylock.toml", "poetry.lock", "Pipfile.lock")
# The most exact comes first.
_LISTS = (*LOCKS, "requirements.txt", "requirements/base.txt", "requirements/prod.txt", "Pipfile")
_OTHER_LISTS = ("*requirements*.txt", "requirements/*.txt", "*/requirements.txt")
_NOT_FOR_RUNNING = re.compile(r"(?i)(^|[^a-z])(dev|docs?|test|lint|ci\b|build|example|cpu|rocm|mac|win)")
_PACKAGING = ("pyproject.toml", "setup.cfg", "setup.py")


@dataclass(frozen=True)
class Project:
    found: Findings
    packaging: Packaging
    pythons: list[str]
    """Those that it allows, the best first."""
    states_python: bool
    is_listed_twice: bool
    """Whether init has it installed, though another file lists its packages."""
    dormant_since: date | None
    unread: list[str]
    """Other files that could have been chosen."""


def read_project(folder: Path, files: Sequence[str] = ()) -> Project:
    """Read those files, or else the ones that say most about the project."""
    found = Findings(folder)
    try:
        packaging = read_packaging(found)
        found.read.clear()
        for entry in files:
            _read(found, _within(folder, entry))
        # A file for an image says more than a list of packages, unless it installs what cannot be seen.
        if not files and (name := find_dockerfile(folder) or _cog(folder)):
            _read(found, name)
        is_partial = not found.read or (found.installs_unseen and not _has_own_list(found))
        if not files and is_partial and (name := find_environment(folder)):
            found = Findings(folder)
            _read(found, name)
        from_dockerfile = any(map(_is_dockerfile, found.read))
        is_complete = from_dockerfile and not found.installs_unseen
        if not (is_complete or _has_own_list(found)) and (own := _own_list(folder, packaging)):
            _read(found, own)
        if not (found.keys.keys() & {"requirements", "packages", "conda"} or "cuda" in found.hints):
            raise BadInput(
                f"{folder} has no file that says what the project needs",
                f"init reads a Dockerfile, cog.yaml, environment.yml, {', '.join((*_LISTS, *_PACKAGING))}. "
                "Name another with --file.",
            )
        day = dormant_since(found)
        wanted = stated_python(found)
        pythons, was_installed = fitting_pythons(found, packaging, wanted, day), found.installs_itself
        add_code(found, packaging, copies=not from_dockerfile, installs=not is_complete)
    except Invalid as fault:
        raise BadInput(masked(fault.cause), fault.remedy, origin=next(reversed(found.read), None)) from None
    except MALFORMED:
        # The error's own text may quote a password.
        message = f"{found.read[-1] if found.read else folder} has an entry that init cannot read"
        raise BadInput(message, "Check the file with the tool that it belongs to.") from None

    description = printable(" ".join((packaging.description or title(found)).split()))
    is_usable = description and not has_credential(description, Place.LOGINS)
    found.keys["description"] = description if is_usable else packaging.name or folder.name
    others = (_cog(folder), find_dockerfile(folder), find_environment(folder), _own_list(folder, packaging))
    unread = [it for it in others if it and it not in found.read and not _is_listed(found, it)]
    return Project(
        found, packaging, pythons, bool(wanted), found.installs_itself != was_installed, day, unread
    )


def _read(found: Findings, entry: str) -> None:
    name = entry.partition("[")[0]
    if _is_dockerfile(name):
        read_dockerfile(found, name)
    elif Path(name).name == "cog.yaml":
        read_cog(found, name)
    elif name.endswith((".yml", ".yaml")):
        read_conda(found, name)
    else:
        found.read.append(name)
        if _needs_a_build(found.folder / name):
            found.add("packages", from_images(os.path.dirname(name)) + entry.removeprefix(name))
        else:
            found.add("requirements", from_images(entry))


def _needs_a_build(file: Path) -> bool:
    """Tell whether a file is a project's packaging, and does not itself list the dependencies."""
    if file.name not in _PACKAGING:
        return False
    return file.name == "setup.py" or file.name != read_packaging(Findings(file.parent)).lists_in


def _is_dockerfile(name: str) -> bool:
    return bool(re.search(r"(?i)(docker|container)file", Path(name).name))


def _cog(folder: Path) -> str | None:
    return "cog.yaml" if (folder / "cog.yaml").is_file() else None


def _has_own_list(found: Findings) -> bool:
    """Tell whether one of the project's lists of packages is in use."""
    in_yaml = any(name.endswith((".yml", ".yaml")) for name in found.read) and "packages" in found.keys
    has_file = any(not it.startswith("-") for it in found.keys.get("requirements", ()))
    return has_file or found.installs_itself or in_yaml


def _is_listed(found: Findings, name: str) -> bool:
    listed = (it.partition("[")[0] for it in found.keys.get("requirements", ()))
    return from_images(name) in listed or (name in _PACKAGING and found.installs_itself)


def _own_list(folder: Path, packaging: Packaging) -> str | None:
    others = (str(it.relative_to(folder)) for each in _OTHER_LISTS for it in sorted(folder.glob(each)))
    names = (*_LISTS, packaging.lists_in, *(it for it in others if not _NOT_FOR_RUNNING.search(it)))
    return next((name for name in names if (folder / name).is_file()), None)


def _within(folder: Path, entry: str) -> str:
    """Spell the argument of --file from the project's folder."""
    name, bracket, extras = entry.partition("[")
    path = Path(os.path.abspath(folder / name))
    if not path.is_file():
        raise BadInput(f"there is no file {shown(name)}", f"Paths start from {folder}.")
    if not path.is_relative_to(folder):
        raise BadInput(f"{shown(name)} is outside {folder}", "Run init in the project's top folder.")
    return path.relative_to(folder).as_posix() + bracket + extras
