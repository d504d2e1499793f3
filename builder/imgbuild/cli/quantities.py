"""Ages and sizes as people type them."""

import re
from collections.abc import Mapping
from datetime import timedelta

from imgbuild.errors import BadInput

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def parse_age(text: str) -> timedelta:
    return timedelta(seconds=_parse(text, _SECONDS, "an age", "12h, 30d or 2w"))


def parse_size(text: str) -> int:
    return _parse(text, _BYTES, "a size", "500MB or 20GB")


def _parse(text: str, units: Mapping[str, int], what: str, examples: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if match is None or match[2] not in units or (units is _SECONDS and len(match[1]) > 7):
        raise BadInput(f"{text!r} is not {what}", f"Write it as {examples}.")
    return int(float(match[1]) * units[match[2]])
