"""Requests to one registry: the scheme, logins, redirects and retries."""

import re
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from functools import cached_property
from typing import TypeVar

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.host.credentials import Login, origin
from imgbuild.host.files import MALFORMED
from imgbuild.host.http import USER_AGENT, Transient, is_transient_status, retrying
from imgbuild.host.progress import printable, say
from imgbuild.oci.logins import (
    INSECURE_VARIABLE,
    UPLOAD_TIMEOUT,
    find_login,
    is_plain_allowed,
    registry_client,
)
from imgbuild.oci.reference import HUB, Reference

T = TypeVar("T")
Body = bytes | Callable[[], Iterable[bytes]] | None
"""A stream comes as a function, so that it can be sent again."""
Scopes = tuple[str, ...]

PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
"""Seconds before each new attempt, unless the registry says how long to wait."""
_MAX_REDIRECTS = 10
_MAX_LOGINS = 3
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_DEFAULT_LIFE = 60
_USED_SHARE = 0.8
"""A token is renewed early, because a 401 in answer to an upload costs the whole upload."""


class LoginNeeded(SurroundingsError):
    """The registry refused, and no login is saved for it."""


class OutOfScope(SurroundingsError):
    """The token service took the login, and the registry then refused its token."""


class NoAnswer(SurroundingsError):
    """No registry answered at all. A 401, a 404 and a 429 are answers."""


class RateLimited(SurroundingsError):
    """The registry keeps answering 429."""


class Missing(SurroundingsError):
    """The registry answered 404."""


class SentAway(SurroundingsError):
    """The registry redirected to another host."""


class _Authoriser:
    """Answers a registry's challenge, with a password or with tokens that are renewed as they expire."""

    def __init__(
        self, reference: Reference, insecure: Collection[str], send: Callable[[httpx.Request], httpx.Response]
    ) -> None:
        self._reference = reference
        self._insecure = insecure
        self._send = send
        self._lock = threading.Lock()
        self._scheme = ""
        self._challenge: dict[str, str] = {}
        self._tokens: dict[Scopes, tuple[str, float]] = {}

    @cached_property
    def login(self) -> Login | None:
        """Looked up only once the registry asks, as a credential helper may prompt."""
        return find_login(self._reference)

    def header(self, scopes: Scopes) -> str | None:
        with self._lock:
            if self._scheme == "basic":
                return f"Basic {self.login.basic()}" if self.login else None
            if self._scheme != "bearer":
                return None
            if scopes not in self._tokens or self._tokens[scopes][1] <= time.monotonic():
                self._tokens[scopes] = self._fetch_token(scopes)
            return self._tokens[scopes][0]

    def challenged(self, response: httpx.Response) -> None:
        """Learn from a 401, and drop the token that it turned down."""
        offers = response.headers.get_list("WWW-Authenticate") or [""]
        offer = next((offer for offer in offers if offer.lower().startswith("bearer")), offers[0])
        refused = response.request.headers.get("Authorization")
        with self._lock:
            self._scheme = offer.partition(" ")[0].lower()
            self._challenge = {key.lower(): quoted or bare for key, quoted, bare in _PARAMETER.findall(offer)}
            self._tokens = {scopes: token for scopes, token in self._tokens.items() if token[0] != refused}

    def refusal(self, detail: str, *, of_token: bool = False) -> SurroundingsError:
        registry = self._reference.registry
        who = "the saved login" if self.login else "access without a login"
        with_login = OutOfScope if of_token and self._scheme == "bearer" else SurroundingsError
        return (with_login if self.login else LoginNeeded)(
            f"{registry} refused {who} for {self._reference.repository} ({detail})",
            f"Check the repository's name, and run `docker login {registry}` as someone with rights to it.",
        )

    def _fetch_token(self, scopes: Scopes) -> tuple[str, float]:
        if self.login and self.login.registry_token:
            return f"Bearer {self.login.registry_token}", float("inf")
        asked = time.monotonic()
        response = self._send(self._token_request(scopes))
        if response.status_code in (400, 401, 403):
            # A helper's own secret may have expired, so ask it once more.
            stale = self.__dict__.pop("login")
            if self.login != stale:
                response = self._send(self._token_request(scopes))
        if not response.is_success:
            raise self.refusal(f"its token service answered {response.status_code}")
        try:
            answer = response.json()
            token = answer.get("token") or answer["access_token"]
            life = float(answer.get("expires_in") or _DEFAULT_LIFE)
        except MALFORMED:
            raise self.refusal("its token service sent no token") from None
        return f"Bearer {token}", asked + life * _USED_SHARE

    def _token_request(self, scopes: Scopes) -> httpx.Request:
        login, realm = self.login, self._realm()
        service = {"service": self._challenge["service"]} if "service" in self._challenge else {}
        if login and login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            form = {**service, **grant, "client_id": "imgbuild", "scope": " ".join(scopes)}
            return httpx.Request("POST", realm, data=form)
        url = realm.copy_merge_params({**service, "scope": list(scopes)})
        return httpx.Request("GET", url, headers={"Authorization": f"Basic {login.basic()}"} if login else {})

    def _realm(self) -> httpx.URL:
        try:
            realm = httpx.URL(self._challenge.get("realm", ""))
        except httpx.InvalidURL:
            realm = httpx.URL()
        if _is_safe(self._reference.registry, realm, self._insecure):
            return realm
        raise SurroundingsError(
            f"{self._reference.registry} asks for a login at {str(realm)!r}, which is not HTTPS",
            f"Give its token service TLS, or name both hosts in {INSECURE_VARIABLE}.",
        )


