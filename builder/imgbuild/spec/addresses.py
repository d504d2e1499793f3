"""Requirements that name a place: a git repository, a URL, a folder or an archive."""

import os
import posixpath
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.utils import parse_wheel_filename

from imgbuild.spec.model import Address, unnamed
from imgbuild.spec.problems import Invalid, shown

_NAME = r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?P<extras>\[[^]]*\])?"
_NAMED = re.compile(rf"(?!git@[\w.-]+:){_NAME}\s*@\s*(?P<place>\S.*)")
_URL = re.compile(r"[A-Za-z][\w+.-]*://|file:|git[+@]")
_PATH = re.compile(r"^[.~]|/|\.(whl|tar|tar\.(gz|bz2|xz)|tgz|zip)(\[[^]]*\])?$")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


class Placed(NamedTuple):
    requirement: str
    """PEP 508 text without the place."""
    wheel: Path | None = None
    address: Address | None = None


def placed(text: str, folder: Path) -> Placed | None:
    """Read a requirement that names a place, as pip does. None for any other."""
    # A URL may hold a semicolon, so there a marker needs a space beside it.
    target, *marker = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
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

    filename = address.path.name if address.kind == "file" else url_filename(address.location)
    if address.kind in ("file", "url") and address.location.partition("?")[0].endswith(".whl"):
        filename = Path(address.location).name if address.kind == "file" else filename
        requirement = _wheel_requirement(filename, extras) + marked
        if address.kind == "url":
            return Placed(requirement, address=address)
        return Placed(requirement, wheel=(folder / address.location).parent.resolve() / filename)
    return Placed(f"{name or unnamed(address)}{extras}{marked}", address=address)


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
    if not any(os.path.isfile(path / subdirectory / name) for name in _PROJECT_FILES):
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
