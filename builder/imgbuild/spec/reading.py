"""YAML to lists, maps and text, with the line of each, and edits that leave every other byte as it is.

The tree is built from the parser's events. So no scalar is ever converted (3.10 stays 3.10, yes stays
yes), duplicate keys are seen, and the limits apply before anything large is made.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from imgbuild.spec import limits
from imgbuild.spec.model import Origin
from imgbuild.spec.text import Invalid, InvalidAt, SpecError, gathering, line_at, read_text, report, shown

if TYPE_CHECKING:
    from imgbuild.spec.values import Data

QUOTE = "Put text that holds any of : , [ ] { } * & ! in single quotes."

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HARMLESS_TAGS = {None, *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "map", "seq"))}
# YAML either forbids these or, without a word, takes them for line breaks.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")

# Text pasted from a web page has no-break spaces in its layout, which YAML takes for letters.
_NO_BREAK_SPACE = re.compile(r"(?m)^ *(?:-|[\w./*-]+:)? *\xa0")


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node]"
    line: int
    """For a map's value, the line of its key."""
    null: bool = False
    """Whether YAML would read it as nothing: empty, `~` or `null`, without quotes."""

    def data(self) -> "Data":
        if isinstance(self.value, list):
            return [item.data() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.data() for key, item in self.value.items()}
        return self.value

    def line_of(self, member: int | str) -> int:
        if isinstance(self.value, list) and isinstance(member, int):
            return self.value[member].line
        if isinstance(self.value, dict) and isinstance(member, str):
            return self.value.get(member, self).line
        return self.line


def read_yaml(path: Path, *, typed: bool = False) -> Any:
    """Read another tool's file within a spec's limits. Every scalar stays text, unless `typed`."""
    problems: list[SpecError] = []
    with gathering(problems, Origin(path, 1)):
        text = read_text(path, limits.SPEC_BYTES)
        try:
            _Builder(text, path, []).document()
            return yaml.load(text, _LOADER if typed else yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error, text) from None
        except Invalid:
            raise
        except (yaml.YAMLError, ValueError):
            raise Invalid(
                "the file has a control character or a value that YAML forbids", "Remove it."
            ) from None
    raise report(problems)


def read_keys(path: Path, problems: list[SpecError]) -> dict[str, Node]:
    """Return the file's top-level map, which is empty if it cannot be read as one."""
    with gathering(problems, Origin(path, 1)):
        root = _parse(read_text(path, limits.SPEC_BYTES), path, problems)
        if isinstance(root.value, dict):
            return root.value
        if not root.null:
            remedy = "Write one key a line, with a space after the colon, such as `cuda: 12.1`."
            raise InvalidAt(root.line, "a spec is a map of keys", remedy)
    return {}


def _parse(text: str, path: Path, problems: list[SpecError]) -> Node:
    if odd := _UNPRINTABLE.search(text):
        cause = f"this line holds the control character U+{ord(odd[0]):04X}"
        raise InvalidAt(line_at(text, odd.start()), cause, "Delete it.")
    if space := _NO_BREAK_SPACE.search(text):
        raise InvalidAt(line_at(text, space.start()), "this line has a no-break space", "Use plain spaces.")
    if fence := re.search(r"(?m)^```", text):
        raise InvalidAt(line_at(text, fence.start()), "this is a Markdown code fence", "Delete the line.")
    found: list[SpecError] = []
    try:
        root = _Builder(text, path, found).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    problems += found
    return root


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InvalidAt:
    if "nesting depth" in (error.problem or "") and error.problem_mark:  # The parser's own limit.
        return _too_deep(error.problem_mark.line + 1)
    last = text.rstrip("\n").count("\n") + 1
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if line <= last and re.match(r" *\t", text.split("\n")[line - 1]):
        return InvalidAt(line, "this line is indented with a tab", "YAML indents with spaces.")
    opened = error.context_mark.line + 1 if error.context_mark else line
    # An unclosed quote or bracket, or a key with no colon, is noticed only further on.
    if "simple key" in (error.context or "") or line > last:
        line = opened
    context = f" {error.context}" if error.context else ""
    since = f" that starts on line {opened}" if opened != line and "block" not in context else ""
    return InvalidAt(
        min(line, last),
        f"this is not valid YAML: {error.problem}{context}{since}",
        f"Check the indentation, and the space after each colon. {QUOTE}",
    )


