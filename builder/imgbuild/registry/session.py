"""Requests to one registry: the scheme, logins, redirects and retries."""

import ssl
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.net.connections import USER_AGENT
from imgbuild.net.retries import Transient, is_transient_status, retrying
from imgbuild.oci.reference import HUB, Reference
from imgbuild.progress import say
from imgbuild.registry.connection import INSECURE_VARIABLE, UPLOAD_TIMEOUT, is_plain_allowed, registry_client
from imgbuild.registry.tokens import Authoriser, Scopes

T = TypeVar("T")
Body = bytes | Callable[[], Iterable[bytes]] | None
"""A stream comes as a function, so that it can be sent again."""

PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
"""Seconds before each new attempt, unless the registry says how long to wait."""
_MAX_REDIRECTS = 10
_MAX_LOGINS = 3


class NoAnswer(SurroundingsError):
    """No registry answered at all. A 401, a 404 and a 429 are answers."""


class RateLimited(SurroundingsError):
    """The registry keeps answering 429."""


class Missing(SurroundingsError):
    """The registry answered 404."""


class SentAway(Exception):
    """The registry redirected to another host."""


class Session:
    """Safe to share between threads."""

    def __init__(self, reference: Reference, actions: str) -> None:
        self.registry = reference.registry
        self.host = "registry-1.docker.io" if self.registry == HUB else self.registry
        self.scheme = "https"
        self._scope = f"repository:{reference.repository}:{actions}"
        self._client = registry_client(self.registry)
        self._authoriser = Authoriser(reference, self._send_login)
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

    def send(
        self,
        method: str,
        target: str | httpx.URL,
        *,
        headers: Mapping[str, str] | None = None,
        body: Body = None,
        scopes: Scopes = (),
        stay: bool = False,
    ) -> httpx.Response:
        """Make one attempt, logged in, and follow redirects. The caller reads and closes the response.

        With `stay`, a redirect to another host raises SentAway.
        """
        logins = 0
        for _ in range(_MAX_REDIRECTS + _MAX_LOGINS):
            own = httpx.URL(f"{self.scheme}://{self.host}")
            url = own.join(target)
            at_registry = (url.scheme, url.netloc) == (own.scheme, own.netloc)
            self._require_tls(url)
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
                    raise SentAway
            elif response.status_code == 401 and at_registry and logins < _MAX_LOGINS:
                # Only the registry itself may say where the login goes.
                response.close()
                logins += 1
                self._authoriser.challenged(response)
            else:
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
            if not following or following.url.copy_with(raw_path=b"/") != request.url.copy_with(
                raw_path=b"/"
            ):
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

    def _require_tls(self, url: httpx.URL) -> None:
        host = url.netloc.decode()
        if url.scheme != "https" and not (is_plain_allowed(self.registry) and is_plain_allowed(host)):
            raise SurroundingsError(
                f"{self.registry} sends its clients to {host} without TLS",
                f"If that is intended, name both hosts in {INSECURE_VARIABLE}.",
            )

    def _may_be_plain(self, error: httpx.ConnectError) -> bool:
        return is_plain_allowed(self.registry) and not _caused_by(error, ssl.SSLCertVerificationError)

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
        words = "".join(filter(str.isprintable, f"{error['code']}: {error.get('message', '')}"))
        return f"{status}, {words[:300]}"
    except (ValueError, LookupError, TypeError, httpx.HTTPError):
        return status
    finally:
        response.close()


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    while error is not None and not isinstance(error, kind):
        error = error.__cause__ or error.__context__
    return error is not None
