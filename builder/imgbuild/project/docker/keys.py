"""Turns a stage's copies, variables, ports and commands into a spec's keys.

No file is added, and what only the stage's own Python, CUDA or build needed is left out.
"""

import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from imgbuild.project.docker.shell import SECRET, Shell, Variables, is_known, joined, without_launcher
from imgbuild.project.docker.stage import SYSTEM_FOLDERS, VENV, Missing, Placed, Stage, is_within
from imgbuild.project.findings import Findings, from_images
from imgbuild.spec import values
from imgbuild.spec.credentials import Place, has_credential, holds_credentials
from imgbuild.spec.text import Invalid, shown
from imgbuild.spec.walking import IGNORE_FILE, Entry, ProjectPath, Rules, ignored_by, project_path, walk

_FOR_THE_BUILD = re.compile(
    r"DEBIAN_FRONTEND|DEBCONF_\w+|APT_\w+|(?i:(https?|ftp|all|no)_proxy)|MAX_JOBS|CMAKE_(PREFIX_PATH|BUILD_\w+)"
    r"|CUDA_(HOME|PATH|ROOT|VERSION|TOOLKIT_ROOT_DIR)|CUDNN_(VERSION|PATH)|CUDACXX|NV_\w+|NVIDIA_REQUIRE_\w+"
    r"|TORCH_(CUDA_ARCH_LIST|NVCC_FLAGS)|FORCE_CUDA|SETUPTOOLS_USE_DISTUTILS|PYTHON(HOME|USERBASE)|BASH_ENV"
    r"|VIRTUAL_ENV|(PIP|PIPX|PIPENV|UV|POETRY|PDM|CONDA|MAMBA|PYENV)_\w+"
)
_SEARCH_PATHS = {"PATH": "path", "LD_LIBRARY_PATH": "library_paths"}
_OWN_FOLDERS = re.compile(r"/usr/local/(cuda|nvidia).*|.*/(\.local/bin|\.?poetry.*|(site|dist)-packages.*)")
_NEEDS_A_LAUNCHER = re.compile(
    r"\b((uv|poetry|pipenv|conda|mamba|micromamba) (run|activate)|source activate)\b"
)


@dataclass(frozen=True)
class _Copy:
    source: Path
    target: str
    where: str

    def at(self, path: str) -> Path | None:
        """Return the project's file that this puts at a path."""
        own = self.source / posixpath.relpath(path, self.target)
        return own if is_within(path, self.target) and own.exists() else None


def ignore_rules(found: Findings, dockerfile: str, context: Path) -> list[Rules]:
    """Read the file that Docker would: the Dockerfile's own, or else the context's."""
    for path in (found.folder / f"{dockerfile}{IGNORE_FILE}", context / IGNORE_FILE):
        if path.is_file():
            rules = Rules(path)
            rules.path = context / path.name
            if path != found.folder / IGNORE_FILE:
                found.read.append(name := path.relative_to(found.folder).as_posix())
                found.left.append(f"{name} for files made later, since a build reads only {IGNORE_FILE}")
            return [rules]
    return []


def add_copies(found: Findings, placed: list[Placed], rules: list[Rules]) -> list[str]:
    """Fill `copy`. It has one target for each source, so this returns the steps that make the others."""
    copies = [copy for it in placed for copy in _allowed(found, it, rules)]
    for copy in list(copies):
        if _is_redundant(copy, copies):
            copies.remove(copy)
    first: dict[Path, str] = {}
    steps = []
    for copy in copies:
        if first.setdefault(copy.source, copy.target) == copy.target:
            found.set("copy", from_images(copy.source.relative_to(found.folder).as_posix()), copy.target)
        else:
            folder, source = posixpath.dirname(copy.target), first[copy.source]
            steps.append(f"mkdir -p {shlex.quote(folder)} && cp -aT {shlex.join([source, copy.target])}")
    return steps


def _is_redundant(copy: _Copy, copies: list[_Copy]) -> bool:
    """Tell whether the image is the same without a copy, as when it was only there for Docker's cache."""
    others = [it for it in reversed(copies) if it is not copy and it.at(copy.target)]
    if others and others[0].at(copy.target) == copy.source:
        return True
    later = copies[next(at for at, it in enumerate(copies) if it is copy) + 1 :]
    return copy.source.is_file() and any(it.at(copy.target) for it in later)