class Session:
    """Safe to share between threads."""

    def __init__(self, reference: Reference, actions: str, insecure: Collection[str]) -> None:
        self.registry, self._insecure = reference.registry, insecure
        self._host = "registry-1.docker.io" if self.registry == HUB else self.registry
        self.scheme = "https"
        self._scope = f"repository:{reference.repository}:{actions}"
        self._client = registry_client(self.registry)
        self._authoriser = _Authoriser(reference, insecure, self._send_login)
        self._answered = False

    def close(self) -> None:
        self._client.close()

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until it meets no 429, 5xx or dropped connection, or the pauses run out."""

        def announce(error: Exception, pause: float) -> None:
            self._raise_if_lasting(error)
            if pause >= 1:
                say(f"{self.registry}: {_reason(error)}; trying again in {pause:.0f} s")

        try:
            return retrying(attempt, PAUSES, on_failure=announce)
        except (httpx.RequestError, Transient) as error:
            self._raise_if_lasting(error)
            if isinstance(error, Transient) and error.response and error.response.status_code == 429:
                raise self.rate_limited(str(error)) from None
            raise (SurroundingsError if self._answered else NoAnswer)(
                f"{self.registry} keeps failing: {_reason(error)}",
                "Run the command again when the registry is back; finished transfers are kept.",
            ) from None

    def request(
        self, method: str, target: str, headers: Mapping[str, str] | None = None, body: Body = None
    ) -> httpx.Response:
        return self.retry(lambda: self.send(method, target, headers=headers, body=body))

    def send(
        self,
        method: str,
        target: str | httpx.URL,
        *,
        headers: Mapping[str, str] | None = None,
        body: Body = None,
        scopes: Scopes = (),
        stay: bool = False,
        stream: bool = False,
    ) -> httpx.Response:
        """Make one attempt, logged in, and follow redirects.

        With `stay`, a redirect to another host raises SentAway. With `stream`, the caller reads and closes.
        """
        logins = 0
        for _ in range(_MAX_REDIRECTS + _MAX_LOGINS):
            own = httpx.URL(f"{self.scheme}://{self._host}")
            url = own.join(target)
            at_registry = (url.scheme, url.netloc) == (own.scheme, own.netloc)
            if not _is_safe(self.registry, url, self._insecure):
                raise SurroundingsError(
                    f"{self.registry} sends its clients to {url.netloc.decode()} without TLS",
                    f"If that is intended, name both hosts in {INSECURE_VARIABLE}.",
                )
            request = httpx.Request(method, url, headers=headers, content=body() if callable(body) else body)
            if callable(body):
                request.extensions["timeout"] = UPLOAD_TIMEOUT.as_dict()
            if at_registry and (authorization := self._authoriser.header((self._scope, *scopes))):
                request.headers["Authorization"] = authorization
            try:
                response = self._exchange(request)
            except httpx.ConnectError as error:
                # Another thread may have found the scheme meanwhile. TLS that has worked is never given up.
                settled = self._answered and self.scheme == "https"
                if settled or url.scheme == "http" or not at_registry or not self._may_be_plain(error):
                    raise
                self.scheme = "http"
                continue
            if response.has_redirect_location:
                response.close()
                target = url.join(response.headers["Location"])
                if stay and target.netloc != own.netloc:
                    raise SentAway(
                        f"{self.registry} redirects a listing to {target.host}", "Check the registry's proxy."
                    )
            elif response.status_code == 401 and at_registry and logins < _MAX_LOGINS:
                # Only the registry itself may say where the login goes.
                response.close()
                logins += 1
                self._authoriser.challenged(response)
            elif stream:
                return response
            else:
                with closing(response):
                    response.read()
                return response
        raise SurroundingsError(f"{self.registry} redirects without end", "Check the registry's proxy.")

    def failure(self, response: httpx.Response, doing: str) -> SurroundingsError:
        """Return the error for an answer that the caller did not expect."""
        detail = describe(response)
        if response.status_code in (401, 403):
            return self._authoriser.refusal(detail, of_token=True)
        return (Missing if response.status_code == 404 else SurroundingsError)(
            f"{self.registry} would not {doing} ({detail})",
            "Check that this is an OCI registry, and that the repository exists and allows it.",
        )

    def rate_limited(self, detail: str) -> RateLimited:
        return RateLimited(
            f"{self.registry} limits the rate of requests, and this host is over it ({detail})",
            f"Wait, or run `docker login {self.registry}`: a login usually has a higher limit.",
        )

    def _send_login(self, request: httpx.Request) -> httpx.Response:
        """Follow redirects within the token service's own origin, and no others."""
        for _ in range(_MAX_REDIRECTS):
            response = self._exchange(request)
            response.read()
            following = response.next_request
            if not following or origin(str(following.url)) != origin(str(request.url)):
                break
            request = following
        return response

    def _exchange(self, request: httpx.Request) -> httpx.Response:
        request.headers["User-Agent"] = USER_AGENT
        response = self._client.send(request, stream=True)
        self._answered = True
        if is_transient_status(response.status_code):
            raise Transient(describe(response), response)
        return response

    def _may_be_plain(self, error: httpx.ConnectError) -> bool:
        is_allowed = is_plain_allowed(self.registry, self._insecure)
        return is_allowed and not _caused_by(error, ssl.SSLCertVerificationError)

    def _raise_if_lasting(self, error: Exception) -> None:
        if not isinstance(error, httpx.RequestError):
            return
        reason = _reason(error)
        if _caused_by(error, ssl.SSLCertVerificationError):
            raise SurroundingsError(
                f"cannot trust the certificate of {error.request.url.host}: {reason}",
                f"Put its CA in /etc/docker/certs.d/{self.registry}/ca.crt, or in SSL_CERT_FILE.",
            ) from None
        if self._answered:
            return
        if "WRONG_VERSION_NUMBER" in reason or "RECORD_LAYER_FAILURE" in reason:
            raise SurroundingsError(
                f"{self.registry} does not speak TLS",
                f"To use it over plain HTTP, set {INSECURE_VARIABLE}={self.registry}.",
            ) from None
        if isinstance(error, httpx.ConnectError | httpx.TimeoutException | httpx.ProxyError):
            raise NoAnswer(
                f"no registry answered at {self.registry}: {reason}",
                "Check the name, the network and HTTPS_PROXY.",
            ) from None


def describe(response: httpx.Response) -> str:
    """Return the status, and the registry's own words if it sent any. Closes the response."""
    status = f"{response.status_code} {response.reason_phrase}".strip()
    try:
        response.read()
        error = response.json()["errors"][0]
        words = printable(f"{error['code']}: {error.get('message', '')}")
        return f"{status}, {words[:300]}"
    except (ValueError, LookupError, TypeError, httpx.HTTPError):
        return status
    finally:
        response.close()


def _is_safe(registry: str, url: httpx.URL, insecure: Collection[str]) -> bool:
    """Tell whether a registry may send its client, and so perhaps a login, to this address."""
    both_may_be_plain = all(is_plain_allowed(host, insecure) for host in (registry, url.netloc.decode()))
    return url.scheme == "https" or (url.scheme == "http" and both_may_be_plain)


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None
