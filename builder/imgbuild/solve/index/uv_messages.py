"""Reads uv's messages, which are English and no interface. pyproject.toml caps uv's version for this."""

import re

from packaging.utils import canonicalize_name


def missing_extras(warnings: str) -> frozenset[tuple[str, str]]:
    """List each package and extra that was asked for and does not exist."""
    return frozenset(re.findall(r"`([a-z0-9-]+)[= ][^`]*` does not have an extra named `([^`]+)`", warnings))


def without_warnings(text: str) -> str:
    return re.sub(r"(?m)^warning:.*\n", "", text).strip()


def is_conflict(text: str) -> bool:
    """Tell whether uv failed because nothing fits, and not because an index could not be read."""
    return "No solution found" in text and not re.search(r"\b40[13] (Unauthorized|Forbidden)", text)


def reasoning(text: str) -> str:
    """Extract uv's reasoning, without its markers, or hints about flags that our users do not pass."""
    text = re.sub(r"\{[^{}]*\}", "", text.partition("\n")[2])
    lines = (re.sub(r"^\W*(cause: )?", "", line) for line in text.splitlines())
    return "\n".join(line for line in lines if line and not (line.startswith("hint") and "`--" in line))


def unknown_package(reasons: str) -> str | None:
    return _first(r"(\S+) was not found in the package registry", reasons)


def unknown_release(reasons: str) -> str | None:
    return _first(r"there is no version of (\S+)", reasons)


def package_without_wheels(reasons: str) -> str | None:
    return _first(r"([a-z0-9-]+)\S* ha(?:s|ve) no (?:usable )?wheels", reasons)


def packages_without_wheels(reasons: str) -> set[str]:
    return set(re.findall(r"([a-z0-9][a-z0-9-]*)\S*\s+ha(?:s|ve) no (?:usable )?wheels", reasons))


def tried_wheels_of(name: str, reasons: str) -> bool:
    """Tell whether some of a package's releases had a wheel, and were ruled out by what they require."""
    return re.search(rf"(?<![\w-]){re.escape(name)}([\[<>=!~]\S*)?\s+depends? on", reasons) is not None


def package_without_dates(messages: str) -> str | None:
    filename = _first(r"([\w.]+)-\S+ is missing an upload date", messages)
    return filename and canonicalize_name(filename)


def python_requirement(reasons: str) -> tuple[str, str] | None:
    """Find a release that needs a newer Python, and the range that it needs."""
    match = re.search(r"(\S+) depends on Python(>=[\d.]+)", reasons)
    return (match[1], match[2]) if match else None


def mentions_python(reasons: str) -> bool:
    return re.search(r"Python|\bcp3", reasons) is not None


def _first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None
