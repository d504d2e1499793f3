"""The `packages` key, and one requirement wherever it is written, as Package values.

A requirement may name a place: a git repository, a URL, a folder or an archive.
"""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from imgbuild.spec import limits, values
from imgbuild.spec.model import Address, Origin, Package, unnamed
from imgbuild.spec.text import Invalid, SpecError, gathering, shown

_NAME = r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?P<extras>\[[^]]*\])?"
_NAMED = re.compile(rf"(?!git@[\w.-]+:){_NAME}\s*@\s*(?P<place>\S.*)")
_URL = re.compile(r"[A-Za-z][\w+.-]*://|file:|git[+@]")
_PATH = re.compile(r"^[.~]|/|\.(whl|tar|tar\.(gz|bz2|xz)|tgz|zip)(\[[^]]*\])?$")
PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
COMMENT = re.compile(r"(^|\s)#.*")
# A comma stays in a word between extras, and before another version bound.
_WORD = re.compile(r"(?:\[[^][]*\]|[^\s,]|,(?=[<>=!~]))+")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")


class _Located(NamedTuple):
    requirement: str
    """PEP 508 text without the place."""
    wheel: Path | None = None
    address: Address | None = None


def split_marker(text: str) -> list[str]:
    """Split off a marker, if there is one. A URL may hold a semicolon, so there a space must be beside it."""
    return re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)


def _placed(text: str, folder: Path) -> _Located | None:
    """Read a requirement that names a place, as pip does. None for any other."""
    target, *marker = split_marker(text)
    named = _NAMED.fullmatch(target.strip())
    place = named["place"] if named else target.strip()
    if not (named or _URL.match(place) or _PATH.search(place)):
        return None
    name, extras = (named["name"], named["extras"] or "") if named else ("", "")
    if trailing := re.fullmatch(r"(.+?)(\[[\w\s,.-]*\])", place):
        place, extras = trailing.groups()

    options = {}
    if _URL.match(place):
        place, _, fragment = place.partition("#")
        options = dict(parse_qsl(fragment))
    if egg := re.match(_NAME, options.get("egg", "")):
        name, extras = name or egg["name"], extras or egg["extras"] or ""
    inside = _subdirectory(options.get("subdirectory", ""))
    address = _address(place, folder, inside, _sha256(options.get("sha256", "")))
    marked = "".join(f";{each}" for each in marker)

    if address.kind in ("file", "url") and address.location.partition("?")[0].endswith(".whl"):
        filename = Path(address.location).name if address.kind == "file" else url_filename(address.location)
        requirement = _wheel_requirement(filename, extras) + marked
        if address.kind == "url":
            return _Located(requirement, address=address)
        return _Located(requirement, wheel=(folder / address.location).parent.resolve() / filename)
    return _Located(f"{name or unnamed(address)}{extras}{marked}", address=address)


def url_filename(url: str) -> str:
    return unquote(url.partition("?")[0].rpartition("/")[2])


def _wheel_requirement(filename: str, extras: str) -> str:
    try:
        name, version, _, _ = parse_wheel_filename(filename)
    except ValueError:
        remedy = "Give it back the name it was built with, such as tool-1.0-py3-none-any.whl."
        raise Invalid(f"{shown(filename)} is not a wheel's file name", remedy) from None
    return f"{name}{extras}=={version}"


