"""Faults in a spec, gathered so that one run reports them all."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from imgbuild.errors import BadInput
from imgbuild.net.credentials import TOKEN
from imgbuild.spec.model import Origin

_MOST_SHOWN = 30


class Invalid(ValueError):
    """A bad value. Whoever catches it knows the file and the line."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy


@dataclass(frozen=True)
class SpecError:
    origin: Origin
    message: str
    remedy: str


def report(problems: list[SpecError]) -> BadInput:
    found = sorted(dict.fromkeys(problems), key=lambda p: (p.origin.file, p.origin.line))
    lines = [f"{p.origin}: {p.message}\n  {p.remedy}" for p in found[:_MOST_SHOWN]]
    if len(found) > _MOST_SHOWN:
        lines.append(f"... and {len(found) - _MOST_SHOWN} more")
    if len(found) > 1:
        lines.insert(0, f"{len(found)} problems")
    return BadInput("\n".join(lines))


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100], list(choices), n=1, cutoff=0.6)), None)


def shown(text: str) -> str:
    """Return a value as a message may quote it: short, printable, and without a password or a token."""
    text = re.sub(rf"\b{TOKEN}", "****", text)
    before, scheme, rest = text.partition("://")
    if scheme:
        # A password may hold a slash. With no colon before it, an @ after a slash starts a git ref.
        is_ref = re.fullmatch(r"[^:@]*(:\d+)?/[^@]*@[^@]*", rest)
        text = f"{before}://{(rest if is_ref else rest.rpartition('@')[2]).partition('?')[0]}"
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
