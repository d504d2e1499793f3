"""An HTTP client with the user's proxy, certificates and credentials, and the policy for failures."""

import functools
import ssl
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import httpx

import imgbuild
from imgbuild.errors import BadInput, SurroundingsError
from imgbuild.fetch.credentials import origin, redact
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings

T = TypeVar("T")

FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_CONNECT_TIMEOUT = 15.0
_PASSING = (408, 425, 429, 500, 502, 503, 504, 520, 522, 524, 527)


class Stopped(BaseException):
    """Ends a worker whose result is no longer wanted."""


def http_client(settings: IndexSettings | None = None) -> httpx.Client:
    """Follows redirects, and gives each request the credentials for its own host, if there are any."""
    settings = settings or index_settings()

    def sign(request: httpx.Request) -> None:
        # A hook runs again for each redirect, after httpx has dropped the last host's header.
        if "Authorization" not in request.headers and (login := settings.login_for(str(request.url))):
            request.headers["Authorization"] = f"Basic {login.basic()}"

    return httpx.Client(
        transport=_Routes(settings),
        trust_env=False,
        follow_redirects=True,
        timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_TIMEOUT)),
        headers={"User-Agent": f"imgbuild/{imgbuild.__version__}"},
        event_hooks={"request": [sign]},
    )


class _Routes(httpx.BaseTransport):
    """Whether to use the proxy, and whether to check certificates, both depend on the host."""

    def __init__(self, settings: IndexSettings) -> None:
        self._settings = settings
        self._transports: dict[tuple[str, str, int], httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = str(request.url)
        with self._lock:
            if origin(url) not in self._transports:
                self._transports[origin(url)] = self._open(url)
        return self._transports[origin(url)].handle_request(request)

    def _open(self, url: str) -> httpx.HTTPTransport:
        settings = self._settings
        _, host, port = origin(url)
        verify = {host, f"{host}:{port}"}.isdisjoint(settings.trusted_hosts)
        context = _tls(settings.authorities, settings.client_cert, verify)
        proxy = settings.proxy_for(url)
        if proxy is None:
            return httpx.HTTPTransport(verify=context)
        if not proxy.startswith(("http://", "https://")):
            raise BadInput(f"cannot use the proxy {redact(proxy)}", "Name an http:// or https:// proxy.")
        own_context = _tls(settings.authorities, None, True) if proxy.startswith("https") else None
        return httpx.HTTPTransport(verify=context, proxy=httpx.Proxy(proxy, ssl_context=own_context))

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


@functools.lru_cache(maxsize=8)  # Parsing the authorities takes longer than a small download.
def _tls(authorities: tuple[Path, ...], client_cert: Path | None, verify: bool) -> ssl.SSLContext:
    context = httpx.create_ssl_context(verify=verify, trust_env=False)
    context.load_default_certs()
    path = None
    try:
        for path in authorities:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
        if path := client_cert:
            context.load_cert_chain(path, password="")
    except OSError:
        raise BadInput(
            f"cannot load the certificates in {path}",
            "It must be a readable PEM file; a client certificate's also holds its key, unencrypted.",
        ) from None
    return context


def retrying(
    attempt: Callable[[], T],
    url: str,
    settings: IndexSettings,
    stop: threading.Event | None = None,
    progress: Callable[[], int] = lambda: 0,
) -> T:
    """Repeat while failures look passing. An attempt that gets further than any before is free."""
    stop = stop or threading.Event()
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            failures = 0 if progress() > furthest else failures + 1
            furthest = max(furthest, progress())
            if failures > settings.retries or not _is_passing(error):
                raise _explain(error, url, settings) from None
            asked = (
                error.response.headers.get("Retry-After", "")
                if isinstance(error, httpx.HTTPStatusError)
                else ""
            )
        pause = int(asked) if asked.isdecimal() else FIRST_PAUSE * 2 ** min(failures - 1, 8)
        if stop.wait(min(pause, _LONGEST_PAUSE)):
            raise Stopped


def _is_passing(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _PASSING
    lasting = (
        isinstance(error, httpx.UnsupportedProtocol) or "CERTIFICATE" in str(error) or "407" in str(error)[:3]
    )
    return isinstance(error, httpx.TransportError) and not lasting


def _explain(error: Exception, url: str, settings: IndexSettings) -> SurroundingsError:
    cause = str(error) or type(error).__name__
    remedy = "Check the network, then run the command again: it carries on where it stopped."
    if isinstance(error, httpx.HTTPStatusError):
        status = error.response.status_code
        cause = f"the server answered {status} {httpx.codes.get_reason_phrase(status)}"
        if status in (401, 403):
            sent = "refused the" if "Authorization" in error.request.headers else "needs"
            remedy = (
                f"{error.request.url.host} {sent} credentials. They are read from ~/.netrc, "
                "and from the index's address in your pip or uv configuration."
            )
        elif status not in _PASSING:
            remedy = "Check the index's address in the spec, and in your pip or uv configuration."
    elif isinstance(error, httpx.TimeoutException):
        cause = "the server did not answer in time"
    elif "CERTIFICATE_VERIFY" in cause:
        remedy = "For a private CA, name its certificate in PIP_CERT or SSL_CERT_FILE."
    elif "CERTIFICATE" in cause:
        remedy = "Name a client certificate that the server accepts in PIP_CLIENT_CERT or SSL_CLIENT_CERT."
    through = f" through the proxy {proxy}" if (proxy := settings.proxy_for(url)) else ""
    return SurroundingsError(redact(f"cannot fetch {url}{through} ({cause})"), remedy)
