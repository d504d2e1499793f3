"""The `packages` key, and one requirement wherever it is written, as Package values."""

import os
import re
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec import limits, values
from imgbuild.spec.addresses import Placed, placed
from imgbuild.spec.model import Origin, Package
from imgbuild.spec.problems import Invalid, SpecError, shown

COMMENT = re.compile(r"(^|\s)#.*")
# A comma stays in a word between extras, and before another version bound.
_WORD = re.compile(r"(?:\[[^][]*\]|[^\s,]|,(?=[<>=!~]))+")
_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host")


def listed_packages(
    entries: list[tuple[str, Origin]], problems: list[SpecError], *, is_list: bool, key: str = "packages"
) -> list[Package]:
    """Parse the entries of `packages`.

    An item of a YAML list is one requirement. Other text may hold several, as on pip's command line.
    """
    if sum(len(text) for text, _ in entries) > limits.PACKAGES_BYTES:
        message = f"{key}: the list is over the limit of {limits.PACKAGES_BYTES // 1024} KiB"
        problems.append(
            SpecError(entries[0][1], message, "Move it to a file, and name that under `requirements`.")
        )
        return []
    joined: list[tuple[str, Origin]] = []
    for text, origin in entries:
        # In [torch>=2.3,<2.5] YAML ends the entry at the comma.
        if joined and re.match(r"\s*([<>]|[=!~]=)", text):
            joined[-1] = (f"{joined[-1][0]},{text}", joined[-1][1])
        else:
            joined += [(COMMENT.sub("", part), origin) for part in text.split("\n")]
    found: list[Package] = []
    for text, origin in joined:
        try:
            found += _entry(text, origin, is_list) if text.strip() else []
        except Invalid as fault:
            problems.append(SpecError(origin, f"{key}: {fault.message}", fault.remedy))
    return found


def listed_ranges(key: str, entries: list[tuple[str, Origin]], problems: list[SpecError]) -> list[Package]:
    """Parse the entries of `constraints` or `overrides`, which limit packages and install none."""
    found = listed_packages(entries, problems, is_list=len(entries) > 1, key=key)
    for package in found:
        if (
            package.wheel
            or package.address
            or (key == "constraints" and Requirement(package.requirement).extras)
        ):
            what = "a file" if package.wheel else "a place" if package.address else "an extra"
            message = f"{key}: the entry for {package.name} names {what}, and only versions can be limited"
            problems.append(SpecError(package.origin, message, "List it under `packages`."))
    return found


def _entry(text: str, origin: Origin, is_item: bool) -> list[Package]:
    if re.search(r"\bpip3? install\b", text):
        raise Invalid("this is a command, whose words would be taken for packages", "List only the packages.")
    try:
        return [parse_package(text, origin)]
    except Invalid as fault:
        words = _WORD.findall(values.trimmed(text))
        # `torch 2.3.1` is a missing ==, and not a package named 2.3.1.
        if len(words) < 2 or not all(re.match(r"(?!v[0-9])[A-Za-z]", word) for word in words):
            raise
        try:
            packages = [parse_package(word, origin) for word in words]
        except Invalid:
            raise fault from None
    if is_item:
        one = "-".join(words)
        guess = f"Did you mean {one}? " if re.match(r"[\w.-]+$", "".join(words[:-1])) else ""
        raise Invalid(
            f"{shown(text.strip())} is not one requirement",
            f"{guess}For several packages, give each an item of its own: [{', '.join(words)}].",
        )
    return packages


def parse_package(text: str, origin: Origin, folder: Path | None = None) -> Package:
    """Parse a requirement. A path starts from `folder`, or else from that of its file."""
    text = values.trimmed(text.replace("\t", " ").replace("\xa0", " "))
    if re.match(r"-[A-Za-z][\w-]+", text):
        raise Invalid(f"{shown(text)} is not a requirement", "In a YAML list, put a space after each dash.")
    if text.startswith("-"):
        raise _option_refused(text)
    if text.partition(";")[0].strip().endswith(".txt"):
        raise Invalid(f"{shown(text)} looks like a file of packages", "List it under `requirements`.")
    text, wheel, address = placed(text, folder or origin.file.parent) or Placed(text)
    try:
        requirement = Requirement(text)
    except (InvalidRequirement, RecursionError):
        pin = re.fullmatch(r"([\w.-]+)(?: *[=:] *| +)v?([0-9][\w.+*]*)", text)
        remedy = (
            f"Did you mean {pin[1]}=={pin[2]}?" if pin else "Write it as pip takes it, such as torch==2.3.1."
        )
        raise Invalid(f"{shown(text)} is not a requirement", remedy) from None
    requirement.name = canonicalize_name(requirement.name)
    requirement.extras = {canonicalize_name(extra) for extra in requirement.extras}
    return Package(requirement.name, str(requirement), origin, wheel, address)


def existing_file(text: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(text)
    if not os.path.isfile(path):
        raise Invalid(f"there is no file {shown(text)}", f"Paths start from {folder}.")
    return path


def _option_refused(text: str) -> Invalid:
    option = re.split(r"[\s=]", text)[0] if text.startswith("--") else text[:2]
    if option in _INDEX_OPTIONS:
        remedy = "Name the index under `indexes` in the spec, or in your pip or uv configuration."
    elif option in ("-e", "--editable"):
        remedy = "Remove the option. An image holds a built copy of the package."
    else:
        remedy = "Remove it. Versions go in the requirements themselves, and files under `requirements`."
    return Invalid(f"pip's option {shown(option)} cannot be used here", remedy)
