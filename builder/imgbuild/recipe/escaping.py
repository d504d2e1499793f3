"""Template filters that keep users' text as text in a Dockerfile."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Mapping

from imgbuild.errors import BadInput


def _one_line(text: object) -> str:
    if re.search(r"[\x00-\x08\x0a-\x1f]", str(text)):
        raise BadInput(
            f"a Dockerfile cannot hold the line break or control character in {text!r}",
            "Put the value on one line, or ship it as a file with `copy`.",
        )
    return str(text)


def escaped(text: object) -> str:
    """Escape text for use between double quotes in ENV, LABEL and WORKDIR."""
    return re.sub(r'[\\"$]', r"\\\g<0>", _one_line(text))


def quoted(text: object) -> str:
    return f'"{escaped(text)}"'


def word(text: object) -> str:
    """Escape an element of COPY's array, which is expanded as an unquoted word after its JSON is read."""
    return re.sub(r"""[\\"'$]""", r"\\\g<0>", _one_line(text))


def array(items: Iterable[str]) -> str:
    return json.dumps(list(items), ensure_ascii=False)


def shell(text: object) -> str:
    return shlex.quote(_one_line(text))


def pairs(values: Mapping[str, str]) -> str:
    def key(name: str) -> str:
        return name if re.fullmatch(r"\w[\w./-]*", name, re.ASCII) else quoted(name)

    return " \\\n    ".join(f"{key(name)}={quoted(value)}" for name, value in values.items())


FILTERS: dict[str, Callable[..., str]] = {f.__name__: f for f in (escaped, quoted, word, array, shell, pairs)}
