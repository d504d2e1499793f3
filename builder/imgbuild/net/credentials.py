"""Keeping passwords apart from addresses, and out of messages."""

import base64
import netrc
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from imgbuild.errors import BadInput

# Every secret that this process has read, in each spelling in which a tool might echo it.
_secrets: set[str] = set()
# Masking a shorter one would only garble messages, and show where it occurs.
SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Login:
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    """A registry's OAuth refresh token, which stands in for the password."""
    registry_token: str = field(default="", repr=False)
    """A bearer token that a registry takes as it is."""

    def __post_init__(self) -> None:
        if len(self.secret) >= SHORTEST_SECRET:
            _secrets.update((self.secret, quote(self.secret, safe=""), self.basic()))

    @property
    def secret(self) -> str:
        """Some servers take a token as the user, with no password or with a fixed one."""
        return self.user if self.password in ("", "x-oauth-basic") else self.password

    def basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.password}".encode()).decode()


def redact(text: str) -> str:
    """Mask URLs' credentials, their query strings, and every password from the configuration."""
    for secret in sorted(_secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, "****")
    text = re.sub(r"(?<=://)[^/\s]*@(?!sha256:)", "****@", text)
    text = re.sub(r"(://[^\s/]+/t/)[^\s/]+", r"\1****", text)  # A conda channel's token.
    return re.sub(r"(://[^\s?]+\?)[^\s'\"`)]+", r"\1****", text)


def split_login(url: str) -> tuple[str, Login | None]:
    """Return the address without its credentials, and those."""
    try:
        parts = urlsplit(url)
        valid = parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise BadInput(
            "an index or proxy address in your configuration is not a valid URL",
            "Check `pip config list` and the UV_* variables. In a password, percent-encode / # and ?.",
        )
    if "@" not in parts.netloc:
        return url, None
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return bare, Login(unquote(parts.username or ""), unquote(parts.password or ""))


def with_login(url: str, login: Login | None) -> str:
    if login is None:
        return url
    return url.replace("://", f"://{quote(login.user, safe='')}:{quote(login.password, safe='')}@", 1)


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def read_netrc() -> dict[str, Login]:
    """Read logins by host name. As for pip, a file that cannot be read or parsed counts as empty."""
    path = Path(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
    try:
        hosts = netrc.netrc(path).hosts
    except (OSError, UnicodeError, netrc.NetrcParseError):
        return {}
    return {
        host.lower(): Login(user or account or "", word or "")
        for host, (user, account, word) in hosts.items()
    }