def _allowed(found: Findings, placed: Placed, rules: list[Rules]) -> Iterator[_Copy]:
    """Yield a copy, or its parts if Docker leaves something out of it that imgbuild would not."""
    assert isinstance(placed.source, Path)
    source, theirs = placed.source, ProjectPath(placed.source)
    name, ours = source.relative_to(found.folder).as_posix(), project_path(source, found.folder / "images")
    theirs.rules = rules

    def leave(why: str) -> None:
        found.left.append(f"{placed.where}: COPY of {name}, which {why}")

    def is_excluded(name: str, entry: Entry) -> bool:
        return any(fnmatchcase(name, it.strip("/")) or fnmatchcase(f"/{name}", it) for it in placed.excludes)

    if not source.resolve().is_relative_to(found.folder.resolve()):
        leave("leads outside the project")
    elif source.is_dir():
        has_same_rules = [it.path for it in rules] == [it.path for it in ours.rules] and not placed.excludes
        if has_same_rules and not ignored_by(ours, source):
            yield _Copy(source, placed.target, placed.where)
            return
        wanted = {it for it, _ in walk(theirs, judge=False, skips=is_excluded)}
        given = {it for it, _ in walk(ours, judge=False)}
        if lacking := sorted(wanted - given):
            leave(f"lacks {lacking[0]}{' and more' if lacking[1:] else ''} here, as {IGNORE_FILE} says")
        extra = {it for it in given - wanted if "__pycache__" not in it}
        for part in _parts(source, ".", wanted & given, extra) if wanted & given else ():
            yield from _unless_secret(found, _Copy(source / part, joined(placed.target, part), placed.where))
    elif ignored_by(ours, source) and not ignored_by(theirs, source):
        leave(f"{IGNORE_FILE} leaves out")
    elif not ignored_by(theirs, source):
        yield from _unless_secret(found, _Copy(source, placed.target, placed.where))


def _parts(top: Path, name: str, wanted: set[str], extra: set[str]) -> Iterator[str]:
    start = "" if name == "." else f"{name}/"
    if not any(it.startswith(start) for it in extra):
        yield name
        return
    for child in sorted(start + it for it in os.listdir(top / name)):
        if child in wanted:
            yield from _parts(top, child, wanted, extra)


def _unless_secret(found: Findings, copy: _Copy) -> Iterator[_Copy]:
    """An entry of its own would put a credential into the image."""
    name, real = copy.source.relative_to(found.folder).as_posix(), copy.source.resolve()
    with os.scandir(real.parent) as listing:
        is_secret = any(holds_credentials(name, it) for it in listing if it.name == real.name)
    if is_secret:
        found.left.append(f"{copy.where}: COPY of {name}, which holds a credential; mount it at run time")
    else:
        yield copy


def is_for_the_build(variable: str) -> bool:
    return bool(_FOR_THE_BUILD.fullmatch(variable))


def add_variables(found: Findings, stage: Stage, missing: list[str]) -> None:
    """Fill `env`, `path`, `library_paths` and `labels`. `missing` lists the paths that our image lacks."""

    def is_there(folder: str) -> bool:
        is_missing = any(is_within(folder, it) for it in missing)
        return not (is_missing or _OWN_FOLDERS.fullmatch(folder) or stage.python_folder(folder))

    dropped = []
    for name, where in stage.set_at.items():
        value = stage.env[name]
        if SECRET in value:
            found.withhold(name, where)
        elif name in _SEARCH_PATHS:
            folders = [joined("/", it) for it in value.split(":") if it.startswith("/")]
            if own := [it for it in folders if is_there(it) and not SYSTEM_FOLDERS.fullmatch(it)]:
                found.add(_SEARCH_PATHS[name], *own)
        elif name in ("PYTHONPATH", "LD_PRELOAD"):
            if own := [it for it in value.split(":") if it and is_there(it)]:
                _set(found, "env", name, ":".join(own), where)
        elif is_for_the_build(name):
            dropped.append(name)
        else:
            _set(found, "env", name, VENV if stage.python_folder(value) == value else value, where)
    if dropped:
        where = stage.set_at[dropped[0]].rpartition(":")[0]
        found.left.append(f"{where}: {', '.join(dropped)}, which served its own Python, CUDA or build")
    for name, (value, where) in stage.labels.items():
        if SECRET in value:
            found.withhold(name, where)
        else:
            _set(found, "labels", name, value, where)


