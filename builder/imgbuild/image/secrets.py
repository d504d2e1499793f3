"""Hands the host's mirrors, logins and CA bundle to a build, as secrets that no layer keeps.

What the steps wrote is then searched for the passwords that they were given.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from imgbuild.errors import BadInput, Refused
from imgbuild.host.cache import secret_dir
from imgbuild.host.credentials import SHORTEST_SECRET, Login, origin, redact
from imgbuild.host.files import read_chunks
from imgbuild.host.process import proxy_variables
from imgbuild.image.base import is_bootstrapped
from imgbuild.image.bootstrap import apt_mirror, apt_proxy_config
from imgbuild.image.workspace import Workspace
from imgbuild.oci.model import Descriptor, Image, Layer
from imgbuild.oci.reading import member_content, member_path, read_layer
from imgbuild.oci.store import Store
from imgbuild.spec.model import Spec

_LOGIN = re.compile(r"://(?P<user>[^/\s:]*)(?::(?P<password>[^/\s]*))?@(?P<host>[\w.:\[\]-]+)")


@dataclass(frozen=True)
class Secrets:
    contents: dict[str, str]
    """By secret ID."""
    others: dict[Login, str] = field(default_factory=dict)
    """The logins in a project's own files, which no step is given but which may be copied."""
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the spec's `secrets` names."""

    @property
    def logins(self) -> dict[Login, str]:
        """Each login that a step can read, in a secret or in a proxy variable, with what to call it."""
        proxies = (f"://{address.rpartition('://')[2]}" for address in proxy_variables().values())
        matches = _LOGIN.finditer("\n".join([*self.contents.values(), *self.variables.values(), *proxies]))
        hosts = {Login(unquote(it["user"]), unquote(it["password"] or "")): it["host"] for it in matches}
        values = {Login(it.strip()): f"the value of {name}" for name, it in self.variables.items() if it}
        return values | {login: f"the password for {host}" for login, host in (hosts | self.others).items()}

    @contextmanager
    def files(self) -> Iterator[dict[str, Path]]:
        with secret_dir() as folder:
            for name, text in (self.contents | self.variables).items():
                (folder / name).write_bytes(os.fsencode(text))
            yield {name: folder / name for name in self.contents | self.variables}


def build_secrets(work: Workspace, parent: Image) -> Secrets:
    """Gather the secrets for a build's steps.

    A base that came from the host's Debian mirror keeps using that mirror.
    """
    base, settings = work.recipe.lock.base, work.context.indexes
    mirror = apt_mirror(base, work.context.settings, from_host=is_bootstrapped(parent)) if base.apt else None
    if mirror and not mirror.archive.startswith("http"):
        mirror = None
    contents = {
        "ca": bundle.read_text() if (bundle := settings.ca_bundle) else "",
        "pip": settings.pip_conf(work.recipe.spec.indexes),
        "apt": apt_proxy_config(),
        "apt-sources": mirror.sources(base) if mirror else "",
    }
    own = {it.login: origin(it.url)[1] for it in work.recipe.spec.more_indexes if it.login}
    variables = {name: os.environ[name] for name in work.recipe.spec.secrets if name in os.environ}
    for line in "\n".join(variables.values()).splitlines():
        Login(line.strip())  # So that redact() knows it. An engine's log has a key's lines apart.
    return Secrets({name: text for name, text in contents.items() if text}, own, variables)


def require_secrets(spec: Spec, lines: str) -> None:
    for name in spec.secrets:
        if name not in os.environ and f",id={name}," in lines:
            raise BadInput(
                f"a step has to run, and {name} is not set",
                f"Export it. To go without, set it to nothing: `{name}= imgbuild build {spec.typed}`.",
                origin=spec.origin("secrets"),
            )


class Leak(Refused):
    """An image holds a password."""


def refuse_leaks(
    store: Store, image: Image, start: Image, os_files: Image, logins: Mapping[Login, str]
) -> None:
    """Search the config of `image` and the layers that it adds to `start`, and evict what holds a password.

    `logins` says what to call each.
    """
    added = image.layers[len(start.layers) :]
    for login, what in logins.items():
        if found := _find(store, image, added, login, os_files):
            for blob in found:
                store.evict(blob.digest)
            raise Leak(
                redact(f"{what} is in {', '.join(found.values())}; the image was dropped"),
                "Keep it out of the spec and of what is copied, and have the step that writes it remove it "
                "again: a later step's removal leaves it in the layer.",
            )


def _find(
    store: Store, image: Image, layers: Sequence[Layer], login: Login, os_files: Image
) -> dict[Descriptor, str]:
    """Find the blobs that hold a login's secret.

    A very short password occurs by chance, and one that the OS's own files hold is an ordinary word. These
    count only together with their user.
    """
    if len(login.secret) >= SHORTEST_SECRET:
        found = _search(store, image, layers, login.secret)
        if not found or login.secret != login.password:
            return found
        if not any(_first_match(_files(store, it), {login.secret.encode()}) for it in os_files.layers):
            return found
    return _search(store, image, layers, f"{login.user}:{login.password}") if login.password else {}


def _search(store: Store, image: Image, layers: Iterable[Layer], secret: str) -> dict[Descriptor, str]:
    """Return the blobs that hold the secret, each with the first place in it."""
    needles = _spellings(secret)
    places = {layer.blob: _first_match(_files(store, layer), needles) for layer in layers}
    places[image.config] = _first_match([("the image's settings", [store.read(image.config)])], needles)
    return {blob: place for blob, place in places.items() if place}


def _spellings(secret: str) -> set[bytes]:
    """List a secret's spellings: plain and percent-encoded, and either of those anywhere inside base64."""
    encoded = {quote(secret, safe=""), quote(secret), quote_plus(secret)}
    encoded |= {re.sub(r"%\w\w", lambda match: match[0].lower(), text) for text in encoded}
    found = {os.fsencode(text) for text in (secret, *encoded)}
    for text in list(found):
        for shift in range(3):
            # Only the digits that no neighbouring byte has a part in.
            digits = slice(-(-8 * shift // 6), 8 * (shift + len(text)) // 6)
            found |= {base64.b64encode(bytes(shift) + text, last)[digits] for last in (b"+/", b"-_")}
    return {it.translate(None, b"\r\n") for it in found}


def _files(store: Store, layer: Layer) -> Iterator[tuple[str, Iterable[bytes]]]:
    with read_layer(store, layer) as archive:
        for member in archive:
            names = "\0".join([member.name, member.linkname, *member.pax_headers.values(), ""])
            content = read_chunks(member_content(archive, member)) if member.isreg() else ()
            yield member_path(member.name), chain([names.encode(errors="replace")], content)


def _first_match(files: Iterable[tuple[str, Iterable[bytes]]], needles: set[bytes]) -> str | None:
    overlap = max(map(len, needles))
    for name, chunks in files:
        window = b""
        for chunk in chunks:
            # base64 is often broken into lines.
            window = window[-overlap:] + chunk.translate(None, b"\r\n")
            if any(needle in window for needle in needles):
                return name
    return None
