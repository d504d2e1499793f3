"""The spec's JSON Schema and its table of keys, both made from the document's model."""

from typing import Any

import yaml

_SCALAR = ["string", "number", "boolean"]


def json_schema() -> dict[str, Any]:
    """Make the JSON Schema for editors, whose parsers read 3.11 as a number and an empty key as null."""
    from imgbuild.spec.document import ENTRIES, Document

    schema = Document.model_json_schema()
    definitions = schema.pop("$defs")
    properties = {key: _as_typed(key, each) for key, each in schema["properties"].items()}
    for outer, model in ENTRIES.items():
        entry = definitions[model.__name__]
        inner = {key: _as_typed(key, each) for key, each in entry["properties"].items()}
        properties[outer]["additionalProperties"] = entry | {"type": ["object", "null"], "properties": inner}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        "properties": properties,
        "anyOf": [{"required": [key]} for key in ("cuda", "packages", "requirements", "extends")],
    }


def _as_typed(key: str, entry: dict[str, Any]) -> dict[str, Any]:
    shapes: dict[str, dict[str, Any]] = {
        "string": {"type": [*_SCALAR, "null"]},
        "array": {"type": ["array", *_SCALAR, "null"], "items": {"type": _SCALAR}},
        "object": {"type": ["object", "null"], "additionalProperties": {"type": [*_SCALAR, "null"]}},
    }
    shape = shapes[entry["type"]]
    if key in ("env", "labels"):
        shape |= {"type": ["object", "array", "string", "null"], "items": {"type": "string", "pattern": "="}}
    if key == "flavor":
        shape = {"enum": ["runtime", "devel", None]}
    examples = [yaml.load(example, yaml.BaseLoader) for example in entry["examples"]]
    return {"description": entry["description"], **shape, "examples": examples}


def key_table() -> str:
    """List the keys in Markdown, for the manual."""
    from imgbuild.spec.document import FIELDS, MERGES

    rows = [
        f"| `{key}` | {field.description} | `{(field.examples or [''])[0]}` | "
        f"{'' if key == 'extends' else MERGES[key].value} |"
        for key, field in FIELDS.items()
    ]
    return "\n".join(["| Key | Meaning | Example | In a child |", "|---|---|---|---|", *rows])
