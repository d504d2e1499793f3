"""Follows a Dockerfile's instructions, stage by stage, with ports of BuildKit's parser and expansions."""

import csv
import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import (
    DockerfileAst,
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
)

from imgbuild.errors import BadInput
from imgbuild.project.docker.bases import base_workdir
from imgbuild.project.docker.installers import Installers
from imgbuild.project.docker.shell import Shell, Variables, is_known, joined, without_launcher
from imgbuild.project.docker.stage import SYSTEM_FOLDERS, VENV, Built, Missing, Placed, Stage, Step, is_within
from imgbuild.project.findings import Findings
from imgbuild.spec.credentials import masked

_PATH = f"{VENV}/bin:/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PLATFORM = {
    f"{side}{name}": value
    for side in ("TARGET", "BUILD")
    for name, value in {"PLATFORM": "linux/amd64", "OS": "linux", "ARCH": "amd64", "VARIANT": ""}.items()
}
_HOLDS_PACKAGES = re.compile(r"/|/usr(/local)?(/lib)?|.*/\.local(/lib)?|.*/lib/python[\d.]+(/\w+-packages)?")
_NO_KEY = "for which a spec has no key"


def parse(text: str, name: str) -> DockerfileAst:
    try:
        return parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        # The parser's own text may quote a password.
        cause = re.split(r'[:"]', str(error).partition(": ")[2])[0].strip().removesuffix(" in")
        raise _unreadable(f"{name}:{error.line}", cause) from None


def _unreadable(where: str, cause: str) -> BadInput:
    return BadInput(
        f"{where}: Docker cannot read this line: {cause}", "Fix it, or name another file with --file."
    )


def _flags(instruction: DockerfileInstruction, name: str) -> list[str]:
    return [it.partition("=")[2] for it in instruction.flags if it.partition("=")[0] == name]


def own_sources(tree: DockerfileAst) -> list[str]:
    """List what a Dockerfile takes from its context by a fixed name."""
    copies = (it for it in tree.instructions if it.name in ("COPY", "ADD") and not _flags(it, "--from"))
    return [word for it in copies for word in it.args[:-1] if not re.search(r"\$|://|^<<", word)]


def matches(context: Path, pattern: str) -> list[Path]:
    """Expand a source of COPY. It cannot leave the context, and `*` matches a leading dot."""
    paths = [context]
    for part in filter(None, joined("/", pattern).split("/")):
        if re.search(r"[*?[]", part):
            names = (it for path in paths if path.is_dir() for it in sorted(path.iterdir()))
            paths = [it for it in names if fnmatchcase(it.name, part.replace("[^", "[!"))]
        else:
            paths = [path / part for path in paths if (path / part).exists()]
    return paths