class _Builder:
    def __init__(self, text: str, path: Path, problems: list[SpecError]) -> None:
        self.text = text
        self.path = path
        self.problems = problems
        self.events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
        self.anchors: dict[str, tuple[Node, int, int]] = {}
        self.values = 0
        self.characters = 0

    def document(self) -> Node:
        nodes = (self.node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent))
        documents = (node for node in nodes if not node.null)
        root = next(documents, Node("", 1, null=True))
        if second := next(documents, None):
            raise InvalidAt(second.line, "a second YAML document starts here", "Keep one in a file.")
        return root

    def node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        if depth > limits.NESTING:
            raise _too_deep(line)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event.anchor or "", line, depth)
        if getattr(event, "tag", None) not in _HARMLESS_TAGS:
            self.complain(line, "YAML reads a leading ! as a tag, and would drop it", QUOTE)

        values, characters = self.values, self.characters
        if isinstance(event, yaml.ScalarEvent):
            # The line break that ends a `|` or `>` block is layout, and no part of the value.
            text = event.value.rstrip("\n") if event.style in ("|", ">") else event.value
            node = Node(text, line, null=not event.style and text in ("", "~", "null", "Null", "NULL"))
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self.node(item, depth + 1) for item in self.members()]
            node = Node([item for item in items if item.value or not item.null], line)
        else:
            node = Node(self.mapping(depth + 1, bool(getattr(event, "flow_style", False))), line)
        self.spend(1, len(node.value) if isinstance(node.value, str) else 0, line)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.values - values, self.characters - characters)
        return node

    def members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self.anchors:
            raise InvalidAt(line, "this alias, which starts with *, has no complete anchor before it", QUOTE)
        node, values, characters = self.anchors[name]
        self.spend(values, characters, line)
        if depth + _height(node) > limits.NESTING:
            raise _too_deep(line)
        return node

    def mapping(self, depth: int, flow: bool) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key_event in self.members():
            key = self.node(key_event, depth)
            value_event = next(self.events)
            value = self.node(value_event, depth)
            if not isinstance(key.value, str):
                raise InvalidAt(key.line, "YAML reads these brackets as a key that is not text", QUOTE)
            if key.value == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise InvalidAt(key.line, "`<<` merges maps only", "Give it the alias of a map.")
                    merged = source.value | merged
            elif flow and value.null and ":" not in self.between(key_event, value_event):
                # {A: x,y} is the two keys A and y, and {A:x} is one key.
                message = "an entry between these braces has no value"
                self.complain(key.line, message, f"Write `name: value`, with the space. {QUOTE}")
            elif key.value in own:
                message = f"duplicate key {shown(key.value)}, first on line {own[key.value].line}"
                self.complain(key.line, message, "Keep one of the two, or join their values.")
            else:
                own[key.value] = Node(value.value, key.line, value.null)
        return merged | own

    def between(self, key: yaml.Event, value: yaml.Event) -> str:
        assert key.end_mark and value.start_mark
        return self.text[key.end_mark.index : value.start_mark.index]

    def spend(self, values: int, characters: int, line: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > limits.VALUES or self.characters > limits.EXPANDED_CHARACTERS:
            raise InvalidAt(
                line,
                f"with its aliases expanded, the file is over the limit of {limits.VALUES:,} values "
                f"or {limits.EXPANDED_CHARACTERS:,} characters",
                "Use fewer aliases, and move long package lists to `requirements` files.",
            )

    def complain(self, line: int, message: str, remedy: str) -> None:
        self.problems.append(SpecError(Origin(self.path, line), message, remedy))


def _height(node: Node) -> int:
    if isinstance(node.value, str):
        return 0
    children = node.value.values() if isinstance(node.value, dict) else node.value
    return 1 + max(map(_height, children), default=0)


def _too_deep(line: int) -> InvalidAt:
    return InvalidAt(
        line,
        f"the nesting here is over the limit of {limits.NESTING} levels",
        "Check the brackets and the indentation.",
    )


def with_entries(data: bytes, key: str, entries: Sequence[str]) -> bytes:
    """Return the spec with more entries under `key`, in the style that the key already has."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(b"\xff") else "-be"
    text = data.decode(encoding)
    mark, text = (text[0], text[1:]) if text.startswith("\ufeff") else ("", text)
    newline = next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
    # The parser in Python takes no tabs, and a space in their place keeps every offset.
    start, end, new = _edit(text.replace("\t", " "), key, entries)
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
