"""Reads conda's environment.yml, as people write it and as `conda env export` does."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from imgbuild.errors import BadInput
from imgbuild.project.conda_packages import add_conda_specs
from imgbuild.project.findings import Findings
from imgbuild.project.installs import add_install
from imgbuild.spec.credentials import masked
from imgbuild.spec.projects.pip_files import parse_line
from imgbuild.spec.projects.pip_options import Install
from imgbuild.spec.text import Invalid

_NAMES = ("environment", "environment[-_]*gpu*", "environment[-_]*cuda*", "conda", "conda[-_]env*", "env")
_ELSEWHERE = ("environment[-_.]*", "env/*", "envs/*", "conda/*", "environments/*")
_HAS_DEPENDENCIES = re.compile(rb"(?m)^(\xef\xbb\xbf)?dependencies\s*:")
_FOR_OTHER_USES = re.compile(r"cpu|mac|osx|win|rocm|docs?\b|dev\b|test")
# conda-lock's selectors are comments, and mamba's are keys.
_SELECTED = re.compile(r"(?m)^\s*- +['\"]?(.*?)['\"]? +# *\[(.+)\] *\r?$")
_IS_THE_IMAGE = {
    **dict.fromkeys(("linux", "linux64", "unix", "x86", "x86_64"), True),
    **dict.fromkeys(("osx", "osx64", "win", "win32", "win64", "aarch64", "arm64", "ppc64le"), False),
}
# No one asks for these by name.
_ONLY_IN_EXPORTS = re.compile(r"(_libgcc_mutex|_openmp_mutex|ca-certificates|ld_impl_[\w-]+|tk|vc)=.*")
_PATH = re.compile(r"[./]|[\w.-]+/")
_NO_EFFECT = ("name", "prefix", "channels", "dependencies", "variables")


def find_environment(folder: Path) -> str | None:
    """Find the file by its usual names. Failing those, take one that is not plainly for another use."""
    for pattern in (*_NAMES, *_ELSEWHERE):
        for path in sorted(it for suffix in ("yml", "yaml") for it in folder.glob(f"{pattern}.{suffix}")):
            name = path.relative_to(folder).as_posix()
            if path.is_file() and (pattern == "environment" or _is_environment(path, name)):
                return name
    return None


def _is_environment(path: Path, name: str) -> bool:
    with path.open("rb") as stream:
        return not _FOR_OTHER_USES.search(name) and bool(_HAS_DEPENDENCIES.search(stream.read(1 << 16)))


def read_conda(found: Findings, name: str) -> None:
    document = found.yaml_of(name)
    selectors = dict(_SELECTED.findall(found.text_of(name)))
    elsewhere: list[str] = []

    def selected(entries: Sequence[Any] | None) -> Iterator[Any]:
        if isinstance(entries, str | dict):
            raise TypeError("not a list")
        for entry in entries or ():
            key = next(iter(entry)) if isinstance(entry, dict) else ""
            selector = selectors.get(entry, "") if isinstance(entry, str) else ""
            if match := re.fullmatch(r"sel\((.*)\)", key):
                entry, selector = entry[key], match[1]
            if _applies(selector):
                yield entry
            else:
                elsewhere.append(masked(str(entry)))

    specs, pip_lists = [], []
    for entry in selected(document.get("dependencies")):
        if isinstance(entry, dict):
            pip_lists.append(list(selected(entry.get("pip"))))
            found.left += [f"{name}: `{key}` among the dependencies" for key in entry if key != "pip"]
        elif entry:
            specs.append(entry)
    is_export = any(map(_ONLY_IN_EXPORTS.fullmatch, specs))
    add_conda_specs(found, specs, name, list(selected(document.get("channels"))), is_export=is_export)
    for lines in pip_lists:
        _add_pip_lines(found, lines, name)
    for variable, value in (document.get("variables") or {}).items():
        found.set_variable("env", variable, value, name)
    if elsewhere:
        found.left.append(f"{name}: {', '.join(elsewhere)}, which only other platforms get")
    found.left += [f"{name}: the key `{key}`" for key in document if key not in _NO_EFFECT]


def _applies(selector: str) -> bool:
    """Judge a selector such as `linux and not aarch64`. Any other words make it a plain comment."""
    words = set(selector.split())
    if not words or words - {"and", "or", "not", *_IS_THE_IMAGE}:
        return True

    def holds(term: list[str]) -> bool:
        return _IS_THE_IMAGE.get(term[-1]) != ("not" in term)

    return any(all(holds(term.split()) for term in side.split(" and ")) for side in selector.split(" or "))


def _add_pip_lines(found: Findings, lines: list[str], name: str) -> None:
    """Read them as conda has pip do: as one requirements file, which lies beside the environment's."""

    def in_the_project(paths: list[str]) -> list[str]:
        moved = {it: posixpath.normpath(posixpath.join(posixpath.dirname(name), it)) for it in paths}
        outside = [it for it in paths if moved[it].startswith(("/", "..")) or "://" in it]
        found.left += [f"{name}: {masked(it)}, which is not in the project" for it in outside]
        return [f"./{moved[it]}" for it in paths if it not in outside]

    whole = Install()
    for line in filter(None, lines):
        try:
            own = parse_line(re.sub(r"(?<!\S)file:(?!/)", "", line).strip())
        except Invalid as fault:
            raise BadInput(f"{name}: in the `pip` list, {masked(fault.message)}", fault.remedy) from None
        if own.requirements and _PATH.match(own.requirements[0]):
            own.requirements = in_the_project(own.requirements)
        own.files, own.constraint_files = in_the_project(own.files), in_the_project(own.constraint_files)
        own.find_links = [
            it for link in own.find_links for it in ([link] if "://" in link else in_the_project([link]))
        ]
        for key, value in vars(own).items():
            old = getattr(whole, key)
            if isinstance(old, list):
                old.extend(value)
            elif isinstance(old, set | dict):
                old.update(value)
            elif value:
                setattr(whole, key, value)
    add_install(found, whole, name)