def _address(place: str, folder: Path, subdirectory: str, sha256: str) -> Address:
    if place.startswith("file:"):
        return _local(unquote(re.sub(r"^file:(//(localhost)?)?", "", place)), folder, subdirectory, sha256)
    if not _URL.match(place):
        return _local(place, folder, subdirectory, sha256)
    if scp := re.fullmatch(r"(?:git\+)?(git@[\w.-]+):(.*)", place):
        place = f"git+ssh://{scp[1]}/{scp[2]}"
    try:
        url = urlsplit(place.removeprefix("git+"))
        is_whole = bool(url.hostname and url.port != 0) or url.scheme == "file"
    except ValueError:
        raise _not_an_address(place) from None
    if url.password is not None or (url.username and url.scheme != "ssh"):
        raise Invalid(
            "an address must hold no password or token, since specs are committed",
            "Put the login in ~/.netrc, or in git's credential helper.",
        )
    if not is_whole or re.search(r"\s", place) or url.netloc.startswith("-"):
        raise _not_an_address(place)
    if place.startswith(("git+", "git://")) and url.scheme in ("https", "http", "ssh", "git", "file"):
        path, at, ref = url.path.rpartition("@")
        if ref.startswith("-") or url.query:
            raise _not_an_address(place)
        location = f"{url.scheme}://{url.netloc}{path if at else url.path}"
        return Address("git", location, ref=unquote(ref) if at else "", subdirectory=subdirectory)
    if url.scheme not in ("http", "https"):
        raise _not_an_address(place)
    if url.path.endswith(".git") or ".git@" in url.path:
        raise Invalid(f"{shown(place)} is a git repository", "Put git+ before the address.")
    return Address("url", place, subdirectory=subdirectory, sha256=sha256)


def _not_an_address(place: str) -> Invalid:
    return Invalid(
        f"{shown(place)} is not an address that imgbuild can fetch",
        "Write NAME @ git+https://HOST/PATH@REF, or NAME @ https://HOST/FILE. A repository must be git's.",
    )


def _local(text: str, folder: Path, subdirectory: str, sha256: str) -> Address:
    location = os.path.normpath(os.path.expanduser(text))
    path = folder / location
    if os.path.isfile(path):
        if path.suffix in (".txt", ".toml", ".lock"):
            raise Invalid(f"{shown(text)} looks like a file of packages", "List it under `requirements`.")
        return Address("file", location, folder, subdirectory=subdirectory, sha256=sha256)
    if not os.path.isdir(path):
        what = "file" if path.suffix else "file or folder"
        raise Invalid(f"there is no {what} {shown(text)}", f"Paths start from {folder}.")
    if not os.listdir(path):
        raise Invalid(
            f"the folder {shown(text)} is empty",
            "If it is a git submodule, run `git submodule update --init --recursive`.",
        )
    if not any(os.path.isfile(path / subdirectory / name) for name in PROJECT_FILES):
        raise Invalid(
            f"the folder {shown(text)} has no pyproject.toml or setup.py, so it is not a package",
            "To put its files into the image as they are, use `copy`.",
        )
    return Address("folder", location, folder, subdirectory=subdirectory)


def _subdirectory(text: str) -> str:
    path = posixpath.normpath(text)
    if path.startswith("/") or path.split("/")[0] == "..":
        raise Invalid(f"the subdirectory {shown(text)} leads out of the source", "Give a path inside it.")
    return "" if path == "." else path


def _sha256(text: str) -> str:
    if not re.fullmatch(r"([0-9a-f]{64})?", text.lower()):
        raise Invalid(f"{shown(text)} is not a sha256 hash", "Give all 64 digits, as sha256sum prints them.")
    return text.lower()


def listed_packages(
    entries: list[tuple[str, Origin]], problems: list[SpecError], *, is_list: bool, key: str = "packages"
) -> list[Package]:
    """Parse the entries of `packages`.

    An item of a YAML list is one requirement. Other text may hold several, as on pip's command line.
    """
    if sum(len(text) for text, _ in entries) > limits.PACKAGES_BYTES:
        message = f"{key}: the list is over the limit of {limits.PACKAGES_BYTES // 1024} KiB"
        problems.append(
            SpecError(entries[0][1], message, "Move it to a file, and name that under `requirements`.")
        )
        return []
    joined: list[tuple[str, Origin]] = []
    for text, origin in entries:
        # In [torch>=2.3,<2.5] YAML ends the entry at the comma.
        if joined and re.match(r"\s*([<>]|[=!~]=)", text):
            joined[-1] = (f"{joined[-1][0]},{text}", joined[-1][1])
        else:
            joined += [(COMMENT.sub("", part), origin) for part in text.split("\n")]
    found: list[Package] = []
    for text, origin in joined:
        with gathering(problems, origin, key):
            found += _entry(text, origin, is_list) if text.strip() else []
    return found


