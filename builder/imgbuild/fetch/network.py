"""An HTTP client for package indexes, with their credentials, and words for its failures."""

from collections.abc import Callable
from typing import TypeVar

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.fetch.settings import IndexSettings
from imgbuild.fetch.user_config import index_settings
from imgbuild.net.connections import open_client
from imgbuild.net.credentials import redact
from imgbuild.net.retries import is_transient_status, retrying

T = TypeVar("T")

FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_CONNECT_TIMEOUT = 15.0


def http_client(settings: IndexSettings | None = None) -> httpx.Client:
    """Make a client that follows redirects, and gives each request the credentials for its own host."""
    settings = settings or index_settings()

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
        raise explained(error, url, settings) from None


def explained(error: Exception, url: str, settings: IndexSettings) -> SurroundingsError:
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
        elif not is_transient_status(status):
            remedy = "Check the index's address in the spec, and in your pip or uv configuration."
    elif isinstance(error, httpx.TimeoutException):
        cause = "the server did not answer in time"
    elif "CERTIFICATE_VERIFY" in cause:
        remedy = "For a private CA, name its certificate in PIP_CERT or SSL_CERT_FILE."
    elif "CERTIFICATE" in cause:
        remedy = "Name a client certificate that the server accepts in PIP_CLIENT_CERT or SSL_CLIENT_CERT."
    through = f" through the proxy {proxy}" if (proxy := settings.proxy_for(url)) else ""
    return SurroundingsError(redact(f"cannot fetch {url}{through} ({cause})"), remedy)
