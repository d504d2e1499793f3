"""Decides which commands become `run` steps, and writes them.

A spec's steps run as root, on Debian, after every package and every copy is in place.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from imgbuild.project.docker.bases import is_plain
from imgbuild.project.docker.keys import is_for_the_build
from imgbuild.project.docker.shell import CONDAS, SECRET, SHELLS, Call, Command, is_known
from imgbuild.project.docker.stage import SYSTEM_FOLDERS, VENV, Clone, Missing, Placed, Stage, Step, is_within
from imgbuild.project.findings import Findings, quoted
from imgbuild.spec.credentials import Place, has_credential, masked

_ACCOUNTS = {"useradd", "adduser", "groupadd", "addgroup", "usermod", "userdel", "groupdel"}
_INERT = {"echo", "printf", "true", ":", "[", "test", "exit", "yes", "ls", "pwd", "which", "command", "cd"}
_FILE_TOOLS = """
    mkdir rmdir chmod chown chgrp ln touch cp mv rm cat tee sed grep awk tar gzip gunzip find xargs
    head tail cut tr sort wc dirname basename readlink id getent install sha256sum md5sum
"""
# Programs that do no more than their words say.
_SIMPLE = _ACCOUNTS | _INERT | set(_FILE_TOOLS.split())
_IN_EVERY_IMAGE = {*SHELLS[:3], "python", "python3", "ldconfig", "perl", "nproc", "sleep", "date", "uname"}
# Many bases have these without being asked.
_FROM_APT = {it: it for it in ("git", "curl", "wget", "unzip", "patch", "bzip2", "cmake", "rsync", "git-lfs")}
_FROM_APT |= dict.fromkeys(("make", "gcc", "g++", "cc", "configure"), "build-essential")
_FROM_APT |= {
    "xz": "xz-utils",
    "ninja": "ninja-build",
    "npm": "npm",
    "update-ca-certificates": "ca-certificates",
}
_UNPACKERS = {r"\.(bz2|tbz2?)\b|tar -?\w*j": "bzip2", r"\.t?xz\b": "xz-utils", r"\bgit lfs\b": "git-lfs"}

_OWN = "the image has its own Python, CUDA and apt sources"
_LOGIN = "it may hold a secret"
_UNLOCKED = "it may install packages that the lock would not have"
_ROUTINE = re.compile(
    r"(apt(-get|-mark)?|dpkg-reconfigure|sync|(pip[\d.]*|uv) (cache|config|list|freeze|check|lock|--version)"
    r"|poetry (config|env|lock|cache|self)|(conda|(micro)?mamba) (clean|init|config|shell|tos|info|list)"
    r"|(python3?|nvcc) (--version|-V))( .*)?"
)
_SETS_UP = re.compile(
    r"(?i)(mini|ana)conda|miniforge|mamba(forge)?\b(?![-_]ssm)|\bconda\b|pyenv|get-pip|ensurepip|astral\.sh"
    r"|uv-install|python-poetry|python\.org/ftp|\bPython-3\.\d|/activate\b|EXTERNALLY-MANAGED"
    r"|/etc/apt|/keyrings|apt-key|add-apt|nodesource|cuda[-_](keyring|repo|\d)|download\.nvidia|NVIDIA-Linux"
    r"|^update-alternatives .*python|^(ln|rm|unlink) .*\b(python|pip)[\d.]*( |$)|/(uvx?|poetry)( |$)"
)
_CUDAS_FILES = re.compile(
    r"/usr/local/(cuda|nvidia)|libcud(a|nn)|libnv|-packages/(torch|nvidia|tensorflow)\b"
)
_INSTALLER = r"(pip[\dx.]*|uv|poetry|pixi|conda|(micro)?mamba|apt|apt-get|yum|dnf|apk|setup\.py)"
_INSTALLS = re.compile(rf"""(?<![\w.-]){_INSTALLER}['", ][^\n]{{0,40}}\b(install|sync|develop|add)\b""")
_LOGS_IN = re.compile(
    r"(?i)\blog.?in\b|passw|token(?!iz)|secret|api.?key|netrc|authorization|credential|id_(rsa|ed25519)"
    r"|^(mysql|sshpass|redis-cli)\b|^(useradd|usermod) .*-p\b|^(curl|wget) .*( -u|--user)\b"
)
_CHANGES_UBUNTU = re.compile(r"(user|group)(del|mod) (.* )?ubuntu( |$)")
_ONLY_FETCHES_OR_CONFIGURES = re.compile(r"autogen|bootstrap|download|fetch|get")
_SYSTEM_FILES = re.compile(r"/(etc|(usr/)?(s?bin|lib\w*|share)|opt/nvidia)/[^*]*")
_COMPILES_KERNELS = re.compile(r"^nvcc |-D\w*CUDA\w*=(?!OFF)|\w*CUDA\w*=1|build_ext")


def _paths(command: Command, *, surely: bool = False) -> list[str]:
    """List every path that a command may mean. A download or a clone takes its name from its address."""
    paths = list(command.outputs)
    for call in command.calls:
        words = [it.rpartition("=")[2] if it.startswith("-") else it for it in call.words[1:]]
        words += call.words[:1] if "/" in call.words[0] else []
        words = [it for it in words if it and not it.startswith(("-", "/dev/")) and " " not in it]
        plain = (it for it in words if "://" not in it and (re.search("[./]", it) or not surely))
        folders = [command.cwd, *map(command.path, plain)]
        paths += folders[1:]
        for url in (it for it in words if "://" in it):
            name = posixpath.basename(url.partition("?")[0]).removesuffix(".git")
            paths += [posixpath.join(it, name) for it in folders]
    return paths


def _needs_its_folder(command: Command) -> bool:
    def is_independent(call: Call) -> bool:
        if call.program in ("curl", "wget"):
            return bool(re.search(r" (-\w*[oOP]|--output\S*|--directory-prefix)[ =]/", " ".join(call.words)))
        if call.program in (*_ACCOUNTS, "echo", "printf", "true"):
            return True
        paths = call.operands[call.program in ("chmod", "chown", "sed", "awk", "grep") :]
        return call.program in _SIMPLE - _INERT and all(it.startswith("/") for it in paths)

    names_it = re.search(r"[<>] *[\w.]|PWD|pwd", command.text)
    return bool(names_it) or not all(map(is_independent, command.calls))


def _inputs(command: Command) -> list[str]:
    """List the files without which a simple command fails."""
    words = []
    for call in command.certain:
        if call.program in ("cp", "mv"):
            words += call.operands[:-1]
        elif call.program in ("chmod", "chown") or (call.program == "sed" and "-i" in call.words):
            words += call.operands[-1:]
    return [command.path(it) for it in words if is_known(it) and not re.search(r"\*|-packages", it)]


def _written(command: Command) -> list[str]:
    words = [
        word
        for call in command.calls
        if call.program in ("rm", "mv", "touch", "cp", "ln", "sed")
        for word in (call.operands if call.program in ("rm", "mv", "touch") else call.operands[-1:])
    ]
    return [*command.outputs, *map(command.path, words)]


@dataclass
class Steps:
    found: Findings
    stage: Stage
    kept: list[Step] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """The paths that our image lacks, each with the reason for a command that needs it."""
    removed: list[Placed] = field(default_factory=list)
    """Copies that were removed before any step that is kept had used them."""
    _made: list[str] = field(default_factory=list)
    _left: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def choose(self) -> None:
        stage = self.stage
        unused_clones = [it for it in stage.installed_clones if not self._is_used(it)]
        for at, event in enumerate(stage.history):
            if isinstance(event, Placed):
                if isinstance(event.source, Missing):
                    self.missing[event.target] = f"it needs what {event.where} would bring"
                continue
            command, later = event.command, [it for it in stage.history[at:] if isinstance(it, Placed)]
            places = [command.cwd, *_paths(command)]
            if any(is_within(path, it) for path in places for it in unused_clones) and not event.reason:
                continue
            if self._is_routine(event, stage.history[:at]):
                stage.routine.append(event.where)
            elif reason := event.reason or self._why_not(event, [it for it in later if it.is_copy]):
                self._leave(event, reason)
            else:
                self.kept.append(event)
                self._made += _paths(command)
        self._drop_idle()
        for (where, reason), texts in self._left.items():
            more = f" and {len(texts) - 3} more" if texts[3:] else ""
            self.found.left.append(f"{where}: RUN {'; '.join(texts[:3])}{more}, since {reason}")

    def _is_used(self, clone: str) -> bool:
        """Tell whether a clone serves for more than its installation."""
        stage = self.stage
        settings = [*stage.env.values(), *(word for words, _ in stage.commands.values() for word in words)]
        others = (it.command for it in stage.steps if it.command.programs - {"git", "rm", "sed", "patch"})
        paths = [stage.workdir, *(path for it in others for path in (it.cwd, *_paths(it)))]
        is_named = any(posixpath.basename(clone) in it for it in settings)
        return is_named or any(is_within(it, clone) for it in paths)

    def _is_routine(self, step: Step, earlier: list[Placed | Step]) -> bool:
        """Tell whether a command has no effect here, or one that the image has anyway."""
        command = step.command
        active = [it for it in command.calls if it.program not in _INERT]
        if not command.calls or command.outputs or command.sets:
            return False
        if [it.program for it in active] == ["rm"]:
            paths = [command.path(it).rstrip("*").rstrip("/") or "/" for it in active[0].operands]
            if any(
                is_within(it, path) or (it.startswith(path) and "*" in command.text)
                for it in self._made
                for path in paths
            ):
                return False
            copies = [it for it in earlier if isinstance(it, Placed) and it.is_copy]
            self.removed += [it for it in copies if any(is_within(it.target, path) for path in paths)]
            return not any(
                is_within(path, it.target) for path in paths for it in copies if it not in self.removed
            )
        if active and all(self._is_git_on_the_project(step, it) for it in active):
            return not any("describe" in it or "rev-parse" in it or "apply" in it for it in command.lines)
        return all(
            _ROUTINE.fullmatch(" ".join([it.program, *it.words[1:]])) and "install" not in it.words
            for it in active
        )

    def _is_git_on_the_project(self, step: Step, call: Call) -> bool:
        if call.program != "git" or "config" in call.words:
            return False
        if "clone" in call.words:
            own = (it for it in self.stage.placed if it.source == self.found.folder and it.is_copy)
            return any(it.where == step.where and it.target in _paths(step.command) for it in own)
        return isinstance(self.stage.find(step.command.cwd), Path) and "-C" not in call.words

    def _why_not(self, step: Step, later_copies: list[Placed]) -> str:
        command = step.command
        lines, programs = command.lines, command.programs
        is_simple = programs <= _SIMPLE and not command.sets
        if not (command.calls or command.sets or command.outputs):
            return "it cannot be read as a shell script"
        if self._may_hold_a_secret(command) or (step.where, _LOGIN) in self._left:
            return _LOGIN
        if (not is_simple or programs & {"xargs", "find"}) and any(map(_INSTALLS.search, lines)):
            return _UNLOCKED
        places = [command.cwd, *_paths(command)]
        if self._changes_python_or_cuda(command, is_simple):
            return _OWN
        if any(re.search(r"\.deb\b", it) for it in lines):
            return "only the base's own archive is known to suit it"
        if not is_simple and (any(map(_INSTALLS.search, self._scripts(command))) or self._is_unseen(command)):
            return _UNLOCKED
        for lacking, reason in self.missing.items():
            if any(is_within(path, lacking) for path in places):
                return reason
        has_lost_one = any(where == step.where and why != _OWN for where, why in self._left)
        if has_lost_one and not (is_simple and all(map(is_known, lines))):
            return "an earlier command of the line is left out"
        if not is_known(command.cwd) or command.uses_arguments:
            return "only a build can tell its folder or its arguments"
        if "update-alternatives" in programs or any(map(_CHANGES_UBUNTU.match, lines)):
            return "it is meant for the base's own system"
        for path in _written(command):
            if replaced := next((it for it in later_copies if self._replaces(it, path)), None):
                return f"{replaced.where} replaces what it changes"
        may_be_made = any(it.command.programs - (_SIMPLE - {"tar"}) for it in self.kept)
        for path in () if may_be_made else self._unknown_inputs(command):
            if not _SYSTEM_FILES.fullmatch(path):
                return f"{masked(path)} is not in the image"
        if program := next(self._absent_programs(command), None):
            return f"{masked(program)} may not be in the image"
        return ""

    def _changes_python_or_cuda(self, command: Command, is_simple: bool) -> bool:
        texts = [*command.lines, command.cwd, *command.outputs]
        if command.programs & set(CONDAS) or any(map(_SETS_UP.search, texts)):
            return True
        if (is_simple or "patch" in command.programs) and any(map(_CUDAS_FILES.search, texts)):
            return True
        # Packages and programs are named anew, as our image has them.
        programs = [command.path(it.words[0]) for it in command.calls]
        places = (
            it for it in (command.cwd, *_paths(command)) if "-packages" not in it and it not in programs
        )
        return any(self.stage.python_folder(it) not in (None, VENV) for it in places)

    def _unknown_inputs(self, command: Command) -> list[str]:
        stage, others = self.stage, (it.command for it in self.kept if it.command is not command)
        known = [stage.home, *(path for it in others for path in _paths(it))]
        return [it for it in _inputs(command) if not (stage.find(it) or stage.is_folder(it) or it in known)]

    @staticmethod
    def _may_hold_a_secret(command: Command) -> bool:
        text, values = command.text, [command.variables.get(name, "") for name in command.used]
        spelled = re.sub(
            r"(?i)nopasswd|nologin|disabled-(password|login)", "", "\n".join([*command.lines, text])
        )
        return (
            any(SECRET in it for it in (text, *values, *command.lines))
            or has_credential(spelled, Place.LOGINS)
            or masked(spelled) != spelled
            or any(map(_LOGS_IN.search, spelled.split("\n")))
        )

    def _scripts(self, command: Command) -> Iterator[str]:
        """Yield the text of a here-document, and of the project's scripts that a command runs."""
        yield command.text
        for call in command.calls:
            if call.program == "make":
                names = ["Makefile"]
            elif call.program in (*SHELLS, "python", "python3", "source", "."):
                names = call.operands[:1]
            else:
                names = call.words[:1]
            for name in (it for it in names if not it.endswith("setup.py")):
                yield re.sub(r"(?m)^\s*#.*", "", self.stage.text_at(command.path(name)) or "")

    def _is_unseen(self, command: Command) -> bool:
        """Tell whether a command runs a script of a clone, which cannot be read from here."""
        names = (it for call in command.calls for it in call.words[:2] if it.endswith(".sh"))
        scripts = (it for it in names if not _ONLY_FETCHES_OR_CONFIGURES.search(it))
        return any(isinstance(self.stage.find(command.path(it)), Clone) for it in scripts)

    @staticmethod
    def _replaces(copy: Placed, path: str) -> bool:
        assert isinstance(copy.source, Path)
        inside = copy.source / posixpath.relpath(path, copy.target)
        return is_within(copy.target, path) or (is_within(path, copy.target) and inside.exists())

    def _absent_programs(self, command: Command) -> Iterator[str]:
        """Yield the programs that came, or may have come, from something that is left out."""
        for call in command.calls:
            name = self.stage.relocated(call.words[0])
            if call.program in (*SHELLS, "source", "."):
                name = next((it for it in call.operands[:1] if re.fullmatch(r"\S*/\S+", it)), "sh")
            if not self._has_program(name, command.path(name)):
                yield name

    def _has_program(self, name: str, path: str) -> bool:
        stage = self.stage
        if posixpath.basename(name) in _SIMPLE | _IN_EVERY_IMAGE | _FROM_APT.keys():
            return True
        if "/" in name:
            may_be_made = any(it.command.programs - _INERT for it in self.kept) and not stage.has_gaps
            return bool(stage.find(path)) or path in self._made or may_be_made
        packages = re.findall(r"(?m)^[^\W_]+", "\n".join([*self.found.keys.get("packages", ()), *stage.apt]))
        is_named = re.split("[-_]", name)[0] in packages
        return is_named or (is_plain(stage.base) and not stage.has_gaps and is_known(name))

    def _leave(self, step: Step, reason: str) -> None:
        command, stage = step.command, self.stage
        self._left.setdefault((step.where, reason), []).append(quoted(command.text.partition("\n")[0]))
        self.found.installs_unseen |= reason == _UNLOCKED
        if reason != _OWN and not command.programs <= _SIMPLE:
            stage.has_gaps = True
        why = reason if reason == _OWN else f"it needs what {step.where} would make"
        makes = _paths(command, surely=True) if command.programs - _SIMPLE else _written(command)
        for path in (command.cwd, *makes):
            is_there = isinstance(stage.find(path), Path) or stage.is_folder(path) or path in self._made
            is_the_systems = path.startswith(("/etc/", "/usr/bin/", "/usr/local/cuda")) or ".bashrc" in path
            if not (is_there or is_the_systems):
                self.missing.setdefault(path, why)

    def _drop_idle(self) -> None:
        """Leave out what `user` and `copy` do anyway, since without steps an edit builds much faster."""
        stage, user = self.stage, self.stage.user.partition(":")[0]
        targets = [
            stage.workdir,
            *(it.target for it in stage.placed if it.is_copy and it not in self.removed),
        ]
        usual = {user, "1000", "", f"/home/{user}", "/bin/bash", "/bin/sh"}

        def is_idle(step: Step, call: Call) -> bool:
            paths = [step.command.path(it) for it in call.operands]
            if call.program == "mkdir":
                return all(any(is_within(it, path) for it in targets) for path in paths)
            if call.program == "chown" and set(call.operands[0].split(":")) <= usual:
                return all(it in (*targets, f"/home/{user}") for it in paths[1:])
            if call.program == "chmod" and call.operands[0] in ("+x", "a+x", "755"):
                return all(
                    isinstance(it := stage.find(path), Path) and it.stat().st_mode & 0o111 == 0o111
                    for path in paths[1:]
                )
            return call.program in _ACCOUNTS and set(call.operands) <= usual and user in call.operands

        calls = [(step, call) for step in self.kept for call in step.command.calls]
        writes = any(it.command.outputs for it in self.kept)
        if not writes and all(call.operands and is_idle(step, call) for step, call in calls):
            stage.routine += [it.where for it in self.kept]
            self.kept = []
        for where in {it.where for it in self.kept}:
            if all(it.command.sets for it in self.kept if it.where == where):
                self.kept = [it for it in self.kept if it.where != where]

    def scripts(self) -> list[str]:
        """Write a step for each line of the Dockerfile, and add the OS packages that the steps need."""
        scripts = [self._script(list(steps)) for _, steps in groupby(self.kept, lambda it: it.where)]
        for line in (line for step in self.kept for line in step.command.lines):
            program = line.partition(" ")[0].rpartition("/")[2]
            self.stage.apt += [_FROM_APT[program]] if program in _FROM_APT else []
            self.stage.apt += [name for it, name in _UNPACKERS.items() if re.search(it, line)]
            if _COMPILES_KERNELS.search(line):
                self.found.hints["flavor"] = "devel"
        return [*scripts, *self._handover()]

    def _script(self, steps: list[Step]) -> str:
        cwd, known = self.stage.workdir, {"HOME": "/root", **self.found.keys.get("env", {})}
        lines = []
        for command in (it.command for it in steps):
            is_simple = command.programs <= _SIMPLE | {"curl", "wget", "git"}
            used = set(command.used) | ({"HOME"} if "~" in command.text else set())
            for name, value in command.variables.items():
                is_own = is_for_the_build(name) and name not in ("TORCH_CUDA_ARCH_LIST", "FORCE_CUDA")
                is_inherited = value and not (is_simple or is_own or name.endswith(("PATH", "OLDPWD")))
                is_needed = name.isidentifier() and name != "PATH" and (name in used or is_inherited)
                if is_needed and is_known(value) and known.get(name) != value:
                    lines.append(f"export {name}={shlex.quote(value)}")
                    known[name] = value
            if command.cwd != cwd and _needs_its_folder(command):
                folder = shlex.quote(cwd := command.cwd)
                # WORKDIR makes its folder.
                is_new = cwd in self.stage.workdirs and not (
                    SYSTEM_FOLDERS.fullmatch(cwd) or self.stage.find(cwd)
                )
                lines += [f"mkdir -p {folder}", f"cd {folder}"] if is_new else [f"cd {folder}"]
            # Debian may lack a file that the Dockerfile's base had.
            doubtful = filter(_SYSTEM_FILES.fullmatch, self._unknown_inputs(command))
            lines.append("".join(f"[ ! -e {shlex.quote(it)} ] || " for it in doubtful) + _for_debian(command))
        script = "\n".join(lines)
        if "\n" not in "".join(lines) and not re.search(r"\|\||&$|(^|\s)#", script, re.MULTILINE):
            script = " && ".join(lines)
        return f"bash -ec {shlex.quote(script)}" if any(it.command.is_bash for it in steps) else script

    def _handover(self) -> list[str]:
        """Give a user what Docker would have made as that user, and their home."""
        stage, user = self.stage, self.stage.user
        if stage.is_root or not self.kept:
            return []
        calls = (
            (it.command, call) for it in self.kept for call in it.command.calls if call.program == "chown"
        )
        given = [command.path(it) for command, call in calls for it in call.operands[1:]]
        folders = {stage.home, stage.workdir, *(it for it in given if stage.is_folder(it))}
        folders = {it for it in folders if not SYSTEM_FOLDERS.fullmatch(it)}
        tops = shlex.join(
            sorted(it for it in folders if not any(is_within(it, top) for top in folders - {it}))
        )
        owner = user if ":" in user else f"{user}:$(id -g {user})"
        return [f"mkdir -p {tops} && find {tops} -user root -exec chown -h {owner} {{}} +"] if tops else []


def _for_debian(command: Command) -> str:
    """A copy may have made a folder already, and what is to be removed may never have been there."""
    text = re.sub(r"^mkdir (?!.*(-\w*p|--parents))", "mkdir -p ", command.text)
    text = re.sub(r"^rm (?!(-\S+ )*(-\w*f|--force))", "rm -f ", text)
    # Only Ubuntu's locale-gen takes names.
    return re.sub(r"^locale-gen (\w+)\.(?i:UTF-?8)$", r"localedef -i \1 -f UTF-8 \1.UTF-8", text)
