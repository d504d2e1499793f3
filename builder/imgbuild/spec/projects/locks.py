"""uv.lock, which uv itself spells as requirements, and pylock.toml, which `packaging` reads."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from packaging import pylock
from packaging.utils import canonicalize_name

from imgbuild.host.process import run
from imgbuild.spec.model import Origin, Package, StaleLock, Support
from imgbuild.spec.packages import existing_file, parse_package
from imgbuild.spec.projects.hosts import pythons_in
from imgbuild.spec.projects.needs import Needs, Offer, Table, git_address, name_in, spelt, with_subdirectory
from imgbuild.spec.projects.pip_files import logical_lines, requirement_of
from imgbuild.spec.projects.pip_options import Install
from imgbuild.spec.projects.pyproject import Pyproject, read_uv_settings
from imgbuild.spec.projects.staleness import why_stale
from imgbuild.spec.text import Invalid, parse_toml

# The lines that list files are nine tenths of a lock. uv's export has their hashes.
_FILE_LINE = re.compile(r"(?m)^(    \{ url = .* \},|sdist = \{ url = .* \})$")
# The public index and its mirrors keep each file under its digest.
_PUBLIC_FILE = re.compile(r"/packages/\w\w/\w\w/[0-9a-f]{60}/")


def project_beside(path: Path, needs: Needs) -> Pyproject:
    return Pyproject(existing_file("pyproject.toml", path.parent), needs)


def entry_lines(text: str) -> dict[str, int]:
    """Find the line of each package's first entry in a lock."""
    lines: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if named := re.fullmatch(r'name = "(.*)"', line):
            lines.setdefault(canonicalize_name(named[1]), number)
    return lines


class UvLock:
    def __init__(self, path: Path, needs: Needs) -> None:
        self.path, self.needs, self.text = path, needs, needs.read(path)
        self.project = project_beside(path, needs)
        self.document = parse_toml(_FILE_LINE.sub("", self.text))
        entries = self.document.get("package", [])
        # Only the lock knows the extras that a build back end computes.
        own: Table = next((it for it in entries if it["name"] == self.project.name), {})
        self.offer = self.project.offer._replace(
            pythons=pythons_in(self.document.get("requires-python", "")),
            extras=tuple(dict.fromkeys([*self.project.extras, *own.get("optional-dependencies", {})])),
        )
        self._required = {it["name"] for it in own.get("dependencies", [])}

    def read(self, chosen: Collection[str]) -> None:
        path, needs, project = self.path, self.needs, self.project
        self.offer.check(chosen, project.path)
        if reason := why_stale(self.document, project):
            needs.stale_lock = StaleLock(Origin(path, 1), reason, "uv lock")
            return
        environments = tuple(self.document.get("supported-markers", ()))
        needs.supports.append(
            Support(needs.origin(path, "^requires-python"), self.offer.pythons, environments, True)
        )
        direct, lines = _names(project, chosen) | self._required, entry_lines(self.text)
        indexes = self._indexes()
        for _, line in logical_lines(self._exported(chosen)):
            text, *hashes = re.split(r"\s+--hash=", line.removeprefix("-e "))
            with needs.noting(Origin(path, 1)):
                package = requirement_of(Install([text], hashes=hashes), Origin(path, 1))
                origin = Origin(path, lines.get(package.name, 1))
                is_direct = package.name in direct or package.address is not None
                needs.packages.append(replace(package, origin=origin, is_direct=is_direct))
                if index := next((indexes[it] for it in package.hashes if it in indexes), None):
                    needs.locked_at(package, index)
        read_uv_settings(project, chosen, is_locked=True)

    def _indexes(self) -> dict[str, str]:
        """Map each file's hash to its index, which the export leaves out. Two may have one release."""
        entries = zip(self.document.get("package", []), self.text.split("[[package]]")[1:], strict=False)
        return {
            digest: entry["source"]["registry"]
            for entry, text in entries
            if "registry" in entry.get("source", {})
            for digest in re.findall(r'"sha256:(\w+)"', text)
        }

    def _exported(self, chosen: Collection[str]) -> str:
        """Have uv spell the lock. It reads the project's files, and runs nothing."""
        from uv import find_uv_bin

        # With no configuration, a `required-version` does not count.
        command = [find_uv_bin(), "export", "--frozen", "--offline", "--no-config", "--no-cache"]
        command += ["--no-python-downloads", "--no-emit-project", "--no-default-groups"]
        command += ["--no-header", "--no-annotate", "--color=never"]
        command += [f"--extra={name}" for name in chosen if name in self.offer.extras]
        command += [f"--group={name}" for name in chosen if name in self.offer.groups]
        env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", "")])
        done = run(command, cwd=self.path.parent, env=env)
        if done.status:
            reason = " ".join(done.stderr.partition("error: ")[2].split())[:300]
            remedy = "Run `uv lock` there, or name pyproject.toml instead."
            raise Invalid(f"uv cannot read uv.lock: {reason}", remedy)
        return done.stdout


