"""Lists a project's files, for `copy` and for local packages.

It leaves out what .dockerignore does, imgbuild's own output, version control's history, and credentials.
"""

import hashlib
import json
import os
import posixpath
import re
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PosixPath
from typing import NamedTuple

from imgbuild.errors import SurroundingsError
from imgbuild.host import progress
from imgbuild.host.cache import Folder, cache_root, read_sealed, sealed
from imgbuild.host.credentials import TOKEN
from imgbuild.host.files import sha256_of, write_atomic
from imgbuild.spec import credentials, limits
from imgbuild.spec.finding import project_of
from imgbuild.spec.model import Copy
from imgbuild.spec.text import Invalid, shown

Entry = os.DirEntry[str]

IGNORE_FILE = ".dockerignore"
CONTEXT_MARK = ".imgbuild-context"
"""A rendered context has this file. Were it copied, each render would hold the one before."""
_BAKE_FILES = ("bake.hcl", "docker-bake.hcl")
# History holds every secret that was ever committed.
_HISTORY = {".git", ".hg", ".svn", ".bzr", ".jj", ".sl", ".pijul", ".repo", ".fslckout", "_darcs"}
_BARE_REPOSITORY = {"HEAD", "objects", "refs"}
_MOST_NAMED = 50
_WORTH_SAVING = 500

_TOKEN = re.compile(r"\*\*/?|\\.|\[:\^?[a-z]+:\]|\{,|.", re.DOTALL)
_CLASSES = {"alpha": "A-Za-z", "alnum": "0-9A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z"}
_TRANSLATED = {"*": "[^/]*", "?": "[^/]", "**": "(?:.*/)?", "**/": "(?:.*/)?", "[:space:]": r"\s"}
_TRANSLATED |= {it: re.escape(it) for it in (*".+()$", "{,")}
_TRANSLATED |= {f"[:{name}:]": it for name, it in _CLASSES.items()}

_withheld: dict[str, bool] = {}
"""Each path that was left out for its secrets, and whether the user has been told."""


class _Pattern(NamedTuple):
    text: str
    keeps: bool
    regex: re.Pattern[str]


class _Matched(NamedTuple):
    """The patterns that match a path or a folder above it, a bit for each."""

    counted: int = 0
    """Docker passes over a pattern that would change nothing, and then forgets it for what lies below."""
    every: int = 0


class Rules:
    """One .dockerignore, as moby/patternmatcher and BuildKit's fsutil apply it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        data = path.read_bytes()
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding, "surrogateescape").encode(errors="surrogateescape")
        lines = (it.strip() for it in os.fsdecode(data).split("\n") if not it.startswith("#"))
        # Python warns that a later release may read [[ otherwise.
        with warnings.catch_warnings(action="ignore"):
            self._patterns = [_compile(line, path) for line in lines if line]
            self._any = re.compile("|".join(it.regex.pattern for it in self._patterns) or "(?!)", re.ASCII)
        self._keeping = sum(it.keeps << number for number, it in enumerate(self._patterns))

    def below(self, above: _Matched, name: str) -> _Matched:
        if not self._any.match(name):
            return above
        (counted, every), is_ignored = above, False
        for number, pattern in enumerate(self._patterns):
            if pattern.regex.match(name):
                every |= 1 << number
                counted |= (pattern.keeps == is_ignored) << number
            if counted >> number & 1:
                is_ignored = not pattern.keeps
        return _Matched(counted, every)

    def at(self, path: Path) -> tuple[_Matched, str]:
        """Return what matches a path in this file's folder, and the start of the names within it."""
        matched, start = _Matched(), ""
        for part in path.relative_to(self.path.parent).parts:
            matched, start = self.below(matched, start + part), f"{start}{part}/"
        return matched, start

    def ignores(self, matched: _Matched, *, is_file: bool) -> bool:
        """The last pattern decides. Docker lists a file by those counted, and sends its bytes by all."""
        return any(bits & ~self._keeping > bits & self._keeping for bits in matched[: 1 + is_file])

    def may_keep_within(self, folder: str) -> bool:
        """`folder` ends with a slash."""
        keeping = [it.text for it in self._patterns if it.keeps]
        plain = [it.removesuffix("/**").removesuffix("/*") for it in keeping]
        if not re.search(r"[][*?^\\]", "".join(plain)):
            return any(f"{it}/".startswith(folder) for it in plain)
        # Docker now enters every folder. This spares those in which no pattern can match.
        for text in keeping:
            start = "" if "|" in text else re.split(r"[*?[\\^]|.\{", text)[0]
            is_deep = re.search(r"\*\*|[\[\\|{]", text) or text.count("/") >= folder.count("/")
            if is_deep and (start.startswith(folder) or folder.startswith(start)):
                return True
        return False


