"""Text files as editors on any system save them."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from imgbuild.errors import BadInput
from imgbuild.host.credentials import TOKEN
from imgbuild.spec.model import Origin

# Faults in a spec, gathered so that one run reports them all.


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


TOML_NESTING = 64


class InvalidAt(Invalid):
    """A fault after which the rest of the file cannot be read."""

    def __init__(self, line: int, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.line = line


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
    text = re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if marker := re.search(r"^(<{7}|>{7})( |$)", text, re.MULTILINE):
        raise InvalidAt(line_at(text, marker.start()), "this is a merge marker", "Finish the merge.")
    return text


def parse_toml(text: str) -> dict[str, Any]:
    too_deep = InvalidAt(1, f"the nesting is over the limit of {TOML_NESTING} levels", "Check the brackets.")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"line (\d+)", str(error))
        raise InvalidAt(
            int(line[1]) if line else 1, f"this is not TOML: {error}", "Mend that line."
        ) from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(TOML_NESTING + 1):
        members = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for each in members for it in each if isinstance(it, dict | list)]
    if level:
        raise too_deep
    return table


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
