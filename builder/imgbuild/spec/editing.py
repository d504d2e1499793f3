"""Adds entries to a list in a spec file, and leaves every other byte as it is."""

import json
import re
from collections.abc import Sequence
from typing import Any

import yaml

_UNREADABLE = "\xa0\t\ufeff\x1a"
"""What a spec may hold and YAML does not take. A space in their place keeps every offset."""


def with_entries(data: bytes, key: str, entries: Sequence[str]) -> bytes:
    """Return the spec with more entries under `key`, in the style that the key already has."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(b"\xff") else "-be"
    text = data.decode(encoding)
    mark, text = (text[0], text[1:]) if text.startswith("\ufeff") else ("", text)
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
    start, end, new = _edit(re.sub(f"[{_UNREADABLE}]", " ", text), key, entries)
    return (mark + text[:start] + new.replace("\n", newline) + text[end:]).encode(encoding)


def _edit(text: str, key: str, entries: Sequence[str]) -> tuple[int, int, str]:
    """Return the span to replace, and what to put there."""
    root: Any = yaml.compose(text, yaml.SafeLoader)
    # Quotes only where YAML needs them, or where the file may also be read as JSON.
    is_json = getattr(root, "flow_style", False)
    items = [it if re.fullmatch(r"[\w.<>=!+-]+", it) and not is_json else json.dumps(it) for it in entries]
    listed = ", ".join(items)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    name, value = next(((name, value) for name, value in pairs if name.value == key), (None, None))
    if name is None or value is None:
        if is_json:
            at = root.start_mark.index + 1
            return at, at, f'"{key}": [{listed}]' + ", " * bool(pairs)
        at = len(text.rstrip(" ")) if not pairs else min(root.end_mark.index, len(text.rstrip(" ")))
        opening = "" if at == 0 or text[at - 1] in "\r\n" else "\n"
        return at, at, f"{opening}{' ' * (root.start_mark.column if pairs else 0)}{key}: [{listed}]\n"

    start, end = value.start_mark.index, value.end_mark.index
    if isinstance(value, yaml.SequenceNode) and value.flow_style:
        at = value.value[-1].end_mark.index if value.value else end - 1
        return at, at, ", " * bool(value.value) + listed
    if isinstance(value, yaml.SequenceNode):
        dash = re.split(r"[\r\n]", text[: value.value[-1].start_mark.index])[-1]
        at = _line_end(text, value.value[-1].end_mark.index)
        return at, at, "".join(f"\n{dash}{item}" for item in items)
    if value.tag.endswith(":null"):
        return start, end, " " * (start == end) + f"[{listed}]"
    old = re.split(r"(?:\s*,\s*|\s+)(?=[A-Za-z])", value.value) if ";" not in value.value else [value.value]
    return start, end, f"[{', '.join([*map(json.dumps, old), *items])}]"


def _line_end(text: str, offset: int) -> int:
    return offset + len(re.split(r"[\r\n]", text[offset:], maxsplit=1)[0])