def _set(found: Findings, key: str, name: str, value: str, where: str) -> None:
    try:
        (values.env_name if key == "env" else values.label_name)(name)
        found.set_variable(key, name, values.single_line(value), where)
    except Invalid as fault:
        found.left.append(f"{where}: {shown(name)}, since {fault.message}")


def add_ports(found: Findings, stage: Stage) -> None:
    for port, where in stage.ports:
        each = [port]
        if span := re.fullmatch(r"(\d{1,5})-(\d{1,5})(/\w+|)", port):
            each = [f"{number}{span[3]}" for number in range(int(span[1]), int(span[2]) + 1)]
        try:
            found.add("expose", *filter(values.port, each))
        except Invalid as fault:
            found.left.append(f"{where}: EXPOSE, since {fault.message}")


def add_commands(found: Findings, stage: Stage) -> list[str]:
    """Fill `entrypoint`, `cmd` and `healthcheck`. Returns the steps that a script among them needs."""
    steps = []
    for key, (typed, where) in stage.commands.items():
        if has_credential(" ".join(typed), Place.LOGINS):
            found.left.append(f"{where}: {key.upper()}, which holds a credential; have it read a variable")
        elif typed and isinstance(stage.find(joined(stage.workdir, typed[0])), Missing):
            found.left.append(f"{where}: {key.upper()}, whose program {shown(typed[0])} is left out")
        elif any(re.search("[\n\t]", it) for it in _command(stage, typed)):
            found.left.append(f"{where}: {key.upper()}, which has a line break or a tab; put it in a script")
        elif words := _command(stage, typed):
            found.keys[key] = _healthcheck(found, stage, words, where) if key == "healthcheck" else words
            for word in " ".join(words).split():
                path = joined(stage.workdir, word)
                writers = (it.command.text for it in stage.steps if path in it.command.outputs)
                if word.endswith(".sh") and (script := stage.text_at(path) or "\n".join(writers)):
                    steps += _for_script(found, stage, script, f"{where}: {word}")
    return steps


def _healthcheck(found: Findings, stage: Stage, words: list[str], where: str) -> object:
    command = words[2] if words[:2] == ["/bin/sh", "-c"] and len(words) == 3 else words
    flags = {name.replace("-", "_"): value for name, value in stage.health_flags.items()}
    if flags.pop("start_interval", None):
        found.left.append(f"{where}: --start-interval, for which a spec has no key")
    return {"command": command, **flags} if flags else command


def _command(stage: Stage, typed: list[str]) -> list[str]:
    first, stop, instead = without_launcher(typed)
    words = [stage.relocated(it) for it in (*typed[:first], *instead, *typed[stop:])]
    for at in range(2, len(words)):
        if words[at - 1].startswith("-") and words[at - 1].endswith("c") and "sh" in " ".join(words[:at]):
            # Other variables are read when a container starts, and may be set then.
            known = Variables(
                {k: v for k, v in stage.env.items() if is_for_the_build(k) or stage.python_folder(v)}
            )
            script = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda it: known.get(it[1] or it[2]) or it[0], words[at])  # noqa: B023
            script = script if is_known(script) else words[at]
            script = Shell(stage, Variables(stage.env), stage.workdir).rewritten(script)
            words[at] = re.sub(r"^(true (&&|;) )+", "", re.sub(r"\t| {2,}(?=[^'\"]*$)", " ", script))
    return words


def _for_script(found: Findings, stage: Stage, script: str, what: str) -> list[str]:
    """A script cannot be rewritten, so it gets what it asks for: its environment's folder, or uv."""
    launcher = _NEEDS_A_LAUNCHER.search(script)
    if launcher and launcher[0] == "uv run":
        found.add("packages", "uv")
        found.keys.setdefault("env", {}).update(UV_NO_SYNC="1", UV_PROJECT_ENVIRONMENT=VENV)
    elif launcher:
        found.left.append(f"{what} calls `{launcher[0]}`, which the image lacks and needs not; take that out")
    folders = (it for it in dict.fromkeys(stage.pythons) if it != VENV and re.fullmatch(r"[\w./-]+", it))
    named = (it for it in folders if f"{it.rpartition('/')[2]}/bin/" in script)
    return [
        f"mkdir -p {joined(it, '..')} && ln -sT {VENV} {it}".removeprefix("mkdir -p / && ") for it in named
    ]
