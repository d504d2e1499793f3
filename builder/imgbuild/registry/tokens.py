"""Answers a registry's challenge, with a password or with bearer tokens that are renewed as they expire."""

import re
import threading
import time
from collections.abc import Callable
from functools import cached_property

import httpx

from imgbuild.errors import SurroundingsError
from imgbuild.net.credentials import Login
from imgbuild.oci.reference import Reference
from imgbuild.registry.connection import is_plain_allowed
from imgbuild.registry.logins import find_login

Scopes = tuple[str, ...]
Send = Callable[[httpx.Request], httpx.Response]

_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_DEFAULT_LIFE = 60
_USED_SHARE = 0.8
"""A token is renewed early, because a 401 in answer to an upload costs the whole upload."""


class LoginNeeded(SurroundingsError):
    """The registry refused, and no login is saved for it."""


class OutOfScope(SurroundingsError):
    """The token service took the login, and the registry then refused its token."""


class Authoriser:
    def __init__(self, reference: Reference, send: Send) -> None:
        self._reference = reference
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
        except (ValueError, KeyError, AttributeError, TypeError):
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
        plain = is_plain_allowed(self._reference.registry) and is_plain_allowed(realm.netloc.decode())
        if realm.scheme == "https" or (realm.scheme == "http" and plain):
            return realm
        raise SurroundingsError(
            f"{self._reference.registry} asks for a login at {str(realm)!r}, which is not HTTPS",
            "Give its token service TLS, or name both hosts in IMGBUILD_INSECURE_REGISTRIES.",
        )
