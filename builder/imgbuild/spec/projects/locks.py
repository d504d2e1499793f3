"""Other tools' locks: uv.lock, pylock.toml and poetry.lock. Their versions and hashes are kept."""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from imgbuild.spec.model import Origin, Package, StaleLock
from imgbuild.spec.packages import existing_file, parse_package
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.projects.pip_files import logical_lines, requirement_line
from imgbuild.spec.projects.pyproject import Pyproject, Table
from imgbuild.spec.projects.staleness import why_poetrys_is_stale, why_uvs_is_stale
from imgbuild.spec.text import Invalid, line_at, parse_toml


def read_uv_lock(path: Path, needs: Needs, chosen: Collection[str]) -> None:
    text, project = needs.read(path), _project_beside(path, needs)
    direct = _names(project, chosen)
    if reason := why_uvs_is_stale(parse_toml(text), project):
        needs.stale_lock = StaleLock(Origin(path, 1), reason, "uv lock")
        return
    for _, line in logical_lines(_exported(project, chosen)):
        with needs.noting(Origin(path, 1)):
            package = requirement_line(re.sub(r"^-e ", "", line), Origin(path, 1))
            is_direct = package.name in direct or package.address is not None
            needs.packages.append(
                replace(package, origin=_origin(path, text, package.name), is_direct=is_direct)
            )
    project.read_settings(chosen)


def read_pylock(path: Path, needs: Needs, chosen: Collection[str]) -> None:
    text = needs.read(path)
    document = parse_toml(text)
    if not str(document.get("lock-version", "")).startswith("1."):
        raise Invalid(f"{path.name} is not a lock of version 1", "Write it again, or upgrade imgbuild.")
    beside = path.with_name("pyproject.toml")
    project = Pyproject(beside, needs) if beside.is_file() else None
    direct = _names(project, ()) if project else set()
    groups = {*chosen, *document.get("default-groups", [])}
    for entry in document.get("packages", []):
        name = canonicalize_name(entry["name"])
        with needs.noting(origin := _origin(path, text, name)):
            marker = re.sub(
                r"""["']([\w.-]+)["'] (not )?in (extras|dependency_groups)""",
                lambda it: f"os_name {'==' if (it[1] in groups) != bool(it[2]) else '!='} 'posix'",
                entry.get("marker", ""),
            )
            package = parse_package(name + _pin(entry) + (f" ; {marker}" if marker else ""), origin)
            files = [*entry.get("wheels", []), *(entry[key] for key in ("sdist", "archive") if key in entry)]
            hashes = tuple(it["hashes"]["sha256"] for it in files if "sha256" in it.get("hashes", {}))
            needs.packages.append(replace(package, hashes=hashes, is_direct=not direct or name in direct))
            # Only a build with a local version cannot be on the default index, or on a mirror of it.
            if "+" in entry.get("version", "") and "index" in entry:
                needs.route(name, entry["index"], path.parent)
    if project:
        project.read_settings(chosen)


def read_poetry_lock(path: Path, needs: Needs, chosen: Collection[str]) -> None:
    """Read the project beside it, and hold each package that the lock has one release of."""
    text = needs.read(path)
    document = parse_toml(text)
    if "metadata" not in document:
        raise Invalid(f"{path.name} is empty or cut short", "Run `poetry lock` there.")
    entries = document.get("package", [])
    project, was_read = _project_beside(path, needs), len(needs.packages)
    project.read(chosen)
    # Poetry leaves out what its markers never ask for.
    direct = [it.name for it in needs.packages[was_read:] if ";" not in it.requirement]
    if reason := why_poetrys_is_stale(document, text, project, direct):
        needs.stale_lock = StaleLock(Origin(path, 1), reason, "poetry lock")
    # Poetry 1 kept PyPI beside a primary source.
    needs.is_closed &= all("source" in entry for entry in entries)
    counts = Counter(canonicalize_name(entry["name"]) for entry in entries)
    for entry in entries:
        name = canonicalize_name(entry["name"])
        if counts[name] == 1 and entry.get("source", {}).get("type", "legacy") == "legacy":
            hashes = tuple(it["hash"].removeprefix("sha256:") for it in entry.get("files", []))
            pin = Package(name, f"{name}=={entry['version']}", _origin(path, text, name), hashes=hashes)
            needs.constraints.append(pin)


def _pin(entry: Table) -> str:
    for key in ("vcs", "directory", "archive"):
        if place := entry.get(key):
            where = place.get("url") or place["path"]
            where = f"git+{where}@{place['commit-id']}" if key == "vcs" else where
            return f" @ {where}" + (
                f"#subdirectory={place['subdirectory']}" if "subdirectory" in place else ""
            )
    return f"=={entry['version']}"


def _project_beside(path: Path, needs: Needs) -> Pyproject:
    return Pyproject(existing_file("pyproject.toml", path.parent), needs)


def _names(project: Pyproject, chosen: Collection[str]) -> set[str]:
    return {canonicalize_name(re.split(r"[^\w.-]", line.strip())[0]) for line in project.lines(chosen)}


def _origin(path: Path, text: str, name: str) -> Origin:
    found = re.search(rf'(?mi)^name = "{name.replace("-", "[-_.]")}"', text)
    return Origin(path, line_at(text, found.start()) if found else 1)


def _exported(project: Pyproject, chosen: Collection[str]) -> str:
    """Have uv spell its lock as requirements. It reads the two files, and runs nothing."""
    from uv import find_uv_bin

    command = [find_uv_bin(), "export", "--frozen", "--offline", "--no-cache", "--no-python-downloads"]
    command += ["--no-emit-project", "--no-default-groups", "--no-header", "--no-annotate", "--color=never"]
    command += [f"--extra={name}" for name in chosen if name in project.extras]
    command += [f"--group={name}" for name in chosen if name in project.groups]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", "")])
    done = subprocess.run(
        command, cwd=project.path.parent, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        reason = " ".join(done.stderr.partition("error: ")[2].split())[:300]
        raise Invalid(
            f"uv cannot read uv.lock: {reason}", "Run `uv lock` there, or name pyproject.toml instead."
        )
    return done.stdout
