"""Poetry's own way of writing requirements."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from packaging.utils import canonicalize_name


def poetry_requirements(
    table: Mapping[str, Any], extras: Mapping[str, list[str]], chosen: Collection[str]
) -> Iterator[str]:
    """Spell a table of dependencies as PEP 508 does."""
    wanted = {
        canonicalize_name(it)
        for extra in extras
        if canonicalize_name(extra) in chosen
        for it in extras[extra]
    }
    for name, value in table.items():
        for each in value if isinstance(value, list) else [value]:
            entry = {"version": each} if isinstance(each, str) else each
            if name != "python" and (not entry.get("optional") or canonicalize_name(name) in wanted):
                yield _requirement(name, entry)


def poetry_range(text: str) -> str:
    """Spell a range such as ^1.2 or ~3.11. Of alternatives, the last is taken."""
    clauses = re.findall(r"([<>=!~^]*)\s*(\d[\w.*+!]*)", text.rpartition("|")[2])
    return ",".join(_clause(*clause) for clause in clauses)


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = [int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    first_set = next((place for place, number in enumerate(numbers) if number), len(numbers) - 1)
    moving = first_set if operator == "^" else min(1, len(numbers) - 1)
    return f">={version},<{'.'.join(map(str, [*numbers[:moving], numbers[moving] + 1]))}"


def _requirement(name: str, entry: Mapping[str, Any]) -> str:
    text = name + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if "git" in entry:
        ref = entry.get("rev") or entry.get("tag") or entry.get("branch")
        inside = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
        text += f" @ git+{entry['git']}{f'@{ref}' if ref else ''}{inside}"
    elif place := entry.get("url") or entry.get("path"):
        text += f" @ {place}"
    else:
        text += poetry_range(entry.get("version", ""))
    pythons = re.findall(r"([<>=!~]+)([^,]+)", poetry_range(entry.get("python", "")))
    markers = [f"python_version {operator} '{version}'" for operator, version in pythons]
    markers += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
    markers += [f"({entry['markers']})"] if "markers" in entry else []
    return f"{text} ; {' and '.join(markers)}" if markers else text