def _compile(line: str, path: Path) -> _Pattern:
    def clean(text: str) -> str:
        return text and posixpath.normpath(re.sub("^/+", "/", text))

    # Docker cleans a line as it reads it, and again as it compiles it.
    text = clean(line.removeprefix("!").strip())
    whole = clean(("!" * line.startswith("!") + (text.removeprefix("/") or text)).strip())
    text = whole.removeprefix("!")
    if not re.search(r"[][*?\\]", text):
        regex = rf"{re.escape(text)}\Z"
    elif plain := re.fullmatch(r"\*\*(/?)([^][*?\\]*)", text):
        regex = rf"(?s:.*{plain[1]})?{re.escape(plain[2])}\Z"
    elif plain := re.fullmatch(r"([^][*?\\]*)\*\*", text):
        regex = re.escape(plain[1])
    else:
        # Whatever Docker does not escape has its meaning in a regular expression, such as | and \d.
        tokens = _TOKEN.findall(text)
        tokens[-1] = "(?:.*)" if tokens[-1] == "**" else _TRANSLATED.get(tokens[-1], tokens[-1])
        regex = "".join(_TRANSLATED.get(it, it) for it in tokens[:-1]) + tokens[-1]
        regex = rf"(?s:.*?)(?:^{regex}\Z)" if "|" in text else rf"{regex}\Z"
    try:
        if text and _TOKEN.findall(text)[-1] != "\\":
            return _Pattern(text, whole.startswith("!"), re.compile(regex, re.ASCII))
    except re.error:
        pass
    raise Invalid(
        f"{shown(line)} in {path} is not a pattern",
        "Close each [, put / between folders, and write \\[, \\! or \\\\ for the character itself.",
    )


class ProjectPath(PosixPath):
    """A folder or a file of the user's, with the rules that apply to it."""

    rules: Sequence[Rules] = ()
    project: Path | None = None
    left_out: frozenset[str] = frozenset()
    """More paths within it to leave out."""


class Snapshot(PosixPath):
    """A folder that holds only what `walk` gave, and so is not searched again."""


def project_path(path: Path, spec_folder: Path) -> ProjectPath:
    """Give a path the rules of the project, of the spec's folder, and its own."""
    tree, real = ProjectPath(path), path.resolve()
    tree.project = project_of(spec_folder)
    files = (it / IGNORE_FILE for it in dict.fromkeys([tree.project, spec_folder, real]))
    tree.rules = [Rules(it) for it in files if os.path.isfile(it)]
    return tree


def ignored_by(tree: ProjectPath, path: Path) -> Rules | None:
    """Return the rules that leave a path out. A folder may still hold something that they keep."""
    above = (it for it in tree.rules if path.is_relative_to(it.path.parent))
    return next((it for it in above if it.ignores(it.at(path)[0], is_file=path.is_file())), None)


def walk(
    top: Path, *, judge: bool = True, skips: Callable[[str, Entry], bool] | None = None
) -> list[tuple[str, Entry]]:
    """List what is not left out, by its path from `top`. A folder comes before what it holds.

    Unless `judge`, credentials are not looked for. `skips` leaves out more, a folder with all in it.
    """
    tree, real = top if isinstance(top, ProjectPath) else ProjectPath(top), Path(os.path.realpath(top))
    own_cache = os.path.realpath(cache_root())
    # `.aws/credentials` is told by its folder, which may be the one that is copied.
    origin = tree.project if tree.project and real.is_relative_to(tree.project) else real.parent
    prefix = "".join(f"{part}/" for part in real.relative_to(origin).parts)
    reader = _judge_of(origin) if judge and not isinstance(top, Snapshot) else None
    found: list[tuple[str, Entry]] = []

    def visit(folder: str, start: str, above: list[tuple[Rules, _Matched, str]]) -> bool:
        """Add what a folder holds, and tell whether the folder itself belongs."""
        if start.count("/") > limits.FOLDER_DEPTH:
            raise Invalid(
                f"{real / start.partition('/')[0]} is over the limit of {limits.FOLDER_DEPTH} nested folders",
                f"List it in {IGNORE_FILE}, or move its files up.",
            )
        is_kept = not any(rules.ignores(matched, is_file=False) for rules, matched, _ in above)
        if not (is_kept or os.access(folder, os.R_OK)):
            return False
        entries, before = _listing(folder), len(found)
        if start and (CONTEXT_MARK in entries or folder == own_cache):
            return False
        if start and entries.keys() >= _BARE_REPOSITORY:
            if is_kept:
                _withheld.setdefault(folder, False)
            return False
        has_contexts = "contexts" in entries and os.path.exists(f"{folder}/contexts/{CONTEXT_MARK}")
        for base, entry in entries.items():
            name, is_folder = start + base, entry.is_dir(follow_symlinks=False)
            here = [(rules, rules.below(it, path + base), f"{path}{base}/") for rules, it, path in above]
            against = [
                (rules, path)
                for rules, it, path in here
                if it.every and rules.ignores(it, is_file=entry.is_file(follow_symlinks=False))
            ]
            if against and not (is_folder and all(rules.may_keep_within(it) for rules, it in against)):
                continue
            if (
                (has_contexts and base in _BAKE_FILES)
                or name in tree.left_out
                or (skips and skips(name, entry))
            ):
                continue
            if base in _HISTORY or (reader and reader.is_secret(prefix + name, entry)):
                if not against:
                    _withheld.setdefault(entry.path, False)
            else:
                found.append((name, entry))
                if is_folder and not visit(entry.path, f"{name}/", here):
                    found.pop()
        return is_kept or len(found) > before

    visit(str(real), "", [(it, *it.at(real)) for it in tree.rules if real.is_relative_to(it.path.parent)])
    if not reader:
        return found
    reader.save()
    return _without_linked_secrets(found, reader, prefix)


