"""What a spec's `requirements` files say, gathered while they are read."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.errors import BadInput
from imgbuild.host.credentials import split_login
from imgbuild.host.platforms import AMD64, PLATFORMS
from imgbuild.spec import limits, values
from imgbuild.spec.model import IndexRole, MoreIndex, Origin, Package, Route, StaleLock, Support
from imgbuild.spec.projects.hosts import MINORS, USUAL_PYTHON, Host, hosts_of
from imgbuild.spec.projects.pip_options import ALL
from imgbuild.spec.text import Invalid, SpecError, gathering, line_at, read_text, shown

Table = dict[str, Any]
ANY_PRE_RELEASE = ">=0.dev0"
"""As a constraint, this lets a pre-release win over an older final release."""


class Offer(NamedTuple):
    """What a project's file lets a spec choose."""

    pythons: tuple[str, ...] = MINORS
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    conflicts: tuple[tuple[str, ...], ...] = ()
    """Sets of extras and groups, of each of which at most one may be chosen."""

    def check(self, chosen: Collection[str], path: Path) -> None:
        offered = sorted({*self.extras, *self.groups})
        if unknown := sorted(set(chosen) - set(offered)):
            remedy = f"It has {', '.join(offered)}." if offered else "It has none."
            raise Invalid(f"{path.name} has no extra or group {shown(unknown[0])}", remedy)
        for names in self.conflicts:
            if len(clashing := [name for name in names if name in chosen]) > 1:
                raise Invalid(
                    f"{path.name} says that {' and '.join(clashing)} conflict", "Choose one of them."
                )


