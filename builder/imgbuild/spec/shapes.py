"""The shapes in which people write a list or a map, brought to one."""

import re
import shlex
from collections.abc import Callable

from imgbuild.spec.problems import Invalid
from imgbuild.spec.reading import Data
from imgbuild.spec.values import bounded

Shape = Callable[[Data], Data]


def one_or_many(value: Data) -> Data:
    return [bounded(value)] if isinstance(value, str) else value


def separated_by(separators: str) -> Shape:
    """Split text into names that cannot hold the separator, so that `apt: git curl` is two packages."""

    def split(value: Data) -> Data:
        if not isinstance(value, str):
            return value
        return [part for part in re.split(separators, bounded(value)) if part.strip()]

    return split


def arguments(value: Data) -> Data:
    """Split one string into words as a shell would. No shell runs it."""
    if not isinstance(value, str):
        return value
    remedy = "Write a list. For a shell, use [sh, -c, 'COMMAND']."
    bounded(value)
    try:
        words = shlex.split(value)
    except ValueError as error:
        raise Invalid(f"cannot split the command into words: {str(error).lower()}", remedy) from None
    if re.search(r"[|&;<>$`]", re.sub(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", "", value)):
        raise Invalid("the command has shell syntax, but no shell will run it", remedy)
    return [*words]


def assignments(value: Data) -> Data:
    """Accept Compose's `[NAME=value]`, which many type from habit."""
    if isinstance(value, dict):
        return value
    items = bounded(value).split("\n") if isinstance(value, str) else value
    pairs = [item.partition("=") for item in items if isinstance(item, str) and "=" in item]
    found: dict[str, Data] = {name: text for name, _, text in pairs}
    return found if len(found) == len(items) else value


def map_or_nothing(value: Data) -> Data:
    return value or {}


def requirements(value: Data) -> Data:
    """Join again what YAML splits at the comma of [cython>=3,<3.1]."""
    items = one_or_many(value)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return items
    return [*filter(None, re.sub(r"\n(?=\s*([<>]|[=!~]=))", ",", "\n".join(map(str, items))).split("\n"))]
