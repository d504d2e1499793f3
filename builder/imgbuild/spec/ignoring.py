"""What a copied folder leaves out: .dockerignore's patterns, by Docker's rules, and imgbuild's own output."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PosixPath
from typing import NamedTuple

from imgbuild.spec import limits
from imgbuild.spec.problems import Invalid, shown
from imgbuild.spec.text import read_text

IGNORE_FILE = ".dockerignore"
CONTEXT_MARK = ".imgbuild-context"
"""A rendered context has this file. Were it copied, each render would hold the one before."""
_BAKE_FILES = ("bake.hcl", "docker-bake.hcl")
_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^]\\])+\]|.", re.DOTALL)


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    keeps: bool
    start: str
    """The text before its first wildcard."""


class Rules:
    """One .dockerignore. The last pattern that matches a path, or a folder above it, decides."""

    def __init__(self, path: Path) -> None:
        self.folder = path.parent
        lines = (
            line.strip()
            for line in read_text(path, limits.SPEC_BYTES).split("\n")
            if not line.startswith("#")
        )
        self._patterns = [_compile(line, path) for line in lines if line.strip("! ")]
        self._any = re.compile("|".join(it.regex.pattern for it in self._patterns) or "(?!)", re.DOTALL)

    def ignores(self, name: str) -> bool:
        if not self._any.fullmatch(name):
            return False
        return not next(it.keeps for it in reversed(self._patterns) if it.regex.fullmatch(name))

    def may_keep_within(self, folder: str) -> bool:
        starts = (it.start for it in self._patterns if it.keeps)
        return any(start.startswith(f"{folder}/") or f"{folder}/".startswith(start) for start in starts)


def _compile(line: str, path: Path) -> _Pattern:
    # Docker compares bytes, whatever the locale.
    text = os.fsdecode(posixpath.normpath(line.removeprefix("!").strip()).lstrip("/").encode())
    parts = []
    for token in _TOKEN.finditer(text):
        if token[0].startswith("**"):
            parts.append(".*" if token.end() == len(text) else "(?:.*/)?")
        elif len(token[0]) > 2:
            parts.append(token[0].replace("[", "\\[").removeprefix("\\"))
        else:
            parts.append({"*": "[^/]*", "?": "[^/]", "[": "["}.get(token[0], re.escape(token[0][-1])))
    try:
        regex = re.compile(f"(?:{''.join(parts)})(?:/.*)?", re.DOTALL)
    except re.error:
        raise Invalid(f"{shown(line)} in {path} is not a pattern", "Close its [, or write \\[.") from None
    return _Pattern(regex, line.startswith("!"), re.split(r"[*?[\\]", text)[0])


class Tree(PosixPath):
    """A folder of the user's, with the rules that apply to it."""

    rules: Sequence[Rules] = ()


def walk(top: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield what is not left out, by its path from `top`. A folder comes before what it holds."""
    rules = [(it, _prefix(top, it.folder)) for it in (top.rules if isinstance(top, Tree) else ())]

    def within(folder: str, start: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        has_contexts = os.path.exists(os.path.join(folder, "contexts", CONTEXT_MARK))
        for entry in entries:
            name, is_folder = start + entry.name, entry.is_dir(follow_symlinks=False)
            against = [(it, prefix + name) for it, prefix in rules if it.ignores(prefix + name)]
            if not is_folder:
                if not against and not (has_contexts and entry.name in _BAKE_FILES):
                    yield name, entry
            elif os.path.exists(os.path.join(entry.path, CONTEXT_MARK)):
                continue
            elif not against:
                yield name, entry
                yield from within(entry.path, f"{name}/")
            elif all(it.may_keep_within(path) for it, path in against):
                kept = list(within(entry.path, f"{name}/"))
                yield from [(name, entry), *kept] if kept else []

    return within(os.fspath(top), "")


def _prefix(top: Path, folder: Path) -> str:
    return "".join(f"{part}/" for part in top.relative_to(folder).parts)
