"""The entries of `conda`, which are conda's match specs. rattler reads them."""

import re
from typing import TYPE_CHECKING

from imgbuild.spec.text import Invalid, shown
from imgbuild.spec.values import trimmed

if TYPE_CHECKING:
    from rattler import MatchSpec

CHANNEL_NAME = r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)*"
_REMEDY = "Write one package an entry, such as hmmer, openmm>=8 or bioconda::hhsuite=3.3."


def match_spec(text: str) -> "MatchSpec":
    # rattler is slow to import, and most specs have no `conda`.
    from rattler import MatchSpec
    from rattler.exceptions import InvalidMatchSpecError

    try:
        return MatchSpec(text)
    except InvalidMatchSpecError:
        raise Invalid(f"{shown(text)} is not a conda package", _REMEDY) from None


def conda_name(text: str) -> str:
    return str(match_spec(text).name.normalized)


def conda_entry(text: str) -> str:
    """Check an entry, and keep it as typed."""
    text = trimmed(text)
    if "://" in text:
        raise _is_an_address()
    parsed = match_spec(text)
    if parsed.channel and not re.fullmatch(CHANNEL_NAME, parsed.channel.name or "", re.ASCII):
        raise _is_an_address()
    # To rattler the second of two names is a version.
    if re.match(r"==[A-Za-z]", parsed.version or ""):
        raise Invalid(f"{shown(text)} is not one conda package", _REMEDY)
    return text


def _is_an_address() -> Invalid:
    return Invalid(
        "a channel goes by its name here, since a lock holds no address",
        "Write CHANNEL::NAME, and give the address in ~/.condarc: `custom_channels: {CHANNEL: https://HOST}`.",
    )
