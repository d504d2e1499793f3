"""HTTP: clients that use the user's proxy and certificates, retries, and a server on loopback."""

import functools
import ipaddress
import itertools
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

import imgbuild
from imgbuild.errors import BadInput
from imgbuild.host import tasks
from imgbuild.host.credentials import origin, redact, split_login

BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
USER_AGENT = f"imgbuild/{imgbuild.__version__}"
_LONGEST_PAUSE = 60.0
_LASTING_SERVER_ERRORS = (501, 505)

T = TypeVar("T")


@dataclass(frozen=True)
class Network:
    proxies: Mapping[str, str] = field(default_factory=dict, repr=False)
    """By scheme, with "no" for the hosts that are reached directly."""
    authorities: tuple[Path, ...] = ()
    """Files and folders of CA certificates, trusted besides the system's."""
    client_certs: tuple[tuple[Path, Path | None], ...] = ()
    """Each with its key, if that is in another file."""
    trusted_hosts: tuple[str, ...] = ()
    """Their certificates are not checked."""
    proxies_loopback: bool = True
    error: Callable[[str, str], Exception] = BadInput
    """What to raise for a setting that cannot be used."""

    def proxy_for(self, url: str) -> str | None:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        if proxy_bypass_environment(host, self.proxies) or (not self.proxies_loopback and is_loopback(host)):
            return None
        return self.proxies.get(parts.scheme) or self.proxies.get("all")

    def tls(self, *, verify: bool = True, for_proxy: bool = False) -> ssl.SSLContext:
        client_certs = () if for_proxy else self.client_certs
        files = [*self.authorities, *(path for path, _ in client_certs)]
        versions = tuple(path.stat().st_mtime_ns for path in files if path.exists())
        return _tls(self.authorities, client_certs, verify, self.error, versions)


def environment_proxies(instead: str | None = None) -> dict[str, str]:
    """Read the proxy variables. `instead` is a proxy to use in place of theirs."""
    found = {scheme: url for scheme, url in getproxies().items() if scheme in ("http", "https", "all", "no")}
    if instead:
        found |= {"http": instead, "https": instead}
    for scheme in found.keys() - {"no"}:
        found[scheme] = found[scheme] if "://" in found[scheme] else f"http://{found[scheme]}"
        split_login(found[scheme])  # So that redact() knows the password.
    return found


def open_client(
    network: Network, timeout: httpx.Timeout, sign: Callable[[httpx.Request], None] | None = None
) -> httpx.Client:
    """Make a client. With `sign`, which adds credentials to each request, it also follows redirects."""
    return httpx.Client(
        transport=_Routes(network),
        trust_env=False,
        follow_redirects=sign is not None,
        timeout=timeout,
        headers={"User-Agent": USER_AGENT},
        event_hooks={"request": [sign] if sign else []},
    )


def is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class _Routes(httpx.BaseTransport):
    """A transport for each origin, since the proxy and the check of certificates depend on the host."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._transports: dict[tuple[str, str, int], httpx.HTTPTransport] = {}
        self._lock = threading.Lock()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url = str(request.url)
        with self._lock:
            if origin(url) not in self._transports:
                self._transports[origin(url)] = self._open(url)
        return self._transports[origin(url)].handle_request(request)

    def _open(self, url: str) -> httpx.HTTPTransport:
        network = self._network
        scheme, host, port = origin(url)
        if scheme == "http":
            # Never used, so it is spared the reading of the authorities.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            context = network.tls(verify={host, f"{host}:{port}"}.isdisjoint(network.trusted_hosts))
        proxy = network.proxy_for(url)
        if proxy is None:
            return httpx.HTTPTransport(verify=context)
        if not proxy.startswith(("http://", "https://")):
            raise network.error(
                f"cannot use the proxy {redact(proxy)}",
                "Name an http:// or https:// proxy, in HTTPS_PROXY or in pip's configuration.",
            )
        own_context = network.tls(for_proxy=True) if proxy.startswith("https") else None
        return httpx.HTTPTransport(verify=context, proxy=httpx.Proxy(proxy, ssl_context=own_context))

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


@functools.lru_cache(maxsize=8)
def _tls(
    authorities: tuple[Path, ...],
    client_certs: tuple[tuple[Path, Path | None], ...],
    verify: bool,
    error: Callable[[str, str], Exception],
    versions: tuple[int, ...],
) -> ssl.SSLContext:
    """Make a context. It is cached by its files' `versions`: parsing outlasts a small download."""
    context = httpx.create_ssl_context(verify=verify, trust_env=False)
    context.load_default_certs()
    path = None
    try:
        for path in authorities:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
        for path, key in client_certs:
            context.load_cert_chain(path, key, password="")
    except OSError:
        raise error(
            f"cannot load the certificates in {path}",
            "It must be a readable PEM file. A client certificate needs its key too, unencrypted.",
        ) from None
    return context


class Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, response: httpx.Response | None = None) -> None:
        super().__init__(reason)
        self.response = response


def is_transient_status(status: int) -> bool:
    return status in (408, 425, 429) or (500 <= status < 600 and status not in _LASTING_SERVER_ERRORS)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return is_transient_status(error.response.status_code)
    if isinstance(error, httpx.TransportError):
        refused = "CERTIFICATE" in str(error) or str(error).startswith("407")
        return not (refused or isinstance(error, httpx.UnsupportedProtocol))
    return isinstance(error, Transient)


def retrying(
    attempt: Callable[[], T],
    pauses: Sequence[float],
    *,
    progress: Callable[[], int] = lambda: 0,
    on_failure: Callable[[Exception, float], None] = lambda error, pause: None,
) -> T:
    """Call `attempt` again after each pause, or as Retry-After says, and in the end raise its last failure.

    An attempt that makes more `progress` than any before starts the pauses over. `on_failure` hears of each
    failure that will be retried, and may raise.
    """
    left: Iterator[float] = iter(pauses)
    furthest = progress()
    while True:
        tasks.check_stopped()
        try:
            return attempt()
        except (httpx.HTTPError, Transient) as error:
            if progress() > furthest:
                left, furthest = itertools.chain([0.0], pauses), progress()
            elif isinstance(error, httpx.TimeoutException):
                left = itertools.islice(left, 2)  # Each further try costs a whole timeout.
            planned, asked = next(left, None), _retry_after(error)
            if planned is None or asked > _LONGEST_PAUSE or not _is_transient(error):
                raise
            pause = max(planned, asked)
            on_failure(error, pause)
        tasks.sleep(pause)


def _retry_after(error: Exception) -> float:
    response = error.response if isinstance(error, httpx.HTTPStatusError | Transient) else None
    asked = response.headers.get("Retry-After", "") if response is not None else ""
    return float(asked) if asked.isdecimal() else 0


class Handler(BaseHTTPRequestHandler):
    """Answers a program that imgbuild started, and logs nothing."""

    def answer(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serving(handler: type[Handler]) -> Iterator[int]:
    """Serve on a free port of 127.0.0.1, and yield its number."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