def listed_ranges(key: str, entries: list[tuple[str, Origin]], problems: list[SpecError]) -> list[Package]:
    """Parse the entries of `constraints` or `overrides`, which limit packages and install none."""
    found = listed_packages(entries, problems, is_list=len(entries) > 1, key=key)
    for package in found:
        has_extra = key == "constraints" and Requirement(package.requirement).extras
        if package.wheel or package.address or has_extra:
            what = "a file" if package.wheel else "a place" if package.address else "an extra"
            message = f"{key}: the entry for {package.name} names {what}, and only versions can be limited"
            problems.append(SpecError(package.origin, message, "List it under `packages`."))
    return found


def _entry(text: str, origin: Origin, is_item: bool) -> list[Package]:
    if re.search(r"\bpip3? install\b", text):
        raise Invalid("this is a command, whose words would be taken for packages", "List only the packages.")
    if alone := re.fullmatch(r"(.*\S)\s+--no-deps\s*", text):
        return [replace(it, no_deps=True) for it in _entry(alone[1], origin, is_item)]
    try:
        return [parse_package(text, origin)]
    except Invalid as fault:
        words = _WORD.findall(values.trimmed(text))
        # `torch 2.3.1` is a missing ==, and not a package named 2.3.1.
        if len(words) < 2 or not all(re.match(r"(?!v[0-9])[A-Za-z]", word) for word in words):
            raise
        try:
            packages = [parse_package(word, origin) for word in words]
        except Invalid:
            raise fault from None
    if is_item:
        one = "-".join(words)
        guess = f"Did you mean {one}? " if re.match(r"[\w.-]+$", "".join(words[:-1])) else ""
        raise Invalid(
            f"{shown(text.strip())} is not one requirement",
            f"{guess}For several packages, give each an item of its own: [{', '.join(words)}].",
        )
    return packages


def parse_package(text: str, origin: Origin, folder: Path | None = None) -> Package:
    """Parse a requirement. A path starts from `folder`, or else from that of its file."""
    text = values.trimmed(text.replace("\t", " "))
    if re.match(r"-[A-Za-z][\w-]+", text):
        raise Invalid(f"{shown(text)} is not a requirement", "In a YAML list, put a space after each dash.")
    if text.startswith("-"):
        raise _option_refused(text)
    if text.partition(";")[0].strip().endswith(".txt"):
        raise Invalid(f"{shown(text)} looks like a file of packages", "List it under `requirements`.")
    text, wheel, address = _placed(text, folder or origin.file.parent) or _Located(text)
    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError):
        pin = re.fullmatch(r"([\w.-]+)(?: *[=:] *| +)v?([0-9][\w.+*]*)", text)
        remedy = (
            f"Did you mean {pin[1]}=={pin[2]}?" if pin else "Write it as pip takes it, such as torch==2.3.1."
        )
        raise Invalid(f"{shown(text)} is not a requirement", remedy) from None
    requirement.name = canonicalize_name(requirement.name)
    requirement.extras = {canonicalize_name(extra) for extra in requirement.extras}
    return Package(requirement.name, str(requirement), origin, wheel, address)


def existing_file(text: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(text)
    if not os.path.isfile(path):
        raise Invalid(f"there is no file {shown(text)}", f"Paths start from {folder}.")
    return path


def _option_refused(text: str) -> Invalid:
    option = re.split(r"[\s=]", text)[0] if text.startswith("--") else text[:2]
    if option in _INDEX_OPTIONS:
        remedy = "Name the index under `indexes` in the spec, or in your pip or uv configuration."
    elif option in ("-e", "--editable"):
        remedy = "Remove the option. An image holds a built copy of the package."
    else:
        remedy = "Remove it. Versions go in the requirements themselves, and files under `requirements`."
    return Invalid(f"pip's option {shown(option)} cannot be used here", remedy)
