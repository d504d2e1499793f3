"""What an index offers for a project, by the simple repository API, and the client that asks."""

import json
import os
import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import httpx
from packaging.utils import canonicalize_name

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.settings import IndexSettings
from imgbuild.host.credentials import redact
from imgbuild.host.http import is_transient_status, open_client, retrying

T = TypeVar("T")

FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_CONNECT_TIMEOUT = 15.0
_ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"
ARCHIVES = (".whl", ".tar.gz", ".zip")
_CLIENT_ERRORS = (400, 401, 403, 404, 410)
_RELEASE_FILE = re.compile(r"\.(whl|egg|tgz|tar\.\w+)$|-v?\d.*\.(zip|exe)$")
_LIST_TITLE = re.compile(r"(?i)pypi:repository-version|>\s*(links for|index of|directory listing for) ")
_PROJECT_LINK = re.compile(r"""href=["'](?:[^"']*/)?([\w.-]+)/["'][^>]*>\s*\1/?\s*<""")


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


def http_client(settings: IndexSettings) -> httpx.Client:
    """Make a client that follows redirects, and gives each request the credentials for its own host."""

    def sign(request: httpx.Request) -> None:
        # A hook runs again for each redirect, after httpx has dropped the last host's header.
        if "Authorization" not in request.headers and (login := settings.login_for(str(request.url))):
            request.headers["Authorization"] = f"Basic {login.basic()}"

    timeout = httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_TIMEOUT))
    return open_client(settings.network, timeout, sign)


def with_retries(
    attempt: Callable[[], T], url: str, settings: IndexSettings, progress: Callable[[], int] = lambda: 0
) -> T:
    """Retry as often as pip or uv is set to, and explain the last failure."""
    pauses = [min(FIRST_PAUSE * 2 ** min(number, 8), _LONGEST_PAUSE) for number in range(settings.retries)]
    try:
        return retrying(attempt, pauses, progress=progress)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _explained(error, url, settings) from None


class Forbidden(SurroundingsError):
    pass


def _explained(error: Exception, url: str, settings: IndexSettings) -> SurroundingsError:
    kind = SurroundingsError
    cause = str(error) or type(error).__name__
    remedy = "Check the network, then run the command again: it carries on where it stopped."
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        cause = f"the server answered {status} {httpx.codes.get_reason_phrase(status)}"
        kind = Forbidden if status == 403 else kind
        if status in (401, 403):
            sent = "refused the" if "Authorization" in error.request.headers else "needs"
            remedy = (
                f"{error.request.url.host} {sent} credentials. They are read from ~/.netrc, "
                "and from the index's address in your pip or uv configuration."
            )
        elif not is_transient_status(status):
            remedy = "Check the index's address in the spec, and in your pip or uv configuration."
    elif isinstance(error, httpx.TimeoutException):
        cause = "the server did not answer in time"
    elif "CERTIFICATE_VERIFY" in cause:
        remedy = "For a private CA, name its certificate in PIP_CERT or SSL_CERT_FILE."
    elif "CERTIFICATE" in cause:
        remedy = "Name a client certificate that the server accepts in PIP_CLIENT_CERT or SSL_CLIENT_CERT."
    through = f" through the proxy {proxy}" if (proxy := settings.network.proxy_for(url)) else ""
    return kind(redact(f"cannot fetch {url}{through} ({cause})"), remedy)


def files_of(name: str, files: Iterable[IndexFile]) -> list[IndexFile]:
    def project(filename: str) -> str:
        return filename.split("-")[0] if filename.endswith(".whl") else filename.rpartition("-")[0]

    return [file for file in files if canonicalize_name(project(file.filename)) == canonicalize_name(name)]


def project_page(index: str, name: str) -> str:
    return f"{index.rstrip('/')}/{canonicalize_name(name)}/"