@dataclass
class Needs:
    problems: list[SpecError]
    packages: list[Package] = field(default_factory=list)
    constraints: list[Package] = field(default_factory=list)
    overrides: list[Package] = field(default_factory=list)
    indexes: dict[str, str] = field(default_factory=dict)
    more_indexes: list[MoreIndex] = field(default_factory=list)
    routes: list[Route] = field(default_factory=list)
    supports: list[Support] = field(default_factory=list)
    from_source: set[str] = field(default_factory=set)
    only_binary: set[str] = field(default_factory=set)
    builds: dict[str, Table] = field(default_factory=dict)
    """Entries for `source`, which hold if the package has to be built."""
    cutoffs: dict[str, str] = field(default_factory=dict)
    """The last day of the releases that a package, or ALL, may take. An empty one sets no limit."""
    pre: set[str] = field(default_factory=set)
    """The packages of the entry that is being read which may be pre-releases, or ALL."""
    python: str = USUAL_PYTHON
    """The spec's, as far as it is known."""
    files: dict[Path, str] = field(default_factory=dict)
    """The text of each file that was read."""
    included: set[tuple[Path, bool]] = field(default_factory=set)
    """The requirements files that were read, each with whether as constraints."""
    is_closed: bool = False
    """Whether the entry that is being read names an index in place of the default one, or no index."""
    stale_lock: StaleLock | None = None
    left_out: list[str] = field(default_factory=list)

    @contextmanager
    def reading_entry(self, entry: str) -> Iterator[None]:
        """Apply to the packages and indexes of one entry of `requirements` what it says of them all."""
        packages, indexes, self.is_closed = len(self.packages), len(self.more_indexes), False
        self.pre = set()
        yield
        for package in self.packages[packages:]:
            is_open = ALL in self.pre and "==" not in package.requirement.partition(";")[0]
            if is_open and not (package.address or package.wheel):
                self.pre.add(package.name)
        origin = self.packages[-1].origin if self.packages else Origin(Path(entry), 1)
        self.constraints += [Package(it, it + ANY_PRE_RELEASE, origin) for it in sorted(self.pre - {ALL})]
        if self.is_closed:
            own = self.more_indexes[indexes:]
            if any(it.role == "none" for it in own):
                own = [replace(it, role="login") if it.role in ("first", "extra") else it for it in own]
            self.more_indexes[indexes:] = [replace(it, closed_file=entry) for it in own]
            self.packages[packages:] = [replace(it, closed_file=entry) for it in self.packages[packages:]]

    def read(self, path: Path) -> str:
        if path not in self.files:
            if len(self.files) >= limits.REQUIREMENTS_FILES:
                message = f"this is over the limit of {limits.REQUIREMENTS_FILES} files"
                raise Invalid(message, "Join some of them.")
            with self.noting(Origin(path, 1), "requirements"):
                self.files[path] = read_text(path, limits.REQUIREMENTS_BYTES)
        return self.files.setdefault(path, "")

    def add_index(self, place: str, role: IndexRole, folder: Path) -> None:
        """Add an index. A login in its address is used, and goes no further than this process."""
        is_path = not re.match(r"\w+://|file:", place)
        if is_path or place.startswith("file:"):
            path = folder / (os.path.expanduser(place) if is_path else unquote(urlsplit(place).path))
            if not os.access(path, os.R_OK):
                raise Invalid(
                    f"there is no folder {shown(place)} that can be read",
                    f"Paths start from {folder}. If it was another machine's, remove the line.",
                )
            place = place if place.startswith("file://") else path.resolve().as_uri()
        try:
            url, login = split_login(place)
        except BadInput:
            raise Invalid(
                "an index's address is not a URL", "In a password, percent-encode / # and ?."
            ) from None
        self.more_indexes.append(MoreIndex(values.index_url(url), role, login))

    def route(self, name: str, choices: Iterable[tuple[Collection[Host], str]], folder: Path) -> None:
        """Send a package, on each platform, to the first index that holds there. "" is the default one."""
        listed, urls = list(choices), {}
        for platform in PLATFORMS:
            place = next((place for hosts, place in listed if Host(platform, self.python) in hosts), "")
            if place:
                self.add_index(place, "login", folder)
            urls[platform] = place and self.more_indexes[-1].url
            if place and platform != AMD64.name and not self.more_indexes[-1].login:
                self.more_indexes.pop()  # It would stale the locks of specs that have no such platform.
        if urls[AMD64.name]:
            self.indexes[name] = urls[AMD64.name]
        if any(urls.values()):
            self.routes += [Route(name, platform, url) for platform, url in urls.items()]

    def locked_at(self, package: Package, place: str) -> None:
        """Note where a lock found a release. Its hashes make that a hint, which does not stale our lock."""
        if package.hashes and re.match(r"https?://|$", place):
            with suppress(BadInput):
                url = place and values.index_url(split_login(place)[0])
                hosts = hosts_of(str(Requirement(package.requirement).marker or ""))
                platforms = dict.fromkeys(host.platform for host in hosts)
                self.routes += [Route(package.name, it, url, package.hashes) for it in platforms]

    def cut_off(self, name: str, time: object, origin: Origin) -> None:
        """Take uv's `exclude-newer` for a package or for ALL, to the day."""
        text = str(time)
        try:
            if text.lower() == "false":
                day = ""
            elif len(text) <= len("2000-01-01"):
                day = date.fromisoformat(text).isoformat()
            else:
                moment = datetime.fromisoformat(text).astimezone(UTC) - timedelta(microseconds=1)
                day = moment.date().isoformat()
        except ValueError:
            self.leave_out(origin, f"exclude-newer {shown(text)}, since it names no day; `as_of` takes one")
        else:
            self.cutoffs[name] = day

    def leave_out(self, origin: Origin, what_and_why: str) -> None:
        self.left_out.append(f"{origin}: {what_and_why}")

    def origin(self, path: Path, *patterns: str) -> Origin:
        """Find the first line of a file that was read in which one of these patterns starts."""
        text = self.files.get(path, "")
        for pattern in patterns:
            if found := re.search(pattern, text, re.MULTILINE | re.IGNORECASE):
                return Origin(path, line_at(text, found.start()))
        return Origin(path, 1)

    def noting(self, origin: Origin, key: str = "") -> AbstractContextManager[None]:
        return gathering(self.problems, origin, key)


def name_pattern(name: str) -> str:
    """Match any spelling of a package's name."""
    return "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", name)))


def name_in(requirement: str) -> str:
    """Return the name with which a requirement starts, though the rest may be in another tool's syntax."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def sha256_hashes(hashes: Iterable[str]) -> tuple[str, ...]:
    """Take the digests of those that are spelt `sha256:HEX`."""
    return tuple(it.removeprefix("sha256:").lower() for it in hashes if it.startswith("sha256:"))


def with_subdirectory(place: str, subdirectory: str | None) -> str:
    return f"{place}#subdirectory={subdirectory}" if subdirectory else place


def git_address(repository: str, ref: str | None, subdirectory: str | None) -> str:
    return with_subdirectory(f"git+{repository.removeprefix('git+')}{f'@{ref}' if ref else ''}", subdirectory)


def spelt(name: str, extras: Collection[str], range_or_place: str, marker: object = "") -> str:
    """Spell a requirement from its parts. A place starts with @."""
    listed = f"[{','.join(sorted(extras))}]" if extras else ""
    return f"{name}{listed} {range_or_place}" + (f" ; {marker}" if marker else "")