def _body(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


class _Target(NamedTuple):
    """The last word of a COPY."""

    path: str
    is_folder: bool

    def of(self, file: str) -> str:
        return joined(self.path, posixpath.basename(file)) if self.is_folder else self.path


@dataclass
class Reader:
    found: Findings
    name: str
    context: Path
    escape: str = "\\"
    stages: list[Stage] = field(default_factory=list)
    arguments: Variables = field(default_factory=lambda: Variables(_PLATFORM))
    """Those before the first FROM."""
    has_own_command: bool = False
    where: str = ""

    @property
    def stage(self) -> Stage:
        return self.stages[-1]

    def follow(self, instruction: DockerfileInstruction, line: int | None = None) -> None:
        self.where = f"{self.name}:{line or instruction.start_line}"
        if not (self.stages or instruction.name in ("FROM", "ARG")):
            raise _unreadable(self.where, f"{instruction.name} comes before any FROM")
        least = {"COPY": 2, "ADD": 2, "CMD": 0, "ENTRYPOINT": 0, "ONBUILD": 0}.get(instruction.name, 1)
        if len(instruction.args) < least:
            raise _unreadable(self.where, f"{instruction.name} lacks an argument")
        match instruction.name:
            case "FROM":
                self._from(instruction.args)
            case "ARG":
                self._argument(instruction.args)
            case "RUN":
                self._run(instruction)
            case "COPY" | "ADD":
                self._copy(instruction)
            case "ONBUILD":
                self.stage.triggers.append((instruction.original.strip()[7:], instruction.start_line))
            case _:
                self._setting(instruction)

    def expanded(self, word: str, variables: Variables | None = None) -> str:
        if variables is None:
            variables = self.stage.variables if self.stages else self.arguments
        try:
            return ShellLex(self.escape, env=variables, skip_unset_env=False).process_word(word)
        except ValueError:
            raise _unreadable(self.where, "a quote is not closed, or a variable cannot be expanded") from None

    def _stage_called(self, name: str) -> Stage | None:
        named = (it for at, it in enumerate(self.stages) if name.lower() in (it.name, str(at)))
        return next(named, None)

    def _from(self, words: list[str]) -> None:
        image = self.expanded(words[0], self.arguments)
        name = words[2].lower() if len(words) == 3 else str(len(self.stages))
        self.has_own_command = False
        if parent := self._stage_called(image):
            self.stages.append(parent.child(name, self.where))
            for text, line in parent.triggers:
                for instruction in parse(text, self.name).instructions:
                    self.follow(instruction, line)
        else:
            self.start(image if is_known(image) else "", name)

    def start(self, image: str, name: str = "") -> None:
        stage = Stage(name, image, self.where, workdir=base_workdir(image))
        stage.variables["PATH"] = _PATH
        if cuda := re.search(r"nvidia/cuda:([\d.]+)", image):
            stage.variables["CUDA_VERSION"] = cuda[1]
        stage.workdirs.append(stage.workdir)
        self.stages.append(stage)

    def _argument(self, words: list[str]) -> None:
        for word in words:
            name, sign, value = word.partition("=")
            own = self.stage.variables if self.stages else self.arguments
            if sign:
                own.assign(name, self.expanded(value))
            elif name in self.arguments:
                own[name] = self.arguments[name]

    def _setting(self, instruction: DockerfileInstruction) -> None:
        stage, words, key = self.stage, instruction.args, instruction.name
        if key in ("ENV", "LABEL"):
            # Each value sees the variables as they were before the line.
            pairs = [
                (self.expanded(k), self.expanded(v)) for k, v in zip(words[::3], words[1::3], strict=True)
            ]
            for name, value in pairs:
                if key == "ENV":
                    stage.set_env(name, value, self.where)
                else:
                    stage.labels[name] = (value, self.where)
        elif key in ("CMD", "ENTRYPOINT"):
            if key == "ENTRYPOINT" and not self.has_own_command:
                stage.commands.pop("cmd", None)
            self.has_own_command |= key == "CMD"
            if words and not instruction.json:
                words = ["/bin/bash" if stage.is_bash else "/bin/sh", "-c", *words]
            stage.commands[key.lower()] = (list(words), self.where)
        elif key == "HEALTHCHECK":
            words = words[1:]
            shell = [] if instruction.json or not words else ["/bin/sh", "-c"]
            stage.commands["healthcheck"] = ([*shell, *words], self.where)
            stage.health_flags = dict(it[2:].partition("=")[::2] for it in instruction.flags)
        elif key == "SHELL":
            stage.is_bash = any("bash" in it for it in words[without_launcher(words)[1] :])
        elif key == "MAINTAINER":
            stage.labels["org.opencontainers.image.authors"] = (words[0], self.where)
        elif key not in ("WORKDIR", "USER", "EXPOSE"):
            stage.notes.append(f"{self.where}: {key}, {_NO_KEY}")
        elif not is_known(value := " ".join(map(self.expanded, words))):
            stage.notes.append(f"{self.where}: {key}, which may hold a secret")
        elif key == "WORKDIR":
            stage.workdir = joined(stage.workdir, value)
            stage.workdirs.append(stage.workdir)
        elif key == "USER" and not re.fullmatch(r"[\w.:-]*", value):
            raise _unreadable(self.where, "USER is not a name or a number")
        elif key == "USER":
            stage.user = value or "root"
        else:
            stage.ports += [(it, self.where) for it in value.split()]

    def _run(self, instruction: DockerfileInstruction) -> None:
        script = shlex.join(instruction.args) if instruction.json else instruction.args[0]
        bodies = [_body(it) for it in instruction.heredocs]
        if len(bodies) == 1 and re.fullmatch(r"<<-?\s*\S+", script):
            program = re.match(r"#!(?:\S*env )?\s*(.*)", bodies[0])
            script = f"{program[1]} <<'END_OF_SCRIPT'\n{bodies[0]}END_OF_SCRIPT" if program else bodies[0]
        else:
            script += "".join(
                f"\n{body}{it.name}" for body, it in zip(bodies, instruction.heredocs, strict=True)
            )

        stage, before = self.stage, len(self.stage.history)
        reasons = [self._mount(it) for it in _flags(instruction, "--mount")]
        targets = [it.target for it in stage.history[before:] if isinstance(it, Placed)]
        self.shell(script, max(reasons, default=""))
        for at, step in enumerate(stage.history[before:], before):
            if isinstance(step, Step) and not step.reason:
                paths = [step.command.path(word) for call in step.command.calls for word in call.words]
                if any(is_within(path, it) for path in paths for it in targets):
                    stage.history[at] = replace(step, reason="it reads a file that is only mounted")
        del stage.history[before : before + len(targets)]

    def shell(self, script: str, reason: str = "") -> None:
        """Follow a script. With a `reason`, none of it can become a step."""
        stage = self.stage
        variables = Variables(stage.variables, HOME=stage.home)
        for command in Shell(stage, variables, stage.workdir, stage.is_bash).run(script):
            Installers(self.found, stage, command, self.where).read(reason)

    def _mount(self, text: str) -> str:
        """Place what a RUN mounts. Returns why its other commands cannot be kept, if so."""
        given = dict(it.partition("=")[::2] for it in next(csv.reader([self.expanded(text)])))
        if given.get("type") in ("secret", "ssh"):
            return "it may read a secret"
        if given.get("type", "bind") == "bind":
            source = given.get("source") or given.get("src") or "."
            target = joined(
                self.stage.workdir, given.get("target") or given.get("dst") or given.get("destination", "")
            )
            if other := self._stage_called(given.get("from", "")):
                self.stage.history += _brought(other, joined("/", source), target)
            elif "from" not in given:
                self.stage.history += [Placed(target, it, self.where) for it in matches(self.context, source)]
        return ""

    def _copy(self, instruction: DockerfileInstruction) -> None:
        stage = self.stage
        *sources, typed = (it if it.startswith("<<") else self.expanded(it) for it in instruction.args)
        if not all(map(is_known, [*sources, typed])):
            stage.notes.append(f"{self.where}: {instruction.name}, which may hold a secret")
            return
        path = joined(stage.workdir, typed)
        is_folder = posixpath.basename(typed) in ("", ".") or len(sources) > 1 or stage.is_folder(path)
        target, documents, made = _Target(path, is_folder), iter(instruction.heredocs), []
        for source in sources:
            if origin := _flags(instruction, "--from"):
                self._copy_from(self.expanded(origin[0]), joined("/", source), target)
            elif source.startswith("<<") and (document := next(documents, None)):
                made.append(self._write(document, target.of(document.name)))
            elif re.match(r"git@|\w+://", source):
                made.append(self._fetch(source, target, _flags(instruction, "--checksum")))
            else:
                made += self._copy_own(instruction, source, target)
        for mode in _flags(instruction, "--chmod") if made else ():
            # What .dockerignore leaves out of a folder is not there.
            self.shell(f"chmod -fR {shlex.quote(self.expanded(mode))} {shlex.join(made)} || true")

    def _copy_own(self, instruction: DockerfileInstruction, source: str, target: _Target) -> Iterator[str]:
        """Place the context's files, and yield the paths that they get."""
        stage, files = self.stage, matches(self.context, source)
        if not files and not re.search(r"[*?[]", source):
            stage.notes.append(f"{self.where}: {masked(source)}, which is not in the project")
            stage.history.append(Placed(target.of(source), Missing(), self.where))
        for file in files:
            if instruction.name == "ADD" and file.is_file() and tarfile.is_tarfile(file):
                self._unpack(file, target.path)
                continue
            if "--parents" in instruction.flags:
                path = joined(target.path, file.relative_to(self.context).as_posix())
            else:
                path = target.path if file.is_dir() else target.of(file.name)
            excludes = tuple(_flags(instruction, "--exclude"))
            stage.history.append(Placed(path, file, self.where, is_copy=True, excludes=excludes))
            yield from [joined(path, it.name) for it in sorted(file.iterdir())] if file.is_dir() else [path]

    def _write(self, document: DockerfileHeredoc, path: str) -> str:
        body = _body(document)
        if document.expand:
            lexer = ShellLex("\\", skip_process_quotes=True, env=self.stage.variables, skip_unset_env=False)
            body = lexer.process_word(body)
        return self._make(path, f"cat > {shlex.quote(path)} <<'END_OF_FILE'\n{body}END_OF_FILE")

    def _fetch(self, url: str, target: _Target, checksums: list[str]) -> str:
        if git := re.fullmatch(r"(\S+\.git)(?:#([^:]+))?", url):
            commands = [["git", "clone", "--recursive", git[1], target.path]]
            commands += [["git", "-C", target.path, "checkout", git[2]]] if git[2] else []
            return self._make(target.path, " && ".join(map(shlex.join, commands)))
        path = target.of(url.partition("?")[0])
        lines = [shlex.join(["curl", "-fsSL", url, "-o", path])]
        lines += [f"echo {shlex.quote(f'{it[7:]}  {path}')} | sha256sum --check" for it in checksums]
        return self._make(path, " && ".join(lines))

    def _make(self, path: str, script: str) -> str:
        """Follow the commands that make a file as Docker would."""
        if not SYSTEM_FOLDERS.fullmatch(folder := posixpath.dirname(path)):
            self.shell(f"mkdir -p {shlex.quote(folder)}")
        self.shell(script)
        return path

    def _unpack(self, archive: Path, target: str) -> None:
        kept = shlex.quote(path := f"/tmp/{archive.name}")
        self.stage.history.append(Placed(path, archive, self.where, is_copy=True))
        self.shell(f"mkdir -p {shlex.quote(target)} && tar -xf {kept} -C {shlex.quote(target)} && rm {kept}")

    def _copy_from(self, origin: str, source: str, target: _Target) -> None:
        stage, name = self.stage, posixpath.basename(source)
        other = self._stage_called(origin)
        is_folder = other and (other.is_folder(source) or other.python_folder(source) == source)
        place = target.path if is_folder else target.of(name)
        if name in ("ffmpeg", "ffprobe", "uv", "uvx", "uv-python") or source.endswith("bin/micromamba"):
            stage.apt += ["ffmpeg"] if name.startswith("ff") else []
            stage.routine.append(self.where)
            return
        if not other:
            brought, has_python = [], False
        else:
            if re.search(r"[*?[]", name):
                source, place = posixpath.dirname(source), target.path
            brought = [it for it in _brought(other, source, place) if _is_wanted(it, name, place)]
            has_python = self._bring_packages(other, source, place)
        stage.history += brought
        made = [it for it in other.steps if _works_in(it, source)] if other else []
        if not brought and (has_python or (other and other.requests and source.endswith("/bin"))):
            stage.routine.append(self.where)
        elif not brought:
            stage.notes.append(
                f"{self.where}: {masked(source)} of {masked(origin)}, which cannot be made here"
            )
            if not stage.is_folder(place):
                stage.history.append(Placed(place, Missing(), self.where))
            stage.has_gaps = True
        elif made and not all(isinstance(it.source, Built) for it in brought):
            lines = ", ".join(dict.fromkeys(it.where.rpartition(":")[2] for it in made))
            stage.notes.append(f"{self.where}: what the stage {origin} made in {source} (lines {lines})")

    def _bring_packages(self, other: Stage, source: str, target: str) -> bool:
        """Take over a stage's installations, if a folder holds their result."""
        inside = [it for it in other.pythons if is_within(it, source)]
        if not (inside or other.python_folder(source) or _HOLDS_PACKAGES.fullmatch(source)):
            return False
        self.stage.requests += [it for it in other.requests if it not in self.stage.requests]
        moved = [joined(target, posixpath.relpath(it, source)) for it in inside]
        self.stage.pythons += [it for it in moved if not re.fullmatch(r"/|/usr(/local)?", it)]
        self.stage.python_base = other.python_base or other.base
        return True


def _is_wanted(placed: Placed, pattern: str, folder: str) -> bool:
    """Tell whether a pattern in `COPY --from` brings something. Wheels are not known by name."""
    is_plain = not re.search(r"[*?[]", pattern) or isinstance(placed.source, Built)
    return is_plain or fnmatchcase(posixpath.relpath(placed.target, folder), pattern)


def _works_in(step: Step, folder: str) -> bool:
    makes_nothing = re.match(r"(apt|rm|mkdir|chown|true)\b", step.command.text)
    return is_within(step.command.cwd, folder) and not makes_nothing


def _brought(other: Stage, source: str, target: str) -> Iterator[Placed]:
    """Yield what a stage has at a path, as far as it can be had without that stage's steps."""
    above = [(it, found) for it, found in other.providers(source) if it.target != source]
    within = [(it, it.source) for it in other.placed if is_within(it.target, source)]
    for placed, found in sorted([*above, *within], key=lambda pair: other.history.index(pair[0])):
        inside = posixpath.relpath(placed.target, source) if is_within(placed.target, source) else "."
        if isinstance(found, Path | Built):
            yield replace(
                placed, target=joined(target, inside), source=found, is_copy=isinstance(found, Path)
            )