def _listing(folder: str) -> dict[str, Entry]:
    with os.scandir(folder) as listing:
        return dict(sorted((entry.name, entry) for entry in listing))


class _Judge:
    """Reads a file for credentials, unless it had none and has not been touched since.

    That is slower than hashing it, so for a large project the cache remembers, as git's index does.
    """

    def __init__(self, origin: Path) -> None:
        self.origin, self._unsaved = origin, 0
        self._file = f"project-{hashlib.sha256(bytes(origin)).hexdigest()}.json"
        self._version = sha256_of(Path(credentials.__file__)) + TOKEN
        self._clean: dict[str, str] = {}
        with suppress(OSError):
            saved = read_sealed(cache_root() / Folder.SCANS.folder / self._file)
            self._clean = saved["clean"] if saved and saved["version"] == self._version else {}

    def is_secret(self, name: str, entry: Entry) -> bool:
        status = entry.stat(follow_symlinks=False)
        state = f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"
        if self._clean.get(name) == state:
            return False
        # A second write within one tick of the file system's clock would not show.
        is_settled = time.time() - status.st_ctime > 2
        if credentials.holds_credentials(name, entry):
            return True
        if is_settled and os.access(entry, os.R_OK):
            self._clean[name], self._unsaved = state, self._unsaved + 1
        return False

    def save(self) -> None:
        if self._unsaved >= _WORTH_SAVING:
            self._unsaved, saved = 0, sealed({"version": self._version, "clean": self._clean.copy()})
            with suppress(OSError, SurroundingsError):
                write_atomic(Folder.SCANS.path() / self._file, saved)


_judge_of = cache(_Judge)


def _without_linked_secrets(
    found: list[tuple[str, Entry]], judge: _Judge, prefix: str
) -> list[tuple[str, Entry]]:
    """Leave out a link and its file if either name is a secret's, as with .env -> settings/production."""
    listing, secret, origin = cache(_listing), set[str](), judge.origin
    for name, link in (it for it in found if it[1].is_symlink() and os.path.isfile(it[1])):
        if (real := Path(link).resolve()).is_relative_to(origin):
            file, own = listing(str(real.parent))[real.name], real.relative_to(origin)
            # .env.example says more of itself than a link called .env does.
            names = [str(own)] if file.name.startswith(f"{link.name}.") else [str(own), prefix + name]
            if _HISTORY.intersection(own.parts) or any(judge.is_secret(it, file) for it in names):
                secret |= {link.path, file.path}
    for path in secret.intersection(entry.path for _, entry in found):
        _withheld.setdefault(path, False)
    return [it for it in found if it[1].path not in secret]


def name_withheld(sources: Iterable[Path]) -> None:
    """Say, once, what `walk` has left out of these for its secrets. One that is itself a source is copied."""
    places = {os.path.realpath(it) for it in sources}
    starts = tuple(f"{it}/" for it in places)
    new = [
        path
        for path, is_told in sorted(_withheld.items())
        if not is_told and path.startswith(starts) and path not in places
    ]
    _withheld.update(dict.fromkeys(new, True))
    if names := [it if it.isprintable() else repr(it) for it in map(os.path.relpath, new)]:
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        progress.say(
            f"Left out, as credentials or version history: {', '.join(names[:_MOST_NAMED])}{more}. "
            "A file that has a `copy` entry of its own is copied."
        )


