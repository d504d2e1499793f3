"""Requirements files, as pip reads them."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imgbuild.spec import limits
from imgbuild.spec.model import MoreIndex, Origin, Package
from imgbuild.spec.packages import COMMENT, existing_file, parse_package
from imgbuild.spec.projects.needs import Needs
from imgbuild.spec.text import Invalid, InvalidAt, shown

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
# imgbuild prefers wheels, installs by hash, and takes a pre-release that is named.
_FLAGS = ("--prefer-binary", "--require-hashes", "--pre", "--no-deps")
_IGNORED = ("--only-binary", "--trusted-host", "--use-feature")


def read_pip_file(path: Path, needs: Needs, *, as_constraints: bool = False) -> None:
    """Read a file and those that it includes, each once."""
    if (path, as_constraints) in needs.included:
        return
    needs.included.add((path, as_constraints))
    lines = list(logical_lines(needs.read(path)))
    with needs.noting(Origin(path, 1), "requirements"):
        if len(lines) > limits.VALUES:
            raise InvalidAt(1, f"the file is over the limit of {limits.VALUES:,} packages", "Shorten it.")
        for number, text in lines:
            origin = Origin(path, number)
            with needs.noting(origin):
                read_line(text, origin, needs, as_constraints=as_constraints)


def read_line(text: str, origin: Origin, needs: Needs, *, as_constraints: bool = False) -> None:
    text = re.sub(r"\$\{([A-Z0-9_]+)\}", _variable, text)
    if editable := re.match(r"(-e|--editable)[\s=]*", text):
        text = re.sub(r"""^(["'])(.*?)\1""", r"\2", text[editable.end() :])
    if not text.startswith("-"):
        _add(requirement_line(text, origin), needs, as_constraints)
        return
    for option, value in _options(text):
        if option in ("--requirement", "--constraint"):
            if "://" in value:
                raise Invalid(f"{shown(value)} is on a server, and may change", "Save it in the project.")
            path = existing_file(value, origin.file.parent).resolve()
            read_pip_file(path, needs, as_constraints=option == "--constraint")
        elif option == "--index-url":
            needs.add_index(value, "first", origin.file.parent)
            needs.is_closed = True
        elif option == "--no-index":
            needs.more_indexes.append(MoreIndex("", "none"))
            needs.is_closed = True
        elif option in ("--extra-index-url", "--find-links"):
            needs.add_index(value, "links" if option == "--find-links" else "extra", origin.file.parent)
        elif option == "--no-binary" and ":all:" not in value:
            needs.from_source += [canonicalize_name(name) for name in value.split(",") if name != ":none:"]
        elif option not in (*_FLAGS, *_IGNORED):
            remedy = "Remove it. How a package is built goes under `source` in the spec."
            raise Invalid(f"pip's option {shown(option)} cannot be used here", remedy)


def requirement_line(text: str, origin: Origin) -> Package:
    text, *options = re.split(r"\s+(?=--[a-z])", text)
    hashes = []
    for option in options:
        if not (given := re.fullmatch(r"--hash[=\s]+sha256:(\w+)", option)):
            remedy = "Give hashes as --hash=sha256:…. How a package is built goes under `source` in the spec."
            raise Invalid(f"pip's option {shown(option)} cannot be used here", remedy)
        hashes.append(given[1].lower())
    if re.match(r"pkg[-_]resources *==0\.0\.0", text):
        raise Invalid("pkg-resources 0.0.0 exists only where pip freeze ran", "Remove the line.")
    _refuse_other_machines_path(text)
    try:
        package = parse_package(text, origin)
    except Invalid as fault:
        # pip starts a path from where it is run, which for requirements/dev.txt is the folder above.
        if not origin.file.parent.name.startswith("req"):
            raise
        try:
            package = parse_package(text, origin, origin.file.parent.parent)
        except Invalid:
            raise fault from None
    return replace(package, hashes=tuple(hashes))


def _add(package: Package, needs: Needs, as_constraint: bool) -> None:
    if not as_constraint:
        needs.packages.append(package)
    elif not (package.wheel or package.address):
        requirement = Requirement(package.requirement)
        requirement.extras = set()
        needs.constraints.append(replace(package, requirement=str(requirement)))


def _refuse_other_machines_path(text: str) -> None:
    match = re.match(r"(?:([\w.-]+)\S*\s*@\s*)?(?:file://(?:localhost)?(?=/)|(?=/))([^#;]+)", text)
    if not match or os.path.exists(path := unquote(match[2].strip()).partition("[")[0]):
        return
    wheel = re.search(r"([\w.]+)-([^-/]+)-[^/]+\.whl$", path)
    name = match[1] or (wheel[1] if wheel else "NAME")
    raise Invalid(
        f"{shown(path)} is a path on the machine where this file was written, and means nothing here",
        f"Write {name}=={wheel[2] if wheel else 'VERSION'} instead. "
        "`pip list --format=freeze` writes every package that way.",
    )


def _options(text: str) -> Iterator[tuple[str, str]]:
    try:
        words = iter(shlex.split(text.replace("\\", "/")))
    except ValueError:
        raise Invalid("a quote is not closed", "Close it.") from None
    for word in words:
        option, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        option = _SHORT.get(option, option)
        is_known = option in (*_SHORT.values(), *_IGNORED, "--extra-index-url", "--no-binary")
        if is_known and not (value := value.removeprefix("=") or next(words, "")):
            raise Invalid(f"pip's option {option} has no value", "Give it one, or remove it.")
        if option in ("--requirement", "--constraint"):
            value = " ".join([value, *words])
        yield option, value


def _variable(match: re.Match[str]) -> str:
    if value := os.environ.get(match[1]):
        return value
    raise Invalid(f"the variable {match[1]} is not set", "Set it, or put the login in ~/.netrc instead.")


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, raw in enumerate(f"{text}\n".split("\n"), 1):
        line = COMMENT.sub("", raw).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []
