"""Reads the packages that a spec names by their place: a URL, a git repository, a folder or an archive."""

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from imgbuild.errors import Refused
from imgbuild.fetch.download import archive_name, fetch_file, fetch_unhashed, pack_unlocked
from imgbuild.fetch.recipes import recipe_for
from imgbuild.fetch.transfer import discard
from imgbuild.lock import LockedFile, Source, Wheel
from imgbuild.solve.archives import Candidate, outline_of
from imgbuild.solve.index import Locked, PackageIndex, measure
from imgbuild.spec.model import Address, Package, unnamed
from imgbuild.spec.packages import url_filename

_NO_HASH = "0" * 64


class Place(NamedTuple):
    file: Wheel | Candidate
    wheel: Path
    """What uv is given: the wheel itself, or the source's stand-in."""


def wheel_at(name: str, path: Path, source: Literal["local", "placeholder"]) -> Wheel:
    size, sha256 = measure(path)
    version = str(parse_wheel_filename(path.name)[1])
    return Wheel(name=name, version=version, filename=path.name, size=size, sha256=sha256, source=source)


def is_wheel(address: Address) -> bool:
    return address.kind == "url" and url_filename(address.location).endswith(".whl")


def remote_wheel(
    package: Package, address: Address, kept: Iterable[LockedFile], index: PackageIndex
) -> Place:
    filename = url_filename(address.location)
    version = str(parse_wheel_filename(filename)[1])
    wheel = Wheel(
        name=package.name, version=version, filename=filename, size=0, sha256=_NO_HASH, source="url"
    )
    same = (it for it in kept if isinstance(it, Wheel) and (it.source, it.filename) == ("url", filename))
    last = next((it for it in same if address.sha256 in ("", it.sha256)), None)
    wheel = last.model_copy(update={"role": "other"}) if last else _downloaded(wheel, address, index)
    return Place(wheel, fetch_file(wheel, index.spec, settings=index.settings))


def placed_source(
    package: Package, address: Address, kept: Iterable[LockedFile], index: PackageIndex
) -> Candidate:
    """Fetch a source. One that the last lock has stays at its commit or hash, unless it is local."""
    source = Source(
        name=package.name,
        version=_version_in(url_filename(address.location)) if address.kind in ("url", "file") else "0.0.0",
        filename=archive_name(address),
        size=0,
        sha256=_NO_HASH,
        kind=address.kind,
        address=address.digest,
    )
    last = next((it for it in kept if isinstance(it, Source) and it.address == address.digest), None)
    day = None
    if last and not address.start:
        source = source.model_copy(update=last.model_dump(include={"version", "size", "sha256", "commit"}))
    elif address.kind == "url":
        source = _downloaded(source, address, index)
    else:
        size, sha256, commit = pack_unlocked(address, source)
        source = _checked(source.model_copy(update={"size": size, "sha256": sha256}), address)
        if commit:
            source = source.model_copy(
                update={"commit": commit.id, "version": _scm_version(commit.described)}
            )
            day = date.fromisoformat(commit.day)

    outline = outline_of(source, address, index)
    if package.name == unnamed(address) and re.fullmatch(r"\w[\w.-]*", outline.name, re.ASCII):
        source = source.model_copy(update={"name": canonicalize_name(outline.name)})
    if outline.published and not last:
        source = source.model_copy(update={"version": _version_in(outline.published.version)})
    return Candidate(source, outline, recipe_for(source.name, index.spec), day or outline.written)


def with_identity(candidate: Candidate, package: Package, index: PackageIndex) -> Candidate:
    """Give a source the name and version of its metadata."""
    assert candidate.metadata and package.address
    name, version = candidate.metadata.name, candidate.metadata.version
    if package.name not in (name, unnamed(package.address)):
        raise Refused(f"{package.address} holds {name}, not {package.name}", f"Write {name} before the @.")
    try:
        own = {"name": name, "version": str(Version(version))}
        source = Source(**dict(candidate.source) | own)
    except ValueError:
        raise Refused(
            f"{package.address} calls itself {name!r} {version!r}, which is no valid name and version",
            "Give it a name and a version in its pyproject.toml or setup.py.",
        ) from None
    return replace(candidate, source=source, recipe=recipe_for(name, index.spec))


def _downloaded(file: Locked, address: Address, index: PackageIndex) -> Locked:
    size, sha256 = fetch_unhashed(file, address.location, index.settings)
    return _checked(file.model_copy(update={"size": size, "sha256": sha256}), address)


def _checked(file: Locked, address: Address) -> Locked:
    if address.sha256 not in ("", file.sha256):
        discard(file)
        raise Refused(
            f"{address} does not match the sha256 hash in the spec\n"
            f"  wanted  {address.sha256}\n  found   {file.sha256}",
            "Nothing of it was kept. Check the address; if you trust the file, put its hash there.",
        )
    return file


def _version_in(text: str) -> str:
    """Guess a version for a source that would take its own from git."""
    match = re.search(r"\d+(\.\d+)+((a|b|rc|\.post|\.dev)\d+)*(\+[a-z0-9.]+$)?", text)
    try:
        return str(Version(match[0])) if match else "0.0.0"
    except InvalidVersion:
        return "0.0.0"


def _scm_version(described: str) -> str:
    """Turn what `git describe --long` prints into the version that setuptools-scm would give."""
    if not described:
        return "0.0.0"
    tag, distance, commit = described.rsplit("-", 2)
    if distance == "0":
        return _version_in(tag)
    *series, last = Version(_version_in(tag)).release
    return f"{'.'.join(map(str, [*series, last + 1]))}.dev{distance}+{commit[:8]}"
