"""What an index offers for a project, by the simple repository API, in HTML or JSON."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import httpx
from packaging.utils import canonicalize_name

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.network import http_client, with_retries
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.net.credentials import redact

_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"


@dataclass(frozen=True)
class IndexFile:
    filename: str
    url: str
    sha256: str | None = None
    size: int | None = None
    requires_python: str | None = None
    yanked: bool = False
    uploaded: date | None = None
    is_flat: bool = False
    """Whether a spec's index lists it on one page with other projects' files."""


def index_for(name: str, indexes: Mapping[str, str]) -> str | None:
    """Find the index that `indexes` gives a package: by its name, or else by the longest pattern."""
    name = canonicalize_name(name)
    patterns = [pattern for pattern in indexes if fnmatchcase(name, pattern)]
    return indexes[max(patterns, key=lambda pattern: (pattern == name, len(pattern)))] if patterns else None


def project_files(
    name: str, index: str | None = None, settings: IndexSettings | None = None
) -> list[IndexFile]:
    """List the project's files on that index, or else, as uv does, on the user's first that has any.

    `index` may also be one flat page or folder of files.
    """
    settings = settings or index_settings()
    with http_client(settings) as client:
        urls = [index] if index else [known.url for known in settings.solving_indexes()]
        for url in () if index and index.endswith((".html", ".htm")) else urls:
            if files := read_page(project_page(url, name), client, settings, named=bool(index)):
                return files
        if index:
            files = [replace(file, is_flat=True) for file in _read_flat(index, client, settings)]
        else:
            flat = settings.find_links if settings.no_index else ()
            files = [file for links in flat for file in read_page(links.url, client, settings)]
    return [file for file in files if project_of_file(file.filename) == canonicalize_name(name)]


def project_of_file(filename: str) -> str:
    return canonicalize_name(
        filename.split("-")[0] if filename.endswith(".whl") else filename.rpartition("-")[0]
    )


def _read_flat(index: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    try:
        return read_page(index, client, settings, named=True)
    except SurroundingsError:
        return []  # A real index need not have a front page that lists files.


def project_page(index: str, name: str) -> str:
    return f"{index.rstrip('/')}/{canonicalize_name(name)}/"


def local_path(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


def read_page(
    url: str,
    client: httpx.Client,
    settings: IndexSettings,
    *,
    named: bool = False,
) -> list[IndexFile]:
    """Return the files that a project's page, or a find-links page or folder, lists, if it exists.

    `named` is for a page on one of a spec's `indexes`.
    """
    if url.startswith("file:"):
        return _read_folder(local_path(url))

    # An index in an object store, as PyTorch's is, answers 403 for a project that it lacks.
    extra = named or any(url.startswith(index.url) for index in settings.extras)
    absent = (403, 404, 410) if extra and not settings.login_for(url) else (404, 410)

    def get() -> httpx.Response:
        response = client.get(url, headers={"Accept": _ACCEPT})
        return response if response.status_code in absent else response.raise_for_status()

    response = with_retries(get, url, settings)
    if not response.is_success:
        return []
    try:
        if "json" in response.headers.get("Content-Type", ""):
            files = [_from_json(entry, str(response.url)) for entry in json.loads(response.content)["files"]]
        else:
            files = _Links(str(response.url)).read(response.text)
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError):
        raise SurroundingsError(
            redact(f"{url} did not answer as a package index does"),
            "Check the index's address, which usually ends in /simple.",
        ) from None
    # A server has no business naming files on this machine.
    return [file for file in files if file.url.startswith(("http://", "https://"))]


def _read_folder(path: Path) -> list[IndexFile]:
    """List a folder's files. As for pip, a folder that this user cannot read counts as empty."""
    found = sorted(path.glob("*-*")) if os.path.isdir(path) else []
    files = [IndexFile(it.name, it.as_uri()) for it in found if it.name.endswith((".whl", ".tar.gz", ".zip"))]
    page = path / "index.html" if os.path.isdir(path) else path
    if page.suffix in (".html", ".htm") and os.access(page, os.R_OK):
        files += _Links(page.as_uri()).read(page.read_text(errors="replace"))
    return list({file.filename: file for file in files}.values())


def _from_json(entry: dict[str, Any], page: str) -> IndexFile:
    return IndexFile(
        filename=entry["filename"],
        url=urldefrag(urljoin(page, entry["url"])).url,
        sha256=entry.get("hashes", {}).get("sha256", "").lower() or None,
        size=entry.get("size"),
        requires_python=entry.get("requires-python") or None,
        yanked=bool(entry.get("yanked")),
        uploaded=_day(entry.get("upload-time")),
    )


def _day(time: str | None) -> date | None:
    try:
        return datetime.fromisoformat(time or "").astimezone(UTC).date()
    except ValueError:
        return None


class _Links(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self._base = base
        self._files: list[IndexFile] = []

    def read(self, html: str) -> list[IndexFile]:
        self.feed(html)
        return self._files

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag not in ("a", "base") or not (href := attributes.get("href")):
            return
        url, fragment = urldefrag(urljoin(self._base, href))
        if tag == "base":
            self._base = url
            return
        algorithm, _, digest = fragment.partition("=")
        self._files.append(
            IndexFile(
                filename=unquote(urlsplit(url).path.rpartition("/")[2]),
                url=url,
                sha256=digest.lower() if algorithm == "sha256" else None,
                requires_python=attributes.get("data-requires-python") or None,
                yanked="data-yanked" in attributes,
                uploaded=_day(attributes.get("data-upload-time")),
            )
        )
