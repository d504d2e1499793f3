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
TOKEN = r"""(?ax:
    (?:hf|api_org|gh[pousr]|npm|r8|gsk|pnu|lin_api|ntn|shp(?:at|ca|pa|ss))_[A-Za-z0-9]{32,}
  | (?:hf_oauth|github_pat|wandb_v1|lsv2_(?:pt|sk)|pcsk|do[opr]_v1|dckr_[po]at|glsa|sntry[su])_[\w-]{27,}
  | (?:gl(?:pat|dt|rt|cbt|ptt|oas)|xox[abeprs]|xapp-\d|GOCSPX|tskey-[a-z]+)-[\w-]{20,}
  | (?:sk-(?:proj|svcacct|admin|ant-[a-z]+\d\d|or-v1|lf)|nvapi|pypi(?=-AgE)|xkeysib)-[\w-]{32,}
  | (?:sk|pplx|xai|pul|tvly|tvly-dev)-[A-Za-z0-9]{32,} | AKIA(?=\w*[\dBJOUXZ])[A-Z0-9]{16}\b  # No peptide.
  | [sr]k_live_[A-Za-z0-9]{20,} | dapi[0-9a-f]{32} | AIzaSy[\w-]{33}
  | (?:AKCp|cmVmdGtu|ABSKQmVk|AGE-SECRET-KEY-1)[A-Za-z0-9]{50,}
  | (?<=\bSG\.)[\w-]{22}\.[\w-]{43} | (?<=\bya29\.)[\w-]{60,} | (?<=\bhv[sb]\.)[\w-]{24,}
  | (?<=\.atlasv1\.)[\w-]{60,} | (?<=\d{8}:)AA[\w-]{33}\b
)"""
"""Tokens that their issuers mark, so that scanners can find them. gitleaks' rules list most of these."""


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
    """Mask URLs' credentials, their query strings, marked tokens, and the configuration's passwords."""
    for secret in sorted(_secrets.copy(), key=len, reverse=True):
        text = text.replace(secret, "****")
    text = re.sub(rf"\b{TOKEN}", "****", text)
    # A password may hold a slash. After a port, or with no colon before it, an @ starts a git ref.
    text = re.sub(r"(?<=://)(?:[^/\s]*|[^/\s:@[]*:(?!\d+/)[^\s@]*)@(?!sha256:)", "****@", text)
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