def local_path(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


def read_project(
    index: str, name: str, client: httpx.Client, settings: IndexSettings, *, is_the_only: bool = False
) -> list[IndexFile]:
    """Return a project's files on an index, or none if the index says that it lacks the project.

    Any other answer is an error, since the next index may have a stranger's package of that name. It names
    the index, and not whichever project was asked for first.
    `is_the_only` is for a project that no other index would be asked for.
    """
    url, name = project_page(index, name), canonicalize_name(name)
    if url.startswith("file:"):
        return _read_folder(local_path(url))
    # An index in an object store, as PyTorch's is, answers 403 for a project that it lacks.
    response = _get(url, client, settings, (403, 404, 410), index)
    if response.status_code == 403:
        is_open = _is_open(index, client, settings)
        if not (is_open and (is_the_only or forbids_what_it_lacks(index, client, settings))):
            error = httpx.HTTPStatusError("", request=response.request, response=response)
            raise _explained(error, url if is_open else index, settings)
    if response.is_error and canonicalize_name(response.url.path.rstrip("/").rpartition("/")[2]) == name:
        return []
    return _files_in(response, index, name)


def read_only_index(index: str, name: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    """Return a project's files on the one index that is asked for it, which may be a flat page or folder."""
    if index.endswith((".html", ".htm")):
        files = read_links(index, client, settings)
    elif files := read_project(index, name, client, settings, is_the_only=True):
        return files
    else:
        # A real index need not have a front page that lists files.
        with suppress(SurroundingsError):
            files = read_links(index, client, settings)
    return [replace(file, is_flat=True) for file in files_of(name, files)]


def read_links(url: str, client: httpx.Client, settings: IndexSettings) -> list[IndexFile]:
    """Return the files of a find-links page or folder. As for pip, the address may be one file's."""
    if url.endswith(ARCHIVES):
        return [IndexFile(unquote(url.rpartition("/")[2]), url)]
    if url.startswith("file:"):
        return _read_folder(local_path(url))
    return _files_in(_get(url, client, settings), url)


def forbids_what_it_lacks(index: str, client: httpx.Client, settings: IndexSettings) -> bool:
    """Tell whether an index that is given no login answers 403 for a name that nobody has."""
    url = project_page(index, "imgbuild-no-such-project")
    if url not in settings.findings:
        is_anonymous = not url.startswith("file:") and not settings.login_for(url)
        settings.findings[url] = (
            is_anonymous and _get(url, client, settings, _CLIENT_ERRORS, index).status_code == 403
        )
    return settings.findings[url]


def _is_open(index: str, client: httpx.Client, settings: IndexSettings) -> bool:
    """Tell whether an index shows anything with no login: its front page, torch, or a wanted package."""

    def serves(name: str) -> bool:
        url = project_page(index, name) if name else f"{index.rstrip('/')}/"
        with suppress(SurroundingsError):
            response = _get(url, client, settings)
            return bool(_files_in(response, url, name) or (not name and _PROJECT_LINK.search(response.text)))
        return False

    if index not in settings.findings:
        names = ("", "torch", *settings.wanted)
        settings.findings[index] = not settings.login_for(index) and any(map(serves, names))
    return settings.findings[index]


def _get(
    url: str, client: httpx.Client, settings: IndexSettings, borne: Container[int] = (), index: str = ""
) -> httpx.Response:
    def get() -> httpx.Response:
        response = client.get(url, headers={"Accept": _ACCEPT})
        return response if response.status_code in borne else response.raise_for_status()

    return with_retries(get, index or url, settings)


def _files_in(response: httpx.Response, url: str, name: str = "") -> list[IndexFile]:
    """Read a page. It must have a file of that project, or else show that it is a list with no files."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError):
        if "json" in response.headers.get("Content-Type", ""):
            entries = json.loads(response.content)["files"]
            files, is_a_list = [_from_json(entry, str(response.url)) for entry in entries], entries == []
        else:
            files = _Links(str(response.url)).read(response.text)
            is_a_list = bool(
                _LIST_TITLE.search(response.text) or (not name and _PROJECT_LINK.search(response.text))
            )
        named = (it.filename for it in files if canonicalize_name(it.filename).startswith(name))
        if response.is_success and (is_a_list or any(map(_RELEASE_FILE.search, named))):
            # A server has no business naming files on this machine.
            return [file for file in files if file.url.startswith(("http://", "https://"))]
    moved = f", and led to {response.url.copy_with(query=None)}" if response.history else ""
    raise SurroundingsError(
        redact(f"{url} did not answer with a list of packages{moved}"),
        "If it wants a login, put that in ~/.netrc. Otherwise check the address: an index's usually ends "
        "in /simple, and a page for --find-links must link to the files.",
    )


def _read_folder(path: Path) -> list[IndexFile]:
    """List a folder's files. As for pip, a folder that this user cannot read counts as empty."""
    found = sorted(path.glob("*-*")) if os.path.isdir(path) else []
    files = [IndexFile(it.name, it.as_uri()) for it in found if it.name.endswith(ARCHIVES)]
    page = path / "index.html" if os.path.isdir(path) else path
    if page.suffix in (".html", ".htm") and os.access(page, os.R_OK):
        files += _Links(page.as_uri()).read(page.read_text(errors="replace"))
    return list({file.filename: file for file in files}.values())


def _from_json(entry: dict[str, Any], page: str) -> IndexFile:
    # Joining takes most of the time, and a page may list thousands of files.
    url = entry["url"] if entry["url"].startswith("https://") else urljoin(page, entry["url"])
    return IndexFile(
        filename=entry["filename"],
        url=url.partition("#")[0],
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
