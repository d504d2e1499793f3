"""What `list` shows. It reads each file's own text only, so it is quick and no broken spec stops it."""

from dataclasses import dataclass
from pathlib import Path

from imgbuild.spec.finding import visible_files
from imgbuild.spec.reading import read_keys


@dataclass(frozen=True)
class Summary:
    name: str
    description: str
    path: Path


def spec_summaries() -> list[Summary]:
    return [Summary(name, _description(path), path) for name, path in visible_files().items()]


def _description(path: Path) -> str:
    for key, node in (read_keys(path, []) or {}).items():
        if key.lower() == "description" and isinstance(node.value, str) and not node.null:
            return "".join(filter(str.isprintable, " ".join(node.value.split())))
    return ""
