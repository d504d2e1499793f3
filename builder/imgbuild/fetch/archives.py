"""Reads a source archive as a stream. Nothing of it is written to the host's disk."""

import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

_LONGEST_TEXT = 4 << 20
_MOST_LINKS = 40
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


class BadArchive(Exception):
    """The text completes a sentence that starts with the archive's name."""


@dataclass(frozen=True)
class Archive:
    """Paths start at the project's folder."""

    files: list[str]
    texts: dict[str, bytes]
    newest: date


class _Member(NamedTuple):
    name: str
    time: float
    link: str | None
    """Where a symbolic link leads, from its own folder."""
    open: Callable[[], IO[bytes] | None] | None
    """For a regular file."""


def read_archive(path: Path, subdirectory: str, is_wanted: Callable[[str], bool]) -> Archive:
    """List an archive's files, and read those whose base name `is_wanted`."""
    names, files, texts, links, newest = [], [], {}, {}, 0.0
    try:
        for member in _members(path):
            if member.name.startswith("/") or ".." in member.name.split("/"):
                raise BadArchive(f"escapes its folder, with the entry {member.name!r}")
            names.append(name := posixpath.normpath(member.name))
            if member.link is not None:
                links[name] = member.link
            elif member.open:
                files.append(name)
                newest = max(newest, member.time)
                if is_wanted(posixpath.basename(name)) and (stream := member.open()):
                    texts[name] = stream.read(_LONGEST_TEXT)
    except _DAMAGE:
        raise BadArchive("is not a whole tar or zip archive") from None

    tops = {name.partition("/")[0] for name in names} - {".", "__MACOSX"}
    top = f"{min(tops)}/" if len(tops) == 1 and min(tops) not in (*files, *links) else ""
    for name, target in links.items():
        if not f"{_followed(name, links)}/".startswith(top) or _followed(name, links).startswith(("/", "..")):
            raise BadArchive(f"escapes its folder, with the link {name!r} to {target!r}")
    start = top + (f"{subdirectory}/" if subdirectory else "")
    return Archive(
        [name.removeprefix(start) for name in files if name.startswith(start)],
        {name.removeprefix(start): text for name, text in texts.items() if name.startswith(start)},
        datetime.fromtimestamp(min(newest, 2**32), UTC).date(),
    )


def _followed(name: str, links: dict[str, str]) -> str:
    """Return where a path really leads. It starts with / or .. if that is outside the archive."""
    done: list[str] = []
    waiting, followed = name.split("/"), 0
    while waiting and followed < _MOST_LINKS:
        part = waiting.pop(0)
        if part == "..":
            if not done:
                return ".."
            done.pop()
        elif (target := links.get("/".join([*done, part]))) is not None:
            if target.startswith("/"):
                return target
            waiting[:0], followed = target.split("/"), followed + 1
        elif part not in ("", "."):
            done.append(part)
    return "/".join(done)


def _members(path: Path) -> Iterator[_Member]:
    with path.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                time = datetime(entry.date_time[0], 12, 31, tzinfo=UTC).timestamp()
                is_link = stat.S_ISLNK(entry.external_attr >> 16)
                link = zipped.read(entry).decode(errors="replace") if is_link else None
                yield _Member(
                    entry.filename, time, link, None if entry.is_dir() else partial(zipped.open, entry)
                )
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isdev():
                raise BadArchive(f"holds the device {member.name!r}")
            if member.islnk() and (member.linkname.startswith("/") or ".." in member.linkname.split("/")):
                raise BadArchive(f"escapes its folder, with the link {member.name!r} to {member.linkname!r}")
            opener = partial(archive.extractfile, member) if member.isreg() else None
            yield _Member(member.name, member.mtime, member.linkname if member.issym() else None, opener)
