"""Reads text files as editors save them, and gathers their faults, so that one run reports them all."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from imgbuild.errors import BadInput
from imgbuild.host.credentials import TOKEN
from imgbuild.spec.model import Origin

_TOML_NESTING = 64
_MOST_SHOWN = 30


class Invalid(BadInput, ValueError):
    """A bad value. Whoever catches it knows the file and the line."""


class InvalidAt(Invalid):
    """A fault after which the rest of the file cannot be read."""

    def __init__(self, line: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.line = line


class SpecError(NamedTuple):
    origin: Origin
    cause: str
    remedy: str


@contextmanager
def gathering(problems: list[SpecError], origin: Origin, key: str = "") -> Iterator[None]:
    """Add the block's fault to `problems`, and go on after the block."""
    try:
        yield
    except Invalid as fault:
        place = Origin(origin.file, fault.line) if isinstance(fault, InvalidAt) else origin
        problems.append(SpecError(place, f"{key}: {fault.cause}" if key else fault.cause, fault.remedy))


def report(problems: list[SpecError]) -> BadInput:
    """Make one error of them. It has an origin only if there is one problem."""
    found = sorted(dict.fromkeys(problems), key=lambda it: (it.origin.file, it.origin.line))
    if len(found) == 1:
        return BadInput(found[0].cause, found[0].remedy, origin=found[0].origin)
    lines = [f"{it.origin}: {it.cause}\n  {it.remedy}" for it in found[:_MOST_SHOWN]]
    if len(found) > _MOST_SHOWN:
        lines.append(f"... and {len(found) - _MOST_SHOWN} more")
    return BadInput("\n".join([f"{len(found)} problems", *lines]))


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


def read_text(path: Path, limit: int) -> str:
    """Return the file's text, without a byte-order mark and with Unix line ends."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise InvalidAt(1, f"cannot read the file: {error.strerror}", "Check its permissions.") from None
    if len(data) > limit:
        raise InvalidAt(1, f"the file is over the limit of {limit // 1024} KiB", "Split it, or shorten it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        # Guessing a code page would put the wrong letters into an image without a word.
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidAt(line, "this line is not UTF-8 or UTF-16 text", "Save the file as UTF-8.") from None
    # It would count as two line ends, which changes what a continued line or a script means.
    if (at := text.find("\r\r\n")) >= 0:
        raise InvalidAt(
            line_at(text, at), "this line ends in two carriage returns", "Save it with LF or CRLF."
        )
    text = re.sub(r"\r\n?", "\n", text)
    if marker := re.search(r"^(<{7}|>{7})( |$)", text, re.MULTILINE):
        raise InvalidAt(line_at(text, marker.start()), "this is a merge marker", "Finish the merge.")
    return text


def parse_toml(text: str) -> dict[str, Any]:
    too_deep = InvalidAt(1, f"the nesting is over the limit of {_TOML_NESTING} levels", "Check the brackets.")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"line (\d+)", str(error))
        raise InvalidAt(int(line[1]) if line else 1, f"this is not TOML: {error}", "Fix that line.") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(_TOML_NESTING + 1):
        members = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for each in members for it in each if isinstance(it, dict | list)]
    if level:
        raise too_deep
    return table


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