class Pylock:
    def __init__(self, path: Path, needs: Needs) -> None:
        self.path, self.needs, self.text = path, needs, needs.read(path)
        document = parse_toml(self.text)
        if not str(document.get("lock-version", "")).startswith("1."):
            raise Invalid(f"{path.name} is not a lock of version 1", "Write it again, or upgrade imgbuild.")
        try:
            self.lock = lock = pylock.Pylock.from_dict(document)
        except pylock.PylockValidationError as error:
            raise Invalid(f"{path.name} is not a valid lock: {error}", "Write it again.") from None
        pythons = pythons_in(str(lock.requires_python or ""))
        groups = map(canonicalize_name, [*(lock.dependency_groups or ()), *(lock.default_groups or ())])
        self.offer = Offer(pythons, tuple(lock.extras or ()), tuple(dict.fromkeys(groups)))

    def read(self, chosen: Collection[str]) -> None:
        path, needs, lock = self.path, self.needs, self.lock
        project = project_beside(path, needs) if path.with_name("pyproject.toml").is_file() else None
        # In a lock that was exported for some extras, their names only choose among the project's sources.
        known = (*project.extras, *project.groups) if project else ()
        self.offer.check([name for name in chosen if name not in known], path)
        environments = tuple(map(str, lock.environments or ()))
        origin = needs.origin(path, "^requires-python", "^environments")
        needs.supports.append(Support(origin, self.offer.pythons, environments, is_lock=True))

        direct, lines = _names(project, chosen) if project else set(), entry_lines(self.text)
        groups = {*chosen, *map(canonicalize_name, lock.default_groups or ())}
        for entry in lock.packages:
            with needs.noting(origin := Origin(path, lines.get(entry.name, 1))):
                package = parse_package(spelt(entry.name, (), _pin(entry), _marker(entry, groups)), origin)
                files = (*(entry.wheels or ()), entry.sdist, entry.archive)
                hashes = tuple(it.hashes["sha256"] for it in files if it and "sha256" in it.hashes)
                package = replace(package, hashes=hashes, is_direct=not direct or entry.name in direct)
                needs.packages.append(package)
                self._locate(entry, package)
        if project:
            read_uv_settings(project, chosen, is_locked=True)

    def _locate(self, entry: pylock.Package, package: Package) -> None:
        if entry.index and entry.version and entry.version.local:
            self.needs.add_index(entry.index, "login", self.path.parent)
            self.needs.indexes.setdefault(entry.name, self.needs.more_indexes[-1].url)
        if entry.index:
            self.needs.locked_at(package, entry.index)
            return
        for file in _linux_files(entry):
            if file.path:
                self.needs.add_index(os.path.dirname(file.path) or ".", "links", self.path.parent)
            elif file.url and "sha256" in file.hashes and not _PUBLIC_FILE.search(file.url):
                self.needs.locked_at(replace(package, hashes=(file.hashes["sha256"],)), file.url)


def _linux_files(entry: pylock.Package) -> Iterator[pylock.PackageWheel | pylock.PackageSdist]:
    yield from (it for it in entry.wheels or () if re.search(r"linux|-any\.whl", it.filename))
    yield from filter(None, [entry.sdist])


def _marker(entry: pylock.Package, groups: Collection[str]) -> str:
    """Settle the tests of extras and groups, and keep those of the machine."""

    def settled(test: re.Match[str]) -> str:
        holds = (canonicalize_name(test[1]) in groups) != bool(test[2])
        return "os_name == 'posix'" if holds else "os_name != 'posix'"

    return re.sub(r'"([\w.-]+)" (not )?in (extras|dependency_groups)', settled, str(entry.marker or ""))


def _pin(entry: pylock.Package) -> str:
    if vcs := entry.vcs:
        if vcs.type != "git":
            raise Invalid(f"{entry.name} is in a repository of {vcs.type}", "Only git's can be fetched.")
        return f"@ {git_address(vcs.url or str(vcs.path), vcs.commit_id, vcs.subdirectory)}"
    if folder := entry.directory:
        return f"@ {os.path.join(folder.path, folder.subdirectory or '')}"
    if archive := entry.archive:
        return f"@ {with_subdirectory(str(archive.url or archive.path), archive.subdirectory)}"
    return f"=={entry.version}" if entry.version else ""


def _names(project: Pyproject, chosen: Collection[str]) -> set[str]:
    return set(map(name_in, project.lines(chosen)))
