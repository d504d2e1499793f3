"""Turns what a Dockerfile copied into the entries of `copy`, with no file more."""

import os
import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from imgbuild.project.docker.shell import joined
from imgbuild.project.docker.stage import Placed, is_within
from imgbuild.project.findings import Findings, from_images
from imgbuild.spec.credentials import holds_credentials
from imgbuild.spec.walking import IGNORE_FILE, Entry, ProjectPath, Rules, ignored_by, project_path, walk


@dataclass(frozen=True)
class _Copy:
    source: Path
    target: str
    where: str

    def at(self, path: str) -> Path | None:
        """Return the project's file that this puts at a path."""
        own = self.source / posixpath.relpath(path, self.target)
        return own if is_within(path, self.target) and own.exists() else None


def ignore_rules(found: Findings, dockerfile: str, context: Path) -> list[Rules]:
    """Read the file that Docker would: the Dockerfile's own, or else the context's."""
    for path in (found.folder / f"{dockerfile}{IGNORE_FILE}", context / IGNORE_FILE):
        if path.is_file():
            rules = Rules(path)
            rules.path = context / path.name
            if path != found.folder / IGNORE_FILE:
                found.read.append(name := path.relative_to(found.folder).as_posix())
                found.left.append(f"{name} for files made later, since a build reads only {IGNORE_FILE}")
            return [rules]
    return []


def add_copies(found: Findings, placed: list[Placed], rules: list[Rules]) -> list[str]:
    """Fill `copy`. It has one target for each source, so this returns the steps that make the others."""
    copies = [copy for it in placed for copy in _allowed(found, it, rules)]
    for copy in list(copies):
        if _is_redundant(copy, copies):
            copies.remove(copy)
    first: dict[Path, str] = {}
    steps = []
    for copy in copies:
        if first.setdefault(copy.source, copy.target) == copy.target:
            found.set("copy", from_images(copy.source.relative_to(found.folder).as_posix()), copy.target)
        else:
            folder, source = posixpath.dirname(copy.target), first[copy.source]
            steps.append(f"mkdir -p {shlex.quote(folder)} && cp -aT {shlex.join([source, copy.target])}")
    return steps


def _is_redundant(copy: _Copy, copies: list[_Copy]) -> bool:
    """Tell whether the image is the same without a copy, as when it was only there for Docker's cache."""
    others = [it for it in reversed(copies) if it is not copy and it.at(copy.target)]
    if others and others[0].at(copy.target) == copy.source:
        return True
    later = copies[next(at for at, it in enumerate(copies) if it is copy) + 1 :]
    return copy.source.is_file() and any(it.at(copy.target) for it in later)


def _allowed(found: Findings, placed: Placed, rules: list[Rules]) -> Iterator[_Copy]:
    """Yield a copy, or its parts if Docker leaves something out of it that imgbuild would not."""
    assert isinstance(placed.source, Path)
    source, theirs = placed.source, ProjectPath(placed.source)
    name, ours = source.relative_to(found.folder).as_posix(), project_path(source, found.folder / "images")
    theirs.rules = rules

    def leave(why: str) -> None:
        found.left.append(f"{placed.where}: COPY of {name}, which {why}")

    def is_excluded(name: str, entry: Entry) -> bool:
        return any(fnmatchcase(name, it.strip("/")) or fnmatchcase(f"/{name}", it) for it in placed.excludes)

    if not source.resolve().is_relative_to(found.folder.resolve()):
        leave("leads outside the project")
    elif source.is_dir():
        has_same_rules = [it.path for it in rules] == [it.path for it in ours.rules] and not placed.excludes
        if has_same_rules and not ignored_by(ours, source):
            yield _Copy(source, placed.target, placed.where)
            return
        wanted = {it for it, _ in walk(theirs, judge=False, skips=is_excluded)}
        given = {it for it, _ in walk(ours, judge=False)}
        if lacking := sorted(wanted - given):
            leave(f"lacks {lacking[0]}{' and more' if lacking[1:] else ''} here, as {IGNORE_FILE} says")
        extra = {it for it in given - wanted if "__pycache__" not in it}
        for part in _parts(source, ".", wanted & given, extra) if wanted & given else ():
            yield from _unless_secret(found, _Copy(source / part, joined(placed.target, part), placed.where))
    elif ignored_by(ours, source) and not ignored_by(theirs, source):
        leave(f"{IGNORE_FILE} leaves out")
    elif not ignored_by(theirs, source):
        yield from _unless_secret(found, _Copy(source, placed.target, placed.where))


def _parts(top: Path, name: str, wanted: set[str], extra: set[str]) -> Iterator[str]:
    start = "" if name == "." else f"{name}/"
    if not any(it.startswith(start) for it in extra):
        yield name
        return
    for child in sorted(start + it for it in os.listdir(top / name)):
        if child in wanted:
            yield from _parts(top, child, wanted, extra)


def _unless_secret(found: Findings, copy: _Copy) -> Iterator[_Copy]:
    """An entry of its own would put a credential into the image."""
    name, real = copy.source.relative_to(found.folder).as_posix(), copy.source.resolve()
    with os.scandir(real.parent) as listing:
        is_secret = any(holds_credentials(name, it) for it in listing if it.name == real.name)
    if is_secret:
        found.left.append(f"{copy.where}: COPY of {name}, which holds a credential; mount it at run time")
    else:
        yield copy