def checked_copy(source: str, target: str, folder: Path, workdir: str | None) -> Copy:
    """Read an entry of `copy`, whose source must stay inside the project."""
    if not target.startswith("/"):
        if workdir is None or target.startswith(("~", "$")):
            raise Invalid(f"{shown(target)} is not an absolute path", "Start it with /, or set `workdir`.")
        into = "/" if target.endswith("/") or posixpath.basename(target) in (".", "..") else ""
        target = posixpath.normpath(posixpath.join(workdir, target)).rstrip("/") + into

    path, project = Path(os.path.normpath(folder / source)), project_of(folder)
    if not path.is_relative_to(project):
        raise _outside(source)
    _check_place(path, folder, project)
    tree = project_path(path, folder)
    for place in (path, path.resolve()):
        if (rules := ignored_by(tree, place)) and (place.is_symlink() or not _keeps_within(tree)):
            raise Invalid(
                f"{shown(source)} is left out by {rules.path}",
                f"Add !{place.relative_to(rules.path.parent)} as the last line there, or do not copy it.",
            )
    if tree.is_dir():
        _check_tree(tree, folder, project, set())
    return Copy(tree, target)


def probe_file(source: str, folder: Path) -> Copy:
    """Read an entry of `probe_files`. .dockerignore has no say, since it often lists the tests."""
    path, project = _in_the_project(source, folder), project_of(folder)
    _check_place(path, folder, project)
    tree = ProjectPath(path)
    tree.project = project
    if tree.is_dir():
        _check_tree(tree, folder, project, set())
    if not (target := re.sub(r"^(\.\.?(/|$))+", "", posixpath.normpath(source))) or source.startswith("/"):
        raise Invalid(f"{shown(source)} is not a part of the project", "Name one, such as ../tests/.")
    return Copy(tree, target)


def without(copy: Copy, probe_files: Iterable[Copy]) -> Copy:
    """Leave the probes' files out of a copied folder that holds them."""
    assert isinstance(copy.source, ProjectPath)
    inside = (it.source for it in probe_files if it.source.is_relative_to(copy.source))
    tree = ProjectPath(copy.source)
    tree.rules, tree.project = copy.source.rules, copy.source.project
    tree.left_out = frozenset(it.relative_to(tree).as_posix() for it in inside)
    return Copy(tree, copy.target)


def named_files(step: str, folder: Path) -> dict[str, Path]:
    """Find the project's files that a step names as ./NAME or ../NAME."""
    words = re.findall(r"(?<![^\s;&|(<'\"=])\.\.?/[\w./+-]+", step, re.ASCII)
    paths = {word: _in_the_project(word, folder).resolve() for word in words}
    return {word: it for word, it in paths.items() if it.is_relative_to(project_of(folder)) and it.is_file()}


def _in_the_project(source: str, folder: Path) -> Path:
    """Start from the spec's folder or, if nothing is there, from the project's."""
    paths = [Path(os.path.normpath(start / source)) for start in (folder, project_of(folder))]
    return next(filter(os.path.lexists, paths), paths[0])


def _keeps_within(tree: ProjectPath) -> bool:
    return tree.is_dir() and bool(walk(tree, judge=False))


def _check_tree(top: Path, folder: Path, project: Path, visited: set[str]) -> None:
    """Follow every link as a copy might, so that no chain of them leads out."""
    visited.add(os.path.realpath(top))
    for name, entry in walk(top, judge=False):
        if entry.is_file(follow_symlinks=False) or entry.is_dir(follow_symlinks=False):
            continue
        path = Path(top, name)
        # A virtual environment links to its Python. Links are copied as links.
        if not (path.parent.name == "bin" and (path.parents[1] / "pyvenv.cfg").exists()):
            _check_place(path, folder, project)
            real = os.path.realpath(path)
            if path.is_dir() and not any(Path(real).is_relative_to(it) for it in visited):
                _check_tree(path, folder, project, visited)


def _check_place(path: Path, folder: Path, project: Path) -> None:
    name, real = os.path.relpath(path, folder), Path(os.path.realpath(path))
    if not real.is_relative_to(project):
        raise _outside(name)
    if not os.path.exists(real):
        remedy = f"Paths start from {folder}, and patterns are not expanded."
        raise Invalid(f"there is no file or folder {shown(name)}", remedy)
    if not (os.path.isfile(real) or os.path.isdir(real)):
        raise Invalid(f"{shown(name)} is a socket, pipe or device", f"List it in {IGNORE_FILE}, or move it.")


def _outside(name: str) -> Invalid:
    return Invalid(
        f"{shown(name)} leads outside the project",
        f"Put the file itself, not a link to it, in the project. {IGNORE_FILE} can leave a link out.",
    )
