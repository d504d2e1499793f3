"""Searches what a build's steps wrote for the passwords that the build was given."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from urllib.parse import quote, quote_plus

from imgbuild import oci
from imgbuild.errors import Refused
from imgbuild.files import read_chunks
from imgbuild.net.credentials import SHORTEST_SECRET, Login, redact
from imgbuild.oci import Descriptor, Image, Layer, Store


class Leak(Refused):
    """An image holds a password."""


def refuse_leaks(
    store: Store, image: Image, start: Image, os_files: Image, logins: Mapping[Login, str]
) -> None:
    """Search the config of `image` and the layers that it adds to `start`, and evict what holds a password.

    `logins` gives each one's host.
    """
    added = image.layers[len(start.layers) :]
    for login, host in logins.items():
        if found := _find(store, image, added, login, os_files):
            for blob in found:
                store.evict(blob.digest)
            raise Leak(
                redact(f"the password for {host} is in {', '.join(found.values())}; the image was dropped"),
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
    found = {text.encode() for text in (secret, *encoded)}
    for text in list(found):
        for shift in range(3):
            # Only the digits that no neighbouring byte has a part in.
            digits = slice(-(-8 * shift // 6), 8 * (shift + len(text)) // 6)
            found |= {base64.b64encode(bytes(shift) + text, last)[digits] for last in (b"+/", b"-_")}
    return found


def _files(store: Store, layer: Layer) -> Iterator[tuple[str, Iterable[bytes]]]:
    with oci.read_layer(store, layer) as archive:
        for member in archive:
            names = "\0".join([member.name, member.linkname, *member.pax_headers.values(), ""])
            content = read_chunks(oci.member_content(archive, member)) if member.isreg() else ()
            yield oci.member_path(member.name), chain([names.encode(errors="replace")], content)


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
